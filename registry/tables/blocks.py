"""The batches of rows that readers yield, and the even blocks into which they are regrouped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tpuexp import UserError

BLOCK_ROWS = 32_768
BLOCK_BYTES = 64 << 20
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
    """Text is stripped of surrounding space, and an empty cell is null."""
    lines: Integers

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, part: slice) -> "RowBatch":
        return RowBatch(self.table[part], self.lines[part])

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
    conventions: dict[str, str | None] = field(default_factory=dict, compare=False, repr=False)
    """A cache of the decimal mark and the date order that its columns show."""

    def text(self, column: str) -> pa.Array:
        """Return a column's cells as text, or as bytes if it is binary."""
        return as_array(self.table[column])


def as_array(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(cells, pa.ChunkedArray):
        return cells
    return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()


def as_mask(flags: pa.Array | pa.ChunkedArray) -> Mask:
    mask: Mask = as_array(flags).fill_null(False).to_numpy(zero_copy_only=False)
    return mask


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


def check_cell_lengths(cells: pa.Array, locate: Callable[[int], str]) -> None:
    if cells.nbytes <= MAX_CELL:
        return
    too_long = as_mask(pc.greater(pc.utf8_length(cells), MAX_CELL))
    if too_long.any():
        place = locate(int(too_long.argmax()))
        raise UserError(f"A cell at {place} is longer than the limit of {MAX_CELL:,} characters.")


def row_sizes(table: pa.Table) -> Integers:
    """Return the number of bytes in each row of a table of text."""
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        sizes += pc.binary_length(column).fill_null(0).to_numpy()
    return sizes


def concat_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate tables. A column that only some have, as in JSON Lines, is null in the others."""
    return pa.concat_tables(tables, promote_options="permissive")


def regroup(batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
    """Regroup batches into blocks of BLOCK_ROWS rows, or fewer if their text exceeds BLOCK_BYTES.

    Splits are drawn block by block, so the cuts must not depend on how the table was saved.
    """
    held: list[RowBatch] = []
    count = size = 0
    for batch in batches:
        held.append(batch)
        count, size = count + len(batch), size + batch.table.nbytes
        while count >= BLOCK_ROWS or size > BLOCK_BYTES:
            rows = _concat_batches(held)
            end = _block_end(rows)
            if end is None:
                break
            yield _compact(rows[:end])
            held = [rows[end:]]
            count, size = len(held[0]), held[0].table.nbytes
    if count:
        yield _compact(_concat_batches(held))


def _block_end(rows: RowBatch) -> int | None:
    """Return how many rows make the first block, or None if they do not fill one."""
    table = rows.table[:BLOCK_ROWS]
    if table.nbytes > BLOCK_BYTES:
        ends = np.cumsum(row_sizes(table) + 4 * table.num_columns)  # a cell's offset takes 4 bytes
        if ends[-1] > BLOCK_BYTES:
            return max(int(np.searchsorted(ends, BLOCK_BYTES, side="right")), 1)
    return BLOCK_ROWS if len(rows) >= BLOCK_ROWS else None


def _concat_batches(batches: Sequence[RowBatch]) -> RowBatch:
    table = concat_tables([batch.table for batch in batches])
    return RowBatch(table, np.concatenate([batch.lines for batch in batches]))


def _compact(rows: RowBatch) -> RowBatch:
    return RowBatch(rows.table.combine_chunks(), rows.lines)
