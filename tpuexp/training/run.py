"""One run, from prepared shards to a finished folder. A learner fits, and this keeps the record."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import tensorflow as tf

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.catalog.learner import Learner
from tpuexp.config.experiment import Experiment
from tpuexp.config.keys import flatten
from tpuexp.core import atomic, interrupts
from tpuexp.core.context import current_context, run_clock, timed
from tpuexp.core.errors import ConfigError, UserError, disk_full, first_line
from tpuexp.core.events import Event, Notice, emit, listening, notify
from tpuexp.data.mismatches import training_shares
from tpuexp.data.shards import Prepared
from tpuexp.evaluation.error_analysis import analyze_errors
from tpuexp.evaluation.out_of_fold import write_out_of_fold
from tpuexp.runs.channel import serving
from tpuexp.runs.history import History, log
from tpuexp.runs.model_features import record_features
from tpuexp.runs.result import UNFINISHED, RunResult, Status
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training.baseline import baselines
from tpuexp.training.callbacks.configured import ConfiguredCallbacks
from tpuexp.training.cross_validation import CrossValidation
from tpuexp.training.engines.base import is_device_full
from tpuexp.training.engines.tf_engine import spans_processes
from tpuexp.training.explaining import quick_explanation, quick_saliency
from tpuexp.training.gradient_learner import GradientLearner
from tpuexp.training.learners import EntryLearner, RunLearner
from tpuexp.training.loop import Stopped
from tpuexp.training.post_processing import post_process
from tpuexp.training.predictors import Predictor
from tpuexp.training.session import Session
from tpuexp.training.stored_scores import HeldOut, write_scores
from tpuexp.typing import JsonObject

_LOST_PEER = tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError
_STATUS_OF_TRIAL_STATE: dict[str, Status] = {
    "complete": "complete",
    "diverged": "diverged",
    "failed": "failed",
    "infeasible": "failed",
    "interrupted": "interrupted",
    "pruned": "interrupted",
}


@dataclass(frozen=True)
class RunRequest:
    experiment: Experiment
    prepared: Prepared
    metric: str
    """The validation metric that chooses the best epoch."""
    folder: RunFolder
    callbacks: Sequence[Callback] = ()
    """The caller's own, besides those that the config names."""
    create_learner: Callable[[Sequence[Callback]], RunLearner] | None = None
    """Takes the run's callbacks, and returns a learner in place of the experiment's own."""
    should_prune_folds: Callable[[int, float], bool] = lambda finished, mean: False
    is_worth_saving: Callable[[Mapping[str, float]], bool] = lambda validation: True
    keeps_scores: bool = False
    """Whether to store the raw scores of the held-out splits, for an ensemble to be chosen on."""
    measures_latency: bool = False
    is_worth_explaining: Callable[[Mapping[str, float]], bool] = lambda validation: True
    """Whether to spend up to a tenth of the run's time on the importance of its columns."""
    members_seconds: float = 0.0
    """How long an ensemble's members trained, which counts as its own time for that."""
    earlier_notices: Sequence[str] = ()
    """Messages from before the run began, for its log."""
    shared_stages: Path | None = None
    params: JsonObject | None = None
    """The values that a sweep has sampled."""
    raises: bool = False
    """Whether an unexpected error is raised, instead of ending the run as failed."""


def train(session: Session, request: RunRequest) -> tuple[str, RunResult]:
    """Train, or go on from the last checkpoint. Return the state of the trial, and the result.

    Whatever goes wrong in training ends in a result. A user's mistake is raised, and so is an
    interruption, once the run has been saved.
    """
    current_context().is_primary = session.hosts.is_primary
    recorder = _Recorder(session, request)
    try:
        with listening(recorder.log_notice), serving(request.folder.path):
            return recorder.fit_and_save()
    finally:
        interrupts.raise_if_held()


