"""Infers a column's feature type from the table's profile."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import ConfigError, UnusableValue
from tpuexp.typing import JsonObject

from ...features.floats import as_float_list
from ...features.sequence.tokens import bracketed_items, items_of
from ...features.vocabulary import as_boolean, canonical
from ...problems.media import MEDIA
from ..options import ReadOptions
from ..parse.dates import is_date
from ..parse.missing import mask_missing
from ..parse.numbers import is_number
from .profile import TableProfile

_ID_NAME = re.compile(r"(?:^|[\W_])(?i:id|uuid|guid)(?:$|[\W_])|[a-z](?:Id|ID)$")
_COUNTER_NAME = re.compile(r"(?i:index|idx|row(?:[\W_]?(?:num(?:ber)?|no))?|no\.?|#|key|unnamed.*)")
_MAX_INTEGER_CLASSES = 20
_SUBSAMPLE_CELLS = 3000
_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class Inferred:
    """A type with the settings that the cells suggest, or else why the column is not used."""

    settings: JsonObject = field(default_factory=dict)
    unused_because: str = ""


def _typed(type_name: str, **settings: object) -> Inferred:
    return Inferred({"type": type_name, **settings})


def has_id_name(column: str) -> bool:
    return bool(_ID_NAME.search(column))


class ColumnSample:
    """The sampled cells of one column, without the missing ones."""

    def __init__(
        self,
        profile: TableProfile,
        name: str,
        options: ReadOptions,
        literals: Sequence[str] | None = None,
    ) -> None:
        """`literals` are the values that only look missing. By default, the table's own."""
        words = profile.stats[name].literals if literals is None else literals

        def present(cells: pa.Array, numeric: bool = False) -> pa.Array:
            kept = () if numeric else words
            return mask_missing(cells, options, numeric=numeric, literals=kept).drop_null()

        self.name, self._profile, self._rows = name, profile, len(profile.sample.table)
        self._cells = present(profile.sample.text(name))
        self._numeric_cells = present(profile.sample.text(name), numeric=True)
        self._is_text = self._cells.type == pa.string()
        # All values of the whole column, if they are few.
        few = profile.stats[name].distinct
        self._values = None if few is None else present(pa.array(few, pa.string())).to_pylist()
        self.is_empty = self._values == []
        self.has_id_name = has_id_name(name)

    def is_id(self, *, is_first: bool) -> bool:
        """Tell whether each row has its own value, and the name or the values suggest an id."""
        if not self._is_text or self._rows < 2 or self._distinct < 0.99 * self._rows:
            return False
        if self.has_id_name or _COUNTER_NAME.fullmatch(self.name):
            return self.media_type() is None and self._share(r"^-?\d*[.,]\d*[1-9]") < 0.5
        if self._share(r"^\d{1,15}$") == 1:
            offsets = self._cells.cast(pa.int64()).to_numpy() - self._profile.sample_indices
            is_counter = bool((offsets == offsets[0]).all())
            return is_counter and (self._rows >= 200 or (is_first and offsets[0] in (0, 1)))
        is_serial = self._share(r"^[\w-]*\d[\w-]*$") > _NEARLY_ALL and self._rows >= 10
        return is_serial and self._share_that(is_date) < 0.5 and self._share_that(is_number) < 0.5

    def infer(self, *, is_output: bool = False, is_only_input: bool = False) -> Inferred:
        if self.is_empty or not len(self._cells):
            return Inferred(unused_because="empty")
        if media_type := self.media_type():
            return _typed(media_type)
        if not self._is_text:
            return Inferred(unused_because="binary data")
        values = {canonical(value) for value in self._values or ()}
        if len(values) == 1 and len(self._cells) == self._rows:
            return Inferred(unused_because="constant")
        if {as_boolean(value) for value in values} == {False, True}:
            return _typed("binary")
        if self._profile.stats[self.name].non_numbers == {} and len(self._numeric_cells):
            return self._infer_numeric(is_output)
        if self._share_that(is_date) >= _NEARLY_ALL and not is_output:
            return _typed("date")
        if self._share_that(is_number) >= _NEARLY_ALL and self._distinct > _MAX_INTEGER_CLASSES:
            raise self._stray_word_error()
        if len(values) == 2:
            return _typed("binary")
        return self._infer_number_lists() or self._infer_words(is_needed=is_output or is_only_input)

    def settings_for(self, type_name: str) -> JsonObject:
        """Return the settings that the cells suggest for a type that the user chose."""
        if self._is_text and type_name in ("set", "sequence"):
            return {"separator": self._separator(is_sequence=type_name == "sequence")}
        if self._is_text and type_name == "text" and self._is_unspaced():
            return {"tokens": "characters"}
        return {}

    @cached_property
    def _distinct(self) -> int:
        return len(pc.unique(self._cells))

    @cached_property
    def _subsample(self) -> list[Any]:
        """Few enough cells to look at in Python: strings, or bytes in a binary column."""
        step = len(self._cells) // _SUBSAMPLE_CELLS + 1
        return list(self._cells.take(np.arange(0, len(self._cells), step)).to_pylist())

    def _is_unspaced(self) -> bool:
        return self._share(r"[\s\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]") < 0.3

    def _share(self, pattern: str) -> float:
        matching: int = pc.match_substring_regex(self._cells, pattern).true_count
        return matching / max(len(self._cells), 1)

    def _share_that(self, test: Callable[[pa.Array], pa.Array]) -> float:
        return float(test(self._numeric_cells).true_count / max(len(self._numeric_cells), 1))

    def media_type(self) -> str | None:
        for medium in MEDIA:
            if self._is_text:
                suffixes = "|".join(suffix[1:] for suffix in medium.suffixes)
                is_url = self._share("^https?://") > 0.5
                is_medium = self._share(rf"(?i)^[^\n]+\.({suffixes})$") > 0.9 and not is_url
            else:
                is_medium = any(map(medium.signature.match, self._subsample))
            if is_medium:
                return medium.type_name
        return None

    def _infer_numeric(self, is_output: bool) -> Inferred:
        cells = self._numeric_cells
        distinct = len({canonical(cell) for cell in pc.unique(cells).to_pylist()})
        is_whole = pc.match_substring_regex(cells, r"^-?\d+([.,]0+)?$").false_count == 0
        if is_whole and 2 * distinct <= len(cells):
            if self.has_id_name or self._share(r"^0\d+$") > 0.01:
                return _typed("category")  # the number of a shop, or a postcode
            if is_output and self._values is not None and 1 < distinct <= _MAX_INTEGER_CLASSES:
                return _typed("binary" if distinct == 2 else "category")
        return _typed("number")

    def _stray_word_error(self) -> ConfigError:
        if known := self._profile.stats[self.name].non_numbers:
            cell = next(iter(known))
            where = f", at {known[cell]}"
        else:
            cells = self._numeric_cells
            cell, where = cells.filter(pc.invert(is_number(cells)))[0].as_py(), ""
        return ConfigError(
            f"The column {self.name} holds numbers, but also '{cell[:40]}'{where}.",
            f'Fix it. If it marks a missing value, set "problem.blanks=[{cell[:40]}]".',
            f"If the column does not hold numbers, set problem.features.{self.name}.type=category.",
        )

    def _infer_number_lists(self) -> Inferred | None:
        if self._share(r"^[\[\]()\s,;|.\d+\-eEnNaAulo]+$") < 1 or self._share(r"\d") < _NEARLY_ALL:
            return None
        try:
            rows = [as_float_list(cell) for cell in self._subsample]
        except UnusableValue:
            return None
        lengths, values = {len(row) for row in rows}, np.concatenate(rows)
        if max(lengths) < 2:
            return None
        if len(lengths) == 1:
            return _typed("vector", size=max(lengths))
        if (values % 1 == 0).all() and len(np.unique(values)) <= min(len(values) / 10, 100):
            return self._infer_items(self._separator())  # a few integers that stand for symbols
        return _typed("timeseries")

    def _infer_words(self, is_needed: bool) -> Inferred:
        cells = set(self._subsample)
        separator = self._separator()
        rows = [items_of(cell, separator) for cell in cells]
        items = {item for row in rows for item in row}
        # Lists are a few items in many combinations.
        is_list = len(cells) > len(items) * (2 if separator == "space" else 1)
        if separator == "list" or (is_list and max(map(len, rows)) > 1):
            return self._infer_items(separator)
        is_long = np.mean([len(cell) for cell in cells]) > 40
        if 2 * self._distinct <= len(self._cells) and not (is_long and self._distinct > 100):
            return _typed("category")
        if not self._is_unspaced():
            return _typed("text")
        if (is_needed and self._distinct > _MAX_INTEGER_CLASSES) or is_long:
            return _typed("text", tokens="characters")
        return _typed("category")

    def _infer_items(self, separator: str) -> Inferred:
        rows = [items_of(cell, separator) for cell in set(self._subsample)]
        is_set = all(len(set(row)) == len(row) for row in rows)
        if is_set and separator == "space":  # tags are written in one order, and words are not
            pairs = {pair for row in rows for pair in combinations(row[:16], 2)}
            is_set = not any(pair[::-1] in pairs for pair in pairs)
            is_set &= len({len(row) for row in rows}) > 1
        return _typed("set" if is_set else "sequence", separator=separator)

    def _separator(self, *, is_sequence: bool = False) -> str:
        """Return what separates a cell's items. A known sequence may be one of characters."""
        cells = self._subsample
        if sum(bracketed_items(cell) is not None for cell in cells) >= _NEARLY_ALL * len(cells):
            return "list"
        marks = Counter(mark for cell in cells for mark in set(re.findall("[,;|] ?", cell)))
        commonest: str = max(sorted(marks), key=lambda mark: marks[mark], default="")
        if marks[commonest] >= 0.1 * len(cells):
            return commonest
        return "none" if is_sequence and not any(" " in cell for cell in cells) else "space"
