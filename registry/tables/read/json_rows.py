"""Reads the rows of JSON Lines, or of a JSON array of objects."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.json

from tpuexp import UserError
from tpuexp.typing import JsonObject

from ..blocks import MAX_CELL, SPACE, Integers, RowBatch, as_floats, check_width, clean_text
from ..formatting import format_value
from ..names import quote
from .scan import FileScan, Layout
from .text import detect_encoding, text_chunks

_VALUE_START = re.compile(r"[^\s,\ufeff]")
_BATCH_ROWS = 8192
_SCHEMA_ROWS = 100
_MAX_SPARSE_KEYS, _MIN_FILLED = 1000, 0.02
_ARROW_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.float64(), float: pa.float64()}


def detect_layouts(scan: FileScan, start: bytes) -> list[Layout]:
    # Without byte-order marks and zeros, JSON's punctuation is the same in every encoding.
    start = start.translate(None, delete=b"\0\xef\xbb\xbf\xfe\xff")
    found = re.match(rb'\s*(?:(\[)\s*[\[{\]]|\{\s*["}])', start)
    if not found or scan.options.separator != "auto":
        return []
    return [Layout("json", unit="item" if found[1] else "line", encoding=detect_encoding(scan))]


def read_batches(scan: FileScan, layout: Layout) -> Iterator[RowBatch]:
    decoder = _Decoder(scan, is_array=layout.unit == "item")
    keys = _KeyCount(scan)
    for line, chunk in text_chunks(scan, layout.encoding):
        may_be_lines = not decoder.is_array and not decoder.unfinished
        if may_be_lines and (columns := _read_with_arrow(chunk)):
            keys.add(columns, rows=chunk.count(b"\n"), values=chunk.count(b'":'))
            yield _make_batch(columns, line + np.arange(chunk.count(b"\n")), scan, layout.unit)
            decoder.count += chunk.count(b"\n")
            continue
        records = decoder.decode(chunk, line)
        while batch := list(islice(records, _BATCH_ROWS)):
            numbers, rows = zip(*batch, strict=True)
            if decoder.count == 1 and not decoder.is_array:
                _check_not_whole_table(rows[0], scan)
            yield _make_batch(_text_columns(rows, keys), np.array(numbers), scan, layout.unit)
    if decoder.unfinished or decoder.brackets:
        raise UserError(f"{scan.name} is cut short: its JSON breaks off at line {decoder.line}.")


def _read_with_arrow(chunk: bytes) -> dict[str, pa.Array] | None:
    """Return None unless each line is a flat object, with the keys and types of the first ones."""
    try:
        # Left to infer types, Arrow would turn text such as 2024-01-31 into timestamps.
        first = [json.loads(line) for line in chunk.split(b"\n", _SCHEMA_ROWS)[:-1]]
        cells = [cell for record in first for cell in record.items()]
        types = {key: pa.string() for key, _ in cells}
        if len(types) > _MAX_SPARSE_KEYS:  # Arrow would fill them all, before any limit is checked
            return None
        types |= {key: _ARROW_TYPES[type(value)] for key, value in cells if value is not None}
        table = pyarrow.json.read_json(
            pa.BufferReader(chunk),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(chunk) + 1),
            pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="error"),
        )
    except (ValueError, KeyError, AttributeError, RecursionError):
        return None
    if len(table) != chunk.count(b"\n") or len(table) == 1:  # one object may hold a whole table
        return None
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    for name in (name for name in columns if types[name] == pa.float64()):
        sizes = np.abs(as_floats(columns[name]))
        if (sizes >= 2**53).any():  # an integer may have lost digits
            return None
        # Arrow and Python format these differently, and a cell must read the same in every chunk.
        is_tiny, is_huge = (sizes > 0) & (sizes < 1e-4), (sizes >= 1e10) & (sizes % 1 > 0)
        if is_tiny.any() or is_huge.any():
            columns[name] = _text_array(columns[name].to_pylist())
    return columns


class _KeyCount:
    """Each key is a column of every row, so keys that few rows have cost far more than the file."""

    def __init__(self, scan: FileScan) -> None:
        self._scan, self._rows, self._values = scan, 0, 0
        self._keys: dict[str, None] = {}

    def add(self, keys: Iterable[str], *, rows: int, values: int) -> None:
        self._keys |= dict.fromkeys(keys)
        self._rows += rows
        self._values += values
        count, name = len(self._keys), self._scan.name
        check_width(count, name)
        is_sparse = count > _MAX_SPARSE_KEYS and self._values < _MIN_FILLED * count * self._rows
        if is_sparse and self._scan.options.data_rules >= 2:
            raise UserError(
                f"The first {self._rows:,} rows of {name} have {count:,} different keys, such as"
                f" {quote(next(reversed(self._keys)))}, and each row has few of them.",
                f"Each key is a column. Above {_MAX_SPARSE_KEYS:,} keys, the average row must have"
                f" {_MIN_FILLED:.0%} of them.",
                'If the keys are data, put them in a list, as in {"words": ["a", "b"]}.',
            )


class _Decoder:
    """Decodes the objects of one chunk after another. An indented one may span chunks."""

    def __init__(self, scan: FileScan, *, is_array: bool) -> None:
        self.scan, self.is_array = scan, is_array
        self.brackets = "[]" if is_array else ""  # those that are still to come
        self.unfinished, self.line, self.count = "", 1, 0

    def decode(self, chunk: bytes, line: int) -> Iterator[tuple[int, JsonObject]]:
        """Yield each object with its line, or with its position if it is in an array."""
        decode = json.JSONDecoder(strict=False).raw_decode
        text, end = self.unfinished + chunk.decode(), 0
        self.line, self.unfinished = line - self.unfinished.count("\n"), ""
        counted = 0
        while found := _VALUE_START.search(text, end):
            start = found.start()
            self.line, counted = self.line + text.count("\n", counted, start), start
            if text[start] == self.brackets[:1]:
                end, self.brackets = start + 1, self.brackets[1:]
                continue
            try:
                value, end = decode(text, start)
            except (ValueError, RecursionError) as error:
                if getattr(error, "pos", 0) < len(text) or len(text) - start >= 4 * MAX_CELL:
                    raise self._syntax_error(text[start:], error) from error
                self.unfinished = text[start:]  # the value goes on in the next chunk
                return
            self.count += 1
            unit, number = ("Item", self.count) if self.is_array else ("Line", self.line)
            if not isinstance(value, dict):
                raise UserError(
                    f"{unit} {number} of {self.scan.name} is not an object:"
                    f" {quote(json.dumps(value))}",
                    'Each row names its cells, as in {"age": 39, "city": "Oslo"}.',
                )
            yield number, value

    def _syntax_error(self, text: str, error: Exception) -> UserError:
        reason = getattr(error, "msg", "it is too long or too deeply nested").removesuffix(" at")
        start = quote(text[:200].partition("\n")[0])
        return UserError(
            f"Line {self.line} of {self.scan.name} is not valid JSON ({reason}): {start}",
            "Fix it. If it is the last line, the file may be cut short.",
        )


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


def _flatten(record: JsonObject, prefix: str = "") -> JsonObject:
    cells = {}
    for key, value in record.items():
        if isinstance(value, dict):
            cells.update(_flatten(value, f"{prefix}{key}."))
        else:
            cells[prefix + key] = value
    return cells


def _text_columns(records: Sequence[JsonObject], keys: _KeyCount) -> dict[str, pa.Array]:
    """It visits only the values that are there, since a row may lack most keys."""
    cells: dict[str, dict[int, object]] = defaultdict(dict)
    for number, record in enumerate(records):
        row = _flatten(record) if dict in map(type, record.values()) else record
        for key, value in row.items():
            cells[key][number] = value
    keys.add(cells, rows=len(records), values=sum(map(len, cells.values())))
    columns = {}
    for key, by_row in cells.items():
        positions = np.full(len(records), len(by_row))  # that of the missing value at the end
        positions[list(by_row)] = np.arange(len(by_row))
        columns[key] = _text_array([*by_row.values(), None]).take(positions)
    return columns


def _make_batch(keyed: dict[str, pa.Array], lines: Integers, scan: FileScan, unit: str) -> RowBatch:
    columns: dict[str, pa.Array] = {}
    for key, cells in keyed.items():
        name = _fix_surrogates(key.strip(SPACE))
        name = name if name and name not in columns else key or "column_1"
        columns[name] = clean_text(cells, lambda row: f"{unit} {lines[row]} of {scan.name}")
    # Empty objects are rows too, which a table with no columns could not count.
    return RowBatch(pa.table(columns or {"": pa.nulls(len(lines), pa.string())}), lines)


def _text_array(values: list[object]) -> pa.Array:
    cells = [format_value(value) for value in values]
    try:
        return pa.array(cells, pa.string())
    except UnicodeEncodeError:
        return pa.array([_fix_surrogates(cell) for cell in cells], pa.string())


def _fix_surrogates(text: str) -> str:
    """Replace the half of an emoji in which truncated text can end, since UTF-8 cannot hold it."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)
