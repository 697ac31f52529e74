"""Reads a column as numbers or dates. Text is parsed, with no guess at an ambiguous cell.

A cell such as 1,234 or 01/02/2024 is decided by the first of these that can: the config, the
other cells of its column, the other columns of its block, and the training data.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import UserError

from ..blocks import Block, Floats, Mask, as_floats, as_mask, is_numeric
from ..names import quote
from ..options import ReadOptions
from .dates import DateParts, cast_dates, is_date
from .missing import mask_missing
from .numbers import cast_numbers, convert_numbers, decimal_marks, has_mark, is_number

_LIKE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
_NOT_LIKE_THOUSANDS = r"\.(\d{0,2}|\d{4,})$|^[+-]?(0?|\d{4,})\."


class NotParsed(UserError):
    """A cell is no number or date. Its first line says which, and the others what to do."""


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
        # In one array, since Arrow compiles a pattern anew for each, which takes a millisecond.
        texts = [pc.unique(cells) for cells in numbers if cells.type == pa.string()]
        all_numbers = pc.unique(pa.chunked_array(texts, pa.string()))
        return cls(_only(_decimals_in(all_numbers)), _agreed(dates, _orders_in))


@dataclass(frozen=True)
class Column:
    """One column of a block, to be read as numbers or as dates."""

    block: Block
    name: str
    options: ReadOptions
    default: Conventions

    def numbers(self) -> Floats:
        """Return the numbers, with NaN for a missing value."""
        typed = self.block.table[self.name]
        # The user's markers are text. And as text a float32 is 0.1, where a cast gives 0.100000001.
        if is_numeric(typed) and typed.type != pa.float32() and not self.options.blanks:
            values = as_floats(typed) + 0.0  # this turns -0.0 into 0.0
        else:
            values = self._parse_numbers()
        return np.where(np.isfinite(values), values, np.nan)

    def dates(self) -> Floats:
        """Return seconds since 1970, in UTC if a cell has an offset, with NaN for a missing one."""
        typed = self.block.table[self.name]
        is_time = pa.types.is_date(typed.type) or pa.types.is_timestamp(typed.type)
        if is_time and not self.options.blanks:
            with suppress(pa.ArrowInvalid):  # fractions of a second must round as those in text do
                return as_floats(typed.cast(pa.timestamp("s")).cast(pa.int64()))
        return self._parse_dates()

    def _parse_numbers(self) -> Floats:
        cells = self._present_cells("number")
        values = cast_numbers(cells)
        if values is None or not self._cast_is_right(cells):
            point, comma = decimal_marks(cells)
            self._refuse_invalid(as_mask(cells.is_valid()) & ~point & ~comma, "number")
            with_comma = comma & ~point
            ambiguous = point & comma & has_mark(cells)
            shown = _shown(point=point & ~comma, comma=with_comma)
            if ambiguous.any() and self._decimal_mark(shown, ambiguous) == "comma":
                with_comma |= ambiguous
            if values is None or with_comma.any():
                values = convert_numbers(cells, with_comma)
        return values

    def _parse_dates(self) -> Floats:
        cells = self._present_cells("date")
        if (seconds := cast_dates(cells)) is not None:
            return seconds
        coded = cells.dictionary_encode(null_encoding="encode")  # dates repeat, and parsing is slow
        parts, codes = DateParts.parse(coded.dictionary), coded.indices.to_numpy()
        day_first, month_first = parts.orders()
        ambiguous = parts.ambiguous()
        if ambiguous.any():
            shown = _shown(day_first=day_first, month_first=month_first)
            if not shown and self.options.date_order == "auto" and parts.dotted()[ambiguous].all():
                shown = {"day_first"}
            if self._date_order(shown, ambiguous[codes]) == "day_first":
                day_first = day_first | ambiguous
        values: Floats = parts.seconds(day_first)[codes]
        self._refuse_invalid(as_mask(cells.is_valid()) & np.isnan(values), "date")
        return values

    def _present_cells(self, kind: str) -> pa.Array:
        cells = mask_missing(self.block.text(self.name), self.options, numeric=True)
        if cells.type != pa.string():
            raise UserError(f"The column {self.name} holds binary data, not {kind}s.")
        return cells

    def _cast_is_right(self, cells: pa.Array) -> bool:
        """Tell whether each point is surely a decimal point, in cells that a cast can read."""
        if self.options.decimal == "point":
            return True
        is_proven = pc.match_substring_regex(cells[:256], _NOT_LIKE_THOUSANDS).true_count
        if self.options.decimal == "auto" and is_proven:
            return True
        return not pc.match_substring_regex(cells, _LIKE_THOUSANDS).true_count

    def _decimal_mark(self, shown: set[str], rows: Mask) -> str:
        if mark := self._decide("decimal", shown, rows):
            return mark
        if not shown and self.block.separator != ";":  # 1.234 is then as a program writes it
            rows = rows & as_mask(pc.match_substring(self.block.text(self.name), ","))
            if not rows.any():
                return "point"
        cell, where = self._first_cell(rows)
        point, comma = ("decimals", "thousands") if "." in cell else ("thousands", "decimals")
        raise UserError(
            f"{where} can be read in two ways.",
            f"Set problem.decimal=point if it marks {point}, or problem.decimal=comma if {comma}.",
        )

    def _date_order(self, shown: set[str], rows: Mask) -> str:
        if order := self._decide("date_order", shown, rows):
            return order
        reason = ", and the column has dates in both orders" if shown else ""
        raise UserError(
            f"{self._first_cell(rows)[1]} can be read in two ways{reason}.",
            "Set problem.date_order=day_first or problem.date_order=month_first.",
        )

    def _decide(self, key: str, shown: set[str], rows: Mask) -> str | None:
        """Decide a convention for the ambiguous `rows`, given those that the other cells show."""
        configured: str = getattr(self.options, key)
        if configured == "auto":
            return _only(shown) if shown else self._block_shows(key) or getattr(self.default, key)
        if shown and configured not in shown:  # a run applies its keys to new files too
            raise UserError(
                f"{self._first_cell(rows)[1]} can be read in two ways:"
                f" problem.{key}={configured}, but other cells of the column fit only"
                f" {_only(shown)}.",
                f"Set problem.{key}={_only(shown)}, or save the column as the key says.",
            )
        return configured

    def _block_shows(self, key: str) -> str | None:
        """Return the convention on which the block's columns agree."""
        matches, shown_in = (is_number, _decimals_in) if key == "decimal" else (is_date, _orders_in)

        def all_match(cells: pa.Array) -> bool:
            present = mask_missing(cells, self.options, numeric=True).drop_null()
            return not matches(present).false_count

        if key not in self.block.conventions:
            # Only columns of nothing but numbers, or dates, count: among words, 1,2 may be a list.
            columns = map(self.block.text, self.block.table.column_names)
            pure = (cells for cells in columns if all_match(cells[:64]) and all_match(cells))
            self.block.conventions[key] = _agreed(pure, shown_in)
        return self.block.conventions[key]

    def _refuse_invalid(self, invalid: Mask, kind: str) -> None:
        if invalid.any():
            cell, where = self._first_cell(invalid)
            raise NotParsed(
                f"{where} is not a {kind}.",
                f'Fix it. If it marks a missing value, set "problem.blanks=[{quote(cell)}]".',
                f"If the column does not hold {kind}s,"
                f" set problem.features.{self.name}.type=category.",
            )

    def _first_cell(self, rows: Mask) -> tuple[str, str]:
        """Return the first of the rows' cells, and the words with which a message names it."""
        row = int(rows.argmax())
        cell = self.block.text(self.name)[row].as_py()
        return cell, f"{quote(cell)} in the column {self.name}, at {self.block.locate(row)},"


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
