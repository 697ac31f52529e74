"""Depthwise and 1×1 convolutions for JAX on a CPU, where XLA's own are many times slower."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import jax

from tpuexp.typing import Tensor


def with_fast_convolutions(
    function: Callable[..., Tensor], devices: Sequence[jax.Device]
) -> Callable[..., Tensor]:
    """Return the function to trace for these devices. Only on a CPU does it differ."""
    if devices[0].platform != "cpu":
        return function

    @wraps(function)
    def on_a_cpu(*arguments: object) -> Tensor:
        replacement = partial(_convolution, jax.lax.conv_general_dilated)
        with patch.object(jax.lax, "conv_general_dilated", replacement):
            return function(*arguments)

    return on_a_cpu


def _convolution(
    stock: Callable[..., Tensor], images: Tensor, kernel: Tensor, *given: Any, **options: Any
) -> Tensor:
    """Replace a plain convolution as Keras asks for it, and leave all others to `stock`."""
    channels = images.shape[-1]
    layout = ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))  # channels last
    is_plain = (
        len(given) == 2
        and isinstance(given[1], str)
        and options.keys() == {"rhs_dilation", "dimension_numbers", "feature_group_count"}
        and tuple(options["dimension_numbers"]) == layout
        and tuple(options["rhs_dilation"]) == (1, 1)
    )
    groups = options.get("feature_group_count")
    if is_plain and groups == channels > 1 and kernel.shape[2:] == (1, channels):
        return _depthwise_by_shifts(images, kernel, *given)
    if is_plain and groups == 1 and kernel.shape[:2] == (1, 1):
        down, across = given[0]
        return images[:, ::down, ::across] @ kernel[0, 0]
    return stock(images, kernel, *given, **options)


def _depthwise_by_shifts(
    images: Tensor, kernel: Tensor, strides: Sequence[int], padding: str
) -> Tensor:
    rows, columns = kernel.shape[:2]
    pads = jax.lax.padtype_to_pads(images.shape[1:3], (rows, columns), strides, padding)
    padded = jax.numpy.pad(images.astype("float32"), ((0, 0), *pads, (0, 0)))
    count, height, width, channels = padded.shape
    window = count, height - rows + 1, width - columns + 1, channels

    def term(row: Tensor, column: Tensor) -> Tensor:
        shifted = jax.lax.dynamic_slice(padded, (0, row, column, 0), window)
        strided = jax.lax.slice(shifted, (0, 0, 0, 0), window, (1, *strides, 1))
        return strided * kernel[row, column, 0].astype("float32")

    def add(position: Tensor, total: Tensor) -> Tensor:
        return total + term(position // columns, position % columns)

    # In a loop, or XLA would work out all the terms anew for each op that reads their sum.
    total = jax.lax.fori_loop(1, rows * columns, jax.checkpoint(add), term(0, 0))
    return total.astype(images.dtype)
