"""Keeps worker processes busy with jobs, and replaces any that dies or hangs."""

import math
import os
import queue
import signal
import socket
import subprocess
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Protocol

from tpuexp.core.errors import JobError, UserError
from tpuexp.core.events import Notice, Progress, emit, notify
from tpuexp.core.interrupts import Interrupted
from tpuexp.core.processes import spawn
from tpuexp.search.workers.jobs import Died, EpochScored, Outcome, Started, TrainingJob

_ATTEMPTS = 2
_START_UP_SECONDS = 300  # on top of a trial's timeout, for loading TensorFlow
STOPPING_NOTICE = "Stopping. Running trials are saved; Ctrl-C again stops at once."
SAVE_SECONDS = 25  # a preempted VM on Google Cloud has 30
_POLL_SECONDS = 0.25

Inbox = queue.SimpleQueue[tuple[object, object]]
"""Pairs of a sender and its message."""


class Worker(Protocol):
    """What the pool needs of a worker: a `WorkerProcess`, or a `MultiHostWorker`."""

    job: TrainingJob | None = None
    deadline: float = math.inf
    has_started: bool = False
    """Whether it has opened its devices, and said which."""

    def send(self, message: object) -> None: ...

    def ask_to_stop(self) -> None: ...

    def kill_for_timeout(self) -> None: ...

    def close(self, *, keep_log: bool) -> None: ...


class Scheduler(Protocol):
    """What supplies a pool with jobs, and takes their outcomes."""

    def next_job(self) -> TrainingJob | None: ...

    def is_waiting(self) -> bool: ...

    def is_overdue(self, job: TrainingJob) -> bool: ...

    def on_epoch(self, job: TrainingJob, epoch: int, value: float) -> bool: ...

    def on_outcome(self, job: TrainingJob, outcome: Outcome) -> None: ...

    def on_user_error(self, job: TrainingJob, error: UserError) -> None: ...

    def give_up(self, job: TrainingJob, state: str, reason: str) -> None: ...


class WorkerProcess(Worker):
    """The handle on one worker process, whose messages are put in `inbox`. The last is `Died`."""

    def __init__(self, environment: Mapping[str, str], log: Path, inbox: Inbox):
        self._log, self._timed_out = log, False
        log.parent.mkdir(exist_ok=True)
        log.unlink(missing_ok=True)
        self._child = spawn("tpuexp.search.workers.worker", env=environment, log=log)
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


