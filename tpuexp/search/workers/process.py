"""The parent's handle on a worker, and on the process that usually is one."""

import math
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from tpuexp.core.processes import spawn
from tpuexp.search.workers.early import WORKER_MODULE, EarlyWorker
from tpuexp.search.workers.jobs import Died

Inbox = queue.SimpleQueue[tuple[object, object]]
"""Pairs of a sender and its message."""


class Worker(Protocol):
    """What the pool needs of a worker: a `WorkerProcess`, or a `MultiHostWorker`."""

    deadline: float = math.inf
    has_started: bool = False
    """Whether it has opened its devices, and said which."""

    def send(self, message: object) -> None: ...

    def ask_to_stop(self) -> None: ...

    def kill_for_timeout(self) -> None: ...

    def close(self, *, keep_log: bool) -> None: ...


class WorkerProcess(Worker):
    """The handle on one worker process, whose messages are put in `inbox`. The last is `Died`."""

    def __init__(
        self,
        environment: Mapping[str, str],
        log: Path,
        inbox: Inbox,
        early: EarlyWorker | None = None,
    ) -> None:
        self._log, self._timed_out = log, False
        log.parent.mkdir(exist_ok=True)
        log.unlink(missing_ok=True)
        started = early.take(environment) if early else None
        self._child = started or spawn(WORKER_MODULE, env=environment, log=log)
        self.process = self._child.process
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()

    def send(self, message: object) -> None:
        self._child.send(message)

    def ask_to_stop(self) -> None:
        self.process.terminate()

    def kill_for_timeout(self) -> None:
        self._timed_out = True
        if hasattr(signal, "SIGUSR1"):
            self.process.send_signal(signal.SIGUSR1)  # the worker then logs its stack
            time.sleep(0.2)
        self.process.kill()

    def close(self, *, keep_log: bool) -> None:
        if keep_log and not self._log.exists():  # as for an early worker
            with suppress(OSError):
                self._log.write_text(self._child.log_tail(), encoding="utf-8")
        self._child.close()
        if not keep_log:
            self._log.unlink(missing_ok=True)

    def death(self) -> Died:
        """Wait for the process to end, and describe how it did."""
        cause, log_tail = self._cause_of_death(), ""
        with suppress(ValueError):  # `close` has killed the process and closed its log
            log_tail = self._child.log_tail()
        return Died(cause, log_tail)

    def _cause_of_death(self) -> str:
        try:
            code = self.process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            return "its worker stopped answering"
        if self._timed_out:
            return "it ran past search.trial_timeout"
        if code >= 0:
            return f"its worker exited with code {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = ", perhaps for memory" if name == "SIGKILL" else ""
        return f"its worker was killed by {name}{hint}"

    def _listen(self, inbox: Inbox) -> None:
        try:
            for message in self._child.messages():
                inbox.put((self, message))
        finally:
            inbox.put((self, self.death()))


def with_shared_cores(environments: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Add thread limits that divide this machine's cores among several workers."""
    if len(environments) == 1:
        return [dict(environments[0])]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = str(max((cores or 1) // len(environments), 1))
    names = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")
    limits = {name: os.environ.get(name, threads) for name in names}
    return [{**limits, **environment} for environment in environments]
