"""Runs a TPU check in a new process, since TensorFlow and libtpu set up once and can abort."""

import tempfile
from pathlib import Path
from typing import Any

from tpuexp.core.processes import spawn

# Without these, libtpu asks the cloud's metadata server about its machine.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",  # any will do: the topology decides what is compiled for
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}


def run_offline(module: str, request: object, name: str) -> Any:
    """Return the result of `main((request, scratch_folder))` of `module`, run with no devices."""
    with tempfile.TemporaryDirectory() as folder:
        env = OFFLINE | {
            "JAX_PLATFORMS": "cpu",
            "CUDA_VISIBLE_DEVICES": "-1",
            "TPU_NAME": "local",
            "TPU_LOG_DIR": folder,
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # no chip is opened, so checks may run side by side
        }
        advice = "This machine may lack the memory for it. `tpuexp doctor` checks the versions."
        with spawn(module, (request, Path(folder)), env) as child:
            return child.result(name, advice)
