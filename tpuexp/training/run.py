"""One run, from prepared shards to a finished folder."""

import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from tpuexp.catalog.feature import Direction
from tpuexp.config.experiment import Experiment
from tpuexp.config.keys import flatten
from tpuexp.config.stages import Stage
from tpuexp.core import atomic, interrupts
from tpuexp.core.context import current_context, timed
from tpuexp.core.errors import UserError, disk_full, first_line
from tpuexp.core.events import Notice, emit, listening, notify
from tpuexp.data.shards import Prepared
from tpuexp.evaluation.error_analysis import analyze_errors
from tpuexp.evaluation.scoring import compute_metrics, predict_batches
from tpuexp.runs.channel import answer_questions, serving
from tpuexp.runs.history import History, log
from tpuexp.runs.result import UNFINISHED, RunResult
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training.callbacks.profiling import Profile
from tpuexp.training.checkpoints import Checkpoint, load_checkpoint, of_first_host, save_checkpoint
from tpuexp.training.compiled_model import CompiledModel
from tpuexp.training.engines.runners import spans_processes
from tpuexp.training.loop import Hooks, Loop, Stopped
from tpuexp.training.session import Session
from tpuexp.training.shared_stages import SharedStages

_LOST_PEER = tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError


@dataclass(frozen=True)
class Run:
    experiment: Experiment
    prepared: Prepared
    goal: tuple[str, Direction]
    folder: RunFolder
    should_prune: Callable[[int, float], bool] = lambda epoch, value: False
    is_worth_saving: Callable[[float], bool] = lambda value: True
    measures_latency: bool = False
    earlier_notices: Sequence[str] = ()
    shared_stages: Path | None = None
    params: Mapping[str, Any] | None = None
    """Those that a sweep has sampled."""
    raises: bool = False
    """Whether a failure is raised, in place of ending in a result."""


def train(session: Session, run: Run) -> tuple[str, RunResult]:
    """Train, or go on from the last checkpoint. Returns a trial's state, and the result.

    Whatever goes wrong in training ends in a result. A user's mistake is raised, and so is an
    interruption, once the run is saved.
    """
    return _Attempt(session, run).make()


