"""Looks inside a network in training, for probes and to explain a divergence.

It runs eagerly on copies of the variables, so it changes nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import keras
import numpy as np
from keras import ops

from tpuexp.catalog.feature import Features
from tpuexp.network.blocks import sorted_nodes
from tpuexp.network.step_inputs import transform_batch
from tpuexp.training.objective import Objective, example_losses
from tpuexp.typing import Array, Batch, Tensor

_EXAMPLES_AT_ONCE = 32  # few, because every layer's output is held in memory


class NetworkSnapshot:
    """The implementation of `tpuexp.Snapshot`. `read_batch` gives the last batch, with its ids."""

    def __init__(
        self, objective: Objective, read_batch: Callable[[], Batch], smoothing: float
    ) -> None:
        self._objective, self._model = objective, objective.parts.train_model
        self._read_batch, self._smoothing = read_batch, smoothing
        self._values = {id(v): ops.convert_to_tensor(v.numpy()) for v in objective.variables}

    def weights(self) -> dict[keras.Layer, list[Array]]:
        return self._by_layer(self._values)

    def gradients(self, batch: Batch | None = None) -> dict[keras.Layer, list[Array]]:
        batch = (batch or next(self._micro_batches())).copy()
        # The examples' weights are shares of the whole batch, and this is only a part of it.
        factor = len(self._last_batch[0]) / len(keras.tree.flatten(batch)[0])
        batch["weights"] = {name: factor * share for name, share in batch["weights"].items()}
        keys = list(map(id, self._model.trainable_variables))

        def loss(values: list[Tensor]) -> Tensor:
            with self._scope(dict(zip(keys, values, strict=True))):
                inputs = self._objective.apply_frozen(batch["inputs"])
                return self._objective.training_loss(batch, inputs, self._smoothing, 1)

        gradients = _gradient(loss, [self._values[key] for key in keys])
        return self._by_layer(dict(zip(keys, gradients, strict=True)))

    def activations(self, batch: Batch | None = None) -> Iterator[tuple[keras.Layer, Array]]:
        batch = batch or next(self._micro_batches())
        inputs = self._objective.with_teacher_forcing(batch, self._apply_frozen(batch))
        tensors = dict(zip(map(id, self._model.inputs), inputs, strict=True))
        for node in sorted_nodes(self._model):
            arguments, options = node.arguments.fill_in(tensors)
            if getattr(node.operation, "_call_has_training_arg", False):
                options = {**options, "training": True}
            with self._scope({}):
                outputs = keras.tree.flatten(node.operation(*arguments, **options))
            tensors.update(zip(map(id, node.outputs), outputs, strict=True))
            yield node.operation, _as_array(outputs[0])

    def losses(self) -> list[tuple[str, float]]:
        losses: list[float] = []
        for batch in self._micro_batches():
            inputs = self._apply_frozen(batch)
            with self._scope({}):
                scores = self._objective.loss_scores(batch, inputs, training=False)
            by_output = example_losses(self._objective.features, batch, scores)
            losses += _as_array(sum(by_output.values())).tolist()
        ids, batch = self._last_batch
        is_real = np.any([share > 0 for share in batch["weights"].values()], axis=0)
        return [(i, loss) for i, loss, real in zip(ids, losses, is_real, strict=True) if real]

    def first_not_finite(self) -> str:
        """Name the first values that are not finite on this batch. It is empty if all are."""
        broken = {layer for layer, weights in self.weights().items() if not _is_finite(weights)}
        for batch in self._micro_batches():
            if not _is_finite(list(map(_as_array, self._apply_frozen(batch)))):
                return "the input of the layers that train"
            for layer, output in self.activations(batch):
                if layer in broken or not _is_finite([output]):
                    return f"the {'weights' if layer in broken else 'output'} of {layer.name}"
        for batch in self._micro_batches():
            for layer, gradients in reversed(self.gradients(batch).items()):
                if not _is_finite([np.square(gradient).sum() for gradient in gradients]):
                    return f"the gradient of {layer.name}"
        return ""

    @cached_property
    def _last_batch(self) -> tuple[list[str], Batch]:
        arrays = keras.tree.map_structure(np.asarray, self._read_batch())
        ids = [name.decode().replace(Features.id_separator, " ") for name in arrays.pop("ids")]
        tensors = keras.tree.map_structure(ops.convert_to_tensor, arrays)
        batch = transform_batch(tensors, self._objective.features)
        return ids, keras.tree.map_structure(np.asarray, batch)

    def _apply_frozen(self, batch: Batch) -> list[Tensor]:
        with self._scope({}):
            return self._objective.apply_frozen(batch["inputs"])

    def _micro_batches(self) -> Iterator[Batch]:
        ids, batch = self._last_batch
        for start in range(0, len(ids), _EXAMPLES_AT_ONCE):
            rows = slice(start, start + _EXAMPLES_AT_ONCE)
            yield keras.tree.map_structure(lambda v, at=rows: ops.convert_to_tensor(v[at]), batch)

    def _scope(self, changed: dict[int, Tensor]) -> keras.StatelessScope:
        values = self._values | changed
        mapping = [(variable, values[id(variable)]) for variable in self._objective.variables]
        return keras.StatelessScope(mapping, collect_losses=True)

    def _by_layer(self, values: dict[int, Tensor]) -> dict[keras.Layer, list[Array]]:
        layers = dict.fromkeys(node.operation for node in sorted_nodes(self._model))
        return {
            layer: [_as_array(values[id(weight)]) for weight in layer.trainable_weights]
            for layer in layers
            if getattr(layer, "trainable_weights", None)
        }


def _gradient(function: Callable[[list[Tensor]], Tensor], values: list[Tensor]) -> list[Tensor]:
    if keras.backend.backend() == "jax":
        import jax

        return list(jax.grad(function)(values))
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(values)
        result = function(values)
    gradients = tape.gradient(result, values, unconnected_gradients="zero")
    return list(map(tf.convert_to_tensor, gradients))


def _as_array(tensor: Tensor) -> Array:
    return np.asarray(ops.convert_to_numpy(ops.cast(tensor, "float32")))


def _is_finite(arrays: Sequence[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
