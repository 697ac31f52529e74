"""Fits the rows of a text file or a sheet under its header."""

from collections.abc import Iterable
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import UserError

from ..blocks import SPACE, Integers, Mask, Rows, as_mask, check_lengths, stripped
from .header import column_names
from .layout import Layout, shown
from .streams import Visit

EMPTY_ROWS, REPEATED_HEADERS, COMMENTS = "empty", "headers", "comments"
PADDED_ROWS, SKIPPED_ROWS, TRIMMED_ROWS = "padded", "skipped", "trimmed"


class BadRow(UserError):
    """A row that another way of reading quotes might explain."""


class Grid:
    def __init__(self, layout: Layout, visit: Visit) -> None:
        self.layout, self.visit = layout, visit
        self.width = len(layout.header)
        self._names = column_names(layout.header)

    def from_records(self, records: Iterable[tuple[int, list[str]]]) -> Rows:
        lines, rows = [], []
        for line, cells in records:
            fitted = cells if len(cells) == self.width else self._fitted(line, cells)
            if fitted is not None:
                lines.append(line)
                rows.append(fitted)
        by_row = pa.array(list(chain.from_iterable(rows)), pa.string())
        by_column = by_row.take(np.arange(len(by_row)).reshape(-1, self.width).T.ravel())
        return self.from_cells(by_column, np.array(lines, np.int64))

    def from_cells(self, cells: pa.Array, lines: Integers) -> Rows:
        """`cells` are all columns end to end, so that a wide table costs no more calls."""
        count, unit = len(lines), self.layout.unit
        check_lengths(cells, lambda cell: f"{unit} {lines[cell % count]} of {self.visit.name}")
        cells = stripped(cells)
        columns = [cells.slice(i * count, count) for i in range(self.width)]
        rows = Rows(pa.table(columns, names=self._names), lines)
        if self.width == 1:  # where a blank, or the column's name, may well be a value
            return rows
        empty = ~as_mask(cells.is_valid()).reshape(self.width, count).any(axis=0)
        repeated = self._repeats_header(columns)
        for what, found in ((EMPTY_ROWS, empty), (REPEATED_HEADERS, repeated)):
            if found.any():
                self.visit.note(what, int(lines[found][0]), int(found.sum()))
        return rows.where(~(empty | repeated))

    @cached_property
    def _needed(self) -> int:
        """Unnamed columns at the end come from trailing separators, which a row may lack."""
        named = [position for position, cell in enumerate(self.layout.header, 1) if cell]
        return max(named, default=self.width)

    def _repeats_header(self, columns: list[pa.Array]) -> Mask:
        named = [pair for pair in zip(self.layout.header, columns, strict=True) if pair[0]]
        same = np.full(len(columns[0]), len(named) > 1)
        for name, column in named:
            if not same.any():
                break
            same &= as_mask(pc.equal(column, name))
        return same

    def _fitted(self, line: int, cells: list[str]) -> list[str] | None:
        if not any(cell.strip(SPACE) for cell in cells):
            self.visit.note(EMPTY_ROWS, line)
            return None
        is_long = any(cell.strip(SPACE) for cell in cells[self.width :])
        is_short = len(cells) < self._needed and self.layout.format != "xlsx"
        if is_long or is_short:
            if not self._keeps_ragged(line, cells, is_long):
                return None
        elif len(cells) > self.layout.width and self.layout.format != "xlsx":
            self.visit.note(TRIMMED_ROWS, line)
        return (cells + [""] * (self.width - len(cells)))[: self.width]

    def _keeps_ragged(self, line: int, cells: list[str], is_long: bool) -> bool:
        if cells[0].startswith("#") and len(cells) == 1:
            self.visit.note(COMMENTS, line)
        elif self.layout.ragged_rows == "skip":
            self.visit.note(SKIPPED_ROWS, line)
        elif self.layout.ragged_rows == "pad" and not is_long:
            self.visit.note(PADDED_ROWS, line)
            return True
        else:
            raise self._ragged(line, cells, is_long)
        return False

    def _ragged(self, line: int, cells: list[str], is_long: bool) -> BadRow:
        layout = self.layout
        pad = "" if is_long else ", and problem.ragged_rows=pad fills them with blanks"
        keys = (
            "problem.separator= or problem.header_row="
            if layout.separator
            else "problem.header_row="
        )
        return BadRow(
            f"{layout.unit.title()} {line} of {self.visit.name} has {len(cells):,}"
            f" cell{'s' * (len(cells) != 1)}, but the header has {self.width:,}:"
            f" {shown((layout.separator or ' | ').join(cells), 80)}",
            f"Mend it. Or problem.ragged_rows=skip leaves such rows out{pad}.",
            f"If the header is not {shown(', '.join(layout.header))}, set {keys}.",
        )
