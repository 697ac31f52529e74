"""The config keys that say how a table's files are read, where detection is not enough."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Literal

from annotated_types import Ge, Interval

from tpuexp import Names


@dataclass(kw_only=True)
class ReadOptions:
    """A mixin of the problems that take a table."""

    separator: str = "auto"
    """One character, or the word tab, comma, semicolon, pipe or space."""
    encoding: str = "auto"
    """Any text encoding that Python knows, such as cp1251."""
    quoting: Literal["auto", "standard", "none"] = "auto"
    """With `none`, quote marks are plain text."""
    header_row: Annotated[int, Ge(0)] | None = None
    """The line of the header. With 0 there is none, and the columns are column_1, column_2..."""
    sheet: str | int | None = None
    """A workbook's sheet, by name or counted from 1."""
    ragged_rows: Literal["refuse", "pad", "skip"] = "refuse"
    """What happens to a row with too few or too many cells."""
    totals_row: Literal["auto", "skip", "keep"] = "auto"
    """What happens to a last row that is labelled Total or the like. `auto` checks its sums."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark of numbers."""
    date_order: Literal["auto", "day_first", "month_first"] = "auto"
    """How a date such as 01/02/2020 is read."""
    blanks: Annotated[list[str], Names()] = field(default_factory=list)
    """More markers of a missing value, such as -999."""
    not_blanks: Annotated[list[str], Names()] = field(default_factory=list)
    """Usual markers of a missing value that are real values here, such as NA for North America."""
    data_rules: Annotated[int, Interval(ge=1, le=2)] = 2
    """The key that every problem has. It is repeated here, since reading depends on it."""


READ_KEYS = tuple(key.name for key in fields(ReadOptions) if key.name != "data_rules")
