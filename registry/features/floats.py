"""Numbers in a shard: as bytes of float64, since a TFRecord's own floats lose digits."""

import math
import re
from typing import Any

import numpy as np

from tpuexp import UnusableValue

_BLANKS = {"", "nan", "na", "null", "none", "?", "n/a"}
_LARGEST = 1e150  # its square is still finite


def as_floats(values: Any) -> Any:
    """A column as a NumPy array with NaN for a blank."""
    if hasattr(values, "to_numpy"):
        values = values.to_numpy(zero_copy_only=False)
    floats = np.asarray(values, np.float64)
    return np.where(np.isfinite(floats), np.clip(floats, -_LARGEST, _LARGEST), np.nan)


def as_float_list(value: Any) -> Any:
    """From numbers, or from text such as `1 2.5`, `[1, 2.5]` or `1;2,5`."""
    try:
        if isinstance(value, bytes | str):
            value = _numbers_in(value.decode() if isinstance(value, bytes) else value)
        return as_floats([] if value is None else value).ravel()
    except ValueError as error:
        raise UnusableValue(f"it is not a list of numbers ({str(error)[:80]})") from error


def packed(rows: Any) -> Any:
    """A matrix as a pyarrow array with the bytes of each row."""
    import pyarrow as pa

    rows = np.ascontiguousarray(rows, "<f8")
    kind = pa.binary(8 * rows.shape[1])
    return pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(rows)]).cast(pa.binary())


def unpacked(stored: Any) -> Any:
    """The matrix again, with NaN to fill its short rows."""
    offsets = np.frombuffer(stored.buffers()[1], np.int32)[stored.offset :][: len(stored) + 1]
    lengths = np.diff(offsets) // 8
    rows = np.full((len(stored), max(lengths.max(), 1)), np.nan)
    content = memoryview(stored.buffers()[2] or b"")[offsets[0] : offsets[-1]]
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = np.frombuffer(content, "<f8")
    return rows


def standardized(stored: Any, length: int, means: Any, deviations: Any) -> Any:
    """A batch of stored lists, cut or filled to `length`. Each value is paired with 1 if known."""
    import tensorflow as tf

    values = tf.io.decode_raw(stored, tf.float64, fixed_length=8 * length)
    is_given = tf.sequence_mask(tf.strings.length(stored) // 8, length)
    return standardized_rows(tf.where(is_given, values, np.float64(np.nan)), means, deviations)


def standardized_rows(values: Any, means: Any, deviations: Any) -> Any:
    import tensorflow as tf

    is_known = tf.math.is_finite(values)
    scaled = tf.clip_by_value((values - np.array(means)) / np.array(deviations), -1e9, 1e9)
    scaled = tf.where(is_known, tf.cast(scaled, tf.float32), 0.0)
    return tf.stack([scaled, tf.cast(is_known, tf.float32)], axis=-1)


def spelled(numbers: Any, most: int = 24) -> str:
    """For a report. A blank is a dash."""
    shown = ["-" if math.isnan(number) else f"{number:.6g}" for number in numbers[:most]]
    return " ".join(shown + ["..."] * (len(numbers) > most))


def rounded(values: Any, deviation: float) -> Any:
    """Without the digits that are only float32's noise."""
    return np.round(values, 5 - math.floor(math.log10(deviation)))


def _numbers_in(text: str) -> list[float]:
    text = text.strip()
    inner = re.sub(r"[\[\]()]", " ", text).strip()
    # Between numbers that something else parts, a comma can only be a decimal mark.
    if ";" in inner or (inner == text and re.search(r"\d\s+[-+\d]", inner)):
        cells = re.split(r"\s*;\s*|\s+", inner.replace(",", "."))
    else:
        cells = re.split(r"\s*[,|]\s*|\s+", inner) if inner else []
    return [math.nan if cell.lower() in _BLANKS else float(cell) for cell in cells]
