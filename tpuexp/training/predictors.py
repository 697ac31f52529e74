"""Predictors: fitted features with a Keras model to raw scores, ready to run on the hardware."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import keras

from tpuexp.catalog.feature import Features, GeneratedFeature
from tpuexp.catalog.trainer import Hardware
from tpuexp.config.hparams import Flips
from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.data.batches import EvaluationBatch, EvaluationBatches
from tpuexp.data.shards import Prepared, Split, values_per_example
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.network.saved import split_model
from tpuexp.training.compiled_model import CompiledModel
from tpuexp.training.costs import latency_ms
from tpuexp.training.engines.base import transforms_in_step
from tpuexp.training.engines.factory import create_runner
from tpuexp.training.objective import Objective, mean_scores, with_losses

ScoredBatches = Iterator[tuple[EvaluationBatch, BatchScores]]

# Small examples go in larger batches when there are very many of them.
_MIN_BATCH, _MAX_BATCH = 32, 1024
_MAX_BATCH_VALUES = 65_536


class Predictor(Protocol):
    """What a learner returns, and all that evaluating and saving a run need."""

    def score(self, split: Split) -> ScoredBatches: ...

    def save(self, path: Path) -> None: ...

    def latency_ms(self) -> float: ...


class KerasPredictor:
    """Any model that has been loaded from a `model.keras`."""

    def __init__(
        self, model: keras.Model, features: Features, hardware: Hardware, batch_size: int
    ) -> None:
        self._model, self._hardware, self._batch_size = model, hardware, batch_size
        objective = Objective(split_model(model, features), features)
        self._score = create_runner(objective.score, hardware, objective.variables)

    def score(self, split: Split) -> ScoredBatches:
        in_step = transforms_in_step(self._hardware)
        for batch in EvaluationBatches(split, self._batch_size, in_step=in_step):
            yield batch, BatchScores(**self._score(batch.tensors))

    def save(self, path: Path) -> None:
        with atomic.replacing(path) as scratch:
            self._model.save(scratch)

    def latency_ms(self) -> float:
        return latency_ms(self._model, self._hardware)


@dataclass(frozen=True)
class TrainedNetwork:
    """A network that has just been trained. It reuses the compiled step and cached outputs."""

    model: CompiledModel
    data: Prepared
    flips: Flips

    def score(self, split: Split) -> ScoredBatches:
        name = next(name for name, own in self.data.splits.items() if own is split)
        for batch in self.model.loaders.evaluation(name):
            yield batch, self.model.engine.score(batch.tensors)

    def save(self, path: Path) -> None:
        self.model.network.save(path, self.flips)

    def latency_ms(self) -> float:
        return self.model.latency_ms(self.flips)


def average_scores(members: Sequence[tuple[Predictor, Split]]) -> ScoredBatches:
    """Score an ensemble. Each member has its own statistics, and so its own copy of the split."""
    features = members[0][1].features
    if len(members) > 1 and any(isinstance(f, GeneratedFeature) for f in features.all.values()):
        raise UserError("Generated text and sequences cannot be averaged. Leave out --average.")
    for results in zip(*(predictor.score(split) for predictor, split in members), strict=True):
        batch, scored = results[0]
        if any(other.ids != batch.ids for other, _ in results):
            raise UserError("These models read the data as different examples.")
        if len(results) > 1:
            mean = mean_scores([own.scores for _, own in results])
            scored = with_losses(features, batch.tensors, mean)
        yield batch, scored


def scoring_batch_size(split: Split, hardware: Hardware) -> int:
    affordable = _MAX_BATCH_VALUES // values_per_example(split.features)
    return max(min(affordable, split.examples // 100, _MAX_BATCH), _MIN_BATCH) * hardware.replicas
