"""Keeps worker processes busy with jobs, and replaces any that dies or hangs."""

import math
import os
import queue
import socket
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Protocol

from tpuexp.core.errors import JobError, UserError
from tpuexp.core.events import Notice, Progress, emit, notify
from tpuexp.core.interrupts import Interrupted
from tpuexp.search.workers.jobs import (
    Died,
    EpochScored,
    FromMember,
    HasRoom,
    Outcome,
    Started,
    TrainingJob,
)
from tpuexp.search.workers.process import Inbox, Worker, with_shared_cores

_ATTEMPTS = 2
_START_UP_SECONDS = 300  # on top of a trial's timeout, for loading TensorFlow
STOPPING_NOTICE = "Stopping. Running trials are saved; Ctrl-C again stops at once."
SAVE_SECONDS = 25  # a preempted VM on Google Cloud has 30
_POLL_SECONDS = 0.25


class Scheduler(Protocol):
    """What supplies a pool with jobs, and takes their outcomes."""

    def next_job(self) -> TrainingJob | None: ...

    def is_waiting(self) -> bool: ...

    def is_overdue(self, job: TrainingJob) -> bool: ...

    def on_epoch(self, job: TrainingJob, epoch: int, value: float) -> bool: ...

    def on_outcome(self, job: TrainingJob, outcome: Outcome) -> None: ...

    def on_user_error(self, job: TrainingJob, error: UserError) -> None: ...

    def give_up(self, job: TrainingJob, state: str, reason: str) -> None: ...


