"""Trains a single run on several hosts, from host 0's side."""

import math
import queue
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tpuexp.catalog.feature import Direction
from tpuexp.config.experiment import Experiment
from tpuexp.core import interrupts
from tpuexp.core.errors import JobError, UserError
from tpuexp.core.events import Event, emit
from tpuexp.data.shards import Prepared
from tpuexp.runs.result import RunResult
from tpuexp.runs.run_folder import RunFolder
from tpuexp.search.hosts.leader import Leader, MultiHostWorker
from tpuexp.search.hosts.link import RESUME_ADVICE
from tpuexp.search.workers.jobs import Died, Outcome, TrainingJob
from tpuexp.search.workers.pool import SAVE_SECONDS, Inbox


def train_on_hosts(
    leader: Leader,
    experiment: Experiment,
    prepared: Prepared,
    goal: tuple[str, Direction],
    folder: RunFolder,
    notices: list[str],
) -> RunResult:
    job = TrainingJob(
        label="The run",
        config=experiment.to_config(),
        data_key=prepared.key,
        data_digest=prepared.digest,
        feature_settings=prepared.features.network_settings(),
        goal=goal,
        folder=folder.path,
        earlier_notices=notices,
    )
    (environment,) = experiment.trainer.worker_environments(1)
    inbox = Inbox()
    with tempfile.TemporaryDirectory(prefix="tpuexp-") as scratch:
        workers = MultiHostWorker(leader, "", environment, Path(scratch, "worker.log"), inbox)
        try:
            with interrupts.deferred() as is_interrupted:
                workers.send(job)
                ending = _relay_events(workers, inbox, is_interrupted)
        finally:
            workers.close(keep_log=False)
    if isinstance(ending, Outcome):
        return ending.result
    if not folder.is_started:
        last_lines = (f"  {line[:200]}" for line in ending.log_tail.splitlines()[-5:])
        raise JobError(f"The run did not start: {ending.cause}.", *last_lines)
    ending.log_to(folder.path)
    more = f"There is more in {folder.log_file}."
    raise JobError(f"The run was cut off: {ending.cause}.", more, RESUME_ADVICE)


def _relay_events(
    workers: MultiHostWorker, inbox: Inbox, is_interrupted: Callable[[], bool]
) -> Outcome | Died:
    """Show the worker's events as this process's own, until it has an outcome or dies."""
    deadline = math.inf
    while time.monotonic() < deadline:
        if is_interrupted() and deadline == math.inf:
            workers.ask_to_stop()
            deadline = time.monotonic() + SAVE_SECONDS
        try:
            _, message = inbox.get(timeout=0.1)
        except queue.Empty:
            continue
        if isinstance(message, Outcome | Died):
            return message
        if isinstance(message, UserError | JobError):
            raise message
        if isinstance(message, Event):
            emit(message)
    return Died("its worker did not stop when it was asked to")
