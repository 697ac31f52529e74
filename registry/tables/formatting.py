"""Formats typed values as text that can be parsed in only one way."""

import json
import math
import re
from datetime import date, datetime, time, timedelta

import pyarrow as pa
import pyarrow.compute as pc

# As text, the point in 1.234 might separate thousands. So it is written as 1.2340.
_LIKE_THOUSANDS = r"^(-?[1-9]\d{0,2}\.\d{3})$"
_LARGEST_WHOLE = 2.0**63


def format_value(value: object) -> str:
    """Format a Python value. A missing value becomes the empty string."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return _format_float(value)
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=format_value)
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, date | time):
        return value.isoformat()
    return _format_float(value.total_seconds()) if isinstance(value, timedelta) else str(value)


def format_array(values: pa.Array) -> pa.Array:
    """Format an Arrow column, unless it is text or binary. A missing value becomes null."""
    kind = values.type
    if kind in (pa.string(), pa.binary()):
        return values
    if pa.types.is_floating(kind):
        return _format_floats(values)
    if pa.types.is_decimal(kind):
        return _pad_ambiguous(pc.replace_substring_regex(values.cast(pa.string()), r"\.0+$", ""))
    if pa.types.is_timestamp(kind):
        return _format_timestamps(values)
    if pa.types.is_duration(kind):
        per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[kind.unit]
        return _format_floats(
            pc.divide(values.cast(pa.int64()).cast(pa.float64(), safe=False), per_second)
        )
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        return pa.array([format_value(value) for value in values.to_pylist()], pa.string())
    return values.cast(pa.string())


def format_table(table: pa.Table) -> pa.Table:
    return pa.table([format_array(column) for column in table.columns], names=table.column_names)


def _format_float(value: float) -> str:
    if math.isnan(value):
        return ""
    if value.is_integer() and abs(value) < _LARGEST_WHOLE:
        return str(int(value))
    text = repr(value)
    return f"{text}0" if text[-4:-3] == "." and re.match(_LIKE_THOUSANDS, text) else text


def _format_floats(values: pa.Array) -> pa.Array:
    whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), _LARGEST_WHOLE))
    text = values.cast(pa.int64(), safe=False).cast(pa.string())
    if not pc.all(whole).as_py():
        text = pc.if_else(whole, text, _pad_ambiguous(values.cast(pa.string())))
    return pc.if_else(pc.is_nan(values), pa.scalar(None, pa.string()), text)


def _pad_ambiguous(text: pa.Array) -> pa.Array:
    alike = pc.match_substring_regex(text, _LIKE_THOUSANDS)
    return pc.if_else(alike, pc.binary_join_element_wise(text, "0", ""), text)


def _format_timestamps(values: pa.Array) -> pa.Array:
    text = values.cast(pa.timestamp(values.type.unit)).cast(pa.string())  # in UTC, if it has a zone
    if values.type.tz:
        return pc.binary_join_element_wise(pc.replace_substring_regex(text, r"\.0+$", ""), "Z", "")
    return pc.replace_substring_regex(text, r"( 00:00:00(\.0+)?|\.0+)$", "")
