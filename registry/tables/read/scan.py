"""What is known during one pass over a file: its layout, the progress, and what to report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from threading import Event
from typing import Literal

from tpuexp import UserError

from ..column_types import ColumnTypes
from ..options import ReadOptions


class EmptyFile(UserError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is empty.")


class BadRow(UserError):
    """A row cannot be read with this layout, though another way of reading quotes might work."""


class Cancelled(Exception):
    """Ends a thread's scan once nobody waits for it."""


@dataclass(frozen=True)
class Layout:
    """All that a reader needs to know about a file in order to read its rows."""

    format: str
    """A key of `formats.READERS`."""
    unit: Literal["line", "row", "item"] = "row"
    """What messages count in this file."""
    encoding: str = "utf-8"
    separator: str | None = None
    quoting: Literal["standard", "strict", "none"] = "standard"
    """`strict` is like `standard`, but fails at the first sign that quotes are plain text."""
    sheet: str = ""
    header: list[str] = field(default_factory=list)
    """The header's cells as the file has them, with empty and repeated names."""
    first_line: int = 1
    """The line on which the rows start."""
    totals_line: int = 0
    """The line of a last row of totals, which is skipped."""
    width: int = 0
    """How many cells a row usually has. With trailing separators, that is more than the header."""


class ReadNotice(Enum):
    """The messages that tell the user what a reader assumed or skipped."""

    ENCODING = (
        "{name} is not Unicode, and was read as {encoding}."
        " If its letters look wrong, set problem.encoding=."
    )
    OTHER_SHEETS = "Read the sheet '{sheet}' of {name}. problem.sheet= picks another."
    TITLE_LINES = (
        "Skipped {count:,} {unit}{s} above the header of {name}."
        " problem.header_row= names another {unit} as the header."
    )
    UNITS = (
        "Skipped {unit} {line} of {name}, which seems to hold units."
        " With problem.header_row= set, the rows start right below the header."
    )
    TOTALS = (
        "Skipped {unit} {line} of {name}, the last, which holds totals."
        " problem.totals_row=keep reads it as data."
    )
    NOT_TOTALS = (
        "Kept {unit} {line} of {name}, the last: it is labelled like totals, but the rows above do"
        " not add up to it. problem.totals_row=skip leaves it out, and =keep says that it is data."
    )
    PLAIN_QUOTES = "The quotes in {name} do not all enclose cells, and were kept as plain text."
    EMPTY_ROWS = "Skipped {count:,} empty row{s} in {name}, {where}."
    REPEATED_HEADERS = "Skipped {count:,} repeat{s} of the header in {name}, {where}."
    COMMENTS = "Skipped {count:,} comment{s} in {name}, {where}."
    PADDED_ROWS = "Padded {count:,} short row{s} of {name} with missing values, {where}."
    RAGGED_ROWS = "Skipped {count:,} row{s} of {name} with too few or too many cells, {where}."
    TRIMMED_ROWS = "Ignored separators at the end of {count:,} row{s} of {name}, {where}."


@dataclass
class FileScan:
    """One pass over a file. Another thread may watch `position` and set `cancelled`."""

    path: Path
    name: str
    options: ReadOptions = field(default_factory=ReadOptions)
    expected: Sequence[str] = ()
    """Column names that the file may have. They help to find its header."""
    cancelled: Event = field(default_factory=Event)
    position: int = 0
    notes: dict[ReadNotice, tuple[int, int]] = field(default_factory=dict)
    """How often each thing occurred, and the first line on which it did."""
    types: ColumnTypes = field(default_factory=dict)
    """The reader of a typed format fills this in."""

    def note(self, notice: ReadNotice, line: int = 0, count: int = 1) -> None:
        earlier, first = self.notes.get(notice, (0, line))
        self.notes[notice] = earlier + count, min(first, line)

    def check_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled

    def notices(self, layout: Layout) -> list[str]:
        return [self._format(notice, layout) for notice in ReadNotice if notice in self.notes]

    def _format(self, notice: ReadNotice, layout: Layout) -> str:
        count, line = self.notes[notice]
        plural, at = ("s", "the first at") if count > 1 else ("", "at")
        words = {"name": self.name, "s": plural, "where": f"{at} {layout.unit} {line}"}
        return notice.value.format(count=count, line=line, **words, **vars(layout))
