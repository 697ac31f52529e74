"""The file formats. To add one, write a module that is a `Reader`, and list it in `READERS`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from tpuexp import UserError

from ..blocks import Block, RowBatch, regroup
from ..column_types import ColumnTypes
from ..options import ReadOptions
from . import arrow_ipc, conll, delimited, json_rows, parquet, workbook
from .dialect import NO_SEPARATOR
from .scan import FileScan, Layout
from .streams import open_bytes


class Reader(Protocol):
    """The two functions of a module that reads one format. `parquet.py` is a short example."""

    def detect_layouts(self, scan: FileScan, start: bytes) -> list[Layout]:
        """Given the first 4 kB, return the ways to read the file, or none for another format."""

    def read_batches(self, scan: FileScan, layout: Layout) -> Iterator[RowBatch]:
        """Yield all rows, in batches of any size that fits in memory."""


# They are asked in order. Delimited text has no signature, so it takes whatever is left.
READERS: dict[str, Reader] = {
    "parquet": parquet,
    "arrow": arrow_ipc,
    "xlsx": workbook,
    "conll": conll,
    "json": json_rows,
    "delimited": delimited,
}


def detect_layouts(scan: FileScan) -> list[Layout]:
    """Tell the file's format by its content, and return the ways to read it, best first."""
    with open_bytes(scan) as file:
        start = file.read(4096)
    answers = (reader.detect_layouts(scan, start) for reader in READERS.values())
    return next(layouts for layouts in answers if layouts)


def read_batches(scan: FileScan, layout: Layout) -> Iterator[RowBatch]:
    for batch in READERS[layout.format].read_batches(scan, layout):
        scan.check_cancelled()
        yield batch.filter(batch.lines != layout.totals_line)


@dataclass(frozen=True)
class TableFile:
    """One of a table's files, after it has been profiled."""

    path: Path
    name: str
    options: ReadOptions
    rows: int
    layout: Layout
    columns: dict[str, str | None]
    """For each column of the table, this file's name for it, or None if the file lacks it."""
    types: ColumnTypes
    """The type that this file gives each column, by the table's name for it."""

    @property
    def separator(self) -> str | None:
        return "," if self.layout.separator == NO_SEPARATOR else self.layout.separator

    def blocks(self) -> Iterator[Block]:
        batches = read_batches(FileScan(self.path, self.name, self.options), self.layout)
        start = 0
        for rows in regroup(RowBatch(self.align(batch.table), batch.lines) for batch in batches):
            locate = partial(rows.locate, self.layout.unit, self.name)
            yield Block(rows.table, start, locate, self.separator, self.types)
            start += len(rows)
        if start != self.rows:
            raise UserError(f"{self.name} changed while it was read. Run the command again.")

    def align(self, table: pa.Table) -> pa.Table:
        """Give rows of this file the columns of the whole table."""
        own = dict(zip(table.column_names, table.columns, strict=True))
        missing = pa.nulls(len(table), pa.string())
        return pa.table({name: own.get(source, missing) for name, source in self.columns.items()})
