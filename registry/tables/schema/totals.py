"""Decides whether a file's last row holds the totals of the rows above it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..blocks import Floats, RowBatch, as_array
from ..parse.missing import mask_missing
from ..parse.numbers import convert_numbers, decimal_marks, is_number
from ..read.formats import read_batches
from ..read.scan import FileScan, Layout, ReadNotice

_FIRST_LABELS = r"(grand )?totals?:?|sum:?|summe:?|gesamt:?"
_LABELS = (
    rf"{_FIRST_LABELS}|(total g[ée]n[ée]ral|totale|totaal|suma|somme|gesamtsumme|gesamtergebnis"
    r"|insgesamt|итого|всего|合計|合计|總計|总计):?"
)
_ROUNDING = 0.01
_CONVINCING_TERMS = 5


def ends_in_totals(scan: FileScan, layout: Layout, last: RowBatch) -> bool:
    """Tell whether to skip the last row of `last`, the file's last block. A doubt is noted."""
    options = scan.options
    filled = [name for name in last.table.column_names if last.table[name][-1].is_valid]
    if options.totals_row == "keep" or len(filled) < 2:
        return False
    labels, cells = last.table[filled[0]], pa.array(last.table[n][-1].as_py() for n in filled[1:])
    label = labels[-1].as_py()
    if not re.fullmatch(
        _LABELS if options.data_rules >= 2 else _FIRST_LABELS, label, re.IGNORECASE
    ):
        return False
    if options.totals_row == "skip":
        return True
    if options.data_rules >= 2:  # a column that has no total may show a dash
        cells = mask_missing(cells, options, numeric=True)
    if is_number(cells.drop_null()).false_count or pc.index(labels, label).as_py() < len(last) - 1:
        return False
    if options.data_rules == 1 or _adds_up(scan, layout, last[-1:], filled[1:]):
        return True
    scan.note(ReadNotice.NOT_TOTALS, int(last.lines[-1]))
    return False


@dataclass
class _Sum:
    """The sum of a column's numbers, for one way of reading 1,234."""

    total: float = 0.0
    magnitude: float = 0.0
    count: int = 0
    terms: int = 0
    """How many are not zero."""

    def add(self, values: Floats) -> None:
        known = values[np.isfinite(values)]
        self.total += known.sum()
        self.magnitude += np.abs(known).sum()
        self.count += len(known)
        self.terms += int(np.count_nonzero(known))


def _adds_up(scan: FileScan, layout: Layout, row: RowBatch, columns: list[str]) -> bool:
    """Few numbers may add up by chance, so then most columns must. A mean counts neither way."""
    sums = {name: (_Sum(), _Sum()) for name in columns}
    for batch in read_batches(replace(scan, notes={}), replace(layout, totals_line=row.lines[0])):
        for name, readings in sums.items():
            for one, values in zip(readings, _readings(batch.table[name]), strict=True):
                one.add(values)
    votes = 0
    for name, readings in sums.items():
        stated = (float(values[0]) for values in _readings(row.table[name]))
        pairs = [(s, one) for s, one in zip(stated, readings, strict=True) if np.isfinite(s)]
        matching = [one for value, one in pairs if _is_near(value, one.total)]
        # No single value of a column is near the sum of many others that have one sign.
        if any(o.terms >= _CONVINCING_TERMS and abs(o.total) > o.magnitude / 2 for o in matching):
            return True
        if any(one.terms > 1 for one in matching):
            votes += 1
        elif pairs and not matching:
            votes -= not any(_is_near(value * one.count, one.total) for value, one in pairs)
    return votes > 0


def _readings(column: pa.ChunkedArray) -> Iterator[Floats]:
    """Yield the numbers with a decimal point preferred, and then a comma. Other cells are NaN."""
    cells = as_array(column)
    point, comma = decimal_marks(cells)
    numbers = pc.if_else(point | comma, cells, pa.scalar(None, pa.string()))
    for with_comma in (comma & ~point, comma):
        yield convert_numbers(numbers, with_comma)


def _is_near(value: float, total: float) -> bool:
    return abs(value - total) <= _ROUNDING * max(abs(value), abs(total)) + 1e-9