class _Attempt:
    def __init__(self, session: Session, run: Run) -> None:
        self._session, self._run, self._hosts = session, run, session.hosts
        self._started = time.monotonic()
        self._notices = list(run.earlier_notices)
        self._history: History | None = None
        self._loop: Loop | None = None
        self._earlier_seconds = 0.0
        self._facts: dict[str, Any] = {}

    def make(self) -> tuple[str, RunResult]:
        with listening(self._record), serving(self._run.folder.path):
            while True:
                try:
                    return self._train()
                except UserError:
                    raise
                except Exception as error:
                    if self._run.raises:
                        raise
                    if not (_is_device_full(error) and self._session.has_idle_networks):
                        return self._fail(error)
                _log("Out of memory. Trying again without the networks of earlier trials.")
                self._loop = None
                self._session.discard()

    def _train(self) -> tuple[str, RunResult]:
        run, session = self._run, self._session
        shared = SharedStages(run.shared_stages, run.experiment, run.prepared, session.hardware)
        if start := of_first_host(self._hosts, load_checkpoint(run.folder.checkpoints)):
            self._earlier_seconds = start.standing.seconds
            _log(f"Resuming from step {start.standing.earlier_steps + start.standing.step}.")
        elif start := of_first_host(self._hosts, shared.furthest()):
            _log(
                f"Another trial has trained the stage {start.standing.earlier_stages[-1]['name']}."
            )
        ended: Checkpoint | tuple[str, RunResult] = start or Checkpoint()
        session.build(run.experiment, run.prepared, start.stage if start else 0)
        while isinstance(ended, Checkpoint):
            stage = run.experiment.stages[ended.stage]
            with shared.alone_in(stage):
                known = of_first_host(self._hosts, shared.end_of(stage))
                ended = known or self._train_stage(stage, ended, shared)
        return ended

    def _train_stage(
        self, stage: Stage, start: Checkpoint, shared: SharedStages
    ) -> Checkpoint | tuple[str, RunResult]:
        """Returns the start of the next stage, or how the run has ended."""
        run, experiment = self._run, self._run.experiment
        if stage.name:
            _log(f"Stage {stage.number + 1} of {len(experiment.stages)}: {_described(stage)}")
        bench = self._session.bench_for(experiment, run.prepared, stage, start.carried)
        self._facts["parameters"] = bench.network.parameters
        self._loop = loop = Loop(
            bench, experiment, run.goal, run.folder.checkpoints, start, self._hosts
        )
        self._open_folder(loop.standing.history)
        is_profiled = experiment.trainer.profile and stage.is_last and self._hosts.is_first
        profile = Profile(run.folder.tensorboard if is_profiled else None, self._session.hardware)
        with interrupts.deferred() as is_interrupted, timed("saving"):
            try:
                with closing(profile):
                    answering = partial(answer_questions, run.folder.path)
                    loop.run(Hooks(is_interrupted, run.should_prune, profile, answering))
            except Stopped as stop:
                return self._end(stop.state, reason=str(stop))
            if stage.is_last:
                return self._complete(bench, loop)
            following = loop.handed_on()
            if self._hosts.is_first:
                save_checkpoint(run.folder.checkpoints, following)
                shared.keep(stage, following)
            return following

    def _complete(self, bench: CompiledModel, loop: Loop) -> tuple[str, RunResult]:
        run, flips = self._run, self._run.experiment.hparams.test_flips
        metrics = {"validation": loop.standing.best_metrics}
        if self._hosts.decided(run.is_worth_saving(metrics["validation"][run.goal[0]]))[0]:
            if self._hosts.is_first:
                bench.network.save(run.folder.model_file, flips)
            self._write_findings(bench)
            if "test" in run.prepared.splits and run.prepared.splits["test"].labelled:
                with timed("evaluating"):
                    scored = predict_batches(bench.engine.score, bench.feed.evaluation("test"))
                    metrics["test"] = compute_metrics(scored, run.prepared.features)
        with timed("evaluating"):
            latency_ms = bench.latency_ms(flips) if run.measures_latency else None
        return self._end("complete", metrics=metrics, latency_ms=latency_ms)

    def _write_findings(self, bench: CompiledModel) -> None:
        try:
            with timed("evaluating"):
                scored = predict_batches(bench.engine.score, bench.feed.evaluation("validation"))
                found = analyze_errors(scored, self._run.prepared.splits["validation"])
            self._run.folder.write_error_analysis(found)
        except Exception as error:  # a trained model is not given up for its report
            log(self._run.folder, traceback.format_exc())
            notify(f"The report will lack the model's mistakes: {_cause(error)}", warning=True)

    def _fail(self, error: Exception) -> tuple[str, RunResult]:
        if full := disk_full(error):
            raise full from error
        self._session.discard()
        is_out_of_memory = isinstance(error, MemoryError) or _is_device_full(error)
        if not self._run.folder.has_config:
            self._open_folder([])
        log(self._run.folder, "".join(traceback.format_exception(error)))
        reason = "out of memory" if is_out_of_memory else f"{type(error).__name__}: {_cause(error)}"
        if isinstance(error, _LOST_PEER) and spans_processes(self._session.hardware):
            reason = "it lost one of its tasks. Start them all again, and it resumes"
        return self._end("infeasible" if is_out_of_memory else "failed", reason=reason)

    def _end(self, state: str, **facts: Any) -> tuple[str, RunResult]:
        result = self._result(state, **facts)
        if self._history and state == "complete" and result.value is not None:
            self._history.end(result.metric, result.value)
        self._run.folder.write_result(result)
        log(self._run.folder, f"{state}: {result.reason or f'{result.metric} {result.value:.5g}'}")
        if state in ("complete", "diverged", "pruned"):
            atomic.remove(self._run.folder.checkpoints)
        return state, result

    def _result(self, state: str, **facts: Any) -> RunResult:
        run = self._run
        status: Any = {"pruned": "interrupted", "infeasible": "failed"}.get(state, state)
        examples = run.prepared.examples
        if run.experiment.problem.train_on_validation:
            examples["train"] += examples["validation"]
        result = RunResult(
            status=status,
            metric=run.goal[0],
            examples=examples,
            seconds=round(self._earlier_seconds + time.monotonic() - self._started, 3),
            time=current_context().timer.totals(),
            device=self._session.hardware.description,
            trained_on_validation=run.experiment.problem.train_on_validation,
            **self._facts,
        )
        if self._loop:
            standing = self._loop.standing
            stages = [*standing.earlier_stages, stage := self._loop.summary()]
            epochs = standing.earlier_epochs + standing.epochs
            result = replace(result, epochs=epochs, stages=stages if stage["name"] else [])
            if standing.best_epoch and status in ("complete", "interrupted"):
                result = replace(result, value=stage["value"], best_epoch=stage["best_epoch"])
                result = replace(result, metrics={"validation": standing.best_metrics})
        return replace(result, **facts)

    def _open_folder(self, rows: list[dict[str, Any]]) -> None:
        # Not before now, so that a mistake in the set-up leaves `out` free for the mended command.
        run, prepared = self._run, self._run.prepared
        if not self._history:
            data = prepared.features, prepared.key, prepared.digest
            facts: dict[str, Any] = {"duplicates": prepared.duplicates, "skipped": prepared.skipped}
            run.folder.start_run(run.experiment, *data, **facts)
            atomic.remove_partial(run.folder.path)
        run.folder.write_result(self._result("interrupted", reason=UNFINISHED))
        params = run.params or flatten(asdict(run.experiment.hparams), "hparams.")
        self._history = History(run.folder, rows, params)
        while self._notices:
            log(run.folder, self._notices.pop(0))

    def _record(self, event: Any) -> None:
        if self._history:
            self._history(event)
        elif isinstance(event, Notice):
            self._notices.append(event.text)


def _is_device_full(error: Exception) -> bool:
    as_jax_tells_it = str(error).startswith("RESOURCE_EXHAUSTED")
    return as_jax_tells_it or isinstance(error, tf.errors.ResourceExhaustedError)


def _log(text: str) -> None:
    emit(Notice(text, is_for_all_trials=False))


def _described(stage: Stage) -> str:
    hparams = stage.hparams
    facts = {"unfreeze": hparams.unfreeze, "learning_rate": f"{hparams.learning_rate:g}"}
    facts |= {"image_size": stage.image_size} if stage.image_size else {}
    return f"{stage.name} ({' '.join(f'{key}={value}' for key, value in facts.items())})"


def _cause(error: Exception) -> str:
    """Keras and TensorFlow put a preamble before what went wrong."""
    lines = [
        line.strip().replace("\x1b[1m", "").replace("\x1b[0m", "")
        for line in str(error).splitlines()
    ]
    lines = [line for line in lines if line]
    if isinstance(error, tf.errors.OpError):
        ends = [i for i, line in enumerate(lines) if line.startswith("[[")]
        return lines[ends[0] - 1][:300] if ends and ends[0] else first_line(error)
    told = [line for line in lines if not line.startswith("Exception encountered when calling")]
    return told[0][:300] if told else first_line(error)
