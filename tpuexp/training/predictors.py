"""Predictors: fitted features with a Keras model to raw scores, ready to run on the hardware."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

import keras
import numpy as np

from tpuexp.catalog.feature import Features
from tpuexp.catalog.trainer import Hardware
from tpuexp.config.hparams import Flips
from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.data.batches import EvaluationBatch, EvaluationBatches
from tpuexp.data.shards import Prepared, Split, values_per_example
from tpuexp.evaluation.sample import Part
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.network.merging import converted_scores, one_fold
from tpuexp.network.saved import split_model
from tpuexp.training.compiled_model import CompiledModel
from tpuexp.training.costs import latency_ms
from tpuexp.training.engines.base import Runner, transforms_in_step
from tpuexp.training.engines.factory import create_runner
from tpuexp.training.objective import Objective, mean_scores, with_losses
from tpuexp.typing import Array, Batch

ScoredBatches = Iterator[tuple[EvaluationBatch, BatchScores]]

# Small examples go in larger batches when there are very many of them.
_MIN_BATCH, _MAX_BATCH = 32, 1024
_MAX_BATCH_VALUES = 65_536


class Predictor(Protocol):
    """What a learner returns, and all that evaluating and saving a run need."""

    @property
    def features(self) -> Features:
        """The features of the model that it saves."""

    def score(self, split: Split) -> ScoredBatches: ...

    def save(self, path: Path) -> None: ...

    def latency_ms(self) -> float: ...


class KerasPredictor:
    """Any model that has been loaded from a `model.keras`."""

    def __init__(
        self, model: keras.Model, features: Features, hardware: Hardware, batch_size: int
    ) -> None:
        self._model, self._hardware, self._batch_size = model, hardware, batch_size
        self.features = features
        self._runners: dict[int | None, Runner] = {}

    def score(self, split: Split) -> ScoredBatches:
        return _scored(self.parts(split))

    def parts(self, split: Split) -> Iterator[Part]:
        """A split that is made of folds is scored out of fold, by each fold's own models."""
        in_step = transforms_in_step(self._hardware)
        for fold, part in enumerate(split.folds) if split.folds else [(None, split)]:
            batches = EvaluationBatches(part, self._batch_size, in_step=in_step)
            yield Part(part, batches, partial(self._score_batch, fold))

    def _score_batch(self, fold: int | None, batch: Batch) -> BatchScores:
        if fold not in self._runners:
            model = self._model if fold is None else one_fold(self._model, self.features, fold)
            objective = Objective(split_model(model, self.features), self.features)
            self._runners[fold] = create_runner(
                objective.score, self._hardware, objective.variables
            )
        return BatchScores(**self._runners[fold](batch))

    def save(self, path: Path) -> None:
        with atomic.replacing(path) as scratch:
            self._model.save(scratch)

    def latency_ms(self) -> float:
        return latency_ms(self._model, self._hardware)


@dataclass(frozen=True)
class TrainedNetwork:
    """A network that has just been trained. It reuses the compiled step and cached outputs."""

    get_model: Callable[[], CompiledModel]
    """Called only if the network is needed, since a pack's member must put its weights there."""
    data: Prepared
    flips: Flips

    @cached_property
    def model(self) -> CompiledModel:
        return self.get_model()

    @property
    def features(self) -> Features:
        return self.data.features

    def score(self, split: Split) -> ScoredBatches:
        return _scored(self.parts(split))

    def parts(self, split: Split) -> Iterator[Part]:
        name = next(name for name, own in self.data.splits.items() if own is split)
        yield Part(split, self.model.loaders.evaluation(name), self.model.engine.score)

    def save(self, path: Path) -> None:
        self.model.network.save(path, self.flips)

    def latency_ms(self) -> float:
        return self.model.latency_ms(self.flips)


def _scored(parts: Iterable[Part]) -> ScoredBatches:
    return ((batch, part.score(batch.tensors)) for part in parts for batch in part.batches)


def average_scores(members: Sequence[tuple[Predictor, Split]]) -> ScoredBatches:
    """Score an ensemble. Each member has its own statistics, and so its own copy of the split."""
    features = members[0][1].features
    if len(members) > 1 and features.generates:
        raise UserError("Generated text and sequences cannot be averaged. Leave out --average.")
    for results in zip(*(predictor.score(split) for predictor, split in members), strict=True):
        batch, scored = results[0]
        if any(other.ids != batch.ids for other, _ in results):
            raise UserError("These models read the data as different examples.")
        if len(results) > 1:
            mean = mean_scores([own.scores for _, own in results])
            scored = with_losses(features, batch.tensors, mean)
        yield batch, scored


def as_output(scores: Mapping[str, Array], own: Features, wanted: Features) -> dict[str, Array]:
    """Convert raw scores from the statistics of their own outputs to those of the wanted ones."""
    return {
        name: np.asarray(converted_scores(scores[name], own.outputs[name], output))
        for name, output in wanted.outputs.items()
    }


def weighted_mean(
    features: Features, members: Sequence[Mapping[str, Array]], weights: Sequence[float]
) -> dict[str, Array]:
    """Return the raw scores that `merged_model` gives, from those of its members."""
    means = {}
    for name, output in features.outputs.items():
        terms = (
            w * output.before_averaging(own[name]) for own, w in zip(members, weights, strict=True)
        )
        means[name] = np.asarray(output.after_averaging(sum(terms)))
    return means


def scoring_batch_size(split: Split, hardware: Hardware) -> int:
    affordable = _MAX_BATCH_VALUES // values_per_example(split.features)
    return max(min(affordable, split.examples // 100, _MAX_BATCH), _MIN_BATCH) * hardware.replicas
