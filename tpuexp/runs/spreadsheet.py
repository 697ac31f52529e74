"""Writes CSV files in which a spreadsheet finds no formula to run."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tpuexp.core import atomic

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?"
_NUMBERS = re.compile(rf"{_NUMBER}(( |[,;] ?){_NUMBER})*")


def write_csv(path: Path, rows: Iterable[Sequence[object]], *, verbatim: bool = False) -> int:
    """Write the rows as they come, and return how many cells had to be escaped."""
    escaped = 0
    with (
        atomic.replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for row in rows:
            cells = [f"'{cell}" if not verbatim and _is_formula(cell) else cell for cell in row]
            escaped += sum(new is not old for new, old in zip(cells, row, strict=True))
            # The csv module quotes a carriage return only if its line ending has one.
            has_return = any(isinstance(cell, str) and "\r" in cell for cell in cells)
            (quoting_writer if has_return else writer).writerow(cells)
    return escaped


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and bool(_FORMULA.match(cell)) and not _NUMBERS.fullmatch(cell)
