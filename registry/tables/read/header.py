"""Finds the header among the first rows of a text file or a sheet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import pyarrow as pa

from tpuexp import UserError

from ..blocks import as_mask, check_width
from ..names import match_columns, quote
from ..options import ReadOptions
from ..parse.dates import is_date
from ..parse.missing import mask_missing
from ..parse.numbers import is_number
from .scan import EmptyFile, FileScan, Layout, ReadNotice

HEAD_ROWS = 300
_MAX_TITLES = 100


@dataclass(frozen=True)
class Record:
    """One row's cells. It runs from `line` up to, but not including, the line `end`."""

    line: int
    end: int
    cells: list[str]

    @cached_property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    @cached_property
    def extent(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return next((n for n in range(len(self.cells), 0, -1) if self.cells[n - 1]), 0)

    @cached_property
    def values(self) -> set[int]:
        """The positions of the numbers and dates among its first cells. Few names are either."""
        cells = pa.array([cell[:100] for cell in self.cells[:200]], pa.string())
        return set((as_mask(is_number(cells)) | as_mask(is_date(cells))).nonzero()[0].tolist())

    @cached_property
    def could_be_names(self) -> bool:
        names = [cell for cell in self.cells if cell]
        missing = mask_missing(pa.array(names, pa.string()), ReadOptions(), numeric=True).null_count
        return not self.values and not missing and len(set(names)) == len(names)

    @property
    def is_all_values(self) -> bool:
        return len(self.values) == sum(map(bool, self.cells[:200]))

    def count_matches(self, expected: Sequence[str]) -> int:
        return len(match_columns(expected, self.cells)) if expected else 0


@dataclass(frozen=True)
class Head:
    """The first rows of a file that are not empty."""

    records: list[Record]
    scan: FileScan

    @cached_property
    def width(self) -> int:
        """The usual number of cells. The later rows decide, since titles come first."""
        late = Counter(len(record.cells) for record in self._body)
        overall = Counter(len(record.cells) for record in self.records)
        return max(late, key=lambda width: (late[width], overall[width]))

    @cached_property
    def header_index(self) -> int | None:
        """The header's index, or None if no record is on the line that the user named."""
        header_row, expected = self.scan.options.header_row, self.scan.expected
        if header_row == 0:
            return 0
        if header_row is not None:
            return next((i for i, row in enumerate(self.records) if row.line == header_row), None)
        top = self.records[:_MAX_TITLES]
        index = next((i for i in range(len(top)) if not self._is_title(i)), 0)
        if not expected or top[index].count_matches(expected):
            return index
        for i, record in enumerate(top[: index + 10]):
            # Further down, an expected name may just be a value, so the row must look the part.
            if record.count_matches(expected) and (
                self._used_columns == 1
                or (record.filled > 1 and (i < index or self._looks_like_header(i)))
            ):
                return i
        return index

    def is_data(self, index: int) -> bool:
        """Tell whether the row is like those below. Numbers may be names, as in city,2023,2024."""
        record, below = self.records[index], self.records[index + 1 :]
        if record.is_all_values:
            return True
        if not record.values or not record.values <= self._value_columns(index + 1):
            return False
        words = [(i, cell) for i, cell in enumerate(record.cells[:200]) if i not in record.values]
        rows = [row.cells for row in below if row.cells != record.cells]
        return any(cell and row[i : i + 1] == [cell] for i, cell in words for row in rows)

    def holds_units(self, index: int) -> bool:
        """Tell whether the row has words, such as kg, and only above numbers and dates."""
        if index >= len(self.records) or self._used_columns < 2 or self.records[index].values:
            return False
        cells = self.records[index].cells
        options = self.scan.options  # under rules 1, a row of dashes counted as units
        is_numeric = options.data_rules >= 2
        present = mask_missing(
            pa.array(cells, pa.string()),
            options if is_numeric else ReadOptions(),
            numeric=is_numeric,
        )
        filled = {i for i, cell in enumerate(cells) if cell}
        return present.null_count < len(cells) and filled <= self._value_columns(index + 1)

    def _value_columns(self, start: int) -> set[int]:
        """Return the columns that mostly hold numbers or dates in the five rows from `start`."""
        rows = [record.values for record in self.records[start : start + 5]]
        return {column for column, count in Counter(chain(*rows)).items() if 2 * count > len(rows)}

    @cached_property
    def _body(self) -> list[Record]:
        return self.records[len(self.records) // 2 :]

    @cached_property
    def _used_columns(self) -> int:
        usual = [record.cells for record in self._body if len(record.cells) == self.width]
        return sum(map(any, zip(*usual, strict=True)))

    def _is_full(self, record: Record) -> bool:
        fits = len(record.cells) == self.width or self._used_columns <= record.extent <= self.width
        return fits and 2 * record.filled > self._used_columns

    def _is_title(self, index: int) -> bool:
        record = self.records[index]
        later = range(index + 1, len(self.records))
        below = next((i for i in later if self._is_full(self.records[i])), None)
        if below is None:
            return False
        if record.filled == 1 and max(self._used_columns, self.records[below].filled) > 1:
            return not (self._used_columns == record.extent == 2)  # an unnamed index and a column
        set_apart = record.cells[0].startswith("#") or self.records[below].line > record.end
        if self._is_full(record):
            return set_apart and self._looks_like_header(below)
        if record.extent > self.width and not set_apart:  # the rows may lack their last cells
            return self._looks_like_header(below)
        return set_apart or self.records[below].could_be_names

    def _looks_like_header(self, index: int) -> bool:
        """Tell whether the row is all words, above rows that are not."""
        following = self.records[index + 1 : index + 6]
        has_values = bool(following) and all(record.values for record in following)
        return has_values and self.records[index].could_be_names


def with_header(layout: Layout, head: Head) -> Layout:
    """Complete a layout with the header, and the line on which the rows start."""
    scan, header_row = head.scan, head.scan.options.header_row
    if not head.records:
        raise EmptyFile(scan.name)
    if (index := head.header_index) is None:
        raise UserError(
            f"problem.header_row={header_row}, but {scan.name} has no names on that line.",
            "Count lines from 1, empty ones too; problem.header_row=0 says there is no header.",
        )
    record = head.records[index]
    header, first_line = record.cells, record.end
    check_width(head.width if header_row == 0 else record.extent, scan.name)
    if header_row == 0:
        header, first_line = [""] * head.width, record.line
    elif header_row is None:
        if head.is_data(index) and not record.count_matches(scan.expected):
            raise UserError(
                f"{scan.name} seems to have no header: line {record.line} holds values,"
                f" such as {quote(record.cells[max(record.values, default=-1)])}.",
                "With problem.header_row=0 it is data, and the columns are column_1, column_2...",
                f"If those are the columns' names, set problem.header_row={record.line}.",
            )
        if index:
            scan.note(ReadNotice.TITLE_LINES, head.records[0].line, count=index)
        if head.holds_units(index + 1):
            scan.note(ReadNotice.UNITS, head.records[index + 1].line)
            first_line = head.records[index + 1].end
    return replace(layout, header=header, first_line=first_line, width=max(len(header), head.width))
