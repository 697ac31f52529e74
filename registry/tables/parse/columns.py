"""Turns a block's cells into numbers and dates, and refuses to guess where one could be two."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import UserError

from ..blocks import Block, Floats, Mask, as_mask
from ..options import Reading
from ..read.layout import shown
from .conventions import (
    Conventions,
    conventions_of,
    date_order_of_block,
    decimal_of_block,
    decimals_shown,
    only,
    orders_shown,
)
from .dates import DateParts, is_date, iso_seconds
from .missing import blanked
from .numbers import decimal_marks, has_mark, is_number, number_values, plain_numbers

__all__ = ["Conventions", "blanked", "conventions_of", "dates", "is_date", "is_number", "numbers"]

_LIKE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
_NOT_LIKE_THOUSANDS = r"\.(\d{0,2}|\d{4,})$|^[+-]?(0?|\d{4,})\."


def numbers(block: Block, column: str, reading: Reading, fallback: Conventions) -> Floats:
    """NaN for a blank. `fallback` settles a cell such as 1,234 if the block does not."""
    cells = _cells(block, column, reading, "number")
    values = plain_numbers(cells)
    if values is None or not _surely_has_points(cells, reading):
        point, comma = decimal_marks(cells)
        _refuse_others(block, column, as_mask(cells.is_valid()) & ~point & ~comma, "number")
        with_comma = comma & ~point
        if (unsure := point & comma & has_mark(cells)).any():
            own = decimals_shown(point, comma)
            if _decimal(block, column, reading, fallback, own, unsure) == "comma":
                with_comma |= unsure
        if values is None or with_comma.any():
            values = number_values(cells, with_comma)
    return np.where(np.isfinite(values), values, np.nan)


def dates(block: Block, column: str, reading: Reading, fallback: Conventions) -> Floats:
    """Seconds since 1970, in UTC if a cell has an offset and else by the clock; NaN for a blank."""
    cells = _cells(block, column, reading, "date")
    if (seconds := iso_seconds(cells)) is not None:
        return seconds
    coded = cells.dictionary_encode(null_encoding="encode")  # dates repeat, and parsing is slow
    parts, codes = DateParts.of(coded.dictionary), coded.indices.to_numpy()
    day_first, month_first = parts.orders()
    if (unsure := parts.ambiguous()).any():
        own = orders_shown(day_first, month_first)
        if not own and reading.date_order == "auto" and parts.dotted()[unsure].all():
            own = {"day_first"}
        if _date_order(block, column, reading, fallback, own, unsure[codes]) == "day_first":
            day_first = day_first | unsure
    values: Floats = parts.seconds(day_first)[codes]
    _refuse_others(block, column, as_mask(cells.is_valid()) & np.isnan(values), "date")
    return values


def _cells(block: Block, column: str, reading: Reading, kind: str) -> pa.Array:
    cells = blanked(block.table[column], reading, wide=True)
    if cells.type != pa.string():
        raise UserError(f"The column {column} holds binary data, not {kind}s.")
    return cells


def _surely_has_points(cells: pa.Array, reading: Reading) -> bool:
    """For cells that a plain cast reads: whether it reads them rightly."""
    if reading.decimal == "point":
        return True
    if reading.decimal == "auto" and _any_match(cells[:256], _NOT_LIKE_THOUSANDS):
        return True
    return not _any_match(cells, _LIKE_THOUSANDS)


def _any_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(cells, pattern).true_count)


def _decimal(
    block: Block, column: str, reading: Reading, fallback: Conventions, own: set[str], unsure: Mask
) -> str:
    if reading.decimal != "auto":
        _refuse_contradiction(block, column, "decimal", reading.decimal, own, unsure)
        return reading.decimal
    if mark := only(own) if own else decimal_of_block(block, reading) or fallback.decimal:
        return str(mark)
    if not own and block.separator != ";":
        unsure = unsure & as_mask(pc.match_substring(block.table[column], ","))
        if not unsure.any():
            return "point"
    cell, place = _first(block, column, unsure)
    point, comma = ("decimals", "thousands") if "." in cell else ("thousands", "decimals")
    raise UserError(
        f"{shown(cell)} in the column {column}, at {place}, can be read in two ways.",
        f"Set problem.decimal=point if it marks {point}, or problem.decimal=comma if {comma}.",
    )


def _date_order(
    block: Block, column: str, reading: Reading, fallback: Conventions, own: set[str], unsure: Mask
) -> str:
    if reading.date_order != "auto":
        _refuse_contradiction(block, column, "date_order", reading.date_order, own, unsure)
        return reading.date_order
    if order := only(own) if own else date_order_of_block(block, reading) or fallback.date_order:
        return str(order)
    cell, place = _first(block, column, unsure)
    raise UserError(
        f"{shown(cell)} in the column {column}, at {place}, can be read in two ways"
        + (", and the column has dates in both orders." if own else "."),
        "Set problem.date_order=day_first or problem.date_order=month_first.",
    )


def _refuse_contradiction(
    block: Block, column: str, key: str, value: str, own: set[str], unsure: Mask
) -> None:
    """A run's key also meets the files that it predicts for, which others may have saved."""
    if own and value not in own:
        cell, place = _first(block, column, unsure)
        raise UserError(
            f"{shown(cell)} in the column {column}, at {place}, can be read in two ways:"
            f" problem.{key}={value}, but other cells of the column fit only {only(own)}.",
            f"Set problem.{key}={only(own)}, or save the column as the key says.",
        )


def _refuse_others(block: Block, column: str, others: Mask, kind: str) -> None:
    if others.any():
        cell, place = _first(block, column, others)
        raise UserError(
            f"{shown(cell)} in the column {column}, at {place}, is not a {kind}.",
            f'Mend it. If it stands for a blank, set "problem.blanks=[{shown(cell)}]".',
            f"If the column does not hold {kind}s, set problem.features.{column}.type=category.",
        )


def _first(block: Block, column: str, among: Mask) -> tuple[str, str]:
    row = int(among.argmax())
    return block.table[column][row].as_py(), block.place(row)
