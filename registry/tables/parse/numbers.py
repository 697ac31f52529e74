"""Parses numbers as people write them: 1,234.5, 1.234,5, 1 234, $12, 12 %, (12), 12-, 1e-3."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..blocks import Floats, Mask, as_array, as_floats, as_mask

_GAP = r"[ \x{a0}\x{202f}\x{2009}]"
_MINUS = r"\-\x{2212}\x{2013}"
_FULL_WIDTH = r"^[+-]?[\x{ff05}\x{ff0b}-\x{ff19}][\x{ff05}\x{ff0b}-\x{ff19}0-9.,]*$"
_CURRENCY = r"(?:\p{Sc}|(?:US|AU|CA|NZ|HK|[ACRS])\$|USD|EUR|GBP|CHF|JPY|INR|kr|zł|Kč)"


def _number_pattern(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:(?:{thousands}\d{{3}})+|(?:(?:{_GAP}|['\x{{2019}}])\d{{3}})+)"
    if thousands == ",":
        grouped += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # lakhs and crores
    fraction = r"\.\d*" if decimal == r"\." else r",\d+"
    plain = rf"(?:\d+(?:{fraction})?|{decimal}\d+)(?:[eE][+{_MINUS}]?\d+)?"
    digits = rf"(?:{plain}|(?:{grouped})(?:{fraction})?)"
    before, after = rf"(?:{_CURRENCY}{_GAP}?)?", rf"(?:{_GAP}?(?:{_CURRENCY}|%))?"
    sign = rf"[+{_MINUS}]"
    return (
        rf"^(?:(?:{sign}?{before}|{before}{sign}){digits}{after}"
        rf"|{before}{digits}-{after}"  # as accounting systems write it
        rf"|{before}\({before}{digits}{after}\){after})$"
    )


_WITH_POINT, _WITH_COMMA = _number_pattern(r"\.", ","), _number_pattern(",", r"\.")


def is_number(cells: pa.Array) -> pa.Array:
    """Tell which cells look like a number, with either decimal mark. A null does not."""
    return _match(as_array(cells), f"{_WITH_POINT}|{_WITH_COMMA}")


def cast_numbers(cells: pa.Array) -> Floats | None:
    """Return the values if a plain cast reads every cell, and otherwise None."""
    try:
        cells[:64].cast(pa.float64())  # a cast is slow to fail: it goes on to the last cell
        return as_floats(cells)
    except pa.ArrowInvalid:
        return None


def decimal_marks(cells: pa.Array) -> tuple[Mask, Mask]:
    """Tell which cells can be read with a decimal point, and which with a decimal comma."""
    return as_mask(_match(cells, _WITH_POINT)), as_mask(_match(cells, _WITH_COMMA))


def has_mark(cells: pa.Array) -> Mask:
    return as_mask(_match(cells, "[.,]"))


def convert_numbers(cells: pa.Array, with_comma: Mask) -> Floats:
    """Convert cells that are all numbers or null. Those in `with_comma` have a decimal comma."""
    digits = pc.replace_substring_regex(
        _to_ascii(cells), rf"{_CURRENCY}|{_GAP}|['\x{{2019}}%)]", ""
    )
    digits = pc.replace_substring_regex(digits, r"^(.+)-$", r"-\1")
    digits = pc.replace_substring_regex(digits, rf"[({_MINUS}]", "-")
    by_comma = pc.replace_substring(pc.replace_substring(digits, ".", ""), ",", ".")
    digits = pc.if_else(with_comma, by_comma, pc.replace_substring(digits, ",", ""))
    return as_floats(digits)


def _match(cells: pa.Array, pattern: str) -> pa.Array:
    if cells.type != pa.string():
        return pa.array(np.zeros(len(cells), bool))
    return pc.match_substring_regex(_to_ascii(cells), pattern).fill_null(False)


def _to_ascii(cells: pa.Array) -> pa.Array:
    """Normalise full-width numbers, and only those, since NFKC also turns 10² into 102."""
    is_wide = pc.match_substring_regex(cells, _FULL_WIDTH)
    if not is_wide.true_count:
        return cells
    return pc.if_else(is_wide, pc.utf8_normalize(cells, "NFKC"), cells)
