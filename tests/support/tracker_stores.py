"""A real MLflow server on loopback, and a reader of what W&B writes offline."""

import json
import os
import signal
import struct
import subprocess
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from commands import wait_until
from samples import free_port


class MlflowServer:
    """It keeps its port and its data from one start to the next."""

    def __init__(self, program, folder):
        self._program, self.folder, self.port = program, folder, free_port()
        self.url, self._process = f"http://127.0.0.1:{self.port}", None

    def start(self):
        if self._process:
            return
        variables = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        inherited = {name: v for name, v in os.environ.items() if not name.startswith("MLFLOW_")}
        self._process = subprocess.Popen(
            [self._program, "server", "--host=127.0.0.1", f"--port={self.port}", "--workers=1"],
            cwd=self.folder,
            env=inherited | variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        wait_until(self._is_up, self._process)

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def kill(self):
        if self._process:
            self.signal(signal.SIGKILL)
            self._process.wait()
            self._process = None

    def _is_up(self):
        with suppress(OSError), urllib.request.urlopen(f"{self.url}/health"):
            return True
        return False


@dataclass
class OfflineRun:
    """What all the offline folders of one run id hold, in order."""

    name: str = ""
    group: str = ""
    tags: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    models: list = field(default_factory=list)
    exit_codes: list = field(default_factory=list)


def offline_runs(folder="wandb"):
    """Return the runs by name."""
    runs = {}
    for file in sorted(Path(folder).glob("offline-run-*/*.wandb"), key=os.path.getmtime):
        run = runs.setdefault(file.name, OfflineRun())
        for record in _records(file):
            kind = record.WhichOneof("record_type")
            if kind == "run":
                run.name, run.group = record.run.display_name, record.run.run_group
                run.tags = list(record.run.tags)
                run.config |= _values(record.run.config.update)
            elif kind == "history":
                run.history.append(_values(record.history.item))
            elif kind == "summary":
                run.summary |= _values(record.summary.update)
            elif kind == "artifact":
                run.models.append(sorted(file.path for file in record.artifact.manifest.contents))
            elif kind == "exit":
                run.exit_codes.append(record.exit.exit_code)
    by_name = {run.name: run for run in runs.values()}
    assert len(by_name) == len(runs)
    return by_name


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(file):
    """The file is a LevelDB log after a header: records in pieces, within blocks of 32 kB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, header, block = file.read_bytes(), struct.Struct("<IHB"), 1 << 15
    position, pieces = header.size, b""
    while position + header.size <= len(content):
        if (left := -position % block) and left < header.size:
            position += left
            continue
        _, size, kind = header.unpack_from(content, position)
        position += header.size + size
        pieces += content[position - size : position]
        if kind in (1, 4):  # a whole record, or the last piece
            yield Record.FromString(pieces)
            pieces = b""
