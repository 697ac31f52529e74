"""The batches of rows that readers yield, and the even blocks into which they are regrouped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tpuexp import UserError

from .column_types import ColumnTypes
from .formatting import format_array, format_table

BLOCK_ROWS = 32_768
BLOCK_BYTES = 64 << 20
_OFFSET_BYTES = 4  # what Arrow stores for each cell of text, besides the text
MAX_COLUMNS = 20_000
MAX_CELL = 16_000_000
SPACE = " \t\n\r\v\f\xa0\u2002\u2003\u2007\u2009\u200b\u202f\u3000\ufeff"

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class RowBatch:
    """Any number of rows as a reader yields them, each with its line number for messages."""

    table: pa.Table
    """Columns of numbers, booleans, times, bytes, or text that has been through `clean_text`."""
    lines: Integers

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, part: slice) -> "RowBatch":
        return RowBatch(self.table[part], self.lines[part])

    @cached_property
    def text_sizes(self) -> Integers:
        return row_sizes(self.table)

    @cached_property
    def max_text_size(self) -> int:
        """A bound that takes no formatting: no typed cell has more than 32 characters."""
        typed = sum(map(pa.types.is_primitive, self.table.schema.types))
        return int(self.table.nbytes + (32 + _OFFSET_BYTES) * typed * len(self))

    def locate(self, unit: str, file_name: str, row: int) -> str:
        return f"{unit} {self.lines[row]} of {file_name}"

    def filter(self, keep: Mask) -> "RowBatch":
        return self if keep.all() else RowBatch(self.table.filter(keep), self.lines[keep])


@dataclass(frozen=True)
class Block:
    """Rows that are parsed and split together."""

    table: pa.Table
    start: int = 0
    """The index of its first row in the file."""
    locate: Callable[[int], str] = field(default=lambda row: f"row {row + 1}")
    """Says where a row of the block is, as in `line 17 of x.csv`."""
    separator: str | None = None
    types: ColumnTypes = field(default_factory=dict)
    """The types that its file gives the columns."""
    conventions: dict[str, str | None] = field(default_factory=dict, compare=False, repr=False)
    """A cache of the decimal mark and the date order that its columns show."""

    def text(self, column: str) -> pa.Array:
        """Return a column's cells as text, or as bytes if it is binary."""
        return format_array(as_array(self.table[column]))


def as_array(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(cells, pa.ChunkedArray):
        return cells
    return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()


def as_mask(flags: pa.Array | pa.ChunkedArray) -> Mask:
    mask: Mask = as_array(flags).fill_null(False).to_numpy(zero_copy_only=False)
    return mask


def is_numeric(values: pa.Array) -> bool:
    return bool(pa.types.is_integer(values.type) or pa.types.is_floating(values.type))


def as_floats(values: pa.Array) -> Floats:
    """Cast to float64, with NaN for a null."""
    floats: Floats = as_array(values.cast(pa.float64(), safe=False)).to_numpy(zero_copy_only=False)
    return floats


def strip_cells(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim(cells, SPACE)
    return pc.if_else(pc.equal(pc.binary_length(cells), 0), pa.scalar(None, pa.string()), cells)


def check_width(columns: int, name: str) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(
            f"{name} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.",
            "Leave some out, or join those that belong together into one column of vectors.",
        )


def clean_text(cells: pa.Array, locate: Callable[[int], str]) -> pa.Array:
    """If the cells are text, refuse a long one, strip them all, and make the empty ones null."""
    if cells.type != pa.string():
        return cells
    if cells.nbytes > MAX_CELL:
        too_long = as_mask(pc.greater(pc.utf8_length(cells), MAX_CELL))
        if too_long.any():
            at = locate(int(too_long.argmax()))
            raise UserError(f"A cell at {at} is longer than the limit of {MAX_CELL:,} characters.")
    return strip_cells(cells)


def row_sizes(table: pa.Table) -> Integers:
    """Return the number of bytes in each row, as text."""
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        sizes += pc.binary_length(format_array(column)).fill_null(0).to_numpy()
    return sizes


def concat_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate tables. A column that only some have, as in JSON Lines, is null in the others."""
    if any(table.schema != tables[0].schema for table in tables):
        tables = [format_table(table) for table in tables]  # only text holds every type exactly
    return pa.concat_tables(tables, promote_options="permissive")


def regroup(batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
    """Regroup batches into blocks of BLOCK_ROWS rows, or fewer if their text exceeds BLOCK_BYTES.

    Splits are drawn block by block, so the cuts must not depend on how the table was saved.
    """
    held: list[RowBatch] = []
    for batch in filter(len, batches):
        rest = batch
        while (room := _room(held, rest)) < len(rest):
            yield _concat_batches([*held, rest[:room]])
            held, rest = [], rest[room:]
        held.append(rest)
    if held:
        yield _concat_batches(held)


def _room(held: list[RowBatch], batch: RowBatch) -> int:
    """Return how many rows of the batch fit into the block that `held` begins."""
    batches, count, fitting = [*held, batch], sum(map(len, held)), BLOCK_ROWS
    if sum(rows.max_text_size for rows in batches) > BLOCK_BYTES:
        width = len({name for rows in batches for name in rows.table.column_names})
        sizes = np.concatenate([rows.text_sizes for rows in batches]) + _OFFSET_BYTES * width
        fitting = int(np.clip(sizes.cumsum().searchsorted(BLOCK_BYTES, "right"), 1, BLOCK_ROWS))
    return max(fitting - count, 0)


def _concat_batches(batches: Sequence[RowBatch]) -> RowBatch:
    table = concat_tables([batch.table for batch in batches]).combine_chunks()
    return RowBatch(table, np.concatenate([batch.lines for batch in batches]))
