"""Asks the TPU compiler's process for memory and FLOPs."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tpuexp.catalog.trainer import Precision
from tpuexp.errors import UserError

ANSWER = "answer.json"
# Told nothing of its machine, libtpu asks the cloud's metadata server.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",  # any will do: the topology decides what is compiled for
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}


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
    with tempfile.TemporaryDirectory() as folder:
        file, answer = Path(folder, "request.json"), Path(folder, ANSWER)
        file.write_text(json.dumps(asdict(request)))
        own = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "-1", "TPU_LOG_DIR": folder}
        own["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # no chip is opened, so checks may run side by side
        ended = subprocess.run(
            [sys.executable, "-P", "-m", "tpuexp.cloud.tpu_compiler", file],
            env=os.environ | OFFLINE | own,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if not answer.exists():
            raise UserError(
                f"The TPU compiler's process ended with status {ended.returncode}:",
                *(f"  {line[:200]}" for line in ended.stderr.strip().splitlines()[-3:]),
                "This machine may lack the memory for it. `tpuexp doctor` checks the versions.",
            )
        values = json.loads(answer.read_text())
    if "error" in values:
        raise UserError(*values["error"])
    return Estimate(**values)
