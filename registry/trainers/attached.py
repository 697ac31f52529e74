"""Finds a machine's accelerators from its files and variables, without asking the network."""

import os
import shutil
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
DEVICE_FILES = Path("/dev")

_WSL_PROGRAMS = "/usr/lib/wsl/lib"  # not on the PATH of a service or an SSH session
_GOOGLE = "0x1ae0"
# Google's virtual disks and network cards have the same vendor id.
_TPU_CHIPS = {
    "0x0027": "v2 or v3",
    "0x0056": "v4i",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}


def tpu_chips() -> list[str]:
    """Return the generation of each TPU chip in this machine."""
    devices = (
        vendor.with_name("device").read_text().strip()
        for vendor in sorted(PCI_DEVICES.glob("*/vendor"))
        if vendor.read_text().strip() == _GOOGLE
    )
    return [_TPU_CHIPS[device] for device in devices if device in _TPU_CHIPS]


def pod_name() -> str | None:
    name = os.environ.get("TPU_NAME", "")
    return None if name in ("", "local") else name


def nvidia_gpus() -> list[str]:
    """Return the GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    count = len(list(DEVICE_FILES.glob("nvidia[0-9]*"))) or _gpus_under_wsl()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not count:
        return [str(index) for index in range(count)]
    return [name for name in visible.replace(" ", "").split(",") if name not in ("", "-1")]


def _gpus_under_wsl() -> int:
    """WSL2 has one device file for the GPUs of all makers, so NVIDIA's driver is asked."""
    if not (DEVICE_FILES / "dxg").exists():
        return 0
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=_WSL_PROGRAMS)
    return _listed_gpus(program) if program else 0


@cache
def _listed_gpus(program: str) -> int:
    try:
        listing = subprocess.run(
            [program, "-L"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith(b"GPU ") for line in listing.stdout.splitlines())


def is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))
