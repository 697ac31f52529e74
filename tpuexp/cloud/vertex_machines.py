"""Chooses a Vertex AI machine, following Vertex's table of compute resources for training."""

from typing import NamedTuple

from tpuexp.cloud.submission import Submission
from tpuexp.core.errors import ConfigError, UserError, some
from tpuexp.typing import JsonObject

Counts = dict[str, tuple[int, ...]]
"""The numbers of GPUs that each machine type can have."""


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
# The machines that always come with one kind of GPU.
_BUILT_IN = {
    machine: kind
    for kind, machines in _MACHINES.items()
    for machine in machines
    if not machine.startswith("n1-")
}


def choose_gpus(accelerator: str | None, number: int | None, machine: str | None) -> Gpus | None:
    """Complete the GPU flags that are missing from those that are given."""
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


TPUS: dict[str, JsonObject] = {
    "v2-8": {"machineType": "cloud-tpu", "acceleratorType": "TPU_V2", "acceleratorCount": 8},
    "v3-8": {"machineType": "cloud-tpu", "acceleratorType": "TPU_V3", "acceleratorCount": 8},
    "v5e-1": {"machineType": "ct5lp-hightpu-1t", "tpuTopology": "1x1"},
    "v5e-4": {"machineType": "ct5lp-hightpu-4t", "tpuTopology": "2x2"},
    "v5e-8": {"machineType": "ct5lp-hightpu-8t", "tpuTopology": "2x4"},
    "v6e-1": {"machineType": "ct6e-standard-1t", "tpuTopology": "1x1"},
    "v6e-4": {"machineType": "ct6e-standard-4t", "tpuTopology": "2x2"},
    "v6e-8": {"machineType": "ct6e-standard-8t", "tpuTopology": "2x4"},
    "tpu7x-8": {"machineType": "tpu7x-standard-4t", "tpuTopology": "2x2x1"},
}
DEFAULT_MACHINE = "n1-standard-8"


def machine_spec(
    job: Submission, machine: str | None, tpu: str | None, gpus: Gpus | None, *, is_tuning: bool
) -> JsonObject:
    """Return the workers' `MachineSpec`, and refuse one that the trainer would not use."""
    trainer = job.trainer
    workers = max((plan.search.workers for plan in job.plans), default=1)
    if tpu:
        if machine or gpus:
            raise UserError("--tpu decides the machine. Leave out --machine and --accelerator.")
        if trainer not in ("auto", "tpu", "jax"):
            raise UserError(f"trainer={trainer} would leave the TPU idle. Use auto, tpu or jax.")
        if workers > 1:
            raise UserError("Only one process can open a TPU. Set search.workers=1.")
        if tpu not in TPUS:
            raise ConfigError.unknown("TPU of one machine", tpu, TPUS)
        return TPUS[tpu]
    machine = machine or DEFAULT_MACHINE
    if trainer == "tpu" or "tpu" in machine.lower() or machine.startswith("ct"):
        raise UserError("Name the TPU with --tpu, as in --tpu v5e-8.")
    if not gpus:
        if trainer == "gpu":
            raise UserError("trainer=gpu needs a GPU, as in --accelerator NVIDIA_TESLA_T4.")
        return {"machineType": machine}
    if trainer == "cpu":
        raise UserError("trainer=cpu would leave the accelerator idle.")
    kind, count, machine = gpus
    if count > 1 and trainer in ("auto", "gpu") and (is_tuning or workers == 1):
        raise UserError(f"trainer={trainer} uses one of the {count} GPUs. Add trainer=mirrored.")
    return {"machineType": machine, "acceleratorType": kind, "acceleratorCount": count}


def server_spec(worker: JsonObject) -> JsonObject:
    """Return a parameter server's `MachineSpec`: the worker's machine, if it comes without GPUs."""
    machine = worker["machineType"]
    return {"machineType": DEFAULT_MACHINE if machine in _BUILT_IN else machine}
