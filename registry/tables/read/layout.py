"""What has to be known of a file to read its rows, whatever its format."""

from dataclasses import dataclass, field
from typing import Literal

from tpuexp import UserError

MAX_COLUMNS = 20_000
MAX_CELL = 16_000_000


class EmptyFile(UserError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is empty.")


@dataclass(frozen=True)
class Layout:
    format: Literal["delimited", "parquet", "json", "json_array", "xlsx"]
    encoding: str = "auto"
    separator: str | None = None
    quoting: Literal["standard", "strict", "none"] = "standard"
    """`strict` is `standard` on trial: it gives up at a sign that quotes are plain text."""
    sheet: str = ""
    header: list[str] = field(default_factory=list)
    """As the file has it, with blank and repeated names."""
    first_line: int = 1
    """Where the rows start."""
    totals_line: int = 0
    """Where a last row of totals is, which is left out."""
    width: int = 0
    """How many cells a row usually has: more than the header, with trailing separators."""
    ragged_rows: str = "refuse"

    @property
    def unit(self) -> str:
        return {"delimited": "line", "json": "line", "json_array": "item"}.get(self.format, "row")


def check_width(columns: int, name: str) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(
            f"{name} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.",
            "Leave some out, or join those that belong together into one column of vectors.",
        )


def shown(cell: str, limit: int = 60) -> str:
    """A cell as a message quotes it."""
    return repr(cell if len(cell) <= limit else f"{cell[:limit]}...")
