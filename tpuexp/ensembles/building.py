"""Chooses the members of an ensemble on their validation scores, and writes its run folder."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import keras
import numpy as np

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.catalog.ensemble import Ensemble, EnsembleMember
from tpuexp.catalog.feature import Features
from tpuexp.catalog.lookup import entries
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import HParams
from tpuexp.core import atomic, interrupts
from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.data.prepare import with_extra_inputs
from tpuexp.data.run_shards import copy_frames
from tpuexp.data.shards import Prepared
from tpuexp.ensembles.candidates import Candidate
from tpuexp.ensembles.selection import Cost, Predictions, greedy_weights
from tpuexp.evaluation.scoring import BatchScores, drop_padding, mean_loss
from tpuexp.evaluation.thresholds import validation_metrics
from tpuexp.network.merging import merged_model
from tpuexp.runs.folder import OUR_NAMES
from tpuexp.runs.result import RunResult
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training.learners import validate
from tpuexp.training.objective import with_losses
from tpuexp.training.predictors import KerasPredictor, Predictor, as_output, weighted_mean
from tpuexp.training.run import RunRequest, train
from tpuexp.training.session import Session
from tpuexp.training.stored_scores import HeldOutScores, MergedPredictor

_CHECKED_EXAMPLES = 64
_TOLERANCE = 0.05  # of a probability or a standardized value; half precision moves them by less


def build_ensemble(
    session: Session, runs: Mapping[str, RunFolder], metric: str, out: Path, *, strict: bool
) -> RunResult:
    """Write the ensemble of these runs, by their labels, to `out`.

    Unless it is `strict`, a run that does not fit the others is left out with a warning.
    """
    candidates = [Candidate(label, run, session.hardware) for label, run in runs.items()]
    base = max(candidates, key=lambda candidate: candidate.breadth)
    candidates = [base, *(c for c in candidates if c is not base and _fits(c, base, strict))]
    base, members = _select(candidates, metric)
    if strict and any(c.data.features.outputs != base.data.features.outputs for c in candidates):
        notify(f"The ensemble has the loss, the metrics and any threshold of {base.label}.")
    model = Ensemble(
        members=[EnsembleMember(c.label, weight, c.experiment.model) for c, weight in members],
        prepared_for=base.experiment.model,
    )
    problem = replace(base.experiment.problem, metric=metric)
    trainer = replace(base.experiment.trainer, callbacks=[])
    hparams = HParams(initial_weights=base.experiment.hparams.initial_weights)  # it shaped the data
    tags = [t for t in base.experiment.tags if all(t in c.experiment.tags for c in candidates)]
    experiment = Experiment(problem, model, hparams, trainer, base.experiment.seed, tags=tags)

    def create_learner(callbacks: Sequence[Callback]) -> _Averaging:
        return _Averaging(session, experiment, base, members, callbacks)

    request = RunRequest(experiment, base.data, metric, RunFolder(out), keeps_scores=True)
    seconds = sum(own.seconds for c in candidates if (own := c.run.read_result()))
    request = replace(request, create_learner=create_learner, members_seconds=seconds, raises=True)
    # The folder may hold an earlier ensemble, which stays whole until this one is.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as scratch:
        _, result = train(session, replace(request, folder=RunFolder(Path(scratch))))
        _move_run(Path(scratch), out)
    copy_frames(base.run, out)
    return result


def _move_run(source: Path, out: Path) -> None:
    """Replace a run's own files. Any others stay, such as predictions that a user has put there."""
    out.mkdir(exist_ok=True)
    with interrupts.held():
        for name in ("result.json", *OUR_NAMES):
            atomic.remove(out / name)
        # The result comes last, since it marks the run as complete.
        for item in sorted(source.iterdir(), key=lambda item: item.name == "result.json"):
            item.replace(out / item.name)
    interrupts.raise_if_held()


def _fits(candidate: Candidate, base: Candidate, strict: bool) -> bool:
    if reason := candidate.why_unlike(base):
        text = f"{candidate.label} and {base.label} cannot be in one ensemble: {reason}."
        if strict:
            raise UserError(text, "Its members must share their data, their split and their task.")
        notify(f"{text} The first is left out.", warning=True)
    return not reason


def _select(
    candidates: Sequence[Candidate], metric: str
) -> tuple[Candidate, list[tuple[Candidate, float]]]:
    """Return the run whose problem serves the ensemble, and the members, heaviest first."""
    base, weights = candidates[0], _choose(candidates, metric)
    members = [(c, weight) for c, weight in zip(candidates, weights, strict=True) if weight]
    broadest = max((member for member, _ in members), key=lambda member: member.breadth)
    is_narrower = broadest.breadth < base.breadth  # so that the ensemble asks for less
    if is_narrower and not any(member.why_unlike(broadest) for member, _ in members):
        return _select([broadest, *(c for c, _ in members if c is not broadest)], metric)
    return base, sorted(members, key=lambda member: -member[1])


