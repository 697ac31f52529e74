"""Keeps worker processes busy with jobs, and replaces any that dies or hangs."""

import os
import queue
import signal
import socket
import subprocess
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from tpuexp.core.errors import JobError, UserError
from tpuexp.core.events import Notice, Progress, emit, notify
from tpuexp.core.interrupts import Interrupted
from tpuexp.core.processes import spawn
from tpuexp.search.workers.jobs import EpochScored, Job, Outcome, Started

_TRIES = 2
_START_UP_SECONDS = 300  # on top of a trial's timeout, for loading TensorFlow
STOPPING = "Stopping. Running trials are saved; Ctrl-C again stops at once."
SAVING_SECONDS = 25  # a preempted VM on Google Cloud has 30
_POLL_SECONDS = 0.25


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


class Worker(Protocol):
    """A `WorkerProcess`, or one on each of several hosts."""

    job: Job | None
    deadline: float | None

    def send(self, message: object) -> None: ...

    def ask_to_stop(self) -> None: ...

    def end_for_hanging(self) -> None: ...

    def cause_of_death(self) -> str: ...

    def log_tail(self) -> str: ...

    def close(self, *, keep_log: bool) -> None: ...


StartWorker = Callable[[Mapping[str, str], Path, "queue.SimpleQueue[Any]"], Worker]


class TrialScheduler(Protocol):
    """Decides what there is to train, and hears how it went."""

    def next_job(self) -> Job | None: ...

    def is_waiting(self) -> bool:
        """Whether more jobs may come although none of ours runs."""

    def scored(self, job: Job, epoch: int, value: float) -> bool:
        """Returns whether to prune."""

    def ended(self, job: Job, outcome: Outcome) -> None: ...

    def refused(self, job: Job, error: UserError) -> None:
        """Raises the error again if it would stop every job."""

    def lost(self, job: Job, reason: str, evidence: str, *, is_final: bool) -> None: ...


def with_shared_cores(environments: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = str(max((cores or 1) // len(environments), 1))
    names = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")
    shared = {n: os.environ.get(n, threads) for n in names} if len(environments) > 1 else {}
    return [{**shared, **environment} for environment in environments]


class WorkerPool:
    def __init__(
        self,
        environments: Sequence[Mapping[str, str]],
        logs: Path,
        trial_timeout: float | None,
        start_worker: StartWorker = WorkerProcess,
    ) -> None:
        self._start_worker = start_worker
        self._environments = with_shared_cores(environments)
        self._logs = (logs / f"{socket.gethostname()}-{os.getpid()}-{n}.log" for n in count())
        self._trial_timeout = trial_timeout
        self._workers: dict[int, Worker] = {}
        self._inbox: queue.SimpleQueue[tuple[Worker, Any]] = queue.SimpleQueue()
        self._retries: deque[Job] = deque()
        self._deaths: Counter[Path] = Counter()
        self._open_tasks: dict[Worker, dict[str, Progress]] = {}

    def run(self, director: TrialScheduler, is_interrupted: Callable[[], bool]) -> None:
        try:
            while not is_interrupted():
                try:
                    self._hand_out(director)
                except Interrupted:
                    self._let_workers_save(director)
                    raise
                if not self._busy() and not director.is_waiting():
                    return
                self._hear(director, is_interrupted)
                for worker in self._busy():
                    if worker.deadline is not None and time.monotonic() > worker.deadline:
                        worker.end_for_hanging()
            self._let_workers_save(director)
        finally:
            for worker in list(self._workers.values()):
                self._dismiss(worker, keep_log=False)

    def _busy(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if worker.job]

    def _hand_out(self, director: TrialScheduler) -> None:
        # Workers that are warm come first.
        for slot in sorted(range(len(self._environments)), key=lambda s: s not in self._workers):
            if slot in self._workers and self._workers[slot].job:
                continue
            job = self._retries.popleft() if self._retries else self._next_job(director)
            if job is None:
                return
            if slot not in self._workers:
                environment = self._environments[slot]
                self._workers[slot] = self._start_worker(environment, next(self._logs), self._inbox)
            worker = self._workers[slot]
            worker.job = job
            worker.deadline = self._deadline(_START_UP_SECONDS)
            worker.send(job)

    def _next_job(self, director: TrialScheduler) -> Job | None:
        """Preparing a job's data keeps other workers waiting, which is not their hanging."""
        began = time.monotonic()
        job = director.next_job()
        for worker in self._busy():
            if worker.deadline is not None:
                worker.deadline += time.monotonic() - began
        return job

    def _hear(self, director: TrialScheduler, is_interrupted: Callable[[], bool]) -> None:
        """Deal with messages until a worker is free, or for a moment."""
        until = time.monotonic() + _POLL_SECONDS
        while (left := until - time.monotonic()) > 0:
            try:
                worker, message = self._inbox.get(timeout=left)
            except queue.Empty:
                return
            if worker not in self._workers.values():
                continue
            if isinstance(message, JobError):
                raise message
            if isinstance(message, Died):
                self._bury(worker, director, is_expected=is_interrupted())
                return
            self._handle(worker, message, director)
            if worker.job is None:
                return

    def _handle(self, worker: Worker, message: Any, director: TrialScheduler) -> None:
        job = worker.job
        assert job
        if isinstance(message, Started):
            worker.deadline = self._deadline()
        elif isinstance(message, EpochScored):
            should_prune = director.scored(job, message.epoch, message.value)
            if job.can_be_pruned:
                worker.send(should_prune)
        elif isinstance(message, Outcome):
            worker.job = None
            director.ended(job, message)
        elif isinstance(message, UserError):
            worker.job = None
            director.refused(job, message)
        elif isinstance(message, Progress):
            self._show(worker, job, message)
        elif isinstance(message, Notice) and message.is_for_all_trials:
            emit(message)

    def _show(self, worker: Worker, job: Job, progress: Progress) -> None:
        if progress.label == "Training":
            progress = replace(progress, label=job.label)
        elif len(self._environments) > 1:
            progress = replace(progress, label=f"{job.label}: {progress.label}")
        tasks = self._open_tasks.setdefault(worker, {})
        tasks[progress.label] = progress
        if progress.ended:
            del tasks[progress.label]
        emit(progress)

    def _bury(self, worker: Worker, director: TrialScheduler, *, is_expected: bool) -> None:
        job, reason, evidence = worker.job, worker.cause_of_death(), worker.log_tail()
        self._dismiss(worker, keep_log=not is_expected)
        if job is None or is_expected:
            return
        self._deaths[job.folder] += 1
        is_final = self._deaths[job.folder] >= _TRIES
        if not is_final:
            notify(f"{job.label}: {reason}. Trying it once more.", warning=True)
            self._retries.append(job)
        director.lost(job, reason, evidence, is_final=is_final)

    def _let_workers_save(self, director: TrialScheduler) -> None:
        notify(STOPPING)
        for worker in self._busy():
            worker.ask_to_stop()
        until = time.monotonic() + SAVING_SECONDS
        while self._busy() and time.monotonic() < until:
            self._hear(director, lambda: True)

    def _dismiss(self, worker: Worker, *, keep_log: bool) -> None:
        self._workers = {slot: w for slot, w in self._workers.items() if w is not worker}
        worker.close(keep_log=keep_log)
        for progress in self._open_tasks.pop(worker, {}).values():
            emit(replace(progress, ended=True))

    def _deadline(self, extra: float = 0) -> float | None:
        return self._trial_timeout and time.monotonic() + self._trial_timeout + extra
