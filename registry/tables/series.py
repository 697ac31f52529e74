"""Reads a table as time series, and puts their times on a grid of equal steps to find the gaps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from tpuexp import UserError
from tpuexp.typing import Array

from .blocks import Floats, Integers
from .parse.values import ColumnParser
from .schema.profile import TableProfile

_DAY = 86_400
_UNITS = ((7 * _DAY, "week"), (_DAY, "day"), (3600, "hour"), (60, "minute"), (1, "second"))
_MIN_SHARE_ON_GRID = 0.99
_MAX_SHARE_REPEATED = 0.002  # a few times repeat when clocks are put back


@dataclass(frozen=True)
class Series:
    group: tuple[str, ...]
    times: Floats
    time_labels: pa.Array
    """Each time as its file has it."""
    values: dict[str, Floats]

    def take(self, rows: Integers) -> "Series":
        values = {name: column[rows] for name, column in self.values.items()}
        return Series(self.group, self.times[rows], self.time_labels.take(rows), values)

    def window(self, column: str, steps: Integers, wanted: Integers) -> Floats:
        """Return the values at the `wanted` steps, with NaN where there is no row."""
        rows = np.minimum(steps.searchsorted(wanted), len(steps) - 1)
        return np.where(steps[rows] == wanted, self.values[column][rows], np.nan)


@dataclass(frozen=True)
class TimeGrid:
    unit: Literal["time", "months", "rows"]
    """With `rows` the times are uneven, and each row is a step."""
    step: float
    is_dated: bool

    @classmethod
    def detect(cls, series: list[Floats], *, is_dated: bool) -> "TimeGrid":
        """Find the step from the sorted times of each series."""
        gaps = _gaps(series)
        if not len(gaps):
            return cls("rows", 1.0, is_dated)
        if is_dated and np.median(gaps) >= 28 * _DAY and _is_monthly(np.concatenate(series)):
            return cls("months", _mode(_gaps([_months(times) for times in series])), is_dated)
        step = _mode(gaps)
        # The tolerance lets a clock jitter, and a day have 23 hours.
        on_grid = (np.abs(gaps / step - np.round(gaps / step)) < 0.1) & (gaps > step / 2)
        if on_grid.mean() >= _MIN_SHARE_ON_GRID and np.median(gaps) < 4 * step:
            return cls("time", step, is_dated)
        return cls("rows", float(np.median(gaps)), is_dated)

    def steps(self, times: Floats) -> Integers:
        """Return the step of each of a series' sorted times, counted from the first."""
        gaps = np.diff(_months(times) if self.unit == "months" else times)
        counts = gaps > 0 if self.unit == "rows" else np.round(gaps / self.step)
        return np.append(0, np.cumsum(counts)).astype(np.int64)

    def next_time(self, time: float) -> float:
        if self.unit != "months":
            return time + self.step
        month = _months(time)
        if _months(time + _DAY) != month:  # the last day of a month is followed by another such
            month += 1
        return float(time + _month_start(month + int(self.step)) - _month_start(month))

    def format(self, time: float) -> str:
        if not self.is_dated:
            return f"{time:.15g}"
        return str(np.datetime64(round(time), "s")).replace("T", " ").removesuffix(" 00:00:00")

    def describe_step(self) -> str:
        if not self.is_dated:
            return f"{self.step:g}"
        size, name = next((unit for unit in _UNITS if self.step % unit[0] == 0), _UNITS[-1])
        count, name = (self.step, "month") if self.unit == "months" else (self.step / size, name)
        return f"1 {name}" if count == 1 else f"{count:g} {name}s"


def read_series(
    profile: TableProfile,
    parser: ColumnParser,
    time: tuple[str, str] | None,
    groups: Sequence[str],
    columns: dict[str, str],
) -> list[Series]:
    """Read all series into memory. `time` is a column and its type; else rows are in order."""
    texts: dict[str, list[pa.Array]] = {
        name: [] for name in ([*groups, time[0]] if time else groups)
    }
    numbers: dict[str, list[Floats]] = {name: [] for name in columns}
    block_times = []
    for block in (block for file in profile.files for block in file.blocks()):
        for name, parts in texts.items():
            parts.append(block.text(name).fill_null(""))
        for name, source in columns.items():
            numbers[name].append(parser.floats(block, source, "number"))
        if time:
            block_times.append(parser.floats(block, *time))
            if (missing := np.isnan(block_times[-1])).any():
                raise UserError(f"{time[0]} is missing at {block.locate(int(missing.argmax()))}.")
    cells = {name: pa.concat_arrays(parts) for name, parts in texts.items()}
    values = {name: np.concatenate(parts) for name, parts in numbers.items()}
    times = np.concatenate(block_times) if time else np.arange(profile.rows, dtype=float)
    codes = [cells[name].dictionary_encode().indices.to_numpy() for name in groups]
    order = np.lexsort((times, *codes[::-1]))
    group_changes = np.any([np.diff(column[order]) for column in codes], axis=0)
    series = []
    for rows in np.split(order, np.flatnonzero(group_changes) + 1):
        own = times[rows] if time else np.arange(1.0, len(rows) + 1)
        labels = cells[time[0]].take(rows) if time else pa.array(own).cast(pa.string())
        group = tuple(cells[name][rows[0]].as_py() for name in groups)
        series.append(Series(group, own, labels, {n: v[rows] for n, v in values.items()}))
    return series


def drop_repeated_times(series: list[Series], grid: TimeGrid) -> tuple[list[Series], int]:
    """Keep the last row of each step, and count the dropped rows. Refuse if they are many."""
    pairs = [(one, np.append(np.diff(grid.steps(one.times)) > 0, True)) for one in series]
    repeats = sum(int(np.sum(~is_last)) for _, is_last in pairs)
    if repeats > _MAX_SHARE_REPEATED * sum(len(one.times) for one in series):
        example = next(one.time_labels[int(last.argmin())] for one, last in pairs if not last.all())
        raise UserError(
            f"{repeats:,} rows repeat a time, such as {example}.",
            "If the table holds several series, name the column that tells them apart with "
            "problem.group=COLUMN.",
        )
    return [one.take(np.flatnonzero(is_last)) for one, is_last in pairs], repeats


def _gaps(series: list[Array]) -> Array:
    gaps: Array = np.concatenate([np.diff(times) for times in series]).round(6)
    return gaps[gaps > 0]


def _mode(gaps: Array) -> float:
    values, counts = np.unique(gaps, return_counts=True)
    return float(values[counts.argmax()]) if len(values) else 1.0


def _months(seconds: Floats | float) -> Integers:
    """Return the number of whole months since 1970."""
    return np.asarray(np.floor(seconds), np.int64).astype("M8[s]").astype("M8[M]").astype(np.int64)


def _month_start(months: Integers) -> Integers:
    return np.asarray(months).astype("M8[M]").astype("M8[s]").astype(np.int64)


def _is_monthly(times: Floats) -> bool:
    """Tell whether all times are about equally far from their month's start, or from its end."""
    offsets = (times - _month_start(_months(times) + later) for later in (0, 1))
    return any(np.ptp(offset) <= 4 * _DAY for offset in offsets)
