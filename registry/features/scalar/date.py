"""The input type `date`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from typing import Self

import numpy as np

from tpuexp import Graph, InputFeature, Mismatch, UnusableValue, register
from tpuexp.typing import Array, Tensor

from ...lazy import layers, pa, tf
from ..floats import as_floats, pack_rows, unpack_rows

_DAY = 86_400
_MONTH = _DAY * 365.2425 / 12
# Each cycle's period, and its harmonics. Three harmonics tell all the days of a week apart.
_CYCLES = ((_DAY, 3), (7 * _DAY, 3), (_MONTH, 1), (12 * _MONTH, 2))
_TIME = r"([01]\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"
_ISO = rf"(\d{{4}})-(0[1-9]|1[0-2])-(\d\d)(?:[T ]{_TIME} ?(?:Z|([+-])(\d\d):?(\d\d)?)?)?"


@register("date")
class Date(InputFeature):
    """A date or time, as its place in the day, week, month and year, and in the training period."""

    stored_as = "string"
    raw_type = "text"
    fitted_keys = ("first", "last")
    network_keys = ("trend",)

    trend: bool = True
    """Whether the model also sees the place in the training period."""
    first: float = 0.0
    last: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return (1 + self._waves().shape[1],)

    def describe(self) -> str:
        return " to ".join(str(np.datetime64(int(s // _DAY), "D")) for s in (self.first, self.last))

    def store(self, value: object) -> bytes:
        """It takes seconds since 1970, a date, or ISO 8601 text."""
        try:
            return bytes(_pack_dates(as_floats([_seconds(value)]))[0].as_py())
        except (TypeError, ValueError) as error:
            raise UnusableValue(f"{str(value)[:40]!r} is not a date") from error

    def store_all(self, values: pa.Array) -> pa.Array | None:
        return None if isinstance(values, list) else _pack_dates(as_floats(values))

    def shown(self, stored: bytes) -> str:
        seconds, _, is_known = np.frombuffer(stored, "<f8")
        moment = str(np.datetime64(int(seconds), "s")).removesuffix("T00:00:00")
        return moment.replace("T", " ") if is_known else ""

    def summarize(self, stored: pa.Array) -> list[float]:
        seconds, _, is_known = unpack_rows(stored).T
        return self.merge(seconds[is_known > 0].tolist(), [])

    def merge(self, summary: list[float], other: list[float]) -> list[float]:
        both = summary + other
        return [min(both), max(both)] if both else []

    def fit(self, summary: list[float]) -> Self:
        return replace(self, first=summary[0], last=summary[1]) if summary else self

    def mismatches(self, values: Sequence[object]) -> Iterator[Mismatch]:
        """New dates are usually later than the old ones, so only far ones are out of range."""
        try:
            seconds = as_floats([_seconds(value) for value in values])
        except (TypeError, ValueError):  # storing reports it
            return
        if self.trend:
            margin = max(12 * _MONTH, self.last - self.first)
            is_far = (seconds < self.first - margin) | (seconds > self.last + margin)
            how = f"are far outside the training range of {self.describe()}"
            yield Mismatch(how, float(is_far.mean()), 0.0)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return self._encode_parts(tf.io.decode_raw(stored, tf.float64))

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        return self._encode_parts(date_parts(raw))

    def raw_of(self, stored: bytes) -> str:
        seconds, _, is_known = np.frombuffer(stored, "<f8")
        return str(np.datetime64(round(seconds * 1000), "ms")) if is_known else ""

    def explain(self) -> str:
        return (
            "Let p be [seconds since 1970 in UTC, (day of the month - 1) / days in that month, 1], "
            "or zeros for a missing value. First comes (2 * seconds - `first` - `last`) / (`last` "
            "- `first`), clipped to -1 and 1, and 0 for a missing value. Then comes the sine of "
            f"p's dot product with each of {self._waves().T.tolist()}."
        )

    def _encode_parts(self, parts: tf.Tensor) -> tf.Tensor:
        half = (self.last - self.first) / 2 or 1.0
        elapsed = parts @ np.array([[1 / half], [0], [-(self.first + half) / half]])
        columns = [tf.clip_by_value(elapsed, -1, 1), tf.sin(parts @ self._waves())]
        return tf.cast(tf.concat(columns, axis=1), tf.float32)

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        return layers.Rescaling([float(self.trend)] + [1.0] * (value.shape[1] - 1))(value)

    def turns(self, seconds: Array) -> Array:
        """Return, for each of these delays, the matrix from a date's waves to the later date's."""
        waves = self._waves()
        matrices = np.tile(np.eye(waves.shape[1]), (len(seconds), 1, 1))
        for sine in range(0, waves.shape[1] - 1, 2):  # each is followed by its cosine
            angles = seconds * (waves[0, sine] + waves[1, sine] / _MONTH)
            rotations = [[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]]
            matrices[:, sine : sine + 2, sine : sine + 2] = np.moveaxis(np.array(rotations), -1, 0)
        return matrices.astype(np.float32)

    def periods(self) -> Array:
        """Return the length of each wave's cycle, in seconds. It is infinite if there is none."""
        spanned = [cycle for cycle in _CYCLES if self.last - self.first > cycle[0]]
        return np.array([p for p, harmonics in spanned for _ in range(2 * harmonics)] or [np.inf])

    def _waves(self) -> Array:
        """Return the matrix from stored values to angles, for the cycles that training spans."""
        columns = []
        for period, harmonics in _CYCLES:
            if self.last - self.first <= period:
                continue
            for harmonic in range(1, harmonics + 1):
                turns = 2 * math.pi * harmonic
                rates = (0, turns) if period == _MONTH else (turns / period, 0)
                columns += [(*rates, 0), (*rates, math.pi / 2)]
        return np.array(columns or [(0, 0, 1)], float).T


