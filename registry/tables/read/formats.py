"""Tells a file's format by its content, and reads it in blocks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from tpuexp import UserError

from ..blocks import Block, Integers, Rows, evenly
from ..options import Reading
from .delimited import delimited_rows
from .dialect import delimited_layouts
from .json_rows import json_rows
from .layout import Layout
from .quotes import NO_SEPARATOR
from .streams import Visit, open_bytes
from .text import encoding_of

_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old Excel file (.xls), or a workbook with a password",
    b"SQLite format 3": "an SQLite database",
    b"ARROW1": "an Arrow (Feather) file",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "a Rich Text document",
    b"<!doctype html": "a web page",
    b"<html": "a web page",
    b"<?xml": "an XML document",
    b"version https://git-lfs": "only Git LFS's pointer to a file (run git lfs pull)",
}


@dataclass(frozen=True)
class TableFile:
    path: Path
    name: str
    rows: int
    layout: Layout
    columns: dict[str, str | None]
    """For each column of the table, this file's name for it, if it has it."""

    @property
    def separator(self) -> str | None:
        return "," if self.layout.separator == NO_SEPARATOR else self.layout.separator

    def place(self, line: int) -> str:
        return f"{self.layout.unit} {line} of {self.name}"

    def blocks(self) -> Iterator[Block]:
        batches = read_rows(Visit(self.path, self.name), self.layout)
        first = 0
        for rows in evenly(Rows(self.aligned(rows.table), rows.lines) for rows in batches):
            yield Block(rows.table, first, partial(self._place, rows.lines), self.separator)
            first += len(rows)
        if first != self.rows:
            raise UserError(f"{self.name} changed while it was read. Run the command again.")

    def aligned(self, table: pa.Table) -> pa.Table:
        """Rows of this file, with the table's columns."""
        own = dict(zip(table.column_names, table.columns, strict=True))
        blank = pa.nulls(len(table), pa.string())
        return pa.table({name: own.get(source, blank) for name, source in self.columns.items()})

    def _place(self, lines: Integers, row: int) -> str:
        return self.place(int(lines[row]))


def layouts_of(visit: Visit, reading: Reading, expected: Sequence[str]) -> list[Layout]:
    """The ways in which the file might be read, best first."""
    with open_bytes(visit) as file:
        start = file.read(4096)
    if start.startswith(b"PAR1\x15"):
        return [Layout("parquet")]
    if start.startswith(b"PK\x03\x04"):
        from .workbook import workbook_layout  # openpyxl is slow to import

        return [workbook_layout(visit, reading, expected)]
    _refuse_other_formats(start, visit.name)
    encoding = encoding_of(start, reading.encoding)
    text = start.decode("utf-8" if encoding == "auto" else encoding, "replace")
    if reading.separator == "auto":
        if re.match(r'[\s\ufeff]*\{\s*["}]', text):
            return [Layout("json", encoding)]
        if re.match(r"[\s\ufeff]*\[\s*[\[{\]]", text):
            return [Layout("json_array", encoding)]
    return delimited_layouts(visit, encoding, reading, expected)


def read_rows(visit: Visit, layout: Layout) -> Iterator[Rows]:
    return (rows.where(rows.lines != layout.totals_line) for rows in _all_rows(visit, layout))


def _all_rows(visit: Visit, layout: Layout) -> Iterator[Rows]:
    if layout.format == "parquet":
        from .parquet import parquet_rows

        return parquet_rows(visit)
    if layout.format == "xlsx":
        from .workbook import workbook_rows

        return workbook_rows(visit, layout)
    return (delimited_rows if layout.format == "delimited" else json_rows)(visit, layout)


def _refuse_other_formats(start: bytes, name: str) -> None:
    for magic, kind in _OTHER_FORMATS.items():
        if start.lstrip().lower().startswith(magic.lower()):
            raise UserError(
                f"{name} is {kind}.", "Save the table as CSV, xlsx, Parquet or JSON Lines."
            )
