"""Puts the times of a series on a grid of equal steps, so that a gap is seen as one."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

_DAY = 86_400
_ON_GRID = 0.99
_UNITS = ((7 * _DAY, "week"), (_DAY, "day"), (3600, "hour"), (60, "minute"), (1, "second"))


@dataclass(frozen=True)
class Grid:
    unit: Literal["time", "months", "rows"]
    """With `rows` the times are uneven, and each row is a step."""
    step: float
    is_dated: bool

    @classmethod
    def of(cls, series: list[Any], *, is_dated: bool) -> "Grid":
        """From the sorted times of each series."""
        gaps = _gaps(series)
        if not len(gaps):
            return cls("rows", 1.0, is_dated)
        if is_dated and np.median(gaps) >= 28 * _DAY and _is_monthly(np.concatenate(series)):
            return cls("months", _commonest(_gaps([_months(times) for times in series])), True)
        step = _commonest(gaps)
        # The tolerance lets a clock jitter, and a day have 23 hours.
        is_even = np.mean((np.abs(gaps / step - np.round(gaps / step)) < 0.1) & (gaps > step / 2))
        is_dense = np.median(gaps) < 4 * step
        if is_even >= _ON_GRID and is_dense:
            return cls("time", step, is_dated)
        return cls("rows", float(np.median(gaps)), is_dated)

    def steps(self, times: Any) -> Any:
        """The step of each of a series' sorted times, counted from the first."""
        if self.unit == "rows":
            return np.r_[0, np.cumsum(np.diff(times) > 0)]
        gaps = np.diff(_months(times) if self.unit == "months" else times)
        return np.r_[0, np.cumsum(np.round(gaps / self.step))].astype(np.int64)

    def after(self, time: float) -> float:
        if self.unit != "months":
            return time + self.step
        is_end = _months(time + _DAY) != _months(time)
        month = _months(time) + int(self.step)
        if is_end:
            return float(_start(month + 1) - (_start(_months(time) + 1) - time))
        return float(_start(month) + time - _start(_months(time)))

    def spelled(self, time: float) -> str:
        if not self.is_dated:
            return f"{time:.15g}"
        return str(np.datetime64(round(time), "s")).replace("T", " ").removesuffix(" 00:00:00")

    def describe(self) -> str:
        if self.unit == "rows":
            return "a row"
        if not self.is_dated:
            return f"{self.step:g}"
        size, name = next((u for u in _UNITS if self.step % u[0] == 0), _UNITS[-1])
        count, name = (self.step, "month") if self.unit == "months" else (self.step / size, name)
        return f"{count:g} {name}{'s' * (count != 1)}"


def _gaps(series: list[Any]) -> Any:
    gaps = np.concatenate([np.diff(times) for times in series]).round(6)
    return gaps[gaps > 0]


def _commonest(gaps: Any) -> float:
    values, counts = np.unique(gaps, return_counts=True)
    return float(values[counts.argmax()]) if len(values) else 1.0


def _months(seconds: Any) -> Any:
    return np.floor(seconds).astype(np.int64).astype("M8[s]").astype("M8[M]").astype(np.int64)


def _start(month: Any) -> Any:
    return np.asarray(month).astype("M8[M]").astype("M8[s]").astype(np.int64)


def _is_monthly(times: Any) -> bool:
    """Each is about as far from its month's start, or from its end, as every other."""
    offsets = (times - _start(_months(times) + later) for later in (0, 1))
    return any(np.ptp(offset) <= 4 * _DAY for offset in offsets)
