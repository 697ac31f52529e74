"""Which weights are set to zero, and at which steps.

No mask is kept: the train step leaves a weight of exactly zero as it is. So a checkpoint, and the
saved model, hold nothing but weights.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from tpuexp.config.hparams import Pruning
from tpuexp.training.engines.base import Arrays

_ROUNDS = 30
_NEARLY_ZERO = 1e-20
_KERNELS = ("kernel", "recurrent_kernel", "pointwise_kernel")


def prunable(model: Any, pattern: str) -> dict[int, int]:
    """The id of each weight that is pruned, and the axis along which it meets its inputs."""
    names = (*_KERNELS, "embeddings") if pattern == "magnitude" else _KERNELS
    return {
        id(weight): axis
        for layer, weight in _own_weights(model)
        # A depthwise kernel is tiny, and losing a few of its weights silences a whole channel.
        if weight.name in names and "Depthwise" not in type(layer).__name__
        if weight.shape[axis := _input_axis(layer)] >= 4 or pattern == "magnitude"
    }


class Pruner:
    """It takes and gives the values of `model.variables`."""

    def __init__(self, settings: Pruning, model: Any, steps: int) -> None:
        self._settings, axes = settings, prunable(model, settings.pattern)
        self._axes = {at: axes[id(v)] for at, v in enumerate(model.variables) if id(v) in axes}
        self.last_step = max(round(settings.end * steps), 1)
        first = min(round(settings.start * steps), self.last_step - 1)
        rounds = np.linspace(first, self.last_step, _ROUNDS + 1)[1:]
        self._progress = {
            int(step): 1 - ((self.last_step - step) / (self.last_step - first)) ** settings.power
            for step in np.ceil(rounds)
        }

    def steps_to_next(self, step: int) -> int | None:
        return min((due - step for due in self._progress if due > step), default=None)

    def is_due(self, step: int) -> bool:
        """Whether it prunes once so many steps are taken."""
        return step in self._progress

    def released(self, values: Arrays) -> Arrays:
        """For the first step: a weight that merely starts at zero must be free to leave it."""
        return [
            np.where(value == 0, _NEARLY_ZERO, value) if at in self._axes else value
            for at, value in enumerate(values)
        ]

    def pruned(self, values: Arrays, step: int) -> Arrays:
        sizes = [np.abs(values[at]).astype(np.float64) for at in self._axes]
        if self._settings.pattern == "magnitude":
            ranks, share = list(map(_within_layer, sizes)), self._settings.sparsity
        else:
            ranks, share = list(map(_within_four, sizes, self._axes.values())), 1.0
        values = list(values)
        for at, gone in zip(self._axes, _lowest(ranks, share * self._progress[step]), strict=True):
            values[at] = np.where(gone, 0, values[at])
        return values


def _within_layer(sizes: NDArray[Any]) -> NDArray[Any]:
    """Each square as a share of all in its layer that are no smaller: Lee and others' LAMP (2021).

    Plain sizes do not compare between layers, whose scale BatchNorm cancels. These do, so small
    layers lose less, and none is emptied.
    """
    order = np.argsort(sizes, axis=None, kind="stable")
    squares, ranks = sizes.ravel()[order] ** 2, np.empty(sizes.size)
    ranks[order] = squares / np.maximum(np.cumsum(squares[::-1])[::-1], np.finfo(float).tiny)
    return ranks.reshape(sizes.shape)


def _within_four(sizes: NDArray[Any], axis: int) -> NDArray[Any]:
    """Infinite for the larger two of each four along the axis, and for any that are left over."""
    rows = np.moveaxis(sizes, axis, -1)
    whole = rows.shape[-1] // 4 * 4
    fours = rows[..., :whole].reshape(-1, 4) / (sizes.mean() or 1.0)
    np.put_along_axis(fours, np.argsort(fours, axis=1, kind="stable")[:, 2:], np.inf, axis=1)
    ranks = np.full(rows.shape, np.inf)
    ranks[..., :whole] = fours.reshape(*rows.shape[:-1], whole)
    return np.moveaxis(ranks, -1, axis)


def _lowest(ranks: Sequence[NDArray[Any]], share: float) -> list[NDArray[Any]]:
    """A mask for each array, which together mark that share of the finite ranks."""
    every = np.concatenate([[], *(own.ravel() for own in ranks)])
    is_low = np.zeros(len(every), bool)
    if count := int(np.ceil(share * np.isfinite(every).sum())):
        is_low[np.argpartition(every, count - 1)[:count]] = True
    parts = np.split(is_low, np.cumsum([own.size for own in ranks], dtype=int))
    return [part.reshape(own.shape) for part, own in zip(parts, ranks, strict=False)]


def _own_weights(model: Any) -> Iterator[tuple[Any, Any]]:
    trained = set(map(id, model.trainable_variables))
    for layer in model._flatten_layers():  # Keras has no public walk that gives each its own
        yield from ((layer, w) for w in layer._trainable_variables if id(w) in trained)


def _input_axis(layer: Any) -> int:
    if isinstance(layer, keras.layers.EinsumDense):
        kernel, output = layer.equation.partition(",")[2].split("->")
        return max((at for at, letter in enumerate(kernel) if letter not in output), default=0)
    return -1 if "Transpose" in type(layer).__name__ else -2