def _seconds(value: object) -> object:
    value = value.decode() if isinstance(value, bytes) else value
    if not isinstance(value, str | date):
        return value
    moment = datetime.fromisoformat(str(value))
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _pack_dates(seconds: Array) -> pa.Array:
    """Pack the seconds, how far through its month each date is, and 1; or zeros if missing."""
    is_known = np.abs(seconds) < timedelta.max.total_seconds()
    seconds = np.where(is_known, seconds, 0.0)
    days = (seconds // _DAY).astype("int64").astype("M8[D]")
    start, end = ((days.astype("M8[M]") + months).astype("M8[D]") for months in (0, 1))
    return pack_rows(np.column_stack([seconds, (days - start) / (end - start), is_known]))


def date_parts(texts: tf.Tensor) -> tf.Tensor:
    """Return what `Date.store` keeps: seconds since 1970, the elapsed share of the month, and 1."""
    is_known = texts != ""
    is_iso = tf.strings.regex_full_match(texts, _ISO)
    dates = tf.where(is_iso, texts, "1970-01-01")

    def number(template: str) -> tf.Tensor:
        return tf.strings.to_number(tf.strings.regex_replace(dates, _ISO, template), tf.float64)

    month, day = 12 * number(r"\1") + number(r"\2") - 1, number(r"\3")
    is_valid = is_iso & (day >= 1) & (day <= _start_of(month + 1) - _start_of(month))
    wrong = tf.boolean_mask(texts, is_known & ~is_valid)
    check = tf.debugging.Assert(tf.size(wrong) == 0, ["Not a date such as 2025-12-31:", wrong])
    minutes = 60 * (number(r"0\4") - number(r"\70\8")) + number(r"0\5") - number(r"\70\9")
    with tf.control_dependencies([check]):
        seconds = _DAY * (_start_of(month) + day - 1) + 60 * minutes + number(r"0\6")
    days = seconds // _DAY  # In UTC, this may be in the month before or after.
    month += tf.cast(days >= _start_of(month + 1), tf.float64)
    month -= tf.cast(days < _start_of(month), tf.float64)
    share = (days - _start_of(month)) / (_start_of(month + 1) - _start_of(month))
    return tf.stack([seconds, share, tf.cast(is_known, tf.float64)], axis=1)


def _start_of(month: tf.Tensor) -> tf.Tensor:
    """Return the first day of a month since the year 0, in days since 1970."""
    year, since_march = (month - 2) // 12, (month - 2) % 12  # Leap days then come last.
    leap_days = year // 4 - year // 100 + year // 400
    return 365 * year + leap_days + (153 * since_march + 2) // 5 - 719_468
