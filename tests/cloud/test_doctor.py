import sys
from pathlib import Path

import pytest

from tpuexp.cli import doctor
from tpuexp.preflight.conflicts import Setup
from tpuexp.preflight.installed import Installed
from tpuexp.registry.trainers import attached
from tpuexp.registry.trainers.tpu import JAX_RECIPE, TENSORFLOW_RECIPE

from commands import in_a_process, tpuexp, write

NEEDS = {
    "jax": 'libtpu==0.0.42.*; extra == "tpu"',
    "tensorflow-tpu": "libtpu==0.0.10",
    "gcsfs": "google-api-core",
    "google-api-core": "protobuf>=6.33.5",
}
V5E, V7X = "0x0063", "0x0076"


@pytest.fixture(autouse=True)
def made_up_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(attached, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(attached, "DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(doctor, "Installed", lambda: Installed([str(tmp_path / "site")]))


def install(packages, chip=None):
    write("site/tensorflow/__init__.py", "")
    for name, version in (package.split("=") for package in packages.split()):
        needs = f"Requires-Dist: {NEEDS[name]}\n" if name in NEEDS else ""
        folder = f"site/{name.replace('-', '_')}-{version}.dist-info"
        write(f"{folder}/METADATA", f"Name: {name}\nVersion: {version}\n{needs}")
    for slot in range(4 if chip else 0):
        write(f"pci/{slot}/vendor", "0x1ae0\n")
        write(f"pci/{slot}/device", f"{chip}\n")


@pytest.mark.parametrize(
    ("packages", "chip", "words"),
    [
        (
            "tensorflow=2.22.0 tensorflow-cpu=2.20.0",
            None,
            ["overwrite", "&& pip install tensorflow\n"],
        ),
        ("tensorflow=2.22.0 tensorflow-tpu=2.19.1", None, ["overwrite", "uninstall -y tensorflow"]),
        ("keras=3.16.0", None, ["TensorFlow is not installed", "  pip install tensorflow"]),
        ("tensorflow=2.22.0 keras=3.16.0 keras-hub=0.32.1", None, ["pip install 'keras<3.16'"]),
        ("tensorflow=2.22.0 jax=0.10.2 libtpu=0.0.10", V5E, ["JAX needs libtpu==0.0.42.*"]),
        ("tensorflow=2.22.0", V7X, ["can drive this TPU", JAX_RECIPE]),
    ],
)
def test_a_conflict_exits_2_with_its_commands(packages, chip, words):
    install(packages, chip)
    assert "Python" in tpuexp("doctor").refused(*words).out


@pytest.mark.parametrize(
    ("packages", "python", "what", "fix"),
    [
        ("tensorflow-tpu=2.19.1 tensorflow=2.22.0", 12, "overwrite", TENSORFLOW_RECIPE),
        ("tensorflow-tpu=2.20.0", 12, "aborts", TENSORFLOW_RECIPE),
        ("tensorflow-tpu=2.20.0", 13, "Python 3.12", JAX_RECIPE),
        ("tensorflow-tpu=2.19.1", 12, "none is installed", TENSORFLOW_RECIPE),
        ("tensorflow-tpu=2.19.1 jax=0.10.2 libtpu=0.0.42.1", 12, "cannot both", JAX_RECIPE),
    ],
)
def test_the_tpu_build_is_fixed_as_this_python_allows(packages, python, what, fix):
    install(packages)
    setup = Setup(Installed(["site"]), (3, python), ["v5e"], None, TENSORFLOW_RECIPE, JAX_RECIPE)
    (conflict,) = setup.conflicts()
    assert what in conflict.what
    assert conflict.fix.startswith("pip uninstall -y tensorflow")
    assert conflict.fix.endswith(fix)


def test_a_build_whose_files_went_with_another_is_caught():
    install("tensorflow=2.22.0")
    Path("site/tensorflow/__init__.py").unlink()
    tpuexp("doctor").refused("lost its files")


def test_kaggles_set_up_is_sound():
    install("tensorflow-cpu=2.20.0 jax=0.10.2 libtpu=0.0.42.1", V5E)
    out = tpuexp("doctor").succeeded().out
    assert "4 × v5e" in out
    assert "as trainer=jax" in out


def test_variables_are_checked(monkeypatch):
    install("tensorflow=2.22.0")
    monkeypatch.setenv("TF_CONFIG", "{}")
    tpuexp("doctor").refused("Cannot read TF_CONFIG")


def test_tpu_name_is_a_pod_only_on_a_machine_that_is_set_up_as_its_client(monkeypatch):
    install("tensorflow-tpu=2.19.1 libtpu=0.0.10 gcsfs=1 google-api-python-client=2 oauth2client=4")
    install("protobuf=6.33.5")
    monkeypatch.syspath_prepend("site")
    monkeypatch.setattr(sys, "version_info", (3, 12, *sys.version_info[2:]))
    variables = {"TPU_NAME": "big", "TPUEXP_CACHE": "gs://b/c", "GOOGLE_CLOUD_PROJECT": "p"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    out = tpuexp("doctor").succeeded().out
    assert "TPU_NAME=big is ignored. To drive it as a pod, this machine lacks: TPU_ZONE" in out
    assert "takes the TPU" not in out
    monkeypatch.setenv("TPU_ZONE", "europe-west4-a")
    out = tpuexp("doctor").succeeded().out
    assert "the pod big" in out
    assert "as trainer=tpu" in out


def test_a_gcsfs_that_the_tpu_builds_protobuf_broke_is_caught():
    install("tensorflow-tpu=2.19.1 libtpu=0.0.10 gcsfs=1 google-api-core=2 protobuf=5.29.6")
    setup = Setup(Installed(["site"]), (3, 12), ["v5e"], None, TENSORFLOW_RECIPE, JAX_RECIPE)
    (conflict,) = setup.conflicts()
    assert conflict.what == "gcsfs does not import on protobuf 5.29.6."
    assert conflict.fix.endswith("tensorflow-tpu==2.19.1 gcsfs")


def test_it_finds_this_environment_sound_and_loads_no_framework():
    script = "import sys; from tpuexp.cli.main import main; print(main(['doctor']), *sys.modules)"
    ended = in_a_process(command=[sys.executable, "-P", "-c", script]).succeeded()
    code, *modules = ended.out.splitlines()[-1].split()
    assert code == "0", ended.err
    assert not {"tensorflow", "keras", "jax", "libtpu"} & set(modules)
