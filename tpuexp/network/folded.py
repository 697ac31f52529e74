"""Runs a frozen network with each BatchNorm folded into the convolution before it.

TensorFlow then does a convolution, its bias and its activation in one pass over the memory. XLA
does that by itself.
"""

from collections import Counter

import keras
from keras import layers, ops

from tpuexp.network.blocks import replay, sorted_nodes
from tpuexp.typing import Tensor


def call_folded(model: keras.Model, inputs: Tensor) -> Tensor:
    """Return `model(inputs, training=False)`, within rounding. It reads the current weights."""
    nodes = sorted_nodes(model)
    uses = Counter(id(tensor) for node in nodes for tensor in node.input_tensors)
    uses.update(map(id, model.outputs))
    producers = {id(node.outputs[0]): node for node in nodes}
    swapped: dict[object, keras.Operation] = {}
    for node in nodes:
        if type(node.operation) is layers.BatchNormalization and len(node.input_tensors) == 1:
            before = producers.get(given := id(node.input_tensors[0]))
            if before and uses[given] == 1 and _can_fold(before.operation, node.operation):
                swapped[before] = _Folded(before.operation, node.operation)
                swapped[node] = _Unchanged()
    # Only a call of the whole model overrules a layer that was called with training=True.
    if not swapped or any(node.arguments.kwargs.get("training") for node in nodes):
        return model(inputs, training=False)
    return replay(model, inputs, [], lambda node, _: swapped.get(node, node.operation))


def _can_fold(convolution: keras.Operation, norm: layers.BatchNormalization) -> bool:
    return (
        type(convolution) in (layers.Conv2D, layers.DepthwiseConv2D)
        and convolution.activation is keras.activations.linear
        and convolution.data_format == "channels_last"
        and convolution.compute_dtype == "float32"
        and norm.axis in (-1, 3)
    )


class _Folded(keras.Operation):  # type: ignore[misc]
    def __init__(self, convolution: keras.Layer, norm: layers.BatchNormalization) -> None:
        super().__init__()
        self._convolution, self._norm = convolution, norm

    def call(self, inputs: Tensor, **ignored: object) -> Tensor:
        own, norm = self._convolution, self._norm
        scale = ops.rsqrt(norm.moving_variance + norm.epsilon) * (norm.gamma if norm.scale else 1)
        bias = ((own.bias if own.use_bias else 0) - norm.moving_mean) * scale
        bias += norm.beta if norm.center else 0
        if isinstance(own, layers.Conv2D):
            outputs = own.convolution_op(inputs, own.kernel * scale)
        else:
            kernel = own.kernel * ops.reshape(scale, own.kernel.shape[2:])
            options = own.strides, own.padding, own.data_format, own.dilation_rate
            outputs = ops.depthwise_conv(inputs, kernel, *options)
        return ops.add(outputs, ops.reshape(bias, (1, 1, 1, -1)))


class _Unchanged(keras.Operation):  # type: ignore[misc]
    def call(self, inputs: Tensor, **ignored: object) -> Tensor:
        return inputs
