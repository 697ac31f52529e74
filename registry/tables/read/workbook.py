"""Reads the rows of one sheet of an xlsx workbook."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import openpyxl

from tpuexp import ConfigError, UserError

from ..blocks import SPACE, Rows
from ..formatting import spelled
from ..options import Reading
from .dialect import HEAD_ROWS
from .grid import Grid
from .header import Head, Record, find_header
from .layout import EmptyFile, Layout
from .notices import OTHER_SHEETS
from .streams import Stopped, Visit, damaged, open_seekable

_BATCH_CELLS = 50_000

# They are about styles and validation rules, which have no bearing on the cells.
warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")


def workbook_layout(visit: Visit, reading: Reading, expected: Sequence[str]) -> Layout:
    with _opened(visit) as book:
        heads = {sheet.title: _head(sheet, reading) for sheet in _candidates(book, reading)}
    heads = {title: head for title, head in heads.items() if head.records}
    if not heads:
        raise EmptyFile(
            visit.name if reading.sheet is None else f"Sheet {reading.sheet} of {visit.name}"
        )
    title = max(heads, key=lambda title: _merit(heads[title], reading, expected))
    header, first_line = find_header(heads[title], reading, expected, visit)
    if len(heads) > 1:
        visit.note(OTHER_SHEETS, 0, len(heads))
    _refuse_uncomputed(visit, title, heads[title], first_line)
    return Layout(
        "xlsx",
        sheet=title,
        header=header,
        first_line=first_line,
        width=len(header),
        ragged_rows=reading.ragged_rows,
    )


def workbook_rows(visit: Visit, layout: Layout) -> Iterator[Rows]:
    grid = Grid(layout, visit)
    with _opened(visit) as book:
        # A sheet's empty rows are not in the file, or only for their style: nothing to report.
        records = (
            (line, cells)
            for line, cells in _records(book[layout.sheet])
            if line >= layout.first_line and any(cells)
        )
        while batch := list(islice(records, _BATCH_CELLS // grid.width + 1)):
            yield grid.from_records(batch)


@contextmanager
def _opened(visit: Visit, *, computed: bool = True) -> Iterator[Any]:
    with open_seekable(visit) as file:
        try:
            options = {"read_only": True, "data_only": computed, "keep_links": False}
            with closing(openpyxl.load_workbook(file, **options)) as book:
                yield book
        except (UserError, Stopped):
            raise
        except (KeyError, OSError) as error:
            raise UserError(
                f"{visit.name} is a zip file, but not an xlsx workbook.",
                "Save a spreadsheet as xlsx or CSV. Give an archive a name that ends in .zip.",
            ) from error
        except Exception as error:  # openpyxl lets through whatever its parsers raise
            raise damaged(visit.name, error) from error


def _candidates(book: Any, reading: Reading) -> list[Any]:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if reading.sheet is None:
        return [sheet for sheet in sheets.values() if sheet.sheet_state == "visible"]
    wanted = str(reading.sheet)
    by_number = {str(number): sheet for number, sheet in enumerate(sheets.values(), 1)}
    by_name = {title.casefold().strip(): sheet for title, sheet in sheets.items()}
    if sheet := (by_number | by_name).get(wanted.casefold().strip()):
        return [sheet]
    raise ConfigError.unknown("sheet", wanted, sheets, key="problem.sheet")


def _records(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs declare a size that leaves rows out
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield line, [spelled(value).strip(SPACE) for value in values]


def _head(sheet: Any, reading: Reading) -> Head:
    filled = (Record(line, line + 1, cells) for line, cells in _records(sheet) if any(cells))
    records = list(islice(filled, HEAD_ROWS + (reading.header_row or 0)))
    width = max((record.extent for record in records), default=0)
    return Head([Record(r.line, r.end, (r.cells + [""] * width)[:width]) for r in records])


def _merit(head: Head, reading: Reading, expected: Sequence[str]) -> tuple[int, bool]:
    """The first sheet wins, unless it lacks the expected names or is a mere cover."""
    index = head.header_index(reading.header_row, expected)
    matches = 0 if index is None else head.records[index].matches(expected)
    return matches, head.width > 1 and len(head.records) > 2


def _refuse_uncomputed(visit: Visit, title: str, head: Head, first_line: int) -> None:
    """A formula that a script wrote has no value, and would pass for a blank."""
    rows = [record.cells for record in head.records if record.line >= first_line]
    empty = {i for i, column in enumerate(zip(*rows, strict=True)) if not any(column)}
    if not empty:
        return
    with _opened(visit, computed=False) as book:
        for line, cells in islice(_records(book[title]), first_line - 1, first_line + 20):
            # One that mentions "" may have come out as just that.
            if any(i in empty and c.startswith("=") and '""' not in c for i, c in enumerate(cells)):
                raise UserError(
                    f"Row {line} of {visit.name} has a formula that was never computed.",
                    "Open the workbook in a spreadsheet program, and save it again.",
                )