def _choose(candidates: Sequence[Candidate], metric: str) -> list[float]:
    """Return the weights. Only the validation split is looked at."""
    base = candidates[0]
    features, split = base.data.features, base.data.splits["validation"]
    sign = -1 if features.directions()[metric] == "maximize" else 1
    predictions = [
        {
            name: np.asarray(features.outputs[name].before_averaging(scores))
            for name, scores in _scores_for(base, candidate, "validation").items()
        }
        for candidate in candidates
    ]

    def cost(mean: Predictions, *, by_loss: bool) -> tuple[float, ...]:
        scores = {
            name: np.asarray(output.after_averaging(mean[name].astype(np.float32)))
            for name, output in features.outputs.items()
        }
        batch = drop_padding(
            base.validation, with_losses(features, base.validation.tensors, scores)
        )
        if by_loss:
            return (mean_loss(batch),)
        metrics = validation_metrics([batch], split)
        return sign * metrics.get(metric, sign * math.inf), metrics["loss"]

    by_metric: Cost = partial(cost, by_loss=False)
    if _counts_decisions(metric):
        # Such a metric moves only when a decision flips, so it would fit the weights to noise.
        weights = greedy_weights(predictions, partial(cost, by_loss=True))
        mean = {
            n: np.average([own[n] for own in predictions], 0, weights) for n in features.outputs
        }
        if by_metric(mean)[0] <= min(map(by_metric, predictions))[0]:
            return weights
    return greedy_weights(predictions, by_metric)


def _counts_decisions(metric: str) -> bool:
    entry = entries("metric").get(metric.rpartition("/")[2])
    return getattr(entry, "counts_decisions", False)


def _scores_for(base: Candidate, candidate: Candidate, split: str) -> Predictions:
    return as_output(candidate.scores[split].scores, candidate.data.features, base.data.features)


@dataclass
class _Averaging:
    """The learner of an ensemble whose members have been chosen."""

    session: Session
    experiment: Experiment
    base: Candidate
    members: Sequence[tuple[Candidate, float]]
    callbacks: Sequence[Callback]
    _metrics: dict[str, float] | None = None

    def fit(self, data: Prepared, run: TrainingRun) -> Predictor:
        predictor = MergedPredictor(data, self._scores(), self._merge, self.session.hardware)
        if not all(_reads_alike(self.base, member) for member, _ in self.members):
            self._verify(predictor)
        for callback in self.callbacks:
            callback.on_start(run)
        self._metrics = validate(predictor.score, data, run.metric)
        return predictor

    def add_progress(self, result: RunResult) -> RunResult:
        members, parameters = [], 0
        for candidate, weight in self.members:
            own = candidate.run.read_result()
            assert own
            value = own.metrics["validation"].get(result.metric)
            model = candidate.experiment.model.name
            members.append(
                {"run": candidate.label, "model": model, "weight": weight, "value": value}
            )
            parameters += own.parameters or 0
        result = replace(result, members=members, parameters=parameters, chosen_on_validation=True)
        if self._metrics is None:
            return result
        metrics = {"validation": self._metrics}
        return replace(result, value=self._metrics[result.metric], metrics=metrics)

    def _scores(self) -> HeldOutScores:
        base, (members, weights) = self.base, zip(*self.members, strict=True)
        splits = ["validation"]
        if all(member.has_test_of(base) for member in members):
            splits.append("test")
        return {
            split: BatchScores(
                weighted_mean(
                    base.data.features, [_scores_for(base, m, split) for m in members], weights
                )
            )
            for split in splits
        }

    def _merge(self) -> tuple[keras.Model, Features]:
        # The first to read a column decides how the problem reads it.
        ordered = sorted(self.members, key=lambda member: member[0].breadth, reverse=True)
        members, weights = zip(*ordered, strict=True)
        loaded = [member.load() for member in members]
        return merged_model(self.base.data.features, loaded, weights, Ensemble.name)

    def _verify(self, predictor: MergedPredictor) -> None:
        """Check that the members predict as before, now that one problem reads for them all."""
        data = with_extra_inputs(self.experiment, predictor.data, predictor.features)
        hardware, split = self.session.hardware, data.splits["validation"]
        size = _CHECKED_EXAMPLES * hardware.replicas
        merged = KerasPredictor(predictor.model, data.features, hardware, size)
        found = drop_padding(*next(merged.score(split)))
        for name, output in data.features.outputs.items():
            wanted = predictor.scores["validation"].scores[name][: len(found.ids)]
            now, then = (output.before_averaging(own) for own in (found.scores[name], wanted))
            if not np.allclose(now, then, atol=_TOLERANCE):
                raise UserError(
                    "These runs cannot be in one ensemble: they read different values.",
                    f"On the data of {self.base.label}, the others do not predict as they did.",
                )


def _reads_alike(first: Candidate, second: Candidate) -> bool:
    def reading(candidate: Candidate) -> object:
        problem = candidate.experiment.problem.to_config() | {"metric": None, "features": None}
        return problem, dict(candidate.data.features.notes)

    return reading(first) == reading(second)
