"""Asks the TPU compiler's process for memory and FLOPs."""

from dataclasses import dataclass
from typing import Any

from tpuexp.catalog.trainer import Precision
from tpuexp.preflight.offline import run_offline


@dataclass(frozen=True)
class Request:
    config: dict[str, Any]
    stage: int
    tpu: str
    replicas: int
    precision: Precision
    has_libtpu: bool
    """Without it the steps are only lowered."""


@dataclass(frozen=True)
class Estimate:
    steps: list[str]
    gib: float | None  # of one replica
    flops: float | None  # of a train step, on all replicas
    too_large: str | None = None  # the step that does not fit
    fitting_batch: int | None = None
    fitting_gib: float | None = None


def estimate(request: Request) -> Estimate:
    name = "The TPU compiler's process"
    result: Estimate = run_offline("tpuexp.preflight.tpu_compiler", request, name)
    return result
