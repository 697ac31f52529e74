import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tpuexp import install_command
from tpuexp.core import extras

from commands import ROOT, tpuexp, write


def wheel(name, files, *metadata):
    info = f"{name}-1.0.dist-info"
    files = files | {
        f"{info}/METADATA": "\n".join(
            ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0", *metadata, ""]
        ),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(path := Path(f"{name}-1.0-py3-none-any.whl"), "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return path.absolute()


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_command_works_when_the_wheel_is_gone_and_no_index_has_tpuexp(installer):
    if not (find_spec("pip") if installer == "pip" else shutil.which("uv")):
        pytest.skip(f"there is no {installer}")
    venv.create("my env", symlinks=True)
    python = str(Path("my env/bin/python").absolute())
    wheel("added", {"added.py": ""})
    needs = "Provides-Extra: more", 'Requires-Dist: added; extra == "more"'
    ours = wheel("tpuexp", {"extras.py": Path(extras.__file__).read_text()}, *needs)
    write("uv.toml", f"no-index = true\nno-cache = true\nfind-links = ['{Path.cwd()}']")
    write("bin/pip", f'#!/bin/sh\nexec "{sys.executable}" -m pip "$@"\n').chmod(0o755)
    local = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(Path.cwd())}
    local["PATH"] = f"{Path('bin').absolute()}{os.pathsep}{local['PATH']}"
    first = ["pip", "--python", python, "install"]
    if installer == "uv":
        first = ["uv", "pip", "install", "--python", python]
    subprocess.run([*first, ours], env=local, check=True)
    ours.unlink()

    script = "import extras; print(extras.install_command('more'))"
    command = subprocess.check_output([python, "-c", script], text=True)
    subprocess.run(command, shell=True, env=local, check=True)
    subprocess.run([python, "-c", "import added"], check=True)


def test_doctor_says_how_to_add_an_extra():
    assert install_command("EXTRA") in tpuexp("doctor").out


def test_no_message_or_page_installs_an_extra_from_the_working_directory():
    files = [*ROOT.glob("tpuexp/**/*.py"), *ROOT.glob("registry/**/*.py"), *ROOT.glob("docs/*.md")]
    found = [file.name for file in files if "pip install '.[" in file.read_text("utf-8")]
    assert found == ["performance.md"]  # the benchmarks are in the clone
