"""Images of more than 8 bits a channel: how they are stored, and the scale that they share.

Such a file rarely uses its whole range, and only the data set can say which part it does use. So
a shard keeps the resized values as they are, and `parse` scales them once the levels are fitted.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tpuexp.typing import Array

from ...lazy import tf
from .. import statistics as stats
from ..statistics import Sketch

SIXTEEN_BIT_WHITE = 65535
Extremes = tuple[Sketch, Sketch]
"""The lowest and the highest value of each image."""

_HEADER = 3  # the image's lowest value, its highest, and the white that its own file suggests
_OUTLYING_SHARE = 0.05


def pack(pixels: Array, lowest: float, highest: float, own_white: float) -> bytes:
    """`pixels` has rows, columns and one channel or all. Padding is NaN."""
    return np.append([lowest, highest, own_white], pixels).astype("<f4").tobytes()


def extremes_of(stored: Sequence[bytes]) -> Extremes:
    pairs = np.array([np.frombuffer(image, "<f4", 2) for image in stored], float).reshape(-1, 2)
    return stats.sketch_of(pairs[:, 0]), stats.sketch_of(pairs[:, 1])


def fit_levels(extremes: Extremes, *, is_all_deep: bool) -> list[float] | None:
    """Return the values of black and white, or None if no image shows a range."""
    lows, highs = extremes
    if not lows[0]:
        return None
    # A few saturated images must not push all the others into a few grey levels.
    (usual_low,) = stats.quantiles(lows, [_OUTLYING_SHARE])
    (usual_high,) = stats.quantiles(highs, [1 - _OUTLYING_SHARE])
    margin = usual_high - usual_low or np.inf
    low, high = max(lows[0][0], usual_low - margin), min(highs[0][-1], usual_high + margin)
    # Beside 8-bit images, zero stays black. A thermal camera's values may lie far above it.
    if low >= 0 and (low <= high / 2 or not is_all_deep):
        whole_bits = 2 ** int(np.ceil(high)).bit_length() - 1
        low, high = 0, whole_bits if whole_bits <= 2 * high else high
    return [float(low), float(high)] if low < high else None


def to_bytes(stored: bytes, levels: Sequence[float] | None, shape: tuple[int, ...]) -> Array:
    """Return a packed image's pixels from 0 to 255."""
    header, values = np.split(np.frombuffer(stored, "<f4"), [_HEADER])
    black, white = levels or (0, header[-1])
    shares = np.clip(np.nan_to_num((values - black) / (white - black)), 0, 1)
    return np.broadcast_to(np.rint(255 * shares).astype(np.uint8).reshape(*shape[:2], -1), shape)


def to_bytes_in_graph(
    stored: tf.Tensor, levels: Sequence[float] | None, shape: tuple[int, ...]
) -> tf.Tensor:
    numbers = tf.io.decode_raw(stored, tf.float32)
    pixels = scaled(numbers[_HEADER:], levels or (0.0, numbers[_HEADER - 1]))
    return tf.broadcast_to(tf.reshape(tf.cast(pixels, tf.uint8), [*shape[:2], -1]), shape)


def scaled(values: tf.Tensor, levels: Sequence[float]) -> tf.Tensor:
    black, white = levels
    shares = tf.where(tf.math.is_nan(values), 0.0, (values - black) / (white - black))
    return tf.round(255 * tf.clip_by_value(shares, 0, 1))