class WorkerPool:
    """Runs one worker for each environment, starting each when it is first needed."""

    # `run` sets these three.
    _is_interrupted: Callable[[], bool]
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
        self._jobs: defaultdict[Worker, dict[Path, TrainingJob]] = defaultdict(dict)
        """Each worker's unfinished jobs, by their folders. With a pack it has several."""
        self._largest_pack = math.inf
        self._inbox = Inbox()
        self._retries: deque[TrainingJob] = deque()
        self._deaths: Counter[Path] = Counter()
        self._open_tasks: dict[Worker, dict[str, Progress]] = {}

    def run(
        self, scheduler: Scheduler, is_interrupted: Callable[[], bool], timeout: float | None = None
    ) -> None:
        """Do the scheduler's jobs until none is left, or until a signal comes."""
        self._scheduler, self._trial_timeout = scheduler, timeout or math.inf
        self._is_interrupted = is_interrupted
        while not is_interrupted():
            try:
                self._assign_jobs()
                if not self._busy_workers() and not scheduler.is_waiting():
                    return
                self._receive()
            except Interrupted:
                self._let_workers_save()
                raise
            for worker in self._busy_workers():
                job, *others = self._jobs[worker].values()
                if not others and scheduler.is_overdue(job):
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
        return [worker for worker in self._workers.values() if self._jobs[worker]]

    def _assign_jobs(self) -> None:
        # Prefer running workers, which have a compiled model already.
        for slot in sorted(range(len(self._environments)), key=lambda s: s not in self._workers):
            if slot in self._workers and self._jobs[self._workers[slot]]:
                continue
            if (job := self._next_job()) is None:
                return
            if slot not in self._workers:
                environment = self._environments[slot]
                self._workers[slot] = self._start_worker(environment, next(self._logs), self._inbox)
            worker = self._workers[slot]
            worker.deadline = time.monotonic() + self._trial_timeout + _START_UP_SECONDS
            self._send(worker, job)

    def _fill_pack(self, worker: Worker, places: int) -> None:
        try:
            while places and not self._is_interrupted() and (job := self._next_job()):
                self._send(worker, job)
                places -= 1
        finally:
            worker.send(None)

    def _send(self, worker: Worker, job: TrainingJob) -> None:
        if job.pack and job.pack.size > self._largest_pack:
            job = replace(job, pack=job.pack.limited(int(self._largest_pack)))
        self._jobs[worker][job.folder] = job
        worker.send(job)

    def _next_job(self) -> TrainingJob | None:
        """Get a job, without counting the time that this takes against running trials."""
        if self._retries:
            return self._retries.popleft()
        began = time.monotonic()
        job = self._scheduler.next_job()
        for worker in self._busy_workers():
            worker.deadline += time.monotonic() - began
        return job

    def _receive(self) -> None:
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
                is_expected, jobs = self._is_interrupted(), list(self._jobs[worker].values())
                self._close_worker(worker, keep_log=not is_expected)
                if len(jobs) > 1 and not is_expected:
                    self._retry_pack(jobs, message)
                elif jobs and not is_expected:
                    self._retry_or_fail(jobs[0], message)
                return
            self._handle(worker, message)
            if not self._jobs[worker]:
                return

    def _handle(self, worker: Worker, message: object) -> None:
        if isinstance(message, Progress):  # a pack's bar ends after all of its jobs have
            self._show_progress(worker, message)
            return
        jobs = self._jobs[worker]
        job = next(iter(jobs.values()))
        if isinstance(message, FromMember):
            job, message = jobs[message.folder], message.message
        if isinstance(message, HasRoom):
            self._fill_pack(worker, message.places)
        elif isinstance(message, Started):
            worker.has_started = True
            worker.deadline = time.monotonic() + self._trial_timeout
        elif isinstance(message, EpochScored):
            should_prune = self._scheduler.on_epoch(job, message.epoch, message.value)
            if job.can_be_pruned:
                worker.send(should_prune)
        elif isinstance(message, Outcome):
            del jobs[job.folder]
            self._scheduler.on_outcome(job, message)
        elif isinstance(message, UserError):
            del jobs[job.folder]
            self._scheduler.on_user_error(job, message)
        elif isinstance(message, Notice):
            is_left_to_log = job.is_quiet and worker.has_started and not message.warning
            if message.is_for_all_trials and not is_left_to_log:
                emit(message)

    def _show_progress(self, worker: Worker, progress: Progress) -> None:
        """A bar is named after the worker's first job, and keeps that name until it ends."""
        tasks, label = self._open_tasks.setdefault(worker, {}), progress.label
        job = next(iter(self._jobs[worker].values()), None)
        if label in tasks:
            progress = replace(progress, label=tasks[label].label)
        elif job and label == "Training":
            progress = replace(progress, label=job.label)
        elif job and len(self._environments) > 1:
            progress = replace(progress, label=f"{job.label}: {label}")
        tasks[label] = progress
        if progress.ended:
            del tasks[label]
        emit(progress)

    def _retry_pack(self, jobs: Sequence[TrainingJob], death: Died) -> None:
        """No member is to blame yet. Halving finds one that is, and mends a lack of memory."""
        self._largest_pack = size = len(jobs) // 2
        how = f"in packs of {size}" if size > 1 else "one at a time"
        notify(f"A pack of {len(jobs)}: {death.cause}. Going on {how}.", warning=True)
        for job in jobs:
            death.log_to(job.folder)
        self._retries.extend(jobs)

    def _retry_or_fail(self, job: TrainingJob, death: Died) -> None:
        if not job.candidates:
            death.log_to(job.folder)
        self._deaths[job.folder] += 1
        if self._deaths[job.folder] < _ATTEMPTS:
            notify(f"{job.label}: {death.cause}. Trying it once more.", warning=True)
            self._retries.append(replace(job, pack=None))
        else:
            self._scheduler.give_up(job, "failed", death.cause)

    def _let_workers_save(self) -> None:
        notify(STOPPING_NOTICE)
        self._is_interrupted = lambda: True
        for worker in self._busy_workers():
            worker.ask_to_stop()
        until = time.monotonic() + SAVE_SECONDS
        while self._busy_workers() and time.monotonic() < until:
            self._receive()

    def _close_worker(self, worker: Worker, *, keep_log: bool) -> None:
        self._workers = {slot: w for slot, w in self._workers.items() if w is not worker}
        self._jobs.pop(worker, None)
        worker.close(keep_log=keep_log)
        for progress in self._open_tasks.pop(worker, {}).values():
            emit(replace(progress, ended=True))
