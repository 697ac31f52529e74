"""Where in a photo a model found the class that it predicts, by one gradient of its score."""

import math
from collections.abc import Callable, Sequence
from itertools import count

import keras
import numpy as np
from keras import ops

from tpuexp.network.blocks import LayerCall, holds_attention, replay
from tpuexp.typing import Array, Tensor


class Saliency:
    """Maps the last feature map of a convolutional network, or the patches of a Transformer.

    For the first it is Grad-CAM, with each position's own gradient (HiResCAM). That product is 0
    before a layer normalization, so a patch counts by how far changing it would move the score.
    """

    def __init__(self, model: keras.Model, photos: Sequence[int]) -> None:
        """`model` maps a list of inputs to logits. `photos` are the positions of the photo."""
        self._model = model
        inputs = [keras.Input(x.shape[1:], dtype=x.dtype) for x in model.inputs]
        calls: list[LayerCall] = []
        replay(model, inputs, calls)
        wanted = _last_maps(calls, {id(inputs[position]) for position in photos})
        self._shapes = {
            index: call.outputs[0].shape[1:]
            for index, call in enumerate(calls)
            if id(call.outputs[0]) in wanted
        }

    def maps(self, inputs: Sequence[Tensor], classes: Sequence[int], side: int) -> Array | None:
        """Return a square from 0 to 1 for each photo, or None if the model has no gradient."""

        def score(offsets: dict[int, Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
            logits, activations = self._run(inputs, offsets)
            chosen = ops.one_hot(np.array(classes), logits.shape[-1])
            return ops.sum((chosen - 1 / logits.shape[-1]) * logits), activations

        zeros = {index: ops.zeros((len(classes), *shape)) for index, shape in self._shapes.items()}
        gradients, activations = _gradients(score, zeros)
        maps = [
            _as_map(np.asarray(gradient), np.asarray(activations[index]))
            for index, gradient in gradients.items()
            if gradient is not None
        ]
        if not maps:
            return None
        # An ensemble's members, and a run's folds, each have a map.
        resized = (ops.image.resize(own[..., None], (side, side)) for own in maps)
        total: Array = np.array(sum(resized))[..., 0]
        total /= np.maximum(total.max(axis=(1, 2), keepdims=True), 1e-30)
        return total

    def _run(
        self, inputs: Sequence[Tensor], offsets: dict[int, Tensor]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """An offset of zero has the gradient of the output that it is added to."""
        numbers, activations = count(), dict[int, Tensor]()

        def call(operation: keras.Operation, index: int) -> Callable[..., Tensor]:
            def with_offset(*args: object, **kwargs: object) -> Tensor:
                activations[index] = operation(*args, **kwargs) + offsets[index]
                return activations[index]

            return with_offset if index in offsets else operation

        logits = replay(
            self._model, list(inputs), [], lambda node, _: call(node.operation, next(numbers))
        )
        return logits, activations


def _last_maps(calls: list[LayerCall], photos: set[int]) -> set[int]:
    """Return the ids of the last tensors that still have the photo's layout."""
    from_photo, laid_out = set(photos), set[int]()
    for call in calls:
        if call.kind != "Flip" and any(id(tensor) in from_photo for tensor in call.inputs):
            from_photo |= set(map(id, call.outputs))
            if len(shape := call.outputs[0].shape) == 4 and min(shape[1:3]) > 1:
                laid_out.add(id(call.outputs[0]))
            elif holds_attention(call) and len(call.inputs[0].shape) == 3:
                laid_out.add(id(call.inputs[0]))
    earlier: set[int] = set()
    for call in reversed(calls):
        if any(id(tensor) in laid_out or id(tensor) in earlier for tensor in call.outputs):
            earlier |= set(map(id, call.inputs))
    return laid_out - earlier


def _gradients(
    function: Callable[[Tensor], tuple[Tensor, Tensor]], values: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of a function's first result, and its second result."""
    if keras.backend.backend() == "jax":
        import jax

        gradients, others = jax.jit(jax.grad(function, has_aux=True))(values)
        return gradients, others
    import tensorflow as tf

    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(values)
        result, others = function(values)
    return tape.gradient(result, values), others


def _as_map(gradients: Array, activations: Array) -> Array:
    if activations.ndim == 4:
        evidence: Array = np.maximum((gradients * activations).sum(axis=-1), 0)
        return evidence
    side = math.isqrt(activations.shape[1])  # The patches come after the class token.
    effects: Array = np.linalg.norm(gradients, axis=-1) * np.linalg.norm(activations, axis=-1)
    return effects[:, -side * side :].reshape(-1, side, side)
