"""Reads the rows of JSON Lines, or of a JSON array of objects."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tpuexp import UserError

from ..blocks import SPACE, Rows, check_lengths, stripped
from ..formatting import spelled
from .layout import MAX_CELL, Layout, check_width, shown
from .streams import Visit
from .text import text_chunks

_BETWEEN = re.compile(r"[\s,\ufeff]*")
_BATCH_ROWS, _BATCH_CHARACTERS = 8192, 4 << 20


def json_rows(visit: Visit, layout: Layout) -> Iterator[Rows]:
    records, numbers, size = [], [], 0
    item, value = 0, None
    for item, (line, length, value) in enumerate(_values(visit, layout), 1):
        if item == 1 and length > _BATCH_CHARACTERS and layout.format == "json":
            _refuse_whole_table(value, visit)  # before it meets the limits, which would mislead
        number = item if layout.format == "json_array" else line
        if not isinstance(value, dict):
            raise UserError(
                f"{layout.unit.title()} {number} of {visit.name} is not an object:"
                f" {shown(json.dumps(value))}",
                'Each row names its cells, as in {"age": 39, "city": "Oslo"}.',
            )
        records.append(_flat(value) if dict in map(type, value.values()) else value)
        numbers.append(number)
        size += length
        if len(records) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
            yield _rows(records, numbers, visit, layout)
            records, numbers, size = [], [], 0
    if item == 1 and layout.format == "json":
        _refuse_whole_table(value, visit)
    if records:
        yield _rows(records, numbers, visit, layout)


def _refuse_whole_table(only: Any, visit: Visit) -> None:
    """A web service's answer, or pandas' default, would pass for one row."""
    parts = list(only.values())
    has_rows = any(isinstance(part, list) and dict in map(type, part) for part in parts)
    by_column = parts and all(isinstance(p, dict) and all(map(str.isdigit, p)) for p in parts)
    if has_rows or by_column or {"columns", "data"} <= only.keys():
        raise UserError(
            f"{visit.name} is one JSON object with a whole table inside.",
            "Save the rows as JSON Lines, or as an array of objects.",
            'In pandas that is to_json(orient="records", lines=True).',
        )


def _values(visit: Visit, layout: Layout) -> Iterator[tuple[int, int, Any]]:
    """Each value with its line and length. One that is indented may span lines, and chunks."""
    decode = json.JSONDecoder(strict=False).raw_decode
    brackets = ["[", "]"] if layout.format == "json_array" else []
    text, line = "", 1
    for _, chunk in text_chunks(visit, layout.encoding):
        text, end = text + chunk.decode(), 0
        while (start := _next_value(text, end)) < len(text):
            line, end = line + text.count("\n", end, start), start
            if brackets and text[start] == brackets[0]:
                end, brackets = start + 1, brackets[1:]
                continue
            try:
                value, end = decode(text, start)
            except (ValueError, RecursionError) as error:
                if getattr(error, "pos", 0) >= len(text) and len(text) - start < 4 * MAX_CELL:
                    break
                raise _not_json(visit, line, text[start:], error) from error
            yield line, end - start, value
            line += text.count("\n", start, end)
        text = text[end:]
    if text.strip() or brackets:
        raise UserError(f"{visit.name} is cut short: its JSON breaks off at line {line}.")


def _next_value(text: str, start: int) -> int:
    match = _BETWEEN.match(text, start)
    return match.end() if match else start


def _not_json(visit: Visit, line: int, text: str, error: Exception) -> UserError:
    reason = getattr(error, "msg", "it is too long or too deeply nested").removesuffix(" at")
    start = shown(text[:200].partition("\n")[0])
    return UserError(
        f"Line {line} of {visit.name} is not valid JSON ({reason}): {start}",
        "Mend it. If it is the last line, the file may be cut short.",
    )


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    cells = {}
    for key, value in record.items():
        if isinstance(value, dict):
            cells.update(_flat(value, f"{prefix}{key}."))
        else:
            cells[prefix + key] = value
    return cells


def _rows(records: list[dict[str, Any]], numbers: list[int], visit: Visit, layout: Layout) -> Rows:
    keys = list({key: None for record in records for key in record})
    check_width(len(keys), visit.name)
    columns: dict[str, pa.Array] = {}
    for key in keys:
        cells = _text([spelled(record.get(key)) for record in records])
        check_lengths(cells, lambda row: f"{layout.unit} {numbers[row]} of {visit.name}")
        name = _whole(key.strip(SPACE))
        columns[name if name and name not in columns else key or "column_1"] = stripped(cells)
    # Empty objects are rows too, which a table with no columns could not count.
    table = pa.table(columns or {"": pa.nulls(len(records), pa.string())})
    return Rows(table, np.array(numbers, np.int64))


def _text(cells: list[str]) -> pa.Array:
    try:
        return pa.array(cells, pa.string())
    except UnicodeEncodeError:
        return pa.array([_whole(cell) for cell in cells], pa.string())


def _whole(text: str) -> str:
    """Text that was cut to a length can end in half an emoji, which UTF-8 cannot hold."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)
