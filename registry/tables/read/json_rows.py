"""Reads the rows of JSON Lines, or of a JSON array of objects."""

import json
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tpuexp import UserError
from tpuexp.typing import JsonObject

from ..blocks import MAX_CELL, SPACE, RowBatch, check_cell_lengths, check_width, strip_cells
from ..formatting import format_value
from ..names import quote
from .scan import FileScan, Layout
from .text import detect_encoding, text_chunks

_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_BATCH_ROWS, _BATCH_CHARACTERS = 8192, 4 << 20


def detect_layouts(scan: FileScan, start: bytes) -> list[Layout]:
    # Without byte-order marks and zeros, JSON's punctuation is the same in every encoding.
    start = start.translate(None, delete=b"\0\xef\xbb\xbf\xfe\xff")
    found = re.match(rb'\s*(?:(\[)\s*[\[{\]]|\{\s*["}])', start)
    if not found or scan.options.separator != "auto":
        return []
    return [Layout("json", unit="item" if found[1] else "line", encoding=detect_encoding(scan))]


def read_batches(scan: FileScan, layout: Layout) -> Iterator[RowBatch]:
    is_array = layout.unit == "item"
    records, numbers, size = [], [], 0
    item, record = 0, {}
    for item, (line, length, value) in enumerate(_decode_values(scan, layout), 1):
        number = item if is_array else line
        if not isinstance(value, dict):
            raise UserError(
                f"{layout.unit.title()} {number} of {scan.name} is not an object:"
                f" {quote(json.dumps(value))}",
                'Each row names its cells, as in {"age": 39, "city": "Oslo"}.',
            )
        record = value
        if item == 1 and length > _BATCH_CHARACTERS and not is_array:
            _check_not_whole_table(record, scan)  # before it hits a limit, which would mislead
        records.append(_flatten(record) if dict in map(type, record.values()) else record)
        numbers.append(number)
        size += length
        if len(records) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
            yield _make_batch(records, numbers, scan, layout.unit)
            records, numbers, size = [], [], 0
    if item == 1 and not is_array:
        _check_not_whole_table(record, scan)
    if records:
        yield _make_batch(records, numbers, scan, layout.unit)


def _check_not_whole_table(only: JsonObject, scan: FileScan) -> None:
    """Refuse a web service's response, or pandas' default, which would be read as one row."""
    parts = list(only.values())
    has_rows = any(isinstance(part, list) and dict in map(type, part) for part in parts)
    by_column = parts and all(isinstance(p, dict) and all(map(str.isdigit, p)) for p in parts)
    if has_rows or by_column or {"columns", "data"} <= only.keys():
        raise UserError(
            f"{scan.name} is one JSON object with a whole table inside.",
            "Save the rows as JSON Lines, or as an array of objects.",
            'In pandas that is to_json(orient="records", lines=True).',
        )


def _decode_values(scan: FileScan, layout: Layout) -> Iterator[tuple[int, int, object]]:
    """Yield each value's line, length and content. An indented one may span lines and chunks."""
    decode = json.JSONDecoder(strict=False).raw_decode
    brackets = ["[", "]"] if layout.unit == "item" else []
    text, line = "", 1
    for _, chunk in text_chunks(scan, layout.encoding):
        text, end = text + chunk.decode(), 0
        while (start := _skip_separators(text, end)) < len(text):
            line, end = line + text.count("\n", end, start), start
            if brackets and text[start] == brackets[0]:
                end, brackets = start + 1, brackets[1:]
                continue
            try:
                value, end = decode(text, start)
            except (ValueError, RecursionError) as error:
                if getattr(error, "pos", 0) >= len(text) and len(text) - start < 4 * MAX_CELL:
                    break  # the value goes on in the next chunk
                raise _syntax_error(scan, line, text[start:], error) from error
            yield line, end - start, value
            line += text.count("\n", start, end)
        text = text[end:]
    if text.strip() or brackets:
        raise UserError(f"{scan.name} is cut short: its JSON breaks off at line {line}.")


def _skip_separators(text: str, start: int) -> int:
    match = _SEPARATORS.match(text, start)
    return match.end() if match else start


def _syntax_error(scan: FileScan, line: int, text: str, error: Exception) -> UserError:
    reason = getattr(error, "msg", "it is too long or too deeply nested").removesuffix(" at")
    start = quote(text[:200].partition("\n")[0])
    return UserError(
        f"Line {line} of {scan.name} is not valid JSON ({reason}): {start}",
        "Fix it. If it is the last line, the file may be cut short.",
    )


def _flatten(record: JsonObject, prefix: str = "") -> JsonObject:
    cells = {}
    for key, value in record.items():
        if isinstance(value, dict):
            cells.update(_flatten(value, f"{prefix}{key}."))
        else:
            cells[prefix + key] = value
    return cells


def _make_batch(rows: list[JsonObject], numbers: list[int], scan: FileScan, unit: str) -> RowBatch:
    keys = list({key: None for record in rows for key in record})
    check_width(len(keys), scan.name)
    columns: dict[str, pa.Array] = {}
    for key in keys:
        cells = _string_array([format_value(record.get(key)) for record in rows])
        check_cell_lengths(cells, lambda row: f"{unit} {numbers[row]} of {scan.name}")
        name = _fix_surrogates(key.strip(SPACE))
        columns[name if name and name not in columns else key or "column_1"] = strip_cells(cells)
    # Empty objects are rows too, which a table with no columns could not count.
    table = pa.table(columns or {"": pa.nulls(len(rows), pa.string())})
    return RowBatch(table, np.array(numbers, np.int64))


def _string_array(cells: list[str]) -> pa.Array:
    try:
        return pa.array(cells, pa.string())
    except UnicodeEncodeError:
        return pa.array([_fix_surrogates(cell) for cell in cells], pa.string())


def _fix_surrogates(text: str) -> str:
    """Replace the half of an emoji in which truncated text can end, since UTF-8 cannot hold it."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)
