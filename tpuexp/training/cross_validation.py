"""The learner for `problem.folds`, which fits a model on each fold and joins them into one."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import keras
import numpy as np

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.catalog.feature import Features
from tpuexp.config.experiment import Experiment
from tpuexp.core import atomic, interrupts
from tpuexp.core.context import run_clock, timed
from tpuexp.core.errors import UserError
from tpuexp.core.events import FoldEnded, Notice, emit, notify
from tpuexp.data.shards import Prepared
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.network.merging import Member, merged_model
from tpuexp.network.saved import load_model
from tpuexp.runs.damage import is_damaged
from tpuexp.runs.result import RunResult
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training.baseline import baselines
from tpuexp.training.learners import RunLearner, validate
from tpuexp.training.loop import Stopped
from tpuexp.training.predictors import Predictor, as_output, weighted_mean
from tpuexp.training.session import Session
from tpuexp.training.stored_scores import (
    HeldOutScores,
    MergedPredictor,
    concatenated,
    from_bytes,
    held_out_scores,
    write_scores,
)
from tpuexp.typing import JsonObject

_FEW_EXAMPLES = 50  # of a class

LearnerFactory = Callable[[Sequence[Callback], Path], RunLearner]
"""Takes the callbacks and the folder for checkpoints, and returns the learner of one fold."""


@dataclass(frozen=True)
class _Fold:
    """A finished fold. Its model and all this stay among the run's checkpoints."""

    scores: HeldOutScores
    result: RunResult
    history: list[JsonObject]


