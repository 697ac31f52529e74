"""What a network computes of a batch, in `keras.ops` alone, so that every engine shares it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import keras
from keras import ops

from tpuexp.catalog.feature import Features, GeneratedFeature
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.network.network import NetworkParts
from tpuexp.network.step_inputs import transform_inputs
from tpuexp.training.optimizers import Slots
from tpuexp.typing import Batch, Tensor


class Penalty(Protocol):
    variables: list[Any]
    """Those that it reads besides the network's."""

    def __call__(self) -> Tensor: ...


@dataclass(frozen=True)
class Objective:
    parts: NetworkParts
    features: Features
    pruned: frozenset[int] = frozenset()
    """The ids of the weights whose zeros stay."""
    penalty: Penalty | None = None

    @property
    def variables(self) -> list[Any]:
        models = (self.parts.train_model, self.parts.generation_model, *self.parts.frozen.values())
        owners = (owner for owner in (*models, self.penalty) if owner is not None)
        every = (variable for owner in owners for variable in owner.variables)
        return list({id(variable): variable for variable in every}.values())

    def boundary(self, batch: Batch) -> list[Tensor]:
        """The inputs of the part that trains."""
        inputs, frozen = batch["inputs"], self.parts.frozen
        return [
            frozen[name](inputs[name], training=False) if name in frozen else inputs[name]
            for name in self.features.inputs
        ]

    def training_loss(
        self, batch: Batch, inputs: list[Tensor], smoothing: Tensor, parts: int
    ) -> Tensor:
        """The batch is one of `parts` whose losses add up, so each has a share of any penalty."""
        losses = _losses(self.features, batch, self.taught(batch, inputs, training=True), smoothing)
        loss = sum(ops.sum(losses[name] * batch["weights"][name]) for name in losses)
        penalties = [ops.cast(penalty, "float32") for penalty in self.parts.train_model.losses]
        return loss + sum(penalties, self.penalty() if self.penalty else 0) / parts

    def with_zeros_kept(self, before: Sequence[Slots], after: Sequence[Slots]) -> list[Slots]:
        weights = self.parts.train_model.trainable_variables
        return [
            new._replace(weight=ops.where(ops.equal(old.weight, 0.0), 0.0, new.weight))
            if id(weight) in self.pruned
            else new
            for weight, old, new in zip(weights, before, after, strict=True)
        ]

    def score(self, batch: Batch) -> dict[str, Any]:
        inputs = self.boundary({"inputs": transform_inputs(batch["inputs"], self.features)})
        generating = self.parts.generation_model
        scores = _widened((generating or self.parts.train_model)(inputs, training=False))
        if "flipped" in batch:
            others = [self.score({"inputs": view})["scores"] for view in batch["flipped"]]
            scores = mean_scores([scores, *others])
        if "targets" not in batch:
            return {"scores": scores}
        taught = self.taught(batch, inputs, training=False) if generating else scores
        return {"scores": scores, "losses": plain_losses(self.features, batch, taught)}

    def taught(self, batch: Batch, inputs: list[Tensor], *, training: bool) -> Any:
        """The scores that the loss is of."""
        return _widened(self.parts.train_model(self.fed(batch, inputs), training=training))

    def fed(self, batch: Batch, inputs: list[Tensor]) -> list[Tensor]:
        outputs = self.features.outputs.items()
        generated = [name for name, f in outputs if isinstance(f, GeneratedFeature)]
        return [*inputs, *(batch["targets"][name] for name in generated)]


def mean_scores(each: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: sum(scores[name] for scores in each) / len(each) for name in each[0]}


def plain_losses(features: Features, batch: Batch, scores: Any) -> dict[str, Tensor]:
    """By output, each example's: unsmoothed and unweighted, so that it compares across trials."""
    losses, known = _losses(features, batch, scores, ops.zeros(())), batch.get("known", {})
    return {name: loss * known.get(name, 1.0) for name, loss in losses.items()}


def with_losses(features: Features, batch: Batch, scores: Mapping[str, Any]) -> BatchScores:
    """For scores on the host."""
    if "targets" not in batch:
        return BatchScores(scores)
    losses = plain_losses(
        features, *keras.tree.map_structure(ops.convert_to_tensor, (batch, scores))
    )
    return BatchScores(scores, keras.tree.map_structure(ops.convert_to_numpy, losses))


def _losses(features: Features, batch: Batch, scores: Any, smoothing: Tensor) -> dict[str, Tensor]:
    return {
        name: feature.loss(batch["targets"][name], scores[name], smoothing)
        for name, feature in features.outputs.items()
    }


def piece_of(batch: Batch, number: Any, pieces: int) -> Batch:
    """Every so-manieth example, so that a piece has equally many on each replica."""

    def piece(values: Tensor) -> Tensor:
        return ops.take(ops.reshape(values, (-1, pieces, *values.shape[1:])), number, axis=1)

    return batch if pieces == 1 else keras.tree.map_structure(piece, batch)


def _widened(scores: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: ops.cast(values, "float32") if keras.backend.is_float_dtype(values.dtype) else values
        for name, values in scores.items()
    }
