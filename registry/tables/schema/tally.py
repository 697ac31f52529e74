"""What a sample cannot tell of a column: all of its few values, and its few that are no number."""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from ..blocks import Integers, as_array, as_mask
from ..options import Reading
from ..parse.missing import blanked
from ..parse.numbers import is_number, plain_numbers

MOST_DISTINCT = 32
MOST_ODD = 10
_GLANCE = 128


@dataclass
class Tally:
    distinct: list[str] | None = field(default_factory=list)
    odd: dict[str, int] | None = field(default_factory=dict)
    """Each with the line where it first occurs."""

    def add(self, cells: pa.ChunkedArray, lines: Integers, reading: Reading) -> None:
        if cells.type != pa.string():
            self.distinct = self.odd = None
        # The first few cells settle most columns, and spare hashing the rest.
        if len(cells) > _GLANCE and self.distinct == []:
            self.add(cells[:_GLANCE], lines, reading)
        if self.distinct is not None:
            values = pc.unique(cells).drop_null()
            known = len(self.distinct)
            self.distinct = more_distinct(self.distinct, values[: MOST_DISTINCT + 1].to_pylist())
            if self.distinct is not None and len(self.distinct) == known:
                return
        if self.odd is not None and plain_numbers(cells) is None:
            self._add_odd(as_array(cells), lines, reading)

    def _add_odd(self, cells: pa.Array, lines: Integers, reading: Reading) -> None:
        others = pc.unique(cells.filter(~as_mask(is_number(cells))))
        found = blanked(others, reading, wide=True).drop_null()[: MOST_ODD + 1].to_pylist()
        odd = self.odd or {}
        for cell in found:
            if cell not in odd:
                odd[cell] = int(lines[pc.index(cells, cell).as_py()])
        self.odd = odd if len(odd) <= MOST_ODD else None


def more_distinct(known: list[str] | None, more: list[str] | None) -> list[str] | None:
    if known is None or more is None:
        return None
    values = list(dict.fromkeys(known + more))
    return values if len(values) <= MOST_DISTINCT else None
