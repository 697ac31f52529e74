"""Which machines take which GPUs, after Vertex AI's table of compute resources for training."""

from typing import NamedTuple

from tpuexp.core.errors import UserError, some

Counts = dict[str, tuple[int, ...]]


class Gpus(NamedTuple):
    kind: str
    number: int
    machine: str


def _n1(counts_by_cores: dict[int, tuple[int, ...]]) -> Counts:
    cores_of = {
        "standard": (8, 16, 32, 64, 96, 4),
        "highmem": (2, 4, 8, 16, 32, 64, 96),
        "highcpu": (16, 32, 64, 96),
    }
    return {
        f"n1-{family}-{cores}": counts
        for family, sizes in cores_of.items()
        for cores in sizes
        if (counts := counts_by_cores.get(max(cores, 8)))
    }


def _by_count(family: str, *counts: int) -> Counts:
    return {f"{family}-{count}g": (count,) for count in counts}


def _by_cores(family: str, counts: dict[int, int]) -> Counts:
    return {f"{family}-{cores}": (count,) for cores, count in counts.items()}


_UP_TO_32_CORES: dict[int, tuple[int, ...]] = {8: (1, 2, 4), 16: (1, 2, 4), 32: (2, 4)}
# For each GPU, the machines and how many each takes. The first that fits is the default.
_MACHINES: dict[str, Counts] = {
    "NVIDIA_TESLA_T4": _n1(_UP_TO_32_CORES | {64: (4,), 96: (4,)}),
    "NVIDIA_TESLA_P4": _n1(_UP_TO_32_CORES | {64: (4,), 96: (4,)}),
    "NVIDIA_TESLA_P100": _n1(_UP_TO_32_CORES) | {"n1-highcpu-64": (4,)},
    "NVIDIA_TESLA_V100": _n1({8: (1, 2, 4, 8), 16: (2, 4, 8), 32: (4, 8), 64: (8,), 96: (8,)}),
    "NVIDIA_L4": _by_cores("g2-standard", {8: 1, 4: 1, 12: 1, 16: 1, 32: 1, 24: 2, 48: 4, 96: 8}),
    "NVIDIA_RTX_PRO_6000": _by_cores("g4-standard", {48: 1, 96: 2, 192: 4, 384: 8}),
    "NVIDIA_TESLA_A100": _by_count("a2-highgpu", 1, 2, 4, 8) | _by_count("a2-megagpu", 16),
    "NVIDIA_A100_80GB": _by_count("a2-ultragpu", 1, 2, 4, 8),
    "NVIDIA_H100_80GB": _by_count("a3-highgpu", 1, 2, 4, 8),
    "NVIDIA_H100_MEGA_80GB": _by_count("a3-megagpu", 8),
    "NVIDIA_H200_141GB": _by_count("a3-ultragpu", 8),
    "NVIDIA_B200": _by_count("a4-highgpu", 8),
    "NVIDIA_GB200": _by_count("a4x-highgpu", 4),
}
_BUILT_IN = {
    machine: kind
    for kind, machines in _MACHINES.items()
    for machine in machines
    if not machine.startswith("n1-")
}


def comes_with_gpus(machine: str) -> bool:
    return machine in _BUILT_IN


def gpus_for(accelerator: str | None, number: int | None, machine: str | None) -> Gpus | None:
    """What the flags leave open follows from the others."""
    kind = accelerator.upper().replace("-", "_") if accelerator else _BUILT_IN.get(machine or "")
    if not kind:
        return None
    if "TPU" in kind:
        raise UserError("Name the TPU with --tpu, as in --tpu v5e-8.")
    if kind not in _MACHINES:
        if machine:  # Vertex may know a newer GPU
            return Gpus(kind, number or 1, machine)
        raise UserError(
            f"Unknown GPU {kind}. Known: {', '.join(sorted(_MACHINES))}.",
            "For another, name its --machine too.",
        )
    machines = _MACHINES[kind]
    if not number:
        number = machines[machine][0] if machine in machines and machine in _BUILT_IN else 1
    fitting = [name for name, counts in machines.items() if number in counts]
    if not fitting:
        counts = sorted({count for counts in machines.values() for count in counts})
        raise UserError(
            f"Vertex AI has no machine with {number} {kind}.",
            f"--accelerators takes {', '.join(map(str, counts))} for it.",
        )
    if machine and machine not in fitting:
        raise UserError(
            f"Vertex AI does not put {number} {kind} in a {machine}.",
            f"Leave out --machine, or take {some(fitting)}.",
        )
    return Gpus(kind, number, machine or fitting[0])
