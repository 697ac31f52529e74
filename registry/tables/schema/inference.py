"""Tells a column's type from a sample of its cells."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import ConfigError, UnusableValue

from ...features.floats import as_float_list
from ...features.sequence.tokens import bracketed_items, items_of
from ...features.vocabulary import as_boolean, canonical
from ...problems.media import MEDIA
from ..options import Reading
from ..parse.columns import blanked, is_date, is_number
from .profile import Survey

_ID_NAME = re.compile(r"(?:^|[\W_])(?i:id|uuid|guid)(?:$|[\W_])|[a-z](?:Id|ID)$")
_COUNTER_NAME = re.compile(r"(?i:index|idx|row(?:[\W_]?(?:num(?:ber)?|no))?|no\.?|#|key|unnamed.*)")
_MOST_WHOLE_CLASSES = 20
_CELLS_LOOKED_AT = 3000
_NEARLY_ALL = 0.95
_CODE = r"^0\d+$"


@dataclass(frozen=True)
class Verdict:
    """A type with the settings that the cells suggest; or no type, and the reason."""

    settings: dict[str, Any] = field(default_factory=dict)
    unused_because: str = ""


def _typed(type_name: str, **settings: Any) -> Verdict:
    return Verdict({"type": type_name, **settings})


class Column:
    def __init__(self, survey: Survey, name: str, reading: Reading) -> None:
        self.name, self._survey = name, survey
        self._cells = blanked(survey.sample[name], reading, wide=False).drop_null()
        self._measures = blanked(survey.sample[name], reading, wide=True).drop_null()
        few = survey.distinct[name]
        self._few = few and blanked(pa.array(few, pa.string()), reading, wide=False).drop_null()

    @property
    def is_blank(self) -> bool:
        return self._few is not None and not len(self._few)

    @property
    def has_id_name(self) -> bool:
        return bool(_ID_NAME.search(self.name))

    def is_id(self, *, is_first: bool) -> bool:
        """Each row has its own value, and its name or its look says that it means nothing."""
        rows = len(self._survey.sample)
        if self._cells.type != pa.string() or rows < 2 or self._different < 0.99 * rows:
            return False
        if self.has_id_name or _COUNTER_NAME.fullmatch(self.name):
            return self._medium() is None and self._share(r"^-?\d*[.,]\d*[1-9]") < 0.5
        if self._share(r"^\d{1,15}$") == 1:
            offsets = self._cells.cast(pa.int64()).to_numpy() - self._survey.sample_indices
            is_counter = bool((offsets == offsets[0]).all())
            return is_counter and (rows >= 200 or (is_first and offsets[0] in (0, 1)))
        is_serial = self._share(r"^[\w-]*\d[\w-]*$") > _NEARLY_ALL and rows >= 10
        return is_serial and self._share_that(is_date) < 0.5 and self._share_that(is_number) < 0.5

    def verdict(self, *, is_output: bool, is_alone: bool) -> Verdict:
        """`is_alone` tells that the table has no other input."""
        if self.is_blank or not len(self._cells):
            return Verdict(unused_because="all blank")
        if medium := self._medium():
            return _typed(medium)
        if self._cells.type != pa.string():
            return Verdict(unused_because="binary data")
        values = {canonical(value) for value in self._few.to_pylist()} if self._few else None
        if values and len(values) == 1 and len(self._cells) == len(self._survey.sample):
            return Verdict(unused_because="always the same")
        if values and {as_boolean(value) for value in values} == {False, True}:
            return _typed("binary")
        if self._survey.odd[self.name] == [] and len(self._measures):
            return self._numeric(is_output)
        if self._share_that(is_date) >= _NEARLY_ALL and not is_output:
            return _typed("date")
        if self._share_that(is_number) >= _NEARLY_ALL and self._different > _MOST_WHOLE_CLASSES:
            raise self._stray_words()
        if values and len(values) == 2:
            return _typed("binary")
        return self._number_lists() or self._words(is_output or is_alone)

    def settings_as(self, type_name: str) -> dict[str, Any]:
        """What the cells suggest for a type that the user chose."""
        if self._cells.type == pa.string() and type_name in ("set", "sequence"):
            return {"separator": self._separator(is_chosen=type_name == "sequence")}
        if self._cells.type == pa.string() and type_name == "text" and self._is_unspaced:
            return {"tokens": "characters"}
        return {}

    @cached_property
    def _different(self) -> int:
        return len(pc.unique(self._cells))

    @cached_property
    def _some(self) -> list[Any]:
        step = len(self._cells) // _CELLS_LOOKED_AT + 1
        return list(self._cells.take(np.arange(0, len(self._cells), step)).to_pylist())

    @property
    def _is_unspaced(self) -> bool:
        return self._share(r"[\s\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]") < 0.3

    def _share(self, pattern: str) -> float:
        matching: int = pc.match_substring_regex(self._cells, pattern).true_count
        return matching / max(len(self._cells), 1)

    def _share_that(self, test: Any) -> float:
        return float(test(self._measures).true_count / max(len(self._measures), 1))

    def _medium(self) -> str | None:
        for medium in MEDIA:
            if self._cells.type == pa.string():
                suffixes = "|".join(suffix[1:] for suffix in medium.suffixes)
                is_url = self._share("^https?://") > 0.5
                is_medium = self._share(rf"(?i)^[^\n]+\.({suffixes})$") > 0.9 and not is_url
            else:
                is_medium = any(map(medium.signature.match, self._some))
            if is_medium:
                return medium.type_name
        return None

    def _numeric(self, is_output: bool) -> Verdict:
        different = len({canonical(cell) for cell in pc.unique(self._measures).to_pylist()})
        is_whole = pc.match_substring_regex(self._measures, r"^-?\d+([.,]0+)?$").false_count == 0
        repeats = 2 * different <= len(self._measures)
        if is_whole and repeats and (self.has_id_name or self._share(_CODE) > 0.01):
            return _typed("category")  # a postcode, or the number of a shop
        is_few = self._few is not None and 1 < different <= _MOST_WHOLE_CLASSES
        if is_output and is_whole and repeats and is_few:
            return _typed("binary" if different == 2 else "category")
        return _typed("number")

    def _stray_words(self) -> ConfigError:
        odd = self._survey.odd[self.name]
        cell = odd[0][0] if odd else self._measures.filter(pc.invert(is_number(self._measures)))[0]
        key = f"problem.features.{self.name}.type"
        return ConfigError(
            f"The column {self.name} holds numbers, but also '{str(cell)[:40]}'"
            + (f", at {odd[0][1]}." if odd else "."),
            f'Mend it. If it stands for a blank, set "problem.blanks=[{str(cell)[:40]}]".',
            f"If the column does not hold numbers, set {key}=category.",
        )

    def _number_lists(self) -> Verdict | None:
        if self._share(r"^[\[\]()\s,;|.\d+\-eEnNaAulo]+$") < 1 or self._share(r"\d") < _NEARLY_ALL:
            return None
        try:
            rows = [as_float_list(cell) for cell in self._some]
        except UnusableValue:
            return None
        lengths, values = {len(row) for row in rows}, np.concatenate(rows)
        if max(lengths) < 2:
            return None
        if len(lengths) == 1:
            return _typed("vector", size=max(lengths))
        is_symbols = (values % 1 == 0).all() and len(np.unique(values)) <= min(
            len(values) / 10, 100
        )
        return self._items(self._separator()) if is_symbols else _typed("timeseries")

    def _words(self, must_be_read: bool) -> Verdict:
        different = set(self._some)
        separator = self._separator()
        rows = [items_of(cell, separator) for cell in different]
        items = {item for row in rows for item in row}
        # Few items in many combinations.
        is_list = len(different) > len(items) * (2 if separator == "space" else 1)
        if separator == "list" or (is_list and max(map(len, rows)) > 1):
            return self._items(separator)
        is_long = np.mean([len(cell) for cell in different]) > 40
        if 2 * self._different <= len(self._cells) and not (is_long and self._different > 100):
            return _typed("category")
        if not self._is_unspaced:
            return _typed("text")
        if (must_be_read and self._different > _MOST_WHOLE_CLASSES) or is_long:
            return _typed("text", tokens="characters")
        return _typed("category")

    def _items(self, separator: str) -> Verdict:
        rows = [items_of(cell, separator) for cell in set(self._some)]
        is_set = all(len(set(row)) == len(row) for row in rows)
        if is_set and separator == "space":  # tags are written in one order, and words are not
            pairs = {pair for row in rows for pair in combinations(row[:16], 2)}
            is_set = not any(pair[::-1] in pairs for pair in pairs)
            is_set &= len({len(row) for row in rows}) > 1
        return _typed("set" if is_set else "sequence", separator=separator)

    def _separator(self, *, is_chosen: bool = False) -> str:
        """If `is_chosen`, the column is known to be a sequence, if only of its characters."""
        cells = self._some
        if sum(bracketed_items(cell) is not None for cell in cells) >= _NEARLY_ALL * len(cells):
            return "list"
        marks = Counter(mark for cell in cells for mark in set(re.findall("[,;|] ?", cell)))
        for mark, count in sorted(marks.items(), key=lambda pair: (-pair[1], pair[0]))[:1]:
            if count >= 0.1 * len(cells):
                return str(mark)
        return "none" if is_chosen and not any(" " in cell for cell in cells) else "space"
