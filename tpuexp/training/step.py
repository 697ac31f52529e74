"""The train step, as one pure function that both engines compile."""

import math
from collections.abc import Callable, Sequence

import keras
from keras import ops

from tpuexp.catalog.optimizer import Optimizer, StepHParams
from tpuexp.core.errors import UserError
from tpuexp.training.state import TrainState, UpdateRule
from tpuexp.typing import Batch, Tensor

_LOSS_SCALE_GROWTH = 2 ** (1 / 1000)  # so it doubles in 1,000 steps without an overflow
_MAX_LOSS_SCALE = 2.0**24

GradientFunction = Callable[
    [TrainState, Batch, StepHParams], tuple[TrainState, Tensor, list[Tensor]]
]
"""An engine's part of the step. It returns the state after the forward pass, and the loss and the
gradients summed over micro-batches and replicas. In float16 the gradients are of the scaled loss.
"""


def train_step(
    state: TrainState,
    batch: Batch,
    hparams: StepHParams,
    *,
    compute_gradients: GradientFunction,
    rule: UpdateRule,
    is_float16: bool,
    is_pruned: Sequence[bool],
    depths: Sequence[int | None],
) -> tuple[TrainState, Tensor]:
    """Return the next state and the loss.

    `is_pruned` marks the weights whose zeros must stay. `depths` says how many blocks of a
    pretrained backbone lie above each weight, and is None for the other weights.
    """
    state, loss, gradients = compute_gradients(state, batch, hparams)
    if is_float16:
        gradients = [gradient / state.loss_scale for gradient in gradients]
    norm = ops.sqrt(sum(ops.sum(ops.square(gradient)) for gradient in gradients))
    is_clipped = ops.logical_and(hparams.clip_norm > 0, norm > hparams.clip_norm)
    clip_factor = ops.where(is_clipped, hparams.clip_norm / norm, 1.0)
    gradients = [gradient * clip_factor for gradient in gradients]
    own_state, averages = rule.split(state.optimizer_state)
    weights, optimizer_state = _apply_optimizer(
        rule.optimizer, state._replace(optimizer_state=own_state), gradients, hparams
    )
    weights = [
        new if depth is None else _shortened(old, new, depth, hparams)
        for old, new, depth in zip(state.weights, weights, depths, strict=True)
    ]
    pairs = zip(averages, weights, strict=False)
    optimizer_state += [mean + hparams.averaging_rate * (new - mean) for mean, new in pairs]

    # After a step that is not finite, the weights stay as they were, to show what broke.
    is_usable = ops.logical_and(ops.logical_not(state.diverged), ops.isfinite(norm))
    weights = _select(is_usable, weights, state.weights)
    weights = [
        ops.where(ops.equal(old, 0.0), 0.0, new) if keeps_zeros else new
        for new, old, keeps_zeros in zip(weights, state.weights, is_pruned, strict=True)
    ]
    if is_float16:
        # Gradients overflow now and then in float16. That step is skipped, and the scale halves.
        optimizer_state = _select(is_usable, optimizer_state, state.optimizer_state)
        grown = ops.minimum(state.loss_scale * _LOSS_SCALE_GROWTH, _MAX_LOSS_SCALE)
        loss_scale = ops.where(is_usable, grown, state.loss_scale / 2)
        has_failed = state.diverged
    else:
        loss_scale, has_failed = state.loss_scale, ops.logical_not(is_usable)
    loss = ops.where(has_failed, loss + math.inf, loss)
    diverged = ops.logical_not(ops.isfinite(loss))
    return TrainState(weights, state.non_trainable, optimizer_state, loss_scale, diverged), loss


def micro_batch(batch: Batch, index: Tensor, count: int) -> Batch:
    """Return examples index, index + count, ..., so that the replicas get equal shares."""
    if count == 1:
        return batch

    def take(values: Tensor) -> Tensor:
        return ops.take(ops.reshape(values, (-1, count, *values.shape[1:])), index, axis=1)

    examples: Batch = keras.tree.map_structure(take, batch)
    return examples


def _apply_optimizer(
    optimizer: Optimizer, state: TrainState, gradients: list[Tensor], hparams: StepHParams
) -> tuple[list[Tensor], list[Tensor]]:
    weights, gradients = list(state.weights), list(gradients)
    for index, weight in enumerate(state.weights):
        if len(weight.shape) < 2:  # biases and normalization scales do not decay
            continue
        decay = hparams.weight_decay * weight
        if optimizer.decoupled_weight_decay:
            weights[index] = weight - hparams.learning_rate * decay
        else:
            gradients[index] = gradients[index] + decay
    new_weights, new_state = optimizer.update(gradients, state.optimizer_state, weights, hparams)
    # Broadcasting would hide some wrong shapes, and train a wrong model without an error.
    if (_shapes(new_weights), _shapes(new_state)) != (
        _shapes(weights),
        _shapes(state.optimizer_state),
    ):
        raise UserError(
            f"The update() of optimizer {optimizer.name} must return the weights and the state, "
            "each as a list with the shapes that it was given."
        )
    return list(new_weights), list(new_state)


def _shortened(old: Tensor, new: Tensor, depth: int, hparams: StepHParams) -> Tensor:
    """Take a share of the update, which works as a lower rate with any optimizer."""
    share = hparams.backbone_share * hparams.layer_decay**depth
    return new - (1 - share) * (new - old)  # In this form, a share of 1 changes no digit.


def _shapes(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]


def _select(condition: Tensor, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
    return [ops.where(condition, *pair) for pair in zip(new, old, strict=True)]
