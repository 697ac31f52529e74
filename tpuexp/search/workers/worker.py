"""A worker process, which trains job after job and keeps its compiled model between them."""

import faulthandler
import os
import queue
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from tpuexp.config.experiment import Experiment
from tpuexp.core import events, interrupts
from tpuexp.core.context import current_context
from tpuexp.core.errors import UserError, first_line
from tpuexp.core.processes import parent, result_of
from tpuexp.core.timing import Timer
from tpuexp.runs.run_folder import RunFolder
from tpuexp.search.workers.jobs import Outcome, Started, TrainingJob
from tpuexp.training import runtime
from tpuexp.typing import JsonObject

if TYPE_CHECKING:
    from tpuexp.search.workers.packed import PackTrainer
    from tpuexp.training.session import Session


class JobRunner:
    """Trains the jobs that the parent sends, and replies to each with its outcome."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[TrainingJob | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._opened: tuple[Session, PackTrainer] | None = None
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def serve(self, config: JsonObject | None = None) -> None:
        """With a `config`, load the libraries that it needs before the first job comes."""
        with events.listening(parent().send):
            if config:
                with suppress(UserError):  # the first job will meet it again, and report it
                    runtime.load_tensorflow(Experiment.from_config(config).trainer.environment())
            while True:
                began = time.perf_counter()
                job = self._jobs.get() if self._opened else parent().receive()
                if self._opened:
                    current_context().timer = Timer()
                else:  # the first job's time includes this process's start-up
                    current_context().timer.skip(time.perf_counter() - began)
                assert job
                if (result := result_of(partial(self._do, job))) is not None:
                    parent().send(result)

    def _do(self, job: TrainingJob) -> Outcome | None:
        """Return None if the job was one of a pack, whose members have sent their outcomes."""
        session, packs = self._opened = self._opened or self._open_session(job)
        from tpuexp.search.workers.trial import train_job

        parent().send(Started())
        if job.candidates:
            return _make_ensemble(session, job)
        job, pack = packs.open(job)
        if pack is None:
            return train_job(session, job, parent().send, self._answers.get, {})
        packs.train(job, pack)
        return None

    def _open_session(self, job: TrainingJob) -> tuple["Session", "PackTrainer"]:
        hardware = runtime.connect(Experiment.from_config(job.config).trainer, job.hosts)
        from tpuexp.search.workers.packed import PackTrainer
        from tpuexp.training.session import Session

        session = Session(hardware)
        # Not before the libraries are loaded: on Windows, loading NumPy hangs for as long as
        # another thread waits on stdin.
        self._listener.start()
        return session, PackTrainer(session, parent().send, self._jobs.get, self._answers.get)

    def _listen(self) -> None:
        """Read from the parent even while training, so that this process ends once it is gone."""
        while True:
            if isinstance(message := parent().receive(), TrainingJob | None):
                self._jobs.put(message)
            else:
                self._answers.put(message)


def _make_ensemble(session: "Session", job: TrainingJob) -> Outcome:
    from tpuexp.ensembles.building import build_ensemble

    runs = {label: RunFolder(path) for label, path in job.candidates.items()}
    try:
        with events.Task(f"Joining the best {len(runs)} trials"):
            result = build_ensemble(session, runs, job.goal[0], job.folder, strict=False)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{type(error).__name__}: {first_line(error)}") from error
    return Outcome(result.status, result)


def main(config: JsonObject | None) -> None:
    faulthandler.enable()
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1, all_threads=False)
    runtime.set_environment()
    try:
        with interrupts.raising():
            JobRunner().serve(config)
    except interrupts.Interrupted as interruption:
        os._exit(128 + interruption.signal_number)
