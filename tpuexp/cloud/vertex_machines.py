"""Vertex AI's names for the machine that a job asks for."""

from typing import Any

from tpuexp.cloud.job import Job
from tpuexp.cloud.vertex_gpus import Gpus, comes_with_gpus
from tpuexp.core.errors import ConfigError, UserError

_TOPOLOGIES = {1: "1x1", 4: "2x2", 8: "2x4"}
TPUS: dict[str, dict[str, Any]] = {
    **{
        f"v{n}-8": {"machineType": "cloud-tpu", "acceleratorType": f"TPU_V{n}"}
        | {"acceleratorCount": 8}
        for n in (2, 3)
    },
    **{
        f"{name}-{chips}": {"machineType": f"{family}-{chips}t", "tpuTopology": topology}
        for name, family in (("v5e", "ct5lp-hightpu"), ("v6e", "ct6e-standard"))
        for chips, topology in _TOPOLOGIES.items()
    },
    "tpu7x-8": {"machineType": "tpu7x-standard-4t", "tpuTopology": "2x2x1"},
}
DEFAULT_MACHINE = "n1-standard-8"


def machine_spec(
    job: Job,
    machine: str | None,
    tpu: str | None,
    gpus: Gpus | None,
    *,
    is_tuning: bool,
) -> dict[str, Any]:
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


def server_spec(worker: dict[str, Any]) -> dict[str, Any]:
    """A parameter server has no GPU, and some machines cannot be had without."""
    machine = worker["machineType"]
    return {"machineType": DEFAULT_MACHINE if comes_with_gpus(machine) else machine}
