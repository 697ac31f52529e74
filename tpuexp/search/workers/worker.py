"""A worker process, which trains job after job and keeps its compiled model between them."""

import faulthandler
import os
import queue
import signal
import threading
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tpuexp.config.experiment import Experiment
from tpuexp.core import events, interrupts
from tpuexp.core.context import current_context
from tpuexp.core.errors import UserError, first_line
from tpuexp.core.processes import parent
from tpuexp.core.timing import Timer
from tpuexp.data.shards import load_prepared
from tpuexp.runs.run_folder import RunFolder
from tpuexp.search.workers.jobs import EpochScored, Outcome, Started, TrainingJob
from tpuexp.training import runtime

if TYPE_CHECKING:
    from tpuexp.training.session import Session


class JobRunner:
    """Trains the jobs that the parent sends, and replies to each with its outcome."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._session: Session | None = None
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def serve(self) -> None:
        with events.listening(parent().send):
            while True:
                job = self._inbox.get() if self._session else parent().receive()
                if self._session:  # the first job's time includes this process's start-up
                    current_context().timer = Timer()
                parent().send_result(partial(self._train, job))

    def _train(self, job: TrainingJob) -> Outcome:
        experiment = Experiment.from_config(job.config)
        self._session = self._session or self._open_session(experiment, job)
        from tpuexp.training.callbacks.stopping import TrialPruning
        from tpuexp.training.run import RunRequest, train

        parent().send(Started())
        if job.candidates:
            return _make_ensemble(self._session, job)
        prepared = load_prepared(job.data_key)
        if prepared is None:
            raise UserError(
                "The prepared data has gone from the cache, or is damaged.",
                "Run the same command again: it is rebuilt, and the sweep resumes.",
            )

        def should_prune(epoch: int, value: float) -> bool:
            if job.reports_epochs:
                parent().send(EpochScored(epoch, value))
            return job.can_be_pruned and self._inbox.get()

        def reaches(value: float, wanted: float | None) -> bool:
            sign = 1 if job.goal[1] == "maximize" else -1
            return wanted is None or sign * value >= sign * wanted

        last_stage = experiment.sized(prepared.examples).stages[-1]
        pruning = TrialPruning(should_prune, last_stage, self._session.hosts)
        request = RunRequest(
            experiment,
            prepared.with_settings(job.feature_settings),
            job.goal[0],
            RunFolder(job.folder),
            callbacks=[] if prepared.folds else [pruning],
            should_prune_folds=should_prune,
            keeps_scores=job.keeps_scores,
            is_worth_saving=lambda value: job.saves_model and reaches(value, job.value_to_save),
            measures_latency=job.measures_latency,
            is_worth_explaining=lambda value: job.explains and reaches(value, job.best_value),
            shared_stages=job.shared_stages,
            params=job.params,
            earlier_notices=job.earlier_notices,
        )
        return Outcome(*train(self._session, request))

    def _open_session(self, experiment: Experiment, job: TrainingJob) -> "Session":
        hardware = runtime.connect(experiment.trainer, job.hosts)
        import_module("tpuexp.training.run")
        from tpuexp.training.session import Session

        session = Session(hardware)
        # Not before the libraries are loaded: on Windows, loading NumPy hangs for as long as
        # another thread waits on stdin.
        self._listener.start()
        return session

    def _listen(self) -> None:
        """Read from the parent even while training, so that this process ends once it is gone."""
        while True:
            self._inbox.put(parent().receive())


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


def main(request: None) -> None:
    faulthandler.enable()
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1, all_threads=False)
    runtime.set_environment()
    try:
        with interrupts.raising():
            JobRunner().serve()
    except interrupts.Interrupted as interruption:
        os._exit(128 + interruption.signal_number)
