from pathlib import Path

import pytest

from tpuexp import ConfigError, UserError
from tpuexp.catalog.lookup import find
from tpuexp.registry.trainers import attached

from commands import QUICK, result_of, tpuexp, write


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(attached, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(attached, "DEVICE_FILES", tmp_path / "dev")


def attach(device):
    write("pci/0000:00:04.0/vendor", "0x1ae0\n")
    write("pci/0000:00:04.0/device", f"{device}\n")


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_missing_hardware_is_refused_and_nothing_is_left(sweep):
    tpuexp("trainer=tpu", "out=run", *sweep).refused("needs a TPU")
    tpuexp("trainer=gpu", "out=run").refused("needs a GPU")
    assert not Path("run").exists()


def test_auto_says_that_it_took_the_cpu_and_is_not_fooled_by_a_network_card():
    attach("0x0042")
    assert "Device: CPU\n" in tpuexp(*QUICK, "out=run").succeeded().out
    assert result_of("run")["device"] == "CPU"


def test_auto_does_not_quietly_use_the_cpu_beside_a_tpu():
    attach("0x0063")
    tpuexp(*QUICK).refused("tensorflow-tpu", "trainer=cpu")
    with pytest.raises(ConfigError, match="one process can open a TPU"):
        find("trainer", "auto")().worker_environments(2)


def install(monkeypatch, *names):
    for name in names:
        write(f"site/{name.replace('-', '_')}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
    monkeypatch.syspath_prepend("site")


@pytest.mark.parametrize(
    ("chip", "installed", "backend"),
    [
        ("0x0063", ["jax", "libtpu"], "jax"),
        ("0x0063", ["jax", "libtpu", "tensorflow-tpu"], None),
        ("0x0076", ["jax", "libtpu", "tensorflow-tpu"], "jax"),
    ],
)
def test_auto_takes_jax_for_a_tpu_that_only_jax_can_drive(chip, installed, backend, monkeypatch):
    attach(chip)
    install(monkeypatch, *installed)
    auto = find("trainer", "auto")()
    auto.check()
    assert auto.environment().get("KERAS_BACKEND") == backend


def test_a_pod_needs_a_cache_that_its_machines_can_read(monkeypatch):
    install(monkeypatch, "tensorflow-tpu")
    monkeypatch.setenv("TPU_NAME", "my-pod")
    with pytest.raises(UserError, match="TPUEXP_CACHE=gs://"):
        find("trainer", "tpu")().check()


def test_workers_take_the_gpus_in_turn(monkeypatch):
    for index in range(4):
        write(f"dev/nvidia{index}", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3")
    shares = find("trainer", "auto")().worker_environments(3)
    assert [share["CUDA_VISIBLE_DEVICES"] for share in shares] == ["1", "3", "1"]
