"""The built-in optimizers.

They follow Keras's formulas. Keras's own classes would bake momentum and weight decay into the
compiled step, and would clip each replica's gradients before these are summed.
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from annotated_types import Gt, Interval

from tpuexp import Optimizer, StepHParams, register
from tpuexp.typing import Array, Tensor

Tensors = Sequence[Tensor]
DecayRate = Annotated[float, Interval(ge=0, lt=1)]
Epsilon = Annotated[float, Gt(0)]


@register("sgd")
class Sgd(Optimizer):
    """Stochastic gradient descent with momentum."""

    def init(self, weights: Sequence[Array]) -> list[Array]:
        return _zeros_like(weights)

    def update(
        self, gradients: Tensors, state: Tensors, weights: Tensors, hparams: StepHParams
    ) -> tuple[list[Tensor], list[Tensor]]:
        velocities = [
            hparams.momentum * velocity + hparams.learning_rate * gradient
            for velocity, gradient in zip(state, gradients, strict=True)
        ]
        return [w - v for w, v in zip(weights, velocities, strict=True)], velocities


@register("rmsprop")
class RmsProp(Optimizer):
    """RMSprop with momentum."""

    rho: DecayRate = 0.9
    """The decay of the moving average of the squared gradients."""
    epsilon: Epsilon = 1e-7
    """A small number that keeps the denominator from zero."""

    def init(self, weights: Sequence[Array]) -> list[Array]:
        return _zeros_like([*weights, *weights])

    def update(
        self, gradients: Tensors, state: Tensors, weights: Tensors, hparams: StepHParams
    ) -> tuple[list[Tensor], list[Tensor]]:
        from keras import ops

        velocities, old_squares = state[: len(weights)], state[len(weights) :]
        squares, normalized = [], []
        for gradient, square in zip(gradients, old_squares, strict=True):
            squares.append(self.rho * square + (1 - self.rho) * ops.square(gradient))
            normalized.append(gradient / ops.sqrt(squares[-1] + self.epsilon))
        new_weights, new_velocities = Sgd().update(normalized, velocities, weights, hparams)
        return new_weights, new_velocities + squares


@register("adam")
class Adam(Optimizer):
    """Adam, with hparams.momentum as beta 1. Weight decay is added to the gradients."""

    beta_2: DecayRate = 0.999
    """The decay of the moving average of the squared gradients."""
    epsilon: Epsilon = 1e-7
    """A small number that keeps the denominator from zero."""

    def init(self, weights: Sequence[Array]) -> list[Array]:
        return _zeros_like([*weights, *weights])

    def update(
        self, gradients: Tensors, state: Tensors, weights: Tensors, hparams: StepHParams
    ) -> tuple[list[Tensor], list[Tensor]]:
        from keras import ops

        beta_1, beta_2, step = hparams.momentum, self.beta_2, hparams.step
        # Both averages start at zero, and the rate corrects for that bias.
        rate = hparams.learning_rate * ops.sqrt(1 - ops.power(beta_2, step))
        rate = rate / (1 - ops.power(beta_1, step))
        old_means, old_squares = state[: len(weights)], state[len(weights) :]
        updated, means, squares = [], [], []
        for weight, gradient, mean, square in zip(
            weights, gradients, old_means, old_squares, strict=True
        ):
            means.append(mean + (1 - beta_1) * (gradient - mean))
            squares.append(square + (1 - beta_2) * (ops.square(gradient) - square))
            updated.append(weight - rate * means[-1] / (ops.sqrt(squares[-1]) + self.epsilon))
        return updated, means + squares


@register("adamw")
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    decoupled_weight_decay = True


def _zeros_like(weights: Sequence[Array]) -> list[Array]:
    return [np.zeros(weight.shape, weight.dtype) for weight in weights]
