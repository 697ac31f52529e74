"""Applies `hparams.conv_widths`: builds a network again with other numbers of filters."""

from collections.abc import Sequence

import keras
from keras.src.ops.node import Node

from tpuexp.core.errors import ConfigError, first_line
from tpuexp.network.blocks import layer_calls, make_model, replay
from tpuexp.typing import Tensor

_KEY = "hparams.conv_widths"


def convolutions(model: keras.Model) -> list[keras.layers.Conv2D]:
    """Return the model's convolutions, in the order of `hparams.conv_widths`."""
    layers = dict.fromkeys(call.operation for call in layer_calls(model))
    return [layer for layer in layers if type(layer) is keras.layers.Conv2D]


def with_widths(inputs: list[Tensor], representation: Tensor, widths: Sequence[int]) -> Tensor:
    """Return the representation as computed by convolutions with these numbers of filters."""
    body = make_model(inputs, representation)
    layers = convolutions(body)
    if len(layers) != len(widths):
        raise ConfigError(
            f"{_KEY} has {len(widths)} widths, and the model {len(layers)} convolutions.", key=_KEY
        )
    filters = dict(zip(layers, widths, strict=True))

    def rebuild(node: Node, new_inputs: list[Tensor]) -> keras.Operation:
        layer = node.operation
        if layer in filters:
            return type(layer).from_config(layer.get_config() | {"filters": filters[layer]})
        same_shapes = [t.shape for t in new_inputs] == [t.shape for t in node.input_tensors]
        if same_shapes or not getattr(layer, "weights", None):
            return layer
        return type(layer).from_config(layer.get_config())

    try:
        return replay(body, inputs, [], rebuild)
    except ValueError as error:
        raise ConfigError(f"{_KEY} do not fit together: {first_line(error)}", key=_KEY) from error
