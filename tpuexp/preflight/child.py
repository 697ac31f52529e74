"""Puts a request to a new process, since TensorFlow and libtpu set up only once, and can abort."""

import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tpuexp.core import interrupts
from tpuexp.core.errors import UserError

_ANSWER = "answer.json"
# Told nothing of its machine, libtpu asks the cloud's metadata server.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",  # any will do: the topology decides what is compiled for
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}


def ask(module: str, request: Any, title: str) -> dict[str, Any]:
    """`request` is a dataclass, and the module's main calls `answer`."""
    with tempfile.TemporaryDirectory() as folder:
        file, answered = Path(folder, "request.json"), Path(folder, _ANSWER)
        file.write_text(json.dumps(asdict(request)))
        own = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "-1", "TPU_LOG_DIR": folder}
        own["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # no chip is opened, so checks may run side by side
        ended = subprocess.run(
            [sys.executable, "-P", "-m", module, file],
            env=os.environ | OFFLINE | own | {"TPU_NAME": "local"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if not answered.exists():
            raise UserError(
                f"{title} ended with status {ended.returncode}:",
                *(f"  {line[:200]}" for line in ended.stderr.strip().splitlines()[-3:]),
                "This machine may lack the memory for it. `tpuexp doctor` checks the versions.",
            )
        values: dict[str, Any] = json.loads(answered.read_text())
    if "error" in values:
        error = UserError(*values["error"])
        error.add_note(values["traceback"])  # for HYDRA_FULL_ERROR=1
        raise error
    return values


def answer(work: Callable[[dict[str, Any], Path], Any]) -> None:
    """`work` gets the request and a scratch folder, and returns a dataclass."""
    interrupts.die_with_parent()
    file = Path(sys.argv[1])
    try:
        values = asdict(work(json.loads(file.read_text()), file.parent))
    except UserError as error:
        values = {"error": str(error).splitlines(), "traceback": traceback.format_exc()}
    file.with_name(_ANSWER).write_text(json.dumps(values))
