"""Recognises the markers with which people write that a value is missing."""

import re
from collections.abc import Sequence
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from ..blocks import as_array
from ..options import ReadOptions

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


def mask_missing(
    cells: pa.Array, options: ReadOptions, *, numeric: bool, literals: Sequence[str] = ()
) -> pa.Array:
    """Replace each marker with null. Among `numeric` cells (or dates), more words are markers.

    `literals` are real values in this column, unless `problem.blanks` lists them.
    """
    cells = as_array(cells)
    if cells.type != pa.string():
        return cells
    markers, exceptions = missing_markers(options, numeric=numeric, literals=literals)
    is_missing = pc.is_in(pc.ascii_lower(cells), pa.array(markers, pa.string()))
    if not is_missing.true_count:
        return cells
    is_missing = pc.and_not(is_missing, pc.is_in(cells, pa.array(exceptions, pa.string())))
    return pc.if_else(is_missing, pa.scalar(None, pa.string()), cells)


def marker_lookalikes(cells: pa.Array) -> list[str]:
    """Return the strings of a typed column that would mean "missing" in a text file."""
    cells = as_array(cells)
    found = cells.filter(pc.is_in(pc.ascii_lower(cells), pa.array(_ANYWHERE | _AMONG_NUMBERS)))
    return sorted(pc.unique(found).to_pylist())


def missing_markers(
    options: ReadOptions, *, numeric: bool, literals: Sequence[str] = ()
) -> tuple[list[str], list[str]]:
    """Return the markers in lower case, and the cells that match one but are real values."""
    return _markers(tuple(options.blanks), tuple(options.not_blanks), numeric, tuple(literals))


def ascii_lower(cell: str) -> str:
    """Lower the case of ASCII letters only, as Arrow and TensorFlow do."""
    return cell.encode().lower().decode()


@lru_cache(maxsize=16)
def _markers(
    more: tuple[str, ...], fewer: tuple[str, ...], numeric: bool, literals: tuple[str, ...]
) -> tuple[list[str], list[str]]:
    added = {ascii_lower(cell.strip()) for cell in more}
    removed = {ascii_lower(cell.strip()) for cell in fewer}
    # A program that writes -999 in one column writes -999.0 in the next.
    whole = {match[1] for cell in added if (match := re.fullmatch(r"(-?\d+)(\.0+)?", cell))}
    added |= {number + end for number in whole for end in _NO_FRACTIONS}
    markers = _ANYWHERE | _AMONG_NUMBERS if numeric else _ANYWHERE
    exceptions = literals if numeric else (*_WORDS, *literals)
    return sorted((markers | added) - removed), [w for w in exceptions if w.lower() not in added]
