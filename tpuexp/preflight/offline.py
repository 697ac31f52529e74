"""Runs a TPU check in a new process, since TensorFlow and libtpu set up once and can abort.

The requests and results are defined here, so that the parent can use them without TensorFlow.
"""

import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from tpuexp.catalog.trainer import Precision
from tpuexp.core.events import Notice
from tpuexp.core.processes import spawn
from tpuexp.preflight.tpu_types import TpuType
from tpuexp.training.runtime import load_tensorflow
from tpuexp.typing import JsonObject

# Without these, libtpu asks the cloud's metadata server about its machine.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",  # any will do: the topology decides what is compiled for
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}


@dataclass(frozen=True)
class CheckRequest:
    config: JsonObject
    tpu: TpuType
    replicas: int
    precision: Precision
    has_libtpu: bool
    """Without it, JAX's steps are only lowered."""
    stage: int = 0
    """The stage to compile on JAX. A rehearsal runs them all."""


@dataclass(frozen=True)
class PackRoom:
    members: int
    """How many fit on one replica."""
    why_none: str = ""


@dataclass(frozen=True)
class Estimate:
    gib: float | None  # per replica
    steps: tuple[str, ...] = ()
    flops: float | None = None  # of a train step, on all replicas
    too_large: str | None = None  # the step that does not fit
    fitting_batch: int | None = None
    fitting_gib: float | None = None
    pack: PackRoom | None = None


@dataclass(frozen=True)
class RehearsalResult:
    cores: int
    steps: list[str]
    has_tpu_kernels: bool
    """If False, ops were checked against XLA's CPU kernels instead."""
    is_lowered: bool
    notices: list[Notice]
    """Those from building the model."""
    pack: PackRoom | None


def run_offline(module: str, request: CheckRequest, *, backend: str, name: str) -> Any:
    """Return the result of `check(request, scratch_folder)` of `module`, run with no devices."""
    with tempfile.TemporaryDirectory() as folder:
        env = OFFLINE | {
            "JAX_PLATFORMS": "cpu",
            "CUDA_VISIBLE_DEVICES": "-1",
            "TPU_NAME": "local",
            "TPU_LOG_DIR": folder,
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # no chip is opened, so checks may run side by side
            "KERAS_BACKEND": backend,
        }
        advice = "This machine may lack the memory for it. `tpuexp doctor` checks the versions."
        with spawn(__name__, (module, backend, request, Path(folder)), env) as child:
            return child.result(name, advice)


def main(arguments: tuple[str, str, CheckRequest, Path]) -> object:
    module, backend, request, scratch = arguments
    load_tensorflow({"KERAS_BACKEND": backend})  # before the module imports Keras
    return import_module(module).check(request, scratch)