class CrossValidation:
    def __init__(
        self,
        session: Session,
        experiment: Experiment,
        create_learner: LearnerFactory,
        callbacks: Sequence[Callback],
        configured: Callback,
        should_prune: Callable[[int, float], bool],
    ) -> None:
        """`should_prune` takes the number of finished folds, and their mean score."""
        self._session, self._experiment, self._create_learner = session, experiment, create_learner
        self._callbacks, self._configured, self._should_prune = callbacks, configured, should_prune
        self._folds: list[_Fold] = []
        self._earlier_seconds = 0.0
        self._metrics: dict[str, float] = {}

    def fit(self, data: Prepared, run: TrainingRun) -> Predictor:
        _check_metric_is_defined(data, run.metric)
        checkpoints, hosts = RunFolder(run.folder).checkpoints, self._session.hosts
        folders = [checkpoints / f"fold-{number + 1}" for number in range(len(data.folds))]
        for number, (own, folder) in enumerate(zip(data.folds, folders, strict=True), start=1):
            self._folds.append(self._load(folder, run) or self._train(own, folder, run))
            result = self._folds[-1].result
            assert result.value is not None
            emit(FoldEnded(number, len(folders), run.metric, result.value, result.seconds))
            interrupts.raise_if_held()
            if number < len(folders):
                mean = self._mean_metrics()[run.metric]
                if hosts.broadcast(self._should_prune(number, mean))[0]:
                    raise Stopped("pruned", f"pruned after fold {number}")
        build = partial(self._merge, data, folders, run.metric)
        predictor = MergedPredictor(data, self._scores(data, run), build, self._session.hardware)
        with timed("evaluating"):
            self._metrics = validate(predictor.score, data, run.metric)
        return predictor

    def add_progress(self, result: RunResult) -> RunResult:
        folds = [fold.result for fold in self._folds]
        result = replace(
            result,
            seconds=round(result.seconds + self._earlier_seconds, 3),
            epochs=sum(fold.epochs for fold in folds),
            folds=[_summary(fold) for fold in folds],
        )
        if not folds or result.status not in ("complete", "interrupted"):
            return result
        metrics = self._metrics or self._mean_metrics()
        parameters = sum(fold.parameters or 0 for fold in folds)
        value = metrics[result.metric]
        return replace(result, value=value, metrics={"validation": metrics}, parameters=parameters)

    def _mean_metrics(self) -> dict[str, float]:
        folds = [fold.result.metrics["validation"] for fold in self._folds]
        shared = (name for name in folds[0] if all(name in fold for fold in folds))
        return {name: statistics.fmean(fold[name] for fold in folds) for name in shared}

    def _load(self, folder: Path, run: TrainingRun) -> _Fold | None:
        """Return the fold if an earlier start of this run has finished it."""
        file, model, hosts = folder / "scores.npz", folder / "model.keras", self._session.hosts
        is_done = file.is_file() and model.is_file() and not is_damaged(model)
        content = file.read_bytes() if is_done else b""
        stored = from_bytes(hosts.broadcast_bytes(content) if hosts.count > 1 else content)
        if stored is None:
            return None
        scores, facts = stored
        fold = _Fold(scores, RunResult.from_json(facts["result"]), facts["history"])
        self._earlier_seconds += fold.result.seconds
        self._configured.restore(facts["callbacks"])
        if len(self._folds) + 1 == self._experiment.problem.folds:  # no fold is left to do this
            _WholeRun(run, self._callbacks, [*self._folds, fold]).on_start(replace(run, history=[]))
        return fold

    def _train(self, data: Prepared, folder: Path, run: TrainingRun) -> _Fold:
        number, started = len(self._folds) + 1, run_clock()
        emit(Notice(f"Fold {number} of {self._experiment.problem.folds}", is_for_all_trials=False))
        learner = self._create_learner([_WholeRun(run, self._callbacks, self._folds)], folder)
        own = TrainingRun(folder=run.folder, config=run.config, metric=run.metric)
        try:
            predictor = learner.fit(data, own)
        except Stopped as stop:
            stop.args = (f"{stop} (fold {number})",)
            raise
        with interrupts.held(), timed("saving"):
            with timed("evaluating"):
                scores = held_out_scores(predictor, data)
            seconds = round(run_clock() - started, 3)
            result = RunResult("complete", run.metric, examples=data.examples, seconds=seconds)
            fold = _Fold(scores, learner.add_progress(result), list(own.history))
            self._earlier_seconds += fold.result.seconds - seconds
            if self._session.hosts.is_primary:
                self._save(fold, predictor, folder)
        return fold

    def _save(self, fold: _Fold, predictor: Predictor, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        predictor.save(folder / "model.keras")
        facts = {"result": fold.result.to_json(), "history": fold.history}
        write_scores(
            folder / "scores.npz", fold.scores, facts | {"callbacks": self._configured.state()}
        )
        for checkpoint in folder.glob("step-*"):
            atomic.remove(checkpoint)

    def _scores(self, data: Prepared, run: TrainingRun) -> HeldOutScores:
        """Return the out-of-fold scores, and those of the folds' mean on the test split."""
        features, folds = data.features, [fold.scores for fold in self._folds]
        if features.generates:  # all folds have the same vocabulary, and nothing is converted
            validation = [fold["validation"] for fold in folds]
            losses = concatenated([scored.losses or {} for scored in validation])
            pooled = BatchScores(concatenated([scored.scores for scored in validation]), losses)
            return folds[self._best_fold(data, run.metric)] | {"validation": pooled}
        converted = {
            split: [
                as_output(fold[split].scores, own.features, features)
                for fold, own in zip(folds, data.folds, strict=True)
            ]
            for split in folds[0]
        }
        scores = {"validation": BatchScores(concatenated(converted["validation"]))}
        if "test" in converted:
            equal = np.full(len(folds), 1 / len(folds)).tolist()
            scores["test"] = BatchScores(weighted_mean(features, converted["test"], equal))
        return scores

    def _best_fold(self, data: Prepared, metric: str) -> int:
        values = [fold.result.metrics["validation"][metric] for fold in self._folds]
        is_maximized = data.features.directions()[metric] == "maximize"
        return values.index(max(values) if is_maximized else min(values))

    def _merge(
        self, data: Prepared, folders: Sequence[Path], metric: str
    ) -> tuple[keras.Model, Features]:
        def load(fold: int) -> Member:
            features, file = data.folds[fold].features, folders[fold] / "model.keras"
            return Member(load_model(file, self._experiment.model, features), features)

        if data.features.generates:
            best = self._best_fold(data, metric)
            notify("Generated sequences have no mean, so the best fold's model is the one saved.")
            return load(best)
        members = [load(fold) for fold in range(len(folders))]
        return merged_model(data.features, members, None, self._experiment.model.name)


def _check_metric_is_defined(data: Prepared, metric: str) -> None:
    """Find a fold that lacks a rare class now, and not once the folds before it have trained."""
    counts = (n for output in data.features.outputs.values() for _, n in output.class_counts())
    if min(counts, default=_FEW_EXAMPLES) >= _FEW_EXAMPLES:
        return
    scored = [baselines(fold, ["validation"]).get("validation", {}) for fold in data.folds]
    if 0 < (defined := sum(metric in metrics for metrics in scored)) < len(scored):
        raise UserError(
            f"{metric} is undefined in {len(scored) - defined} of the {len(scored)} folds, whose "
            "labels are all alike.",
            f"Set problem.folds={defined if defined > 1 else 'null'}, or another problem.metric.",
        )


def _summary(fold: RunResult) -> JsonObject:
    return {
        "value": fold.value,
        "metrics": fold.metrics["validation"],
        "examples": fold.examples["validation"],
        "epochs": fold.epochs,
        "best_epoch": fold.best_epoch,
    }


class _WholeRun(Callback):
    """Shows the run's callbacks one history and one count of steps, over all folds."""

    def __init__(
        self, run: TrainingRun, callbacks: Sequence[Callback], earlier: Sequence[_Fold]
    ) -> None:
        self._run, self._callbacks, self._fold = run, callbacks, len(earlier) + 1
        self._rows: list[JsonObject] = []
        self._steps = 0
        for number, fold in enumerate(earlier, start=1):
            self._rows += self._numbered(fold.history, number)
            self._steps = self._rows[-1]["step"] if self._rows else 0

    def on_start(self, run: TrainingRun) -> None:
        self._run.history = self._rows + self._numbered(run.history, self._fold)
        self._run.stop_reason = ""
        self._call(run, lambda callback: callback.on_start(self._run))

    def before_steps(self, run: TrainingRun) -> None:
        self._call(run, lambda callback: callback.before_steps(self._run))

    def on_steps(self, run: TrainingRun, losses: Sequence[float]) -> None:
        self._call(run, lambda callback: callback.on_steps(self._run, losses))

    def on_epoch(self, run: TrainingRun, metrics: Mapping[str, float]) -> None:
        self._run.history = [*self._run.history, *self._numbered(run.history[-1:], self._fold)]
        self._call(run, lambda callback: callback.on_epoch(self._run, metrics))

    def steps_until_due(self, step: int) -> int | None:
        limits = (callback.steps_until_due(self._steps + step) for callback in self._callbacks)
        return min((limit for limit in limits if limit and limit > 0), default=None)

    def _call(self, run: TrainingRun, method: Callable[[Callback], None]) -> None:
        self._run.stage, self._run.step = run.stage, self._steps + run.step
        for callback in self._callbacks:
            method(callback)
        if self._run.stop_reason:
            run.stop(self._run.stop_reason)

    def _numbered(self, rows: Sequence[JsonObject], fold: int) -> list[JsonObject]:
        epochs, steps = len(self._rows), self._steps
        return [
            row | {"epoch": epochs + row["epoch"], "step": steps + row["step"], "fold": fold}
            for row in rows
        ]