class _Recorder(Callback):
    """Has a learner fit the model, and writes the run folder. As a callback, it follows the fit."""

    def __init__(self, session: Session, request: RunRequest) -> None:
        self._session, self._request, self._folder = session, request, request.folder
        self._started, self._cpu_started = run_clock(), time.process_time()
        self._unlogged_notices = list(request.earlier_notices)
        self._history: History | None = None
        config = request.experiment.to_config()
        self._run = TrainingRun(folder=self._folder.path, config=config, metric=request.metric)
        configured = request.experiment.create_callbacks() if session.hosts.is_primary else []
        self._configured = ConfiguredCallbacks(configured, partial(log, self._folder))
        self._learner = self._create_learner()

    def fit_and_save(self) -> tuple[str, RunResult]:
        while True:
            try:
                predictor = self._learner.fit(self._request.prepared, self._run)
                with interrupts.held(), timed("saving"):
                    return self._complete(predictor)
            except Stopped as stop:
                return self._end(stop.state, self._result(stop.state, str(stop)))
            except UserError:
                raise
            except Exception as error:
                if self._request.raises:
                    raise
                if not (is_device_full(error) and self._session.has_idle_models):
                    return self._fail(error)
            # Outside the handler, whose traceback would keep the networks in memory.
            retrying = "Out of memory. Trying again without the networks of earlier trials."
            emit(Notice(retrying, is_for_all_trials=False))
            self._learner = self._create_learner()
            self._session.clear()

    def on_start(self, run: TrainingRun) -> None:
        """Write the first files. Until now, a mistake has left `out` free for a fixed command."""
        request, prepared = self._request, self._request.prepared
        if not self._history:
            self._folder.start_run(
                request.experiment,
                prepared.features,
                prepared.key,
                prepared.digest,
                held_out=prepared.held_out,
                duplicates=prepared.duplicates,
                skipped=prepared.skipped,
                mismatches=training_shares(prepared.samples),
            )
            atomic.remove_partial(self._folder.path)
        self._folder.write_result(self._result("interrupted", UNFINISHED))
        params = request.params or flatten(asdict(request.experiment.hparams), "hparams.")
        self._history = History(self._folder, run.history, params)
        while self._unlogged_notices:
            log(self._folder, self._unlogged_notices.pop(0))

    def on_epoch(self, run: TrainingRun, metrics: Mapping[str, float]) -> None:
        assert self._history
        self._history.add(run.history[-1])

    def log_notice(self, event: Event) -> None:
        if isinstance(event, Notice) and self._history:
            log(self._folder, event.text)
        elif isinstance(event, Notice):
            self._unlogged_notices.append(event.text)

    def _create_learner(self) -> RunLearner:
        request, session = self._request, self._session
        callbacks = [self, self._configured, *request.callbacks]
        if request.create_learner:
            return request.create_learner(callbacks)
        if not request.prepared.folds:
            return self._learner_of_one_model(callbacks, self._folder.checkpoints)
        if request.measures_latency and session.hosts.count > 1:
            raise ConfigError("On several hosts, the latency of problem.folds cannot be measured.")
        return CrossValidation(
            session,
            request.experiment,
            self._learner_of_one_model,
            callbacks,
            self._configured,
            request.should_prune_folds,
        )

    def _learner_of_one_model(self, callbacks: Sequence[Callback], checkpoints: Path) -> RunLearner:
        experiment, shared = self._request.experiment, self._request.shared_stages
        if isinstance(experiment.model, Learner):
            return EntryLearner(self._session, experiment, callbacks)
        return GradientLearner(
            self._session, experiment, callbacks, self._configured, checkpoints, shared
        )

    def _complete(self, trained: Predictor) -> tuple[str, RunResult]:
        """End any run: a single model's, one with folds, or an ensemble's."""
        request, hosts = self._request, self._session.hosts
        predictor, data, fitted = trained, request.prepared, dict[str, JsonObject]()
        metrics, latency_ms = dict(self._result("complete").metrics), None
        if final := post_process(trained, data, request.experiment.model, self._session.hardware):
            predictor, data, metrics["validation"], fitted = final
        value, baseline = metrics["validation"][request.metric], {}
        if hosts.broadcast(request.is_worth_saving(metrics["validation"]))[0]:
            held_out = HeldOut(predictor, data, keeps_scores=request.keeps_scores)
            if hosts.is_primary:
                self._save(predictor, held_out)
            with self._for_the_report("the model's mistakes"):
                batches, split = held_out.predictions("validation"), data.splits["validation"]
                self._folder.write_error_analysis(analyze_errors(batches, split))
            with self._for_the_report("a baseline"):  # which has no use for a fitted threshold
                baseline = baselines(request.prepared, held_out.splits)
            # Several hosts would not agree on what the time allows.
            if request.is_worth_explaining(metrics["validation"]) and hosts.count == 1:
                with self._for_the_report("what the model relies on"):
                    self._write_explanation(predictor, data)
            if "test" in held_out.splits:
                with timed("evaluating"):
                    metrics["test"] = held_out.metrics("test")
        if request.measures_latency:
            with timed("evaluating"):
                latency_ms = trained.latency_ms()
        result = replace(self._result("complete"), value=value, metrics=metrics, baseline=baseline)
        result = replace(result, latency_ms=latency_ms, fitted_on_validation=fitted)
        return self._end("complete", result)

    def _save(self, predictor: Predictor, held_out: HeldOut) -> None:
        folder, data = self._folder, self._request.prepared
        predictor.save(folder.model_file)
        record_features(folder.model_file, predictor.features)
        folder.record_model_features(predictor.features)
        if held_out.scores:
            write_scores(folder.scores_file, held_out.scores)
        if data.folds:
            predictions = held_out.predictions("validation")
            write_out_of_fold(folder.out_of_fold_file, data, predictor.features, predictions)

    def _write_explanation(self, predictor: Predictor, data: Prepared) -> None:
        request, hardware = self._request, self._session.hardware
        seconds = request.members_seconds + time.process_time() - self._cpu_started
        experiment, metric = request.experiment, request.metric
        explanation = (
            quick_explanation(predictor, experiment, data, metric, hardware, seconds) or {}
        )
        if saliency := quick_saliency(self._folder, experiment, data, predictor.features):
            explanation["saliency"] = saliency
        if explanation:
            self._folder.write_explanation(explanation)

    @contextmanager
    def _for_the_report(self, part: str) -> Iterator[None]:
        try:
            with timed("evaluating"):
                yield
        except Exception as error:  # a trained model is not given up for the sake of its report
            log(self._folder, traceback.format_exc())
            notify(f"The report will lack {part}: {_cause(error)}", warning=True)

    def _fail(self, error: Exception) -> tuple[str, RunResult]:
        if full := disk_full(error):
            raise full from error
        self._session.clear()
        if not self._folder.has_config:
            self.on_start(self._run)
        log(self._folder, "".join(traceback.format_exception(error)))
        state, reason = "failed", f"{type(error).__name__}: {_cause(error)}"
        if isinstance(error, MemoryError) or is_device_full(error):
            state, reason = "infeasible", "out of memory"
        elif isinstance(error, _LOST_PEER) and spans_processes(self._session.hardware):
            reason = "it lost one of its tasks. Start them all again, and it resumes"
        return self._end(state, self._result(state, reason))

    def _end(self, state: str, result: RunResult) -> tuple[str, RunResult]:
        with interrupts.held():
            if self._history and state == "complete" and result.value is not None:
                self._history.end(result.metric, result.value)
            self._folder.write_result(result)
            outcome = result.reason or f"{result.metric} {result.value:.5g}"
            log(self._folder, f"{state}: {outcome}")
            if state in ("complete", "diverged", "pruned"):
                atomic.remove(self._folder.checkpoints)
            self._configured.on_end(self._run, result.to_json())
        return state, result

    def _result(self, state: str, reason: str = "") -> RunResult:
        train_on_validation = self._request.experiment.problem.train_on_validation
        examples = self._request.prepared.examples
        if train_on_validation:
            examples["train"] += examples["validation"]
        result = RunResult(
            status=_STATUS_OF_TRIAL_STATE[state],
            metric=self._request.metric,
            examples=examples,
            seconds=round(run_clock() - self._started, 3),
            time=current_context().timer.totals(),
            device=self._session.hardware.description,
            trained_on_validation=train_on_validation,
            reason=reason,
        )
        return self._learner.add_progress(result)


def _cause(error: Exception) -> str:
    """Return the line that says what went wrong. Keras and TensorFlow put a preamble before it."""
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if isinstance(error, tf.errors.OpError):  # the cause stands just before the node's name
        nodes = [index for index, line in enumerate(lines) if line.startswith("[[")]
        return lines[nodes[0] - 1][:300] if nodes and nodes[0] else first_line(error)
    causes = [line for line in lines if not line.startswith("Exception encountered when calling")]
    return causes[0][:300] if causes else first_line(error)
