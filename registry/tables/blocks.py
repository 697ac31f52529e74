"""Rows as they come from a file, and the even blocks of clean cells that they are cut into."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tpuexp import UserError

from .read.layout import MAX_CELL

BLOCK_ROWS = 32_768
BLOCK_BYTES = 64 << 20
SPACE = " \t\n\r\v\f\xa0\u2002\u2003\u2007\u2009\u200b\u202f\u3000\ufeff"

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Block:
    table: pa.Table
    """Text without surrounding space; an empty cell is null."""
    first: int = 0
    """The index of its first row in the file."""
    place: Callable[[int], str] = field(default=lambda row: f"row {row + 1}")
    """Where a row of the block is, as in `line 17 of x.csv`."""
    separator: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """What its columns show of the file's conventions, kept for the next column that asks."""


@dataclass(frozen=True)
class Rows:
    table: pa.Table
    lines: Integers

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, part: slice) -> "Rows":
        return Rows(self.table[part], self.lines[part])

    def where(self, keep: Mask) -> "Rows":
        return self if keep.all() else Rows(self.table.filter(keep), self.lines[keep])


def as_array(cells: Any) -> pa.Array:
    if not isinstance(cells, pa.ChunkedArray):
        return cells
    return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()


def as_mask(flags: Any) -> Mask:
    mask: Mask = as_array(flags).fill_null(False).to_numpy(zero_copy_only=False)
    return mask


def stripped(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim(cells, SPACE)
    return pc.if_else(pc.equal(pc.binary_length(cells), 0), pa.scalar(None, pa.string()), cells)


def check_lengths(cells: pa.Array, place: Callable[[int], str]) -> None:
    if (
        cells.nbytes > MAX_CELL
        and (long := as_mask(pc.greater(pc.utf8_length(cells), MAX_CELL))).any()
    ):
        raise UserError(
            f"A cell at {place(int(long.argmax()))} is longer than the limit"
            f" of {MAX_CELL:,} characters."
        )


def row_sizes(table: pa.Table) -> Integers:
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        sizes += pc.binary_length(column).fill_null(0).to_numpy()
    return sizes


def stacked(tables: Sequence[pa.Table]) -> pa.Table:
    """A column that only some have, as in JSON Lines, is blank in the others."""
    return pa.concat_tables(tables, promote_options="permissive")


def evenly(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Cut by the cells alone, so that every way of saving a table gives the same blocks."""
    held: list[Rows] = []
    count = size = 0
    for batch in batches:
        held.append(batch)
        count, size = count + len(batch), size + batch.table.nbytes
        while count >= BLOCK_ROWS or size > BLOCK_BYTES:
            rows = _joined(held)
            if (end := _block_end(rows)) is None:
                break
            yield _compact(rows[:end])
            held = [rows[end:]]
            count, size = len(held[0]), held[0].table.nbytes
    if count:
        yield _compact(_joined(held))


def _block_end(rows: Rows) -> int | None:
    table = rows.table[:BLOCK_ROWS]
    if table.nbytes > BLOCK_BYTES:
        ends = np.cumsum(row_sizes(table) + 4 * table.num_columns)  # a cell's offset takes 4 bytes
        if ends[-1] > BLOCK_BYTES:
            return max(int(np.searchsorted(ends, BLOCK_BYTES, side="right")), 1)
    return BLOCK_ROWS if len(rows) >= BLOCK_ROWS else None


def _joined(batches: Sequence[Rows]) -> Rows:
    tables, lines = [rows.table for rows in batches], [rows.lines for rows in batches]
    return Rows(stacked(tables), np.concatenate(lines))


def _compact(rows: Rows) -> Rows:
    return Rows(rows.table.combine_chunks(), rows.lines)
