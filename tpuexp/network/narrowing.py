"""`hparams.conv_widths`: a network built again, with other numbers of filters."""

from collections.abc import Sequence
from typing import Any

import keras

from tpuexp.core.errors import ConfigError, first_line
from tpuexp.network.blocks import joined, replay, steps_of
from tpuexp.typing import Tensor

_KEY = "hparams.conv_widths"


def convolutions(model: Any) -> list[Any]:
    """In the order of `hparams.conv_widths`."""
    layers = dict.fromkeys(step.operation for step in steps_of(model))
    return [layer for layer in layers if type(layer) is keras.layers.Conv2D]


def narrowed(inputs: list[Tensor], representation: Tensor, widths: Sequence[int]) -> Tensor:
    body = joined(inputs, representation)
    layers = convolutions(body)
    if len(layers) != len(widths):
        raise ConfigError(
            f"{_KEY} has {len(widths)} widths, and the model {len(layers)} convolutions.", key=_KEY
        )
    filters = dict(zip(layers, widths, strict=True))

    def swap(node: Any, given: list[Tensor]) -> Any:
        layer = node.operation
        fits = [t.shape for t in given] == [t.shape for t in node.input_tensors]
        if layer not in filters and (fits or not getattr(layer, "weights", None)):
            return layer
        own = {"filters": filters[layer]} if layer in filters else {}
        return type(layer).from_config(layer.get_config() | own)

    try:
        return replay(body, inputs, [], swap)
    except ValueError as error:
        raise ConfigError(f"{_KEY} do not fit together: {first_line(error)}", key=_KEY) from error
