"""Finds the header among the first rows of a text file or a sheet, and names the columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import UserError

from ..blocks import as_mask
from ..names import match_columns
from ..options import Reading
from ..parse.dates import is_date
from ..parse.missing import blanked
from ..parse.numbers import is_number
from .layout import EmptyFile, check_width, shown
from .streams import Visit

TITLE_LINES, UNITS = "title", "units"
_MOST_TITLES = 100


@dataclass(frozen=True)
class Record:
    line: int
    end: int
    """The line after it."""
    cells: list[str]

    @cached_property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    @cached_property
    def extent(self) -> int:
        """How many cells it has without the empty ones at its end."""
        return next((n for n in range(len(self.cells), 0, -1) if self.cells[n - 1]), 0)

    @cached_property
    def values(self) -> set[int]:
        """Which of its first cells are numbers or dates, which few names are."""
        cells = pa.array([cell[:100] for cell in self.cells[:200]], pa.string())
        return set((as_mask(is_number(cells)) | as_mask(is_date(cells))).nonzero()[0].tolist())

    @cached_property
    def could_be_names(self) -> bool:
        names = [cell for cell in self.cells if cell]
        blanks = blanked(pa.array(names, pa.string()), Reading(), wide=True).null_count
        return not self.values and not blanks and len(set(names)) == len(names)

    @property
    def is_all_values(self) -> bool:
        return len(self.values) == sum(map(bool, self.cells[:200]))

    def matches(self, expected: Sequence[str]) -> int:
        return len(match_columns(expected, self.cells)) if expected else 0


@dataclass(frozen=True)
class Head:
    """The first rows of a file that are not empty."""

    records: list[Record]

    @cached_property
    def width(self) -> int:
        """The usual number of cells, by the later rows, since titles come first."""
        late, anywhere = (Counter(len(r.cells) for r in rs) for rs in (self._body, self.records))
        return max(late, key=lambda width: (late[width], anywhere[width]))

    def header_index(self, header_row: int | None, expected: Sequence[str]) -> int | None:
        """None if the line that the user named is not among the records."""
        if header_row is not None:
            found = (i for i, record in enumerate(self.records) if record.line == header_row)
            return next(found, None) if header_row else 0
        top = self.records[:_MOST_TITLES]
        index = next((i for i in range(len(top)) if not self._is_title(i)), 0)
        if expected and not top[index].matches(expected):
            # Further down a name may be a mere cell, so only where the rest agrees.
            named = (
                i
                for i, record in enumerate(top[: index + 10])
                if record.matches(expected)
                and (record.filled > 1 or self._columns == 1)
                and (i < index or self._columns == 1 or self._stands_out(i))
            )
            return next(named, index)
        return index

    def is_data(self, index: int) -> bool:
        """Whether the row is like those below. Its numbers alone may be names: city,2023,2024."""
        record, below = self.records[index], self.records[index + 1 :]
        if record.is_all_values:
            return True
        if not record.values or not record.values <= self._value_columns(index + 1):
            return False
        words = [(i, cell) for i, cell in enumerate(record.cells[:200]) if i not in record.values]
        rows = [row.cells for row in below if row.cells != record.cells]
        return any(cell and row[i : i + 1] == [cell] for i, cell in words for row in rows)

    def holds_units(self, index: int) -> bool:
        """Whether the row has words, such as kg, and only above numbers and dates."""
        if index >= len(self.records) or self._columns < 2 or self.records[index].values:
            return False
        cells = pa.array(self.records[index].cells, pa.string())
        filled = set(as_mask(pc.not_equal(cells, "")).nonzero()[0].tolist())
        is_blank = blanked(cells, Reading(), wide=False).null_count == len(cells)
        return not is_blank and filled <= self._value_columns(index + 1)

    def _value_columns(self, start: int) -> set[int]:
        rows = [record.values for record in self.records[start : start + 5]]
        return {column for column, count in Counter(chain(*rows)).items() if 2 * count > len(rows)}

    @cached_property
    def _body(self) -> list[Record]:
        return self.records[len(self.records) // 2 :]

    @cached_property
    def _columns(self) -> int:
        """How many columns are in use."""
        usual = [record.cells for record in self._body if len(record.cells) == self.width]
        return sum(map(any, zip(*usual, strict=True)))

    def _is_full(self, record: Record) -> bool:
        fits = len(record.cells) == self.width or self._columns <= record.extent <= self.width
        return fits and 2 * record.filled > self._columns

    def _is_title(self, index: int) -> bool:
        record = self.records[index]
        later = range(index + 1, len(self.records))
        below = next((i for i in later if self._is_full(self.records[i])), None)
        if below is None:
            return False
        if record.filled == 1 and max(self._columns, self.records[below].filled) > 1:
            return not (self._columns == record.extent == 2)  # an unnamed index and one column
        set_apart = record.cells[0].startswith("#") or self.records[below].line > record.end
        if self._is_full(record):
            return set_apart and self._stands_out(below)
        if record.extent > self.width and not set_apart:  # the rows may lack their last cells
            return self._stands_out(below)
        return set_apart or self.records[below].could_be_names

    def _stands_out(self, index: int) -> bool:
        """Whether the row is all words above rows that are not."""
        following = self.records[index + 1 : index + 6]
        has_values = bool(following) and all(record.values for record in following)
        return has_values and self.records[index].could_be_names


def find_header(
    head: Head, reading: Reading, expected: Sequence[str], visit: Visit
) -> tuple[list[str], int]:
    """The header's cells, and the line where the rows start."""
    name = visit.name
    if not head.records:
        raise EmptyFile(name)
    index = head.header_index(reading.header_row, expected)
    if index is None:
        raise UserError(
            f"problem.header_row={reading.header_row}, but {name} has no names on that line.",
            "Count lines from 1, empty ones too; problem.header_row=0 says there is no header.",
        )
    record = head.records[index]
    if reading.header_row == 0:
        check_width(head.width, name)
        return [""] * head.width, record.line
    check_width(record.extent, name)
    if reading.header_row is None:
        if head.is_data(index) and not record.matches(expected):
            raise UserError(
                f"{name} seems to have no header: line {record.line} holds values,"
                f" such as {shown(record.cells[max(record.values, default=-1)])}.",
                "With problem.header_row=0 it is data, and the columns are column_1, column_2...",
                f"If those are the columns' names, set problem.header_row={record.line}.",
            )
        if index:
            visit.note(TITLE_LINES, head.records[0].line, index)
        if head.holds_units(index + 1):
            visit.note(UNITS, head.records[index + 1].line)
            return record.cells, head.records[index + 1].end
    return record.cells, record.end


def column_names(header: Sequence[str]) -> list[str]:
    """A name of its own for each column."""
    names: dict[str, None] = {}
    taken, repeats = set(header), Counter[str]()
    for position, cell in enumerate(header, 1):
        name = stem = cell or f"column_{position}"
        while name in names or (name != cell and name in taken):
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem] + 1}"
        names[name] = None
    return list(names)
