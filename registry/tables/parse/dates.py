"""Parses dates as people write them: 2024-01-31T09:30Z, 31/01/24, Jan 31, 2024 9:30 PM."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..blocks import Floats, Mask, as_array, as_floats, as_mask

_MONTHS = pa.array("jan feb mar apr may jun jul aug sep oct nov dec".split())  # noqa: SIM905
_NAME = (
    r"(?P<name>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_TO_31 = r"0?[1-9]|[12]\d|3[01]"
_DAY, _MONTH = rf"(?P<day>{_TO_31})", r"(?P<month>0?[1-9]|1[0-2])"
_NTH = rf"{_DAY}(?:st|nd|rd|th|\.)?"
_YEAR, _ANY_YEAR = r"(?P<year>[12]\d{3}|9999|0001)", r"(?P<year>[12]\d{3}|9999|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_SECOND = r"(?P<second>[0-6]\d(?:[.,]\d+)?)"
_ZONE = (
    r"(?: ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>[01]?\d)(?::?(?P<zone_minute>[0-5]\d))?)?"
    r"(?: utc)?)"
)
_CLOCK = rf"(?P<hour>[01]?\d|2[0-4])(?:[:.](?P<minute>[0-5]\d)(?:[:.]{_SECOND})?)?"
_TIME = rf"(?:(?:t|_|,? +(?:at )?){_CLOCK}(?:[ \x{{a0}}\x{{202f}}]?(?P<half>[ap])\.?m\.?)?{_ZONE})?"
_COMPACT = rf"{_YEAR}(?P<month>0[1-9]|1[0-2])(?P<day>[0-3]\d)"
_COMPACT_TIME = rf"(?P<hour>[0-2]\d)(?P<minute>[0-5]\d){_SECOND}?"
# `first` and `other` are a day and a month, in an order that is decided later.
_PATTERNS = (
    rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}{_TIME}",
    rf"{_WEEKDAY}(?P<first>{_TO_31})[-/](?P<other>{_TO_31})[-/]{_ANY_YEAR}{_TIME}",
    rf"{_WEEKDAY}(?P<first>{_TO_31})(?P<dot>\.) ?(?P<other>{_TO_31})\. ?{_YEAR}{_TIME}",
    # Only with all six digits, since 1.2.10 is a version.
    rf"(?P<first>[0-3]\d)(?P<dot>\.)(?P<other>[0-3]\d)\.(?P<year>\d\d){_TIME}",
    rf"{_WEEKDAY}{_NTH}(?: of |[-/ ])?{_NAME},?[-/ ]?{_ANY_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_NAME}[-/ ]+{_NTH}(?:, ?|[-/ ]){_ANY_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_NAME} +{_DAY} {_CLOCK}{_ZONE} {_YEAR}",
    rf"{_YEAR}[-/ ]{_NAME}(?:[-/ ]{_DAY}{_TIME})?",
    rf"{_NAME},?[-/ ]{_YEAR}",
    rf"{_YEAR}[-/m](?P<month>0[1-9]|1[0-2])",
    rf"{_MONTH}[-/](?P<year>(?:19|20)\d\d)",
    rf"{_YEAR}[- ]?q(?P<quarter>[1-4])",
    rf"{_YEAR}年 ?{_MONTH}月 ?{_DAY}日{_TIME}",
    rf"{_COMPACT}[t ]{_COMPACT_TIME}{_ZONE}",
)
_LIKE_NUMBERS = (rf"{_COMPACT}(?:{_COMPACT_TIME})?", _YEAR)
_ANY_PATTERN = re.sub(r"\?P<\w+>", "?:", f"(?i)^(?:{'|'.join(_PATTERNS)})$")
_FIELDS = sorted(set(re.findall(r"\?P<(\w+)>", "".join(_PATTERNS))))


def is_date(cells: pa.Array) -> pa.Array:
    """Tell which cells look like a date. A bare number does not, nor does a null."""
    cells = as_array(cells)
    if cells.type != pa.string():
        return pa.array(np.zeros(len(cells), bool))
    return pc.match_substring_regex(cells, _ANY_PATTERN).fill_null(False)


def cast_dates(cells: pa.Array) -> Floats | None:
    """Return seconds since 1970 if every cell is in ISO 8601, and otherwise None."""
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            cells[:64].cast(kind)  # a cast is slow to fail: it goes on to the last cell
            return as_floats(cells.cast(kind).cast(pa.int64())) / 1e6
        except pa.ArrowInvalid:
            continue
    return None


@dataclass(frozen=True)
class DateParts:
    """The year, month, hour and so on of each cell, with NaN where a cell lacks one."""

    fields: dict[str, Floats]

    @classmethod
    def parse(cls, cells: pa.Array) -> "DateParts":
        fields = {name: np.full(len(cells), np.nan) for name in _FIELDS}
        unmatched = np.flatnonzero(as_mask(cells.is_valid()))
        for shape in (*_PATTERNS, *_LIKE_NUMBERS):
            if not len(unmatched):
                break
            pattern = f"(?i)^(?:{shape})$"
            fits = as_mask(pc.match_substring_regex(cells.take(unmatched), pattern))
            if fits.any():
                found = pc.extract_regex(cells.take(unmatched[fits]), pattern)
                for field, texts in zip(found.type, found.flatten(), strict=True):
                    fields[field.name][unmatched[fits]] = _field_values(field.name, texts)
            unmatched = unmatched[~fits]
        return cls(fields)

    def orders(self) -> tuple[Mask, Mask]:
        """Tell which cells can only have the day first, and which only the month."""
        first, other = self.fields["first"], self.fields["other"]
        return (first > 12) & (other <= 12), (other > 12) & (first <= 12)

    def ambiguous(self) -> Mask:
        first, other = self.fields["first"], self.fields["other"]
        mask: Mask = (first <= 12) & (other <= 12) & (first != other)
        return mask

    def dotted(self) -> Mask:
        return np.isfinite(self.fields["dot"])

    def seconds(self, day_first: Mask) -> Floats:
        """Return seconds since 1970, with NaN for what is not a date or not in the calendar."""
        part = self.fields
        day = _coalesce(part["day"], np.where(day_first, part["first"], part["other"]), default=1)
        either = np.where(day_first, part["other"], part["first"])
        month = _coalesce(part["month"], part["name"], either, 3 * part["quarter"] - 2, default=1)
        months = (12 * (_coalesce(part["year"], default=1970) - 1970) + month - 1).astype(np.int64)
        start, end = (
            m.astype("M8[M]").astype("M8[D]").astype(np.int64) for m in (months, months + 1)
        )
        exists = np.isfinite(part["year"]) & (month >= 1) & (month <= 12)
        exists &= (day >= 1) & (day <= end - start)
        return np.where(exists, (start + day - 1) * 86400 + self._time_of_day(), np.nan)

    def offsets(self) -> Floats:
        """Return how many seconds each cell's clock is ahead of UTC, or 0 if it does not say."""
        sign, hours, minutes = (
            np.nan_to_num(self.fields[name]) for name in ("sign", "zone_hour", "zone_minute")
        )
        return np.asarray(sign * (3600 * hours + 60 * minutes))

    def _time_of_day(self) -> Floats:
        part = {name: np.nan_to_num(values) for name, values in self.fields.items()}
        twelve_hour = np.isfinite(self.fields["half"]) & (part["hour"] <= 12)
        hour = np.where(twelve_hour, part["hour"] % 12 + part["half"], part["hour"])
        return np.asarray(3600 * hour + 60 * part["minute"] - self.offsets() + part["second"])


def _field_values(field: str, texts: pa.Array) -> Floats:
    texts = pc.if_else(pc.equal(texts, ""), pa.scalar(None, pa.string()), pc.ascii_lower(texts))
    if field == "name":
        values = pc.add(pc.index_in(pc.utf8_slice_codeunits(texts, 0, 3), _MONTHS), 1)
    elif field == "half":
        values = pc.if_else(pc.equal(texts, "p"), 12, 0)
    elif field in ("sign", "dot"):
        values = pc.if_else(pc.equal(texts, "-"), -1, 1)
    else:
        values = pc.replace_substring(texts, ",", ".")
    numbers = as_floats(values)
    if field == "year":  # two digits are 1969 to 2068, as in POSIX
        short = as_mask(pc.equal(pc.binary_length(texts), 2))
        return np.where(short, numbers + np.where(numbers < 69, 2000, 1900), numbers)
    return numbers


def _coalesce(*choices: Floats, default: float) -> Floats:
    return np.select([np.isfinite(choice) for choice in choices], choices, default)
