"""Runs a command as a whole process, with an empty cache, and measures it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_SECONDS_A_LOOK = 0.25


@dataclass(frozen=True)
class Measured:
    seconds: float
    output: str
    megabytes: list[tuple[int, float]]
    """Of all its processes together, at each look, beside how many trials had ended by then."""

    @property
    def peak_megabytes(self) -> float:
        return max(megabytes for _, megabytes in self.megabytes)

    @property
    def answer(self) -> Any:
        return json.loads(self.output.splitlines()[-1])


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tpuexp-benchmark-") as folder:
        yield Path(folder)


def python(
    folder: Path,
    *arguments: object,
    trials: Callable[[], int] | None = None,
    code: int = 0,
    executable: str = sys.executable,
) -> Measured:
    """With `trials`, which counts those that have ended, its memory is watched."""
    # tpuexp turns oneDNN on where TensorFlow leaves it off, so the peers get it too.
    own = {"TPUEXP_CACHE": f"{folder}/cache", "TF_ENABLE_ONEDNN_OPTS": "1"}
    command, megabytes = [executable, *map(str, arguments)], []
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | own, stdout=out, stderr=errors
        )
        while trials and process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
                megabytes.append((trials(), sum(p.memory_info().rss for p in family) / 1e6))
            time.sleep(_SECONDS_A_LOOK)
        process.wait()
        seconds = time.perf_counter() - began
        out.seek(0)
        errors.seek(0)
        if process.returncode != code:
            sys.exit(
                f"{' '.join(command)} exited with {process.returncode}:\n{errors.read()[-2000:]}"
            )
        return Measured(seconds, out.read(), megabytes)
