"""Infers a column's feature type from the table's profile."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import ConfigError

from ...features.vocabulary import as_boolean, canonical
from ...problems.media import MEDIA
from ..column_types import holds_strings, is_list
from ..names import ID_NAME, quote
from ..options import ReadOptions
from ..parse.dates import is_date
from ..parse.lists import in_square_brackets
from ..parse.missing import mask_missing
from ..parse.numbers import is_number
from .codes import are_issued_codes
from .guesses import NEARLY_ALL, Inferred, of_type
from .lists import ListSample
from .profile import TableProfile

_COUNTER_NAME = re.compile(r"(?i:index|idx|row(?:[\W_]?(?:num(?:ber)?|no))?|no\.?|#|key|unnamed.*)")
_CLASS_NAME = re.compile(r"(?i)label|class|categor|digit|cluster|species|type|code")
_CODE_NAME = re.compile(r"(?i)(?:^|[\W_])zip(?:$|[\W_])|(?:code|category)$")
_MAX_INTEGER_CLASSES = 20
_SUBSAMPLE_CELLS = 3000


def has_id_name(column: str) -> bool:
    return bool(ID_NAME.search(column))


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
        self._options, self._type = options, profile.types.get(name)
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
        if is_list(self._type):
            return False
        if self.has_id_name or _COUNTER_NAME.fullmatch(self.name):
            return self.media_type() is None and self._share(r"^-?\d*[.,]\d*[1-9]") < 0.5
        if isinstance(self._type, pa.DictionaryType):
            return False
        if self._share(r"^\d{1,15}$") == 1:
            offsets = self._cells.cast(pa.int64()).to_numpy() - self._profile.sample_indices
            is_counter = bool((offsets == offsets[0]).all())
            return is_counter and (self._rows >= 200 or (is_first and offsets[0] in (0, 1)))
        is_serial = self._share(r"^[\w-]*\d[\w-]*$") > NEARLY_ALL and self._rows >= 10
        return is_serial and self._share_that(is_date) < 0.5 and self._share_that(is_number) < 0.5

    def id_doubt(self, *, is_first: bool) -> str | None:
        """For a column that `is_id`, return a warning if it may well be something else."""
        if self.has_id_name or _COUNTER_NAME.fullmatch(self.name):
            return None
        if self._share(r"^\d+$") == 1:  # years count up too
            is_sure, type_name = (
                is_first and int(self._subsample[0]) <= self._rows // 10 + 1,
                "number",
            )
        else:
            shapes = {re.sub(r"\d+", "0", cell) for cell in self._subsample}
            is_sure, type_name = (
                len(shapes) <= 3 or len(set(map(len, self._subsample))) == 1,
                "text",
            )
        if is_sure:
            return None
        return (
            f"{self.name} is taken for an id, so the model does not see it. If it should, set"
            f" problem.features.{self.name}.type={type_name}. If not, name it in problem.id."
        )

    def marker_doubt(self) -> str | None:
        """Return a warning if NA is read as missing among codes that look just like it."""
        if not self._is_text or "na" in map(str.lower, self._options.blanks):
            return None
        written, kept = (
            pc.index(cells, "NA").as_py() >= 0
            for cells in (self._profile.sample.text(self.name), self._cells)
        )
        if kept or not written or self._share("^[A-Z]{2,5}$") < NEARLY_ALL:
            return None
        if all(as_boolean(cell) is not None for cell in set(self._subsample)):
            return None
        return (
            f"NA in {self.name} is read as missing, among codes such as {self._subsample[0]}. If it"
            ' is one of them, set "problem.not_blanks=[NA]". If not, set "problem.blanks=[NA]".'
        )

    def infer(self, *, is_output: bool = False, is_only_input: bool = False) -> Inferred:
        if self.is_empty or not len(self._cells):
            return Inferred(unused_because="empty")
        if media_type := self.media_type():
            return of_type(media_type)
        if not self._is_text:
            return Inferred(unused_because="binary data")
        values = {canonical(value) for value in self._values or ()}
        if len(values) == 1 and len(self._cells) == self._rows:
            return Inferred(unused_because="constant")
        if {as_boolean(value) for value in values} == {False, True}:
            return of_type("binary")
        if inferred := self._infer_from_type(len(values) == 2, is_output):
            return inferred
        if self._profile.stats[self.name].non_numbers == {} and len(self._numeric_cells):
            return self._infer_numeric(is_output)
        if self._share_that(is_date) >= NEARLY_ALL and not is_output:
            return of_type("date")
        if self._share_that(is_number) >= NEARLY_ALL and self._distinct > _MAX_INTEGER_CLASSES:
            raise self._stray_word_error()
        if len(values) == 2:
            return of_type("binary")
        if inferred := self._infer_number_lists() or self._lists.as_words():
            return inferred
        inferred = self._infer_words(is_output=is_output, is_needed=is_output or is_only_input)
        return inferred.doubting("type", self._lists.missed_list_doubt())

    def infer_settings(self, type_name: str) -> Inferred:
        """Return the settings that the cells suggest for a type that the user chose."""
        if self._is_text and type_name in ("set", "sequence"):
            if is_list(self._type) or not len(self._cells):  # no cell then says otherwise
                return Inferred({"separator": "list"})
            separator = self._lists.separator(is_sequence=type_name == "sequence")
            doubt = self._lists.separator_doubt(separator, is_set=type_name == "set")
            return Inferred({"separator": separator}).doubting("separator", doubt)
        if self._is_text and type_name == "tags" and not self._share(r"\pL"):
            return Inferred().doubting(
                "names",
                "The tags in {name} are numbers, so they are scored one by one. To score entities,"
                ' say what each stands for, as in "{key}=[O,B-PER,I-PER]".',
            )
        if self._is_text and type_name == "text" and self._is_unspaced():
            return Inferred({"tokens": "characters"})
        return Inferred()

    @cached_property
    def _lists(self) -> ListSample:
        return ListSample(self._subsample, self._options.data_rules)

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
        if self._is_text and self._profile.stats[self.name].non_numbers == {}:
            return None  # which spares a wide table of numbers the patterns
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

    def _infer_from_type(self, has_two_values: bool, is_output: bool) -> Inferred | None:
        """Infer what the column's Arrow type settles. Strings may still be dates, lists or text."""
        if self._type is None:
            return None
        classes = of_type("binary" if has_two_values else "category")
        if pa.types.is_dictionary(self._type):
            return classes
        if is_list(self._type):
            return self._lists.of_element_type(self._type)
        if (pa.types.is_timestamp(self._type) or pa.types.is_date(self._type)) and not is_output:
            return of_type("date")
        if not holds_strings(self._type) or self._share_that(is_number) < NEARLY_ALL:
            return None
        are_codes = has_two_values or self._share(r"^0\d+$") > 0.01
        if are_codes or self._infer_numeric(is_output).settings["type"] != "number":
            return classes
        return classes.doubting(
            "type",
            f"{{name}} is stored as strings, such as {quote(self._numeric_cells[0].as_py())}, so"
            " it is read as a category. If they are quantities, set {key}=number.",
        )

    def _infer_numeric(self, is_output: bool) -> Inferred:
        cells = self._numeric_cells
        if pc.match_substring_regex(cells, r"^-?\d+([.,]0+)?$").false_count:
            return of_type("number")
        distinct = len({canonical(cell) for cell in pc.unique(cells).to_pylist()})
        if 2 * distinct <= len(cells):
            if self.has_id_name or self._share(r"^0\d+$") > 0.01:
                return of_type("category")  # the number of a shop, or a postcode
            if is_output and self._values is not None and 1 < distinct <= _MAX_INTEGER_CLASSES:
                return self._integer_classes(distinct)
            if not is_output and self._options.data_rules >= 2 and self._has_issued_codes():
                return of_type("category").doubting(
                    "type",
                    f"{{name}} is read as a category, since its {distinct:,} whole numbers look"
                    " like codes. If they are quantities, set {key}=number.",
                )
            return of_type("number").doubting("type", self._code_doubt(distinct, is_output))
        return of_type("number")

    def _has_issued_codes(self) -> bool:
        is_plain = not pc.match_substring_regex(self._numeric_cells, "^[0-9]{1,15}$").false_count
        return is_plain and are_issued_codes(self._numeric_cells.cast(pa.int64()).to_numpy())

    def _integer_classes(self, count: int) -> Inferred:
        inferred = of_type("binary" if count == 2 else "category")
        if count == 2 or _CLASS_NAME.search(self.name):
            return inferred
        return inferred.doubting(
            "type",
            f"The target {{name}} has {count} different whole numbers, which are read as classes."
            " If it is a quantity, set {key}=number. If not, {key}=category says so.",
        )

    def _code_doubt(self, distinct: int, is_output: bool) -> str | None:
        """Return a warning if whole numbers that repeat seem to be codes, and not quantities."""
        if is_output:
            # Unlike counts, codes have one length, and unlike prices, they are not round.
            widths = pc.unique(pc.binary_length(self._numeric_cells)).to_pylist()
            repeats = 3 * distinct <= len(self._numeric_cells) and distinct <= 200
            has_form = len(widths) == 1 and widths[0] > 2 and self._share("00$") < 0.5
            are_codes = bool(_CLASS_NAME.search(self.name)) or (repeats and has_form)
        else:
            are_codes = bool(_CODE_NAME.search(self.name))
        if not are_codes or distinct <= 2:
            return None
        return (
            f"{{name}} is read as a number, though its {distinct:,} values may be codes."
            " If they are, set {key}=category. If not, {key}=number says so."
        )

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
        cells, letters = self._cells, "eEnNaAulo"
        if self._options.data_rules >= 2:
            cells, letters = in_square_brackets(cells), f"{letters}UL"  # PostgreSQL's NULL
        if pc.match_substring_regex(cells, rf"^[\[\]()\s,;|.\d+\-{letters}]+$").false_count:
            return None
        return self._lists.as_numbers() if self._share(r"\d") >= NEARLY_ALL else None

    def _infer_words(self, *, is_output: bool, is_needed: bool) -> Inferred:
        length = np.mean([len(cell) for cell in set(self._subsample)])
        is_long = length > 40
        if 2 * self._distinct <= len(self._cells) and not (is_long and self._distinct > 100):
            return of_type("category")
        if not self._is_unspaced():
            text = of_type("text")
        elif (is_needed and self._distinct > _MAX_INTEGER_CLASSES) or is_long:
            text = of_type("text", tokens="characters")
        else:
            return of_type("category")
        if not is_output or is_long or self._distinct > 0.8 * len(self._cells):
            return text
        return text.doubting(
            "type",
            "The target {name} is read as text to generate, since most of its values are rare."
            " If they are classes, set {key}=category.",
        )
