"""A look inside a network in training. It runs eagerly on copies, and so changes nothing."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tpuexp.catalog.feature import Features
from tpuexp.network.blocks import sorted_nodes
from tpuexp.network.step_inputs import transform_batch
from tpuexp.training.objective import Objective, plain_losses
from tpuexp.typing import Batch, Tensor

_ROWS = 32  # at once: every layer's output is held


class Snapshot:
    def __init__(
        self, objective: Objective, read_batch: Callable[[], Batch], smoothing: float
    ) -> None:
        self._objective, self._model = objective, objective.parts.train_model
        self._read_batch, self._smoothing = read_batch, smoothing
        self._values = {id(v): ops.convert_to_tensor(v.numpy()) for v in objective.variables}

    def weights(self) -> dict[Any, list[Any]]:
        return self._by_layer(self._values)

    def gradients(self, batch: Batch | None = None) -> dict[Any, list[Any]]:
        batch = dict(batch or next(self._pieces()))
        rows = len(keras.tree.flatten(batch)[0])
        factor = len(self._batch["ids"]) / rows
        batch["weights"] = {name: factor * share for name, share in batch["weights"].items()}
        keys = list(map(id, self._model.trainable_variables))

        def loss(values: list[Tensor]) -> Tensor:
            with self._scope(dict(zip(keys, values, strict=True))):
                inputs = self._objective.boundary(batch)
                return self._objective.training_loss(batch, inputs, self._smoothing, 1)

        found = _gradient(loss, [self._values[key] for key in keys])
        return self._by_layer(dict(zip(keys, found, strict=True)))

    def activations(self, batch: Batch | None = None) -> Iterator[tuple[Any, Any]]:
        batch = batch or next(self._pieces())
        inputs = self._objective.fed(batch, self._boundary(batch))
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
        for batch in self._pieces():
            with self._scope({}):
                inputs = self._objective.boundary(batch)
                scores = self._objective.taught(batch, inputs, training=False)
            by_output = plain_losses(self._objective.features, batch, scores)
            losses += _as_array(sum(by_output.values())).tolist()
        ids = (name.decode().replace(Features.id_separator, " ") for name in self._batch["ids"])
        is_real = np.any([share > 0 for share in self._batch["weights"].values()], axis=0)
        return [(i, loss) for i, loss, real in zip(ids, losses, is_real, strict=True) if real]

    def first_not_finite(self) -> str:
        """Where the numbers first break on this batch, in words; empty if that does not recur."""
        broken = {layer for layer, own in self.weights().items() if not _is_finite(own)}
        for batch in self._pieces():
            if not _is_finite(list(map(_as_array, self._boundary(batch)))):
                return "the input of the layers that train"
            for layer, output in self.activations(batch):
                if layer in broken or not _is_finite([output]):
                    return f"the {'weights' if layer in broken else 'output'} of {layer.name}"
        for batch in self._pieces():
            for layer, own in reversed(self.gradients(batch).items()):
                if not _is_finite([np.square(gradient).sum() for gradient in own]):
                    return f"the gradient of {layer.name}"
        return ""

    @cached_property
    def _batch(self) -> Batch:
        batch = dict(keras.tree.map_structure(np.asarray, self._read_batch()))
        ids, tensors = batch.pop("ids"), keras.tree.map_structure(ops.convert_to_tensor, batch)
        finished = transform_batch(tensors, self._objective.features)
        return dict(keras.tree.map_structure(np.asarray, finished), ids=ids)

    def _boundary(self, batch: Batch) -> list[Tensor]:
        with self._scope({}):
            return self._objective.boundary(batch)

    def _pieces(self) -> Iterator[Batch]:
        batch = {key: values for key, values in self._batch.items() if key != "ids"}
        for start in range(0, len(self._batch["ids"]), _ROWS):
            rows = slice(start, start + _ROWS)
            yield keras.tree.map_structure(lambda v, at=rows: ops.convert_to_tensor(v[at]), batch)

    def _scope(self, changed: dict[int, Tensor]) -> Any:
        values = self._values | changed
        mapping = [(variable, values[id(variable)]) for variable in self._objective.variables]
        return keras.StatelessScope(mapping, collect_losses=True)

    def _by_layer(self, values: dict[int, Tensor]) -> dict[Any, list[Any]]:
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
    with tf.GradientTape() as tape:
        tape.watch(values)
        result = function(values)
    gradients = tape.gradient(result, values, unconnected_gradients="zero")
    return list(map(tf.convert_to_tensor, gradients))


def _as_array(tensor: Tensor) -> Any:
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


def _is_finite(arrays: Sequence[Any]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
