"""Update rules as pure functions of tensors.

Keras's optimizers bake momentum and weight decay into the trace, and clip before gradients are
summed over replicas. Here every setting is a tensor, and each weight has two slots.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from numpy.typing import NDArray

from tpuexp.config.hparams import HParams
from tpuexp.typing import Tensor

EPSILON = 1e-7
ADAM_BETA_2 = 0.999
RMSPROP_RHO = 0.9
FIRST_LOSS_SCALE = 2.0**12
_LOSS_SCALE_GROWTH = 2 ** (1 / 1000)
_LARGEST_LOSS_SCALE = 2.0**24


class StepHParams(NamedTuple):
    learning_rate: Tensor
    momentum: Tensor
    weight_decay: Tensor
    clip_norm: Tensor  # 0 is off
    step: Tensor  # counted from 1
    label_smoothing: Tensor = 0.0


def settings_table(hparams: HParams, first_step: int, learning_rates: NDArray[Any]) -> NDArray[Any]:
    """A row of `StepHParams` for each step."""
    steps = first_step + 1 + np.arange(len(learning_rates))
    knobs = hparams.momentum, hparams.weight_decay, hparams.clip_norm or 0.0
    columns = np.broadcast_arrays(learning_rates, *knobs, steps, hparams.label_smoothing)
    with np.errstate(over="ignore"):  # an absurd rate becomes infinite, and diverges
        return np.column_stack(columns).astype(np.float32)


class Slots(NamedTuple):
    weight: Tensor
    first: Tensor
    second: Tensor


def update(
    optimizer: str,
    states: Sequence[Slots],
    gradients: Sequence[Tensor],
    settings: StepHParams,
    was_finite: Tensor = True,
) -> tuple[list[Slots], Tensor]:
    """Also whether the gradients were finite. If not, the weights stay, to show what broke.

    So they do unless the loss before `was_finite`, since the host hears of that some steps late.
    """
    norm = ops.sqrt(sum(ops.sum(ops.square(gradient)) for gradient in gradients))
    is_clipped = ops.logical_and(settings.clip_norm > 0, norm > settings.clip_norm)
    scale = ops.where(is_clipped, settings.clip_norm / norm, 1.0)
    rule = _RULES[optimizer](settings)
    updated, is_finite = [], ops.logical_and(was_finite, ops.isfinite(norm))
    for state, gradient in zip(states, gradients, strict=True):
        gradient, before = gradient * scale, state.weight
        if len(state.weight.shape) > 1:  # biases and normalisation scales do not decay
            decay = settings.weight_decay * state.weight
            if optimizer == "adamw":
                state = state._replace(weight=state.weight - settings.learning_rate * decay)
            else:
                gradient = gradient + decay
        new = rule(state, gradient)
        updated.append(new._replace(weight=ops.where(is_finite, new.weight, before)))
    return updated, is_finite


def reported_loss(loss: Tensor, is_finite: Tensor) -> Tensor:
    return ops.where(is_finite, loss, loss + np.inf)


def scaled_update(
    optimizer: str,
    states: Sequence[Slots],
    gradients: Sequence[Tensor],
    settings: StepHParams,
    scale: Tensor,
    was_finite: Tensor = True,
) -> tuple[list[Slots], Tensor]:
    """For float16, from the gradients of the loss times `scale`, which keeps them from vanishing.

    A step that overflows changes nothing, and halves the scale.
    """
    gradients = [gradient / scale for gradient in gradients]
    proposed, is_finite = update(optimizer, states, gradients, settings, was_finite)
    updated = [
        Slots(*(ops.where(is_finite, *pair) for pair in zip(new, old, strict=True)))
        for new, old in zip(proposed, states, strict=True)
    ]
    grown = ops.minimum(scale * _LOSS_SCALE_GROWTH, _LARGEST_LOSS_SCALE)
    return updated, ops.where(is_finite, grown, scale / 2)


Rule = Callable[[Slots, Tensor], Slots]


def _adam(settings: StepHParams) -> Rule:
    beta_1, step = settings.momentum, settings.step
    rate = settings.learning_rate * ops.sqrt(1 - ops.power(ADAM_BETA_2, step))
    rate = rate / (1 - ops.power(beta_1, step))

    def rule(state: Slots, gradient: Tensor) -> Slots:
        mean = state.first + (1 - beta_1) * (gradient - state.first)
        square = state.second + (1 - ADAM_BETA_2) * (ops.square(gradient) - state.second)
        return Slots(state.weight - rate * mean / (ops.sqrt(square) + EPSILON), mean, square)

    return rule


def _sgd(settings: StepHParams) -> Rule:
    def rule(state: Slots, gradient: Tensor) -> Slots:
        velocity = settings.momentum * state.first + settings.learning_rate * gradient
        return Slots(state.weight - velocity, velocity, state.second)

    return rule


def _rmsprop(settings: StepHParams) -> Rule:
    with_momentum = _sgd(settings)

    def rule(state: Slots, gradient: Tensor) -> Slots:
        square = RMSPROP_RHO * state.second + (1 - RMSPROP_RHO) * ops.square(gradient)
        return with_momentum(state._replace(second=square), gradient / ops.sqrt(square + EPSILON))

    return rule


_RULES = {"adamw": _adam, "adam": _adam, "sgd": _sgd, "rmsprop": _rmsprop}
