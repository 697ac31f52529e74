"""Parses a block's columns as numbers and dates, and never guesses at an ambiguous cell.

A cell such as 1,234 or 01/02/2024 is decided by the first of these that can: the config, the
other cells of its column, the other columns of its block, and the training data.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import UserError

from ..blocks import Block, Floats, Mask, as_mask
from ..names import quote
from ..options import ReadOptions
from .dates import DateParts, cast_dates, is_date
from .missing import mask_missing
from .numbers import cast_numbers, convert_numbers, decimal_marks, has_mark, is_number

_LIKE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
_NOT_LIKE_THOUSANDS = r"\.(\d{0,2}|\d{4,})$|^[+-]?(0?|\d{4,})\."


@dataclass(frozen=True)
class Conventions:
    """How a table writes numbers and dates. None means that no cell shows it, or they disagree."""

    decimal: str | None = None
    date_order: str | None = None

    @classmethod
    def detect(cls, block: Block, types: Mapping[str, str]) -> "Conventions":
        """Detect them from the columns whose type is `number` or `date`."""
        numbers = (block.text(name) for name, kind in types.items() if kind == "number")
        dates = (block.text(name) for name, kind in types.items() if kind == "date")
        return cls(_agreed(numbers, _decimals_in), _agreed(dates, _orders_in))


def parse_numbers(block: Block, column: str, options: ReadOptions, default: Conventions) -> Floats:
    """Return a column's numbers, with NaN for a missing value."""
    cells = _present_cells(block, column, options, "number")
    values = cast_numbers(cells)
    if values is None or not _cast_is_right(cells, options):
        point, comma = decimal_marks(cells)
        _refuse_invalid(block, column, as_mask(cells.is_valid()) & ~point & ~comma, "number")
        with_comma = comma & ~point
        ambiguous = point & comma & has_mark(cells)
        if ambiguous.any():
            own = _shown(point=point & ~comma, comma=with_comma)
            if _resolve_decimal(block, column, options, default, own, ambiguous) == "comma":
                with_comma |= ambiguous
        if values is None or with_comma.any():
            values = convert_numbers(cells, with_comma)
    return np.where(np.isfinite(values), values, np.nan)


def parse_dates(block: Block, column: str, options: ReadOptions, default: Conventions) -> Floats:
    """Return seconds since 1970, in UTC if a cell has an offset, with NaN for a missing value."""
    cells = _present_cells(block, column, options, "date")
    if (seconds := cast_dates(cells)) is not None:
        return seconds
    coded = cells.dictionary_encode(null_encoding="encode")  # dates repeat, and parsing is slow
    parts, codes = DateParts.parse(coded.dictionary), coded.indices.to_numpy()
    day_first, month_first = parts.orders()
    ambiguous = parts.ambiguous()
    if ambiguous.any():
        own = _shown(day_first=day_first, month_first=month_first)
        if not own and options.date_order == "auto" and parts.dotted()[ambiguous].all():
            own = {"day_first"}
        if _resolve_order(block, column, options, default, own, ambiguous[codes]) == "day_first":
            day_first = day_first | ambiguous
    values: Floats = parts.seconds(day_first)[codes]
    _refuse_invalid(block, column, as_mask(cells.is_valid()) & np.isnan(values), "date")
    return values


def _present_cells(block: Block, column: str, options: ReadOptions, kind: str) -> pa.Array:
    cells = mask_missing(block.text(column), options, numeric=True)
    if cells.type != pa.string():
        raise UserError(f"The column {column} holds binary data, not {kind}s.")
    return cells


def _cast_is_right(cells: pa.Array, options: ReadOptions) -> bool:
    """Tell whether each point is surely a decimal point, in cells that a plain cast can read."""
    if options.decimal == "point":
        return True
    if options.decimal == "auto" and _any_match(cells[:256], _NOT_LIKE_THOUSANDS):
        return True
    return not _any_match(cells, _LIKE_THOUSANDS)


def _any_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(cells, pattern).true_count)


