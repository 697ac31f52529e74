"""Which accelerators a machine has, told from files and variables. Nothing asks the network."""

import os
from importlib import metadata
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
DEVICE_FILES = Path("/dev")

_GOOGLE = "0x1ae0"
# Google's virtual disks and network cards have the same vendor id.
_TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def has_local_tpu() -> bool:
    return any(
        vendor.read_text().strip() == _GOOGLE
        and vendor.with_name("device").read_text().strip() in _TPU_CHIPS
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def has_tpu() -> bool:
    return has_local_tpu() or bool(os.environ.get("TPU_NAME"))


def nvidia_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    count = len(list(DEVICE_FILES.glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not count:
        return [str(index) for index in range(count)]
    return [name for name in visible.replace(" ", "").split(",") if name not in ("", "-1")]


def is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))
