"""Infers whether a column holds lists, which feature type they are, and what separates items."""

import re
from collections import Counter
from functools import cached_property
from itertools import combinations, pairwise

import numpy as np
import pyarrow as pa

from tpuexp import UnusableValue
from tpuexp.typing import Array

from ...features.floats import as_float_list
from ...features.sequence.tokens import bracketed_items, items_of
from ..names import quote
from ..parse.lists import as_lists, has_quoted_item, in_square_brackets
from .guesses import NEARLY_ALL, Inferred, of_type

_MARK = re.compile("[,;|] ?")
_MARK_NAMES = {",": "comma", ";": "semicolon", "|": "pipe"}
# These are more often part of a value, so they separate items only on strong evidence.
_RARE_MARKS = ("\n", "\t", "/", "+")
_COMMON = 0.1
_MAX_SYMBOLS = 100


class ListSample:
    """A few thousand cells of a column, as text and without the missing ones."""

    def __init__(self, cells: list[str], data_rules: int) -> None:
        self._written, self._rules = cells, data_rules

    def of_element_type(self, kind: pa.DataType) -> Inferred:
        """Infer the type of a typed column of lists."""
        element = kind.value_type
        while hasattr(element, "value_type") and not pa.types.is_dictionary(element):
            element = element.value_type
        if pa.types.is_nested(element) or pa.types.is_binary(element):
            return Inferred(unused_because="lists of records or bytes")
        is_integer = pa.types.is_integer(element)
        is_measure = pa.types.is_floating(element) or pa.types.is_decimal(element)
        if not (is_integer or is_measure or pa.types.is_boolean(element)):
            return self.as_items("list")
        rows = [as_float_list(cell) for cell in self._written]
        if is_integer and element == kind.value_type and not pa.types.is_fixed_size_list(kind):
            return self._of_integers(rows)
        return _of_measures(rows)

    def as_numbers(self) -> Inferred | None:
        """Infer the type of lists of numbers, or return None if the cells are something else."""
        are_intervals = any(cell[0] + cell[-1] in ("(]", "[)") for cell in self._written)
        if are_intervals and self._rules >= 2:  # the bins that pandas and R cut numbers into
            return None
        try:
            rows = [as_float_list(cell) for cell in self._bracketed]
        except UnusableValue:
            return None
        lengths, values = {len(row) for row in rows}, np.concatenate(rows)
        if max(lengths) < 2:
            return None
        is_whole = bool((values % 1 == 0).all())
        if self._rules >= 2:
            return self._of_integers(rows) if is_whole else _of_measures(rows)
        if len(lengths) == 1:
            return of_type("vector", size=max(lengths))
        if is_whole and len(np.unique(values)) <= min(len(values) / 10, _MAX_SYMBOLS):
            return self.as_items(self.separator())  # a few integers that stand for symbols
        return of_type("timeseries")

    def as_words(self) -> Inferred | None:
        """Infer the type of lists of words, or return None if the cells seem to be no lists."""
        separator = self.separator()
        rows = self._rows(separator)
        items = {item for row in rows for item in row}
        # Lists are a few items in many combinations.
        is_list = len(rows) > len(items) * (2 if separator == "space" else 1)
        if separator != "list" and not (is_list and max(map(len, rows)) > 1):
            return None
        inferred = self.as_items(separator)
        if separator in ("list", "space", *_RARE_MARKS) or self._marks:
            return inferred
        return inferred.doubting(
            "type",
            f"{{name}} is read as lists, since a few of its cells join values with '{separator}'."
            " If each cell is one value, set {key}=category. If not, {key}=set says so.",
        )

    def as_items(self, separator: str) -> Inferred:
        rows = self._rows(separator)
        repeating = float(np.mean([len(set(row)) < len(row) for row in rows]))
        # A label that was entered twice now and then does not make the labels a sequence.
        is_set = repeating <= (1 - NEARLY_ALL if self._rules >= 2 else 0)
        if is_set and separator == "space":  # tags are written in one order, and words are not
            pairs = {pair for row in rows for pair in combinations(row[:16], 2)}
            is_set = not any(pair[::-1] in pairs for pair in pairs)
            is_set &= len({len(row) for row in rows}) > 1
        inferred = of_type("set" if is_set else "sequence", separator=separator)
        if not is_set and 0 < repeating < 2 * _COMMON:
            inferred = inferred.doubting(
                "type",
                "{name} is read as a sequence, since a few of its lists repeat an item."
                " If order and repeats mean nothing, set {key}=set.",
            )
        return inferred.doubting("separator", self.separator_doubt(separator, is_set=is_set))

    def separator(self, *, is_sequence: bool = False) -> str:
        """Return what separates a cell's items. A known sequence may be one of characters."""
        if self._are_lists:
            return "list"
        usual = self._usual_separator(is_sequence=is_sequence)
        rare = self._rare_marks if self._rules >= 2 and not is_sequence else []
        return min([usual, *rare], key=self._item_count) if rare else usual

    def _usual_separator(self, *, is_sequence: bool) -> str:
        if self._marks:
            if self._rules == 1:
                return self._marks[0]
            # The wrong mark glues items together, which gives more different ones.
            return min(self._marks, key=self._item_count)
        if self._rules >= 2 and self._joined:
            return self._joined[1]
        return "none" if is_sequence and not any(" " in cell for cell in self._written) else "space"

    def separator_doubt(self, separator: str, *, is_set: bool) -> str | None:
        """Return a warning if splitting the cells in this way may give the wrong items."""
        if separator == "list":
            odd = [cell for cell in self._listed if bracketed_items(cell) is None]
            if not odd:
                return None
            return (
                f"{{name}} is read as lists, but some cells are not lists, such as {quote(odd[0])}."
                " Check them. {key}=list accepts this, and another value splits all cells at it."
            )
        mark = separator.strip()
        split_at = f"{{name}} is split at each {_MARK_NAMES.get(mark, mark or 'line or tab')}"
        if others := [other.strip() for other in self._marks if other.strip() != mark]:
            return (
                f"{split_at}, but its cells also hold '{others[0]}'."
                f" If that separates the items, set {{key}}={_MARK_NAMES[others[0]]}."
            )
        rows = self._rows(separator)
        items = sorted(set().union(*rows))
        if is_set and (odd := [item for item in items if _is_unbalanced(item)]):
            return f"{split_at}, which gives items such as {quote(odd[0])}. {{key}}= changes that."
        if is_set and (pair := _inseparable_pair(rows)):
            return (
                f"{split_at}, but {quote(pair[0])} and {quote(pair[1])} only occur together."
                " If they are one item, name what separates the items with {key}=."
            )
        return None

    def missed_list_doubt(self) -> str | None:
        """Return a warning for a column that is not read as lists, but may be."""
        cut_short = (c for c in self._written if c[0] == "[" and re.search(r"\s\.\.\.[\s,]", c))
        if cell := next(cut_short, None):
            return (
                f"{{name}} has lists that were cut short when they were printed: {quote(cell)}."
                " Save the table as Parquet to keep them whole, or choose a type with {key}=."
            )
        enclosed = [cell for cell in self._written if cell[0] + cell[-1] == "[]"]
        if 2 * len(enclosed) > len(self._written):
            example = max(enclosed, key=len)
            if not re.search(r"[\s,]", example):
                return None
        elif self._joined:
            example = self._joined[0]
        else:
            return None
        return (
            f"{{name}} is not read as lists, though it has cells such as {quote(example)}."
            " If those hold several items, set {key}=set."
        )

    @cached_property
    def _bracketed(self) -> list[str]:
        if self._rules == 1:
            return self._written
        return list(in_square_brackets(pa.array(self._written)).to_pylist())

    @cached_property
    def _listed(self) -> list[str]:
        if self._rules == 1:
            return self._written
        return list(as_lists(pa.array(self._written)).to_pylist())

    @cached_property
    def _are_lists(self) -> bool:
        rows = [row for row in map(bracketed_items, self._listed) if row is not None]
        share = len(rows) / len(self._written)
        if self._rules == 1 or not rows:
            return share >= NEARLY_ALL
        if has_quoted_item(pa.array(self._written)).true_count:
            return share >= 2 * _COMMON
        # Without quotes, only several items tell a list from a value such as [18-25] or (none).
        is_json = all(bracketed_items(cell) is not None for cell in self._written)
        return share >= NEARLY_ALL and (is_json or max(map(len, rows)) > 1)

    @cached_property
    def _marks(self) -> list[str]:
        """The marks that many cells have, the commonest first."""
        counts = Counter(mark for cell in self._written for mark in set(_MARK.findall(cell)))
        ranked = sorted(counts, key=lambda mark: (-counts[mark], mark))
        return [mark for mark in ranked if counts[mark] >= _COMMON * len(self._written)]

    @cached_property
    def _rare_marks(self) -> list[str]:
        """Those that join a few items in any number, unlike the slash of 120/80 or of a path."""

        def separates(mark: str) -> bool:
            if sum(mark in cell for cell in self._written) < _COMMON * len(self._written):
                return False
            rows = self._rows(mark)
            return len(set(map(len, rows))) > 1 and len(rows) > 2 * self._item_count(mark)

        return list(filter(separates, _RARE_MARKS))

    @cached_property
    def _joined(self) -> tuple[str, str] | None:
        """A cell and its mark, if the cells with a mark mostly join what other cells hold alone."""
        cells = set(self._written)
        marked = [(cell, found[0]) for cell in sorted(cells) if (found := _MARK.search(cell))]
        pieces = {pair: set(items_of(*pair)) for pair in marked}
        joined = [pair for pair, items in pieces.items() if len(items) > 1 and items <= cells]
        return joined[0] if 2 * len(joined) >= len(marked) > 0 else None

    def _rows(self, separator: str) -> list[list[str]]:
        """Return the items of each different cell."""
        cells = self._listed if separator == "list" else self._written
        return [items_of(cell, separator) for cell in dict.fromkeys(cells)]

    def _item_count(self, separator: str) -> int:
        return len(set().union(*self._rows(separator)))

    def _of_integers(self, rows: list[Array]) -> Inferred:
        """Integers may be measures, or stand for labels or tokens."""
        lengths, values = {len(row) for row in rows if len(row)}, np.concatenate(rows)
        symbols = len(np.unique(values))
        are_sets = (
            all(len(np.unique(row)) == len(row) for row in rows) and symbols < len(values) / 3
        )
        is_even = len(lengths) == 1 and lengths != {1}
        if not is_even and (are_sets or symbols <= min(len(values) / 10, _MAX_SYMBOLS)):
            return self.as_items(self.separator())
        inferred = _of_measures(rows)
        if is_even and not are_sets and self._are_lists:
            return inferred
        return inferred.doubting(
            "type",
            f"{{name}} is read as a {inferred.settings['type']} of whole numbers. If they stand"
            " for labels or tokens, set {key}=set or sequence, and for a code, category.",
        )


def _of_measures(rows: list[Array]) -> Inferred:
    lengths = {len(row) for row in rows if len(row)}
    return of_type("vector", size=max(lengths)) if len(lengths) == 1 else of_type("timeseries")


def _is_unbalanced(item: str) -> bool:
    """Tell whether the item has half a pair of brackets or quotes, from a split in mid-item."""
    has_half = any(item.count(left) != item.count(right) for left, right in ("[]", "()", "{}"))
    return has_half or item.count('"') % 2 == 1 or (item[0] == "'" and item[-1] != "'")


def _inseparable_pair(rows: list[list[str]]) -> tuple[str, str] | None:
    """Return two items that always follow each other, in several different lists."""
    counts = Counter(item for row in rows for item in row)
    pairs = Counter(pair for row in rows for pair in pairwise(row))
    return next((p for p, n in pairs.items() if n == counts[p[0]] == counts[p[1]] > 2), None)