def _resolve_decimal(
    block: Block,
    column: str,
    options: ReadOptions,
    default: Conventions,
    own: set[str],
    rows: Mask,
) -> str:
    """Decide the decimal mark of the ambiguous `rows`. The column's other cells show `own`."""
    if options.decimal != "auto":
        _check_key(block, column, "decimal", options.decimal, own, rows)
        return options.decimal
    mark = _only(own) if own else _block_convention(block, options, "decimal") or default.decimal
    if mark:
        return mark
    if not own and block.separator != ";":  # 1.234 is then as a program writes it
        rows = rows & as_mask(pc.match_substring(block.text(column), ","))
        if not rows.any():
            return "point"
    cell, where = _first_cell(block, column, rows)
    point, comma = ("decimals", "thousands") if "." in cell else ("thousands", "decimals")
    raise UserError(
        f"{where} can be read in two ways.",
        f"Set problem.decimal=point if it marks {point}, or problem.decimal=comma if {comma}.",
    )


def _resolve_order(
    block: Block,
    column: str,
    options: ReadOptions,
    default: Conventions,
    own: set[str],
    rows: Mask,
) -> str:
    """Decide the date order of the ambiguous `rows`. The column's other cells show `own`."""
    if options.date_order != "auto":
        _check_key(block, column, "date_order", options.date_order, own, rows)
        return options.date_order
    order = _only(own) if own else _block_convention(block, options, "order") or default.date_order
    if order:
        return order
    reason = ", and the column has dates in both orders" if own else ""
    raise UserError(
        f"{_first_cell(block, column, rows)[1]} can be read in two ways{reason}.",
        "Set problem.date_order=day_first or problem.date_order=month_first.",
    )


def _block_convention(block: Block, options: ReadOptions, kind: str) -> str | None:
    """Return the `decimal` mark or the date `order` on which the block's columns agree."""
    matches, shown_in = (is_number, _decimals_in) if kind == "decimal" else (is_date, _orders_in)

    def all_match(cells: pa.Array) -> bool:
        return not matches(mask_missing(cells, options, numeric=True).drop_null()).false_count

    if kind not in block.conventions:
        # Only columns of nothing but numbers, or dates, count: among words, 1,2 may be a list.
        columns = map(block.text, block.table.column_names)
        pure = (cells for cells in columns if all_match(cells[:64]) and all_match(cells))
        block.conventions[kind] = _agreed(pure, shown_in)
    return block.conventions[kind]


def _agreed(columns: Iterable[pa.Array], shown_in: Callable[[pa.Array], set[str]]) -> str | None:
    return _only({convention for cells in columns for convention in shown_in(cells)})


def _only(conventions: set[str]) -> str | None:
    return next(iter(conventions)) if len(conventions) == 1 else None


def _shown(**evidence: Mask) -> set[str]:
    """Return the conventions for which some cell is evidence."""
    return {name for name, cells in evidence.items() if cells.any()}


def _decimals_in(cells: pa.Array) -> set[str]:
    point, comma = decimal_marks(cells)
    return _shown(point=point & ~comma, comma=comma & ~point)


def _orders_in(cells: pa.Array) -> set[str]:
    if cells.type != pa.string():
        return set()
    cells = cells.filter(pc.match_substring_regex(cells, r"^\D*\d\d?[-/.]"))
    day_first, month_first = DateParts.parse(pc.unique(cells)).orders()
    return _shown(day_first=day_first, month_first=month_first)


def _check_key(block: Block, column: str, key: str, value: str, own: set[str], rows: Mask) -> None:
    """Refuse a key that the column contradicts. A run applies its keys to new files too."""
    if own and value not in own:
        raise UserError(
            f"{_first_cell(block, column, rows)[1]} can be read in two ways:"
            f" problem.{key}={value}, but other cells of the column fit only {_only(own)}.",
            f"Set problem.{key}={_only(own)}, or save the column as the key says.",
        )


def _refuse_invalid(block: Block, column: str, invalid: Mask, kind: str) -> None:
    if invalid.any():
        cell, where = _first_cell(block, column, invalid)
        raise UserError(
            f"{where} is not a {kind}.",
            f'Fix it. If it marks a missing value, set "problem.blanks=[{quote(cell)}]".',
            f"If the column does not hold {kind}s, set problem.features.{column}.type=category.",
        )


def _first_cell(block: Block, column: str, rows: Mask) -> tuple[str, str]:
    """Return the first of the rows' cells, and the words with which a message names it."""
    row = int(rows.argmax())
    cell = block.text(column)[row].as_py()
    return cell, f"{quote(cell)} in the column {column}, at {block.locate(row)},"