class WorkerPool:
    """Runs one worker for each environment, starting each when it is first needed."""

    # `run` sets these two.
    _scheduler: Scheduler
    _trial_timeout: float

    def __init__(
        self,
        environments: Sequence[Mapping[str, str]],
        logs: Path,
        start_worker: Callable[[Mapping[str, str], Path, Inbox], Worker],
    ) -> None:
        self._start_worker = start_worker
        self._environments = with_shared_cores(environments)
        self._logs = (logs / f"{socket.gethostname()}-{os.getpid()}-{n}.log" for n in count())
        self._workers: dict[int, Worker] = {}
        self._inbox = Inbox()
        self._retries: deque[TrainingJob] = deque()
        self._deaths: Counter[Path] = Counter()
        self._open_tasks: dict[Worker, dict[str, Progress]] = {}

    def run(
        self, scheduler: Scheduler, is_interrupted: Callable[[], bool], timeout: float | None = None
    ) -> None:
        """Do the scheduler's jobs until none is left, or until a signal comes."""
        self._scheduler, self._trial_timeout = scheduler, timeout or math.inf
        while not is_interrupted():
            try:
                self._assign_jobs()
            except Interrupted:
                self._let_workers_save()
                raise
            if not self._busy_workers() and not scheduler.is_waiting():
                return
            self._receive(is_interrupted)
            for worker in self._busy_workers():
                if (job := worker.job) and scheduler.is_overdue(job):
                    self._close_worker(worker, keep_log=False)
                    scheduler.give_up(job, "pruned", "stopped within a fold")
                elif time.monotonic() > worker.deadline:
                    worker.deadline = math.inf
                    worker.kill_for_timeout()
        self._let_workers_save()

    def close(self) -> None:
        """End the workers. Another `run` would start new ones."""
        self._retries.clear()
        for worker in list(self._workers.values()):
            self._close_worker(worker, keep_log=False)

    def _busy_workers(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if worker.job]

    def _assign_jobs(self) -> None:
        # Prefer running workers, which have a compiled model already.
        for slot in sorted(range(len(self._environments)), key=lambda s: s not in self._workers):
            if slot in self._workers and self._workers[slot].job:
                continue
            job = self._retries.popleft() if self._retries else self._next_job()
            if job is None:
                return
            if slot not in self._workers:
                environment = self._environments[slot]
                self._workers[slot] = self._start_worker(environment, next(self._logs), self._inbox)
            worker = self._workers[slot]
            worker.job = job
            worker.deadline = time.monotonic() + self._trial_timeout + _START_UP_SECONDS
            worker.send(job)

    def _next_job(self) -> TrainingJob | None:
        """Get a job, without counting the time that this takes against running trials."""
        began = time.monotonic()
        job = self._scheduler.next_job()
        for worker in self._busy_workers():
            worker.deadline += time.monotonic() - began
        return job

    def _receive(self, is_interrupted: Callable[[], bool]) -> None:
        """Handle messages until a worker is free, or for `_POLL_SECONDS`."""
        until = time.monotonic() + _POLL_SECONDS
        while (left := until - time.monotonic()) > 0:
            try:
                sender, message = self._inbox.get(timeout=left)
            except queue.Empty:
                return
            worker = next((w for w in self._workers.values() if w is sender), None)
            if worker is None:  # it has been replaced
                continue
            if isinstance(message, JobError):
                raise message
            if isinstance(message, Died):
                is_expected = is_interrupted()
                self._close_worker(worker, keep_log=not is_expected)
                if worker.job and not is_expected:
                    self._retry_or_fail(worker.job, message)
                return
            self._handle(worker, message)
            if worker.job is None:
                return

    def _handle(self, worker: Worker, message: object) -> None:
        job = worker.job
        assert job
        if isinstance(message, Started):
            worker.has_started = True
            worker.deadline = time.monotonic() + self._trial_timeout
        elif isinstance(message, EpochScored):
            should_prune = self._scheduler.on_epoch(job, message.epoch, message.value)
            if job.can_be_pruned:
                worker.send(should_prune)
        elif isinstance(message, Outcome):
            worker.job = None
            self._scheduler.on_outcome(job, message)
        elif isinstance(message, UserError):
            worker.job = None
            self._scheduler.on_user_error(job, message)
        elif isinstance(message, Progress):
            self._show_progress(worker, job, message)
        elif isinstance(message, Notice):
            is_left_to_log = job.is_quiet and worker.has_started and not message.warning
            if message.is_for_all_trials and not is_left_to_log:
                emit(message)

    def _show_progress(self, worker: Worker, job: TrainingJob, progress: Progress) -> None:
        if progress.label == "Training":
            progress = replace(progress, label=job.label)
        elif len(self._environments) > 1:
            progress = replace(progress, label=f"{job.label}: {progress.label}")
        tasks = self._open_tasks.setdefault(worker, {})
        tasks[progress.label] = progress
        if progress.ended:
            del tasks[progress.label]
        emit(progress)

    def _retry_or_fail(self, job: TrainingJob, death: Died) -> None:
        if not job.candidates:
            death.log_to(job.folder)
        self._deaths[job.folder] += 1
        if self._deaths[job.folder] < _ATTEMPTS:
            notify(f"{job.label}: {death.cause}. Trying it once more.", warning=True)
            self._retries.append(job)
        else:
            self._scheduler.give_up(job, "failed", death.cause)

    def _let_workers_save(self) -> None:
        notify(STOPPING_NOTICE)
        for worker in self._busy_workers():
            worker.ask_to_stop()
        until = time.monotonic() + SAVE_SECONDS
        while self._busy_workers() and time.monotonic() < until:
            self._receive(is_interrupted=lambda: True)

    def _close_worker(self, worker: Worker, *, keep_log: bool) -> None:
        self._workers = {slot: w for slot, w in self._workers.items() if w is not worker}
        worker.close(keep_log=keep_log)
        for progress in self._open_tasks.pop(worker, {}).values():
            emit(replace(progress, ended=True))
