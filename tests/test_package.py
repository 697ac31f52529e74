import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import tpuexp

from commands import ROOT, in_a_process

PLACES = {"tpuexp": "tpuexp", "conf": "tpuexp/conf", "registry": "tpuexp/registry"}
SWEEPER = "tpuexp/search/hydra_plugin/__init__.py"


def test_every_public_name_resolves():
    assert [getattr(tpuexp, name).__name__ for name in tpuexp.__all__] == tpuexp.__all__


def test_other_hydra_apps_pay_little_for_our_sweeper():
    script = "import sys, hydra_plugins.tpuexp_sweeper; print(*sys.modules)"
    modules = in_a_process(command=[sys.executable, "-P", "-c", script]).succeeded().out.split()
    assert not {"tensorflow", "optuna", "numpy", "pydantic", "rich"} & set(modules)


@pytest.fixture
def source():
    """A copy, so that building leaves nothing in the checkout."""
    for folder in PLACES:
        shutil.copytree(ROOT / folder, f"source/{folder}", ignore=shutil.ignore_patterns("__py*"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, "source")
    return Path("source").absolute()


@pytest.mark.extras
def test_the_wheel_holds_the_whole_tree(source, online_environment):
    """`.ci/installs` runs it."""
    expected = {
        f"{place}/{file.relative_to(source / folder)}"
        for folder, place in PLACES.items()
        for file in (source / folder).rglob("*")
        if file.is_file()
    }
    build = [sys.executable, "-m", "build", "--outdir", "dist", source]
    subprocess.run(build, check=True, env=online_environment)
    (wheel,) = Path("dist").glob("*.whl")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert names - {SWEEPER} == expected - {SWEEPER} | {"hydra_plugins/tpuexp_sweeper/__init__.py"}


@pytest.mark.slow
def test_it_installs_from_a_git_url(source, online_environment):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
        subprocess.run([*git, *step], check=True)
    venv.create("env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", "env/bin/python"]
    install = [*pip, "install", "--no-deps", f"git+file://{source}"]
    subprocess.run(install, check=True, env=online_environment)
    shutil.rmtree(source)
    # It borrows this environment's dependencies, but not its tpuexp.
    packages = next(Path("env").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    command = [Path("env/bin/tpuexp").absolute()]
    ended = in_a_process("prepare", "experiment=digits_mlp", command=command).succeeded()
    assert "1,438 train" in ended.out
