"""Fits the rows of a text file or a sheet under its header."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..blocks import SPACE, Integers, Mask, RowBatch, as_mask, clean_text
from ..names import quote, unique_names
from .scan import BadRow, FileScan, Layout, ReadNotice


class RowFitter:
    """Makes batches of rows. It drops empty rows and repeated headers, and handles ragged rows."""

    def __init__(self, layout: Layout, scan: FileScan) -> None:
        self.layout, self.scan = layout, scan
        self.width = len(layout.header)
        self._names = unique_names(layout.header)
        # Unnamed columns at the end come from trailing separators, which a row may lack.
        named = [position for position, cell in enumerate(layout.header, 1) if cell]
        self._min_width = max(named, default=self.width)

    def from_records(self, records: Iterable[tuple[int, list[str]]]) -> RowBatch:
        lines, rows = [], []
        for line, cells in records:
            fitted = cells if len(cells) == self.width else self._fit(line, cells)
            if fitted is not None:
                lines.append(line)
                rows.append(fitted)
        by_row = pa.array(list(chain.from_iterable(rows)), pa.string())
        by_column = by_row.take(np.arange(len(by_row)).reshape(-1, self.width).T.ravel())
        return self.from_cells(by_column, np.array(lines, np.int64))

    def from_cells(self, cells: pa.Array, lines: Integers) -> RowBatch:
        """`cells` holds all columns end to end, so that a wide table takes no more Arrow calls."""
        count, unit = len(lines), self.layout.unit
        cells = clean_text(cells, lambda cell: f"{unit} {lines[cell % count]} of {self.scan.name}")
        columns = [cells.slice(i * count, count) for i in range(self.width)]
        batch = RowBatch(pa.table(columns, names=self._names), lines)
        if self.width == 1:  # here an empty cell, or the column's name, may well be a value
            return batch
        empty = ~as_mask(cells.is_valid()).reshape(self.width, count).any(axis=0)
        repeated = self._repeats_header(columns)
        for notice, rows in (ReadNotice.EMPTY_ROWS, empty), (ReadNotice.REPEATED_HEADERS, repeated):
            if rows.any():
                self.scan.note(notice, int(lines[rows][0]), count=int(rows.sum()))
        return batch.filter(~(empty | repeated))

    def _repeats_header(self, columns: list[pa.Array]) -> Mask:
        named = [pair for pair in zip(self.layout.header, columns, strict=True) if pair[0]]
        same = np.full(len(columns[0]), len(named) > 1)
        for name, column in named:
            if not same.any():
                break
            same &= as_mask(pc.equal(column, name))
        return same

    def _fit(self, line: int, cells: list[str]) -> list[str] | None:
        """Pad or trim a row to the header's width. Return None to skip it."""
        if not any(cell.strip(SPACE) for cell in cells):
            self.scan.note(ReadNotice.EMPTY_ROWS, line)
            return None
        is_text = self.layout.separator is not None  # a sheet's rows may end anywhere
        is_long = any(cell.strip(SPACE) for cell in cells[self.width :])
        if is_long or (is_text and len(cells) < self._min_width):
            notice = self._ragged_row_notice(line, cells, is_long)
            self.scan.note(notice, line)
            if notice != ReadNotice.PADDED_ROWS:
                return None
        elif is_text and len(cells) > self.layout.width:
            self.scan.note(ReadNotice.TRIMMED_ROWS, line)
        return (cells + [""] * (self.width - len(cells)))[: self.width]

    def _ragged_row_notice(self, line: int, cells: list[str], is_long: bool) -> ReadNotice:
        """Decide what happens to a row with too few or too many cells, or refuse it."""
        layout, ragged_rows = self.layout, self.scan.options.ragged_rows
        if cells[0].startswith("#") and len(cells) == 1:
            return ReadNotice.COMMENTS
        if ragged_rows == "skip":
            return ReadNotice.RAGGED_ROWS
        if ragged_rows == "pad" and not is_long:
            return ReadNotice.PADDED_ROWS
        count = "1 cell" if len(cells) == 1 else f"{len(cells):,} cells"
        pad = "" if is_long else ", and problem.ragged_rows=pad fills them with missing values"
        other_key = "problem.separator= or " if layout.separator else ""
        raise BadRow(
            f"{layout.unit.title()} {line} of {self.scan.name} has {count}, but the header has"
            f" {self.width:,}: {quote((layout.separator or ' | ').join(cells), 80)}",
            f"Fix it. Or problem.ragged_rows=skip leaves such rows out{pad}.",
            f"If the header is not {quote(', '.join(layout.header))},"
            f" set {other_key}problem.header_row=.",
        )
