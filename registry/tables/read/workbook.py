"""Reads the rows of one sheet of an xlsx workbook."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import TYPE_CHECKING

from tpuexp import ConfigError, UserError

from ..blocks import SPACE, RowBatch
from ..formatting import format_value
from .fitting import RowFitter
from .header import HEAD_ROWS, Head, Record, with_header
from .scan import Cancelled, EmptyFile, FileScan, Layout, ReadNotice
from .streams import damaged_file, open_seekable

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet.worksheet import Worksheet

_BATCH_CELLS = 50_000

# These warnings are about styles and validation rules, which have no bearing on the cells.
warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")


def detect_layouts(scan: FileScan, start: bytes) -> list[Layout]:
    if not start.startswith(b"PK\x03\x04"):
        return []
    wanted = scan.options.sheet
    with _open_workbook(scan) as book:
        heads = {sheet.title: _read_head(sheet, scan) for sheet in _candidates(book, wanted)}
    heads = {title: head for title, head in heads.items() if head.records}
    if not heads:
        raise EmptyFile(scan.name if wanted is None else f"Sheet {wanted} of {scan.name}")
    title = max(heads, key=lambda title: _sheet_score(heads[title]))
    layout = with_header(Layout("xlsx", sheet=title), heads[title])
    if len(heads) > 1:
        scan.note(ReadNotice.OTHER_SHEETS)
    _check_formulas(scan, title, heads[title], layout.first_line)
    return [layout]


def read_batches(scan: FileScan, layout: Layout) -> Iterator[RowBatch]:
    fitter = RowFitter(layout, scan)
    with _open_workbook(scan) as book:
        # A sheet's empty rows are not in the file, or only for their style: nothing to report.
        records = (
            (line, cells)
            for line, cells in _read_records(book[layout.sheet])
            if line >= layout.first_line and any(cells)
        )
        while batch := list(islice(records, _BATCH_CELLS // fitter.width + 1)):
            yield fitter.from_records(batch)


@contextmanager
def _open_workbook(scan: FileScan, *, values: bool = True) -> Iterator[Workbook]:
    import openpyxl  # it is slow to import

    with open_seekable(scan) as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)
            with closing(book):
                yield book
        except (UserError, Cancelled):
            raise
        except (KeyError, OSError) as error:
            raise UserError(
                f"{scan.name} is a zip file, but not an xlsx workbook.",
                "Save a spreadsheet as xlsx or CSV. Give an archive a name that ends in .zip.",
            ) from error
        except Exception as error:  # openpyxl lets through whatever its parsers raise
            raise damaged_file(scan.name, error) from error


def _candidates(book: Workbook, wanted: str | int | None) -> list[Worksheet]:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if wanted is None:
        return [sheet for sheet in sheets.values() if sheet.sheet_state == "visible"]
    by_number = {str(number): sheet for number, sheet in enumerate(sheets.values(), 1)}
    by_name = {title.casefold().strip(): sheet for title, sheet in sheets.items()}
    if sheet := (by_number | by_name).get(str(wanted).casefold().strip()):
        return [sheet]
    raise ConfigError.unknown("sheet", str(wanted), sheets, key="problem.sheet")


def _read_records(sheet: Worksheet) -> Iterator[tuple[int, list[str]]]:
    # Some programs declare a size that leaves rows out. Only read-only sheets have this method.
    sheet.reset_dimensions()  # type: ignore[attr-defined]
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield line, [format_value(value).strip(SPACE) for value in values]


def _read_head(sheet: Worksheet, scan: FileScan) -> Head:
    filled = (Record(line, line + 1, cells) for line, cells in _read_records(sheet) if any(cells))
    records = list(islice(filled, HEAD_ROWS + (scan.options.header_row or 0)))
    width = max((record.extent for record in records), default=0)
    return Head([Record(r.line, r.end, (r.cells + [""] * width)[:width]) for r in records], scan)


def _sheet_score(head: Head) -> tuple[int, bool]:
    """The first sheet wins, unless it lacks the expected names or is only a cover page."""
    index = head.header_index
    matches = 0 if index is None else head.records[index].count_matches(head.scan.expected)
    return matches, head.width > 1 and len(head.records) > 2


def _check_formulas(scan: FileScan, title: str, head: Head, first_line: int) -> None:
    """Refuse formulas that a script wrote: they have no value, and would be read as missing."""
    rows = [record.cells for record in head.records if record.line >= first_line]
    empty = {i for i, column in enumerate(zip(*rows, strict=True)) if not any(column)}
    if not empty:
        return
    with _open_workbook(scan, values=False) as book:
        for line, cells in islice(_read_records(book[title]), first_line - 1, first_line + 20):
            # A formula that contains "" may really have computed the empty string.
            if any(i in empty and c.startswith("=") and '""' not in c for i, c in enumerate(cells)):
                raise UserError(
                    f"Row {line} of {scan.name} has a formula that was never computed.",
                    "Open the workbook in a spreadsheet program, and save it again.",
                )
