"""What cells that can be read in one way only show of how to read the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from ..blocks import Block, Mask, as_array
from ..options import Reading
from .dates import DateParts, is_date
from .missing import blanked
from .numbers import decimal_marks, is_number


@dataclass(frozen=True)
class Conventions:
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["day_first", "month_first"] | None = None


def conventions_of(
    table: pa.Table, number_columns: Iterable[str], date_columns: Iterable[str]
) -> Conventions:
    """None where no cell shows it, or cells disagree."""
    return Conventions(
        only(_shown(table, number_columns, _decimals)), only(_shown(table, date_columns, _orders))
    )


def decimal_of_block(block: Block, reading: Reading) -> str | None:
    return _of_block(block, reading, "decimal", is_number, _decimals)


def date_order_of_block(block: Block, reading: Reading) -> str | None:
    return _of_block(block, reading, "date_order", is_date, _orders)


def decimals_shown(point: Mask, comma: Mask) -> set[str]:
    return _present(point=point & ~comma, comma=comma & ~point)


def orders_shown(day_first: Mask, month_first: Mask) -> set[str]:
    return _present(day_first=day_first, month_first=month_first)


def only(shown: set[str]) -> Any:
    return next(iter(shown)) if len(shown) == 1 else None


def _of_block(
    block: Block,
    reading: Reading,
    what: str,
    is_of_kind: Callable[[pa.Array], pa.Array],
    show: Callable[[pa.Array], set[str]],
) -> str | None:
    """Only columns that are all of the kind count: among words, 1,2 may be a list."""

    def counts(cells: pa.ChunkedArray) -> bool:
        values = (blanked(part, reading, wide=True).drop_null() for part in (cells[:64], cells))
        return all(not is_of_kind(part).false_count for part in values)

    if what not in block.evidence:
        columns = [name for name in block.table.column_names if counts(block.table[name])]
        block.evidence[what] = only(_shown(block.table, columns, show))
    shown: str | None = block.evidence[what]
    return shown


def _shown(
    table: pa.Table, columns: Iterable[str], show: Callable[[pa.Array], set[str]]
) -> set[str]:
    return {way for name in columns for way in show(as_array(table[name]))}


def _decimals(cells: pa.Array) -> set[str]:
    return decimals_shown(*decimal_marks(cells))


def _orders(cells: pa.Array) -> set[str]:
    if cells.type != pa.string():
        return set()
    cells = cells.filter(pc.match_substring_regex(cells, r"^\D*\d\d?[-/.]"))
    return orders_shown(*DateParts.of(pc.unique(cells)).orders())


def _present(**masks: Mask) -> set[str]:
    return {name for name, mask in masks.items() if mask.any()}
