"""The ways in which people spell that a value is missing."""

import re
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from ..blocks import as_array
from ..options import Reading

_ANYWHERE = {"", "na", "n/a", "#n/a", "#n/a n/a", "#na", "<na>", "nan", "-nan", "nat", "?", "\\n"}
_ANYWHERE |= {"null", "(null)", "<null>", "[null]", "n.a.", "(blank)"}
# Among words these may be values: None is a kind of garage, and - a strand of DNA.
_AMONG_NUMBERS = {
    *("none", "nil", "missing", "unknown", "undefined", "blank", "empty", "(empty)", "n.a", "n.d."),
    *("not available", "not applicable", "no data", "nd", "n/d", "tbd", "k.a.", "#nv"),
    *("-", "--", "---", "\u2013", "\u2014", "\u2212", ".", "..", "...", "\u2026", "??", "???"),
    *("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!"),
    *("inf", "+inf", "-inf", "infinity", "+infinity", "-infinity", "\u221e", "-\u221e"),
    *("1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan", "0000-00-00", "0000-00-00 00:00:00"),
}
_NO_FRACTIONS = ("", ",0", ",00", *("." + "0" * count for count in range(1, 7)))
_WORDS = ("Na", "Nan", "Nat")  # sodium, and two first names


def blanked(cells: pa.Array, reading: Reading, *, wide: bool) -> pa.Array:
    """The cells with null for each blank. `wide` is for numbers, dates and booleans."""
    cells = as_array(cells)
    if cells.type != pa.string():
        return cells
    spellings, words = (pa.array(own, pa.string()) for own in blank_spellings(reading, wide=wide))
    is_blank = pc.is_in(pc.ascii_lower(cells), spellings)
    if not is_blank.true_count:
        return cells
    is_blank = pc.and_not(is_blank, pc.is_in(cells, words))
    return pc.if_else(is_blank, pa.scalar(None, pa.string()), cells)


def blank_spellings(reading: Reading, *, wide: bool) -> tuple[list[str], list[str]]:
    """Those in lower case, and the words that only look like one of them."""
    return _spellings(tuple(reading.blanks), tuple(reading.not_blanks), wide)


@lru_cache(maxsize=16)
def _spellings(
    more: tuple[str, ...], fewer: tuple[str, ...], wide: bool
) -> tuple[list[str], list[str]]:
    added, removed = ({_lower(cell) for cell in cells} for cells in (more, fewer))
    # A program that writes -999 in one column writes -999.0 in the next.
    whole = {match[1] for cell in added if (match := re.fullmatch(r"(-?\d+)(\.0+)?", cell))}
    added |= {number + end for number in whole for end in _NO_FRACTIONS}
    spellings = (_ANYWHERE | added | (_AMONG_NUMBERS if wide else set())) - removed
    words = [word for word in _WORDS if not wide and word.lower() not in added]
    return sorted(spellings), words


def _lower(cell: str) -> str:
    """As `ascii_lower` does it."""
    return cell.strip().encode().lower().decode()
