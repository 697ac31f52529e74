"""Values that come in a request, read as they would be in a table's file."""

import math
from contextlib import suppress
from typing import Any

import pyarrow as pa

from tpuexp import Features, UnusableValue, UserError

from ..blocks import SPACE, Block
from ..formatting import spelled
from ..options import Reading
from .columns import Conventions
from .missing import blank_spellings
from .values import PROSE_TYPES, Converter


def cleaned(reading: Reading, features: Features, name: str, value: Any) -> Any:
    """Each cell is read by itself, so that no request can change how another is understood."""
    kind = features.inputs[name].name
    if isinstance(value, float):
        is_blank = reading.blanks and spelled(value) in blank_spellings(reading, wide=True)[0]
        return None if is_blank else value
    if not isinstance(value, str):
        return value
    cell = value.strip(SPACE)
    if kind in ("number", "date"):
        return _measure(reading, features, name, cell)
    spellings, words = _blanks(reading, features, name)
    return None if cell.encode().lower().decode() in spellings and cell not in words else cell


def cleaned_in_graph(reading: Reading, features: Features, name: str, raw: Any) -> Any:
    import tensorflow as tf

    def is_among(values: Any, options: list[Any]) -> Any:
        return tf.reduce_any(values[:, None] == tf.constant(options, values.dtype), axis=1)

    raw_type = features.inputs[name].raw_type
    if raw_type == "number" and (numbers := _blank_numbers(reading)):
        return tf.where(is_among(raw, numbers), tf.constant(math.nan, raw.dtype), raw)
    if raw_type not in ("text", "items"):
        return raw
    cells = tf.strings.regex_replace(raw, f"^[{SPACE}]+|[{SPACE}]+$", "")
    spellings, words = _blanks(reading, features, name)
    is_blank = is_among(tf.strings.lower(cells), spellings) & ~is_among(cells, words)
    return tf.where(is_blank, "", cells)


def _blanks(reading: Reading, features: Features, name: str) -> tuple[list[str], list[str]]:
    kind = features.inputs[name].name
    is_wide = kind == "date" or name in features.notes.get("numeric_classes", ())
    return ([""], []) if kind in PROSE_TYPES else blank_spellings(reading, wide=is_wide)


def _blank_numbers(reading: Reading) -> list[float]:
    numbers = []
    for cell in reading.blanks:
        with suppress(ValueError):
            numbers.append(float(cell))
    return numbers


def _measure(reading: Reading, features: Features, name: str, cell: str) -> float | None:
    converter = Converter(reading, Conventions(**features.notes["conventions"]))
    block = Block(pa.table({name: pa.array([cell or None], pa.string())}))
    kind = features.inputs[name].name
    try:
        (value,) = converter.measures(block, name, kind)
    except UserError as error:
        plain = "a JSON number" if kind == "number" else "a date such as 2025-12-31"
        raise UnusableValue(f"{cell[:40]!r} is not clearly a {kind}; send {plain}") from error
    return None if math.isnan(value) else float(value)
