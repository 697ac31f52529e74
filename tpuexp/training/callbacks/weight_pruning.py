"""The callback of `hparams.prune`, which sets more and more weights to zero as they train.

No mask is kept, because the train step leaves a weight of exactly zero as it is. So a checkpoint
and the saved model hold nothing but weights.
"""

from collections.abc import Iterator, Sequence

import keras
import numpy as np

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.config.hparams import Pruning
from tpuexp.training.engines.base import Engine
from tpuexp.training.state import LoopState
from tpuexp.typing import Array

_ROUNDS = 30
_NEARLY_ZERO = 1e-20
_KERNELS = ("kernel", "recurrent_kernel", "pointwise_kernel")


def prunable_weights(model: keras.Model, pattern: str) -> dict[int, int]:
    """Return the input axis of each weight that the pattern prunes, by the weight's id."""
    names = (*_KERNELS, "embeddings") if pattern == "magnitude" else _KERNELS
    axes = {}
    for layer, weight in _trainable_weights(model):
        # A depthwise kernel is tiny, and losing a few of its weights silences a whole channel.
        if weight.name not in names or "Depthwise" in type(layer).__name__:
            continue
        axis = _input_axis(layer)
        if pattern == "magnitude" or weight.shape[axis] >= 4:
            axes[id(weight)] = axis
    return axes


class WeightPruning(Callback):
    def __init__(
        self, settings: Pruning, model: keras.Model, steps: int, engine: Engine, state: LoopState
    ) -> None:
        self._settings, self._engine, self._loop_state = settings, engine, state
        axes = prunable_weights(model, settings.pattern)
        self._axes = {i: axes[id(v)] for i, v in enumerate(model.variables) if id(v) in axes}
        self.last_step = last = max(round(settings.end * steps), 1)
        first = min(round(settings.start * steps), last - 1)
        # For each step that prunes, the share of the final sparsity that it reaches.
        self._schedule = {
            int(step): 1 - ((last - step) / (last - first)) ** settings.power
            for step in np.ceil(np.linspace(first, last, _ROUNDS + 1)[1:])
        }

    def on_start(self, run: TrainingRun) -> None:
        if self._loop_state.step:
            return
        # A weight that merely starts at zero must be free to leave it.
        values = self._engine.get_weights()
        for index in self._axes:
            values[index] = np.where(values[index] == 0, _NEARLY_ZERO, values[index])
        self._engine.broadcast_weights(values)

    def steps_until_due(self, step: int) -> int | None:
        now = self._loop_state.step  # the schedule counts within the stage
        return min((due - now for due in self._schedule if due > now), default=None)

    def on_steps(self, run: TrainingRun, losses: Sequence[float]) -> None:
        if self._loop_state.step not in self._schedule:
            return
        values = self._engine.get_weights()
        sizes = [np.abs(values[index]).astype(np.float64) for index in self._axes]
        if self._settings.pattern == "magnitude":
            ranks, share = list(map(_lamp_scores, sizes)), self._settings.sparsity
        else:
            ranks, share = list(map(_two_of_four_scores, sizes, self._axes.values())), 1.0
        masks = _mask_lowest(ranks, share * self._schedule[self._loop_state.step])
        for index, is_pruned in zip(self._axes, masks, strict=True):
            values[index] = np.where(is_pruned, 0, values[index])
        self._engine.broadcast_weights(values)


def _lamp_scores(sizes: Array) -> Array:
    """Divide each square by the sum of those that are no smaller (Lee and others, 2021).

    Plain magnitudes do not compare between layers, whose scale BatchNorm cancels. These scores
    do, so small layers lose less, and none is emptied.
    """
    order = np.argsort(sizes, axis=None, kind="stable")
    squares, ranks = sizes.ravel()[order] ** 2, np.empty(sizes.size)
    ranks[order] = squares / np.maximum(np.cumsum(squares[::-1])[::-1], np.finfo(float).tiny)
    return ranks.reshape(sizes.shape)


def _two_of_four_scores(sizes: Array, axis: int) -> Array:
    """Score the smaller two of each four weights along the axis. All others score infinity."""
    rows = np.moveaxis(sizes, axis, -1)
    length = rows.shape[-1] // 4 * 4
    fours = rows[..., :length].reshape(-1, 4) / (sizes.mean() or 1.0)
    np.put_along_axis(fours, np.argsort(fours, axis=1, kind="stable")[:, 2:], np.inf, axis=1)
    ranks = np.full(rows.shape, np.inf)
    ranks[..., :length] = fours.reshape(*rows.shape[:-1], length)
    return np.moveaxis(ranks, -1, axis)


def _mask_lowest(ranks: Sequence[Array], share: float) -> list[Array]:
    """Return a mask for each array. Together they mark the lowest `share` of the finite ranks."""
    flat = np.concatenate([[], *(array.ravel() for array in ranks)])
    is_low = np.zeros(len(flat), bool)
    if count := int(np.ceil(share * np.isfinite(flat).sum())):
        is_low[np.argpartition(flat, count - 1)[:count]] = True
    parts = np.split(is_low, np.cumsum([array.size for array in ranks], dtype=int))
    return [part.reshape(array.shape) for part, array in zip(parts, ranks, strict=False)]


def _trainable_weights(model: keras.Model) -> Iterator[tuple[keras.Layer, keras.Variable]]:
    trainable = set(map(id, model.trainable_variables))
    for layer in model._flatten_layers():  # Keras has no public way to get a layer's own weights
        yield from ((layer, w) for w in layer._trainable_variables if id(w) in trainable)


def _input_axis(layer: keras.Layer) -> int:
    if isinstance(layer, keras.layers.EinsumDense):
        kernel, output = layer.equation.partition(",")[2].split("->")
        return max((axis for axis, letter in enumerate(kernel) if letter not in output), default=0)
    return -1 if "Transpose" in type(layer).__name__ else -2
