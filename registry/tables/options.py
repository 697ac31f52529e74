"""The keys that say how a table's files are read. Each settles what detection cannot."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge

from tpuexp import Names


@dataclass(kw_only=True)
class Reading:
    """A mixin of the problems that take a table."""

    separator: str = "auto"
    """One character, or the word tab, comma, semicolon, pipe or space."""
    encoding: str = "auto"
    quoting: Literal["auto", "standard", "none"] = "auto"
    header_row: Annotated[int, Ge(0)] | None = None
    """The line that names the columns. With 0 none does, and they are column_1, column_2..."""
    sheet: str | int | None = None
    """A workbook's sheet, by name or counted from 1."""
    ragged_rows: Literal["refuse", "pad", "skip"] = "refuse"
    decimal: Literal["auto", "point", "comma"] = "auto"
    date_order: Literal["auto", "day_first", "month_first"] = "auto"
    blanks: Annotated[list[str], Names()] = field(default_factory=list)
    """More spellings of a blank, such as -999."""
    not_blanks: Annotated[list[str], Names()] = field(default_factory=list)
    """Usual spellings of a blank that are values here, such as NA for North America."""
