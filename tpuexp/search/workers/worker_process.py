"""The supervisor's handle on one worker process."""

import queue
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpuexp.core.processes import spawn
from tpuexp.search.workers.jobs import Job


class Died:
    """Put in the inbox when a worker's pipe closes."""


class WorkerProcess:
    def __init__(self, environment: Mapping[str, str], log: Path, inbox: "queue.SimpleQueue[Any]"):
        self.job: Job | None = None
        self.deadline: float | None = None
        self.timed_out = False
        self._log = log
        log.parent.mkdir(exist_ok=True)
        log.unlink(missing_ok=True)
        self._child = spawn("tpuexp.search.workers.worker", env=environment, log=log)
        self._process = self._child.process
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def send(self, message: object) -> None:
        self._child.send(message)

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def end_for_hanging(self) -> None:
        self.timed_out, self.deadline = True, None
        if hasattr(signal, "SIGUSR1"):
            self._process.send_signal(signal.SIGUSR1)  # it logs where it hangs
            time.sleep(0.2)
        self._process.kill()

    def cause_of_death(self) -> str:
        try:
            code = self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            return "its worker stopped answering"
        if self.timed_out:
            return "it ran past search.trial_timeout"
        if code >= 0:
            return f"its worker exited with code {code}"
        name = signal.Signals(-code).name
        return f"its worker was killed by {name}" + ", perhaps for memory" * (name == "SIGKILL")

    def log_tail(self) -> str:
        return self._child.log_tail()

    def close(self, *, keep_log: bool) -> None:
        self._child.close()
        if not keep_log:
            self._log.unlink(missing_ok=True)

    def _listen(self, inbox: "queue.SimpleQueue[Any]") -> None:
        try:
            for message in self._child.messages():
                inbox.put((self, message))
        finally:
            inbox.put((self, Died()))
