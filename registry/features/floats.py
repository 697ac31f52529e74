"""Stores numbers as the bytes of float64, since a TFRecord's own floats lose digits."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

import numpy as np

from tpuexp import UnusableValue
from tpuexp.typing import Array

from ..lazy import pa, tf

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MISSING = {"", "nan", "na", "null", "none", "?", "n/a"}
_LARGEST = 1e150  # Its square is still finite.


def as_floats(values: object) -> Array:
    """Convert a column to a NumPy array, with NaN for a missing value."""
    if hasattr(values, "to_numpy"):
        values = values.to_numpy(zero_copy_only=False)
    floats = np.asarray(values, np.float64)
    return np.where(np.isfinite(floats), np.clip(floats, -_LARGEST, _LARGEST), np.nan)


def as_float_list(value: object) -> Array:
    """Convert a list of numbers, or text such as `1 2.5`, `[1, 2.5]` or `1;2,5`, to an array."""
    try:
        if isinstance(value, bytes | str):
            value = _parse_numbers(value.decode() if isinstance(value, bytes) else value)
        return as_floats([] if value is None else value).ravel()
    except ValueError as error:
        raise UnusableValue(f"it is not a list of numbers ({str(error)[:80]})") from error


def _parse_numbers(text: str) -> list[float]:
    text = text.strip()
    inner = re.sub(r"[\[\]()]", " ", text).strip()
    # If semicolons or spaces separate the numbers, a comma can only be a decimal mark.
    if ";" in inner or (inner == text and re.search(r"\d\s+[-+\d]", inner)):
        cells = re.split(r"\s*;\s*|\s+", inner.replace(",", "."))
    else:
        cells = re.split(r"\s*[,|]\s*|\s+", inner) if inner else []
    return [math.nan if cell.lower() in _MISSING else float(cell) for cell in cells]


def pack_rows(rows: Array) -> pa.Array:
    """Return the bytes of each row of a matrix."""
    rows = np.ascontiguousarray(rows, "<f8")
    kind = pa.binary(8 * rows.shape[1])
    return pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(rows)]).cast(pa.binary())


def unpack_rows(stored: pa.Array) -> Array:
    """Invert `pack_rows`, padding short rows with NaN."""
    offsets = np.frombuffer(stored.buffers()[1], np.int32)[stored.offset :][: len(stored) + 1]
    lengths = np.diff(offsets) // 8
    rows = np.full((len(stored), max(lengths.max(), 1)), np.nan)
    content = memoryview(stored.buffers()[2] or b"")[offsets[0] : offsets[-1]]
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = np.frombuffer(content, "<f8")
    return rows


def parse_rows(stored: tf.Tensor, length: int) -> tf.Tensor:
    """Decode a batch of stored lists, truncated or padded with NaN to `length`."""
    values = tf.io.decode_raw(stored, tf.float64, fixed_length=8 * length)
    is_given = tf.sequence_mask(tf.strings.length(stored) // 8, length)
    return tf.where(is_given, values, np.float64(np.nan))


def standardize(values: tf.Tensor, means: ArrayLike, deviations: ArrayLike) -> tf.Tensor:
    """Return the pair (standardized value, 1) for each known value, and (0, 0) for the others."""
    is_known = tf.math.is_finite(values)
    scaled = tf.clip_by_value((values - np.array(means)) / np.array(deviations), -1e9, 1e9)
    scaled = tf.where(is_known, tf.cast(scaled, tf.float32), 0.0)
    return tf.stack([scaled, tf.cast(is_known, tf.float32)], axis=-1)


def format_numbers(numbers: Array, limit: int = 24) -> str:
    """Format numbers for a report, with a dash for a missing one."""
    text = " ".join("-" if math.isnan(number) else f"{number:.6g}" for number in numbers[:limit])
    return f"{text} ..." if len(numbers) > limit else text


def round_to_float32(values: Array, deviation: float) -> Array:
    """Round predictions, dropping the digits that are only the noise of float32."""
    return np.round(values, 5 - math.floor(math.log10(deviation)))
