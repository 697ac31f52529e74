"""A network's scores and loss for a batch. It uses `keras.ops` alone, so both engines share it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import keras
from keras import ops

from tpuexp.catalog.feature import Features, GeneratedFeature
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.network.joins import in_model_order
from tpuexp.network.members import by_member, for_each_member, mean_of_members
from tpuexp.network.network import NetworkParts
from tpuexp.network.step_inputs import transform_inputs
from tpuexp.typing import Array, Batch, Inputs, Tensor

Scores = Mapping[str, Tensor]
"""Each output's raw scores, by name."""


class Penalty(Protocol):
    """A term that is added to the training loss."""

    variables: list[keras.Variable]
    """The variables that it reads besides the network's."""

    def __call__(self) -> Tensor: ...


@dataclass(frozen=True)
class Objective:
    parts: NetworkParts
    features: Features
    pruned: frozenset[int] = frozenset()
    """The ids of the weights whose zeros must stay zero."""
    penalty: Penalty | None = None

    @property
    def variables(self) -> list[keras.Variable]:
        """Every variable that it reads, each once."""
        parts = self.parts
        owners = [parts.train_model, parts.generation_model, *parts.frozen.values(), self.penalty]
        by_id = {id(v): v for owner in owners if owner is not None for v in owner.variables}
        return list(by_id.values())

    def apply_frozen(self, inputs: Inputs) -> list[Tensor]:
        """Pass the inputs through their frozen parts, to get the inputs of the part that trains."""
        frozen = {n: part(inputs[n], training=False) for n, part in self.parts.frozen.items()}
        return in_model_order(inputs | frozen, self.features, self.parts.joins)

    def training_loss(
        self, batch: Batch, inputs: list[Tensor], smoothing: Tensor, shares: int
    ) -> Tensor:
        """Return one of the `shares` that add up to a step's loss. Each has part of any penalty."""
        scores = self.loss_scores(batch, inputs, training=True)
        if (members := self.parts.members) > 1:
            targets = {name: for_each_member(t, members) for name, t in batch["targets"].items()}
            losses = _losses(self.features, batch | {"targets": targets}, scores, smoothing)
            losses = {n: ops.mean(by_member(own, members), axis=1) for n, own in losses.items()}
        else:
            losses = _losses(self.features, batch, scores, smoothing)
        loss = sum(ops.sum(losses[name] * batch["weights"][name]) for name in losses)
        penalties = [ops.cast(penalty, "float32") for penalty in self.parts.train_model.losses]
        return loss + sum(penalties, self.penalty() if self.penalty else 0) / shares

    def score(self, batch: Batch) -> dict[str, Scores]:
        """Return the `scores` for prediction, and the `losses` if the batch has labels."""
        inputs = self.apply_frozen(transform_inputs(batch["inputs"], self.features))
        generator = self.parts.generation_model
        scores = self._for_prediction((generator or self.parts.train_model)(inputs, training=False))
        if "flipped" in batch:
            others = [self.score({"inputs": view})["scores"] for view in batch["flipped"]]
            scores = mean_scores([scores, *others])
        if "targets" not in batch:
            return {"scores": scores}
        loss_scores = self.loss_scores(batch, inputs, training=False) if generator else scores
        return {"scores": scores, "losses": example_losses(self.features, batch, loss_scores)}

    def loss_scores(self, batch: Batch, inputs: list[Tensor], *, training: bool) -> Scores:
        """Return the scores for the loss. In training, each member has its own."""
        scores = self.parts.train_model(self.with_teacher_forcing(batch, inputs), training=training)
        return _as_float32(scores) if training else self._for_prediction(scores)

    def with_teacher_forcing(self, batch: Batch, inputs: list[Tensor]) -> list[Tensor]:
        """Append the targets of the generated outputs, which a decoder reads in training."""
        outputs = self.features.outputs.items()
        generated = [name for name, feature in outputs if isinstance(feature, GeneratedFeature)]
        return [*inputs, *(batch["targets"][name] for name in generated)]

    def _for_prediction(self, scores: Scores) -> dict[str, Tensor]:
        scores, members, outputs = _as_float32(scores), self.parts.members, self.features.outputs
        if members == 1:
            return scores
        return {name: mean_of_members(outputs[name], own, members) for name, own in scores.items()}


def mean_scores(members: Sequence[Scores]) -> dict[str, Tensor]:
    return {name: sum(scores[name] for scores in members) / len(members) for name in members[0]}


def example_losses(features: Features, batch: Batch, scores: Scores) -> dict[str, Tensor]:
    """Return each example's loss, unsmoothed and unweighted so that it compares across trials."""
    losses, known = _losses(features, batch, scores, ops.zeros(())), batch.get("known", {})
    return {name: loss * known.get(name, 1.0) for name, loss in losses.items()}


def with_losses(features: Features, batch: Batch, scores: Mapping[str, Array]) -> BatchScores:
    """Add the losses to scores that were computed elsewhere, if the batch has labels."""
    if "targets" not in batch:
        return BatchScores(scores)
    tensors = keras.tree.map_structure(ops.convert_to_tensor, (batch, scores))
    losses = example_losses(features, *tensors)
    return BatchScores(scores, keras.tree.map_structure(ops.convert_to_numpy, losses))


def _losses(
    features: Features, batch: Batch, scores: Scores, smoothing: Tensor
) -> dict[str, Tensor]:
    return {
        name: feature.loss(batch["targets"][name], scores[name], smoothing)
        for name, feature in features.outputs.items()
    }


def _as_float32(scores: Scores) -> dict[str, Tensor]:
    """Undo mixed precision. Generated tokens stay integers."""
    return {
        name: ops.cast(values, "float32") if keras.backend.is_float_dtype(values.dtype) else values
        for name, values in scores.items()
    }
