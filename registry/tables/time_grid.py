"""Puts the times of series on a grid of equal steps, to find the gaps and the times that follow."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

import numpy as np

from tpuexp import Features, UserError
from tpuexp.typing import Array, JsonObject

from .blocks import Floats, Integers, Mask
from .series import Series
from .time_columns import DAY, HOUR

WEEK = 7 * DAY
_UNITS = ((WEEK, "week"), (DAY, "day"), (HOUR, "hour"), (60, "minute"), (1, "second"))
_MIN_SHARE_ON_GRID = 0.99
_MAX_SHARE_REPEATED = 0.002  # a few times repeat when clocks are put back
_MAX_CHANCE = 0.01  # that a time of the week never occurs, though it could
_MAX_SLOTS = WEEK // 60


@dataclass(frozen=True)
class TimeGrid:
    unit: Literal["time", "months", "rows"]
    """With `rows` the times are uneven, and each row is a step."""
    step: float
    is_dated: bool
    is_local: bool = False
    """Whether steps follow the clock in the data's zone, as days and opening hours do."""
    cycle: int = 0
    """If some times of the day or the week never occur, its length in steps."""
    slots: list[int] = field(default_factory=list)
    """The steps of that cycle which do occur."""
    phase: float = 0.0
    """The seconds after 1970 at which the first cycle begins."""

    @classmethod
    def detect(cls, series: Sequence[Series], *, is_dated: bool, by_calendar: bool) -> "TimeGrid":
        """Without `by_calendar` it knows neither zones nor closing times, as in data rules 1."""
        grid = cls._of_times([one.times for one in series], is_dated=is_dated)
        if not (is_dated and by_calendar):
            return grid
        local_times = [np.sort(one.local_times) for one in series]
        local = replace(cls._of_times(local_times, is_dated=True), is_local=True)
        local = local._with_slots(np.concatenate(local_times))
        return local if local.slots or local.unit == "months" or local.step >= DAY else grid

    @classmethod
    def _of_times(cls, series: list[Floats], *, is_dated: bool) -> "TimeGrid":
        gaps = _gaps(series)
        if not len(gaps):
            return cls("rows", 1.0, is_dated)
        if is_dated and np.median(gaps) >= 28 * DAY and _is_monthly(np.concatenate(series)):
            return cls("months", _mode(_gaps([_months(times) for times in series])), is_dated)
        step = _mode(gaps)
        # The tolerance lets a clock jitter, and a day have 23 hours.
        on_grid = (np.abs(gaps / step - np.round(gaps / step)) < 0.1) & (gaps > step / 2)
        if on_grid.mean() >= _MIN_SHARE_ON_GRID and np.median(gaps) < 4 * step:
            return cls("time", step, is_dated)
        return cls("rows", float(np.median(gaps)), is_dated)

    def _with_slots(self, times: Floats) -> "TimeGrid":
        """Find the times of the week or the day that are absent too often for it to be chance."""
        if self.unit != "time" or self.step > DAY or DAY % self.step:
            return self
        phased = replace(self, phase=float(times[0] % self.step))
        positions = np.unique(phased._positions(times))
        for cycle in (round(period / self.step) for period in (WEEK, DAY)):
            slots = np.unique(positions % cycle)
            if len(slots) == cycle or cycle > _MAX_SLOTS:
                continue
            grid = replace(phased, cycle=cycle, slots=slots.tolist())
            possible = np.ptp(grid._ranks(positions)) + 1
            missing_share = (possible - len(positions) + 1) / (possible + 2)
            cycles = (np.ptp(positions) + cycle - len(slots) + 1) // cycle
            if cycles >= 2 and cycle * missing_share**cycles < _MAX_CHANCE:
                return grid
        return self

    def to_config(self) -> JsonObject:
        """Leave out the later fields if they are unused, so that stored digests stay the same."""
        first = ("unit", "step", "is_dated")
        return {key: value for key, value in asdict(self).items() if value or key in first}

    @property
    def mean_step(self) -> float:
        """The mean time from one step to the next."""
        if self.unit == "months":
            return self.step * DAY * 365.2425 / 12
        return self.step * self.cycle / len(self.slots) if self.slots else self.step

    def steps(self, series: Series) -> Integers:
        """Return the step of each row, counted from the first."""
        times = series.local_times if self.is_local else series.times
        if self.slots:
            ranks = self._ranks(self._positions(times))
            return np.asarray(np.maximum.accumulate(ranks) - ranks[0])  # a clock may be put back
        gaps = np.diff(_months(times) if self.unit == "months" else times)
        counts = gaps > 0 if self.unit == "rows" else np.round(gaps / self.step)
        return np.append(0, np.cumsum(counts)).astype(np.int64)

    def is_open(self, series: Series) -> Mask:
        """Tell which rows lie at times that occurred in training."""
        if not self.slots:
            return np.ones(len(series.times), bool)
        return np.isin(self._positions(series.local_times) % self.cycle, self.slots)

    def later(self, local_times: Floats, counts: Integers) -> Floats:
        """Return the local times so many steps after the last of these."""
        last = local_times[-1]
        if self.unit == "months":
            return _later_months(local_times, counts * int(self.step))
        if not self.slots:
            return np.asarray(last + counts * self.step)
        position = self._positions(local_times[-1:])
        cycles, places = np.divmod(self._ranks(position) + counts, len(self.slots))
        positions = cycles * self.cycle + np.array(self.slots)[places]
        return np.asarray(last + (positions - position) * self.step)

    def format(self, time: float) -> str:
        if not self.is_dated:
            return f"{time:.15g}"
        return str(np.datetime64(round(time), "s")).replace("T", " ").removesuffix(" 00:00:00")

    def describe_step(self) -> str:
        if not self.is_dated:
            return f"{self.step:g}"
        size, name = next((unit for unit in _UNITS if self.step % unit[0] == 0), _UNITS[-1])
        count, name = (self.step, "month") if self.unit == "months" else (self.step / size, name)
        text = f"1 {name}" if count == 1 else f"{count:g} {name}s"
        if not self.slots:
            return text
        period = "week" if self.cycle * self.step == WEEK else "day"
        return f"{text}, with only the {len(self.slots):,} times of the {period} that occur"

    def _positions(self, times: Floats) -> Integers:
        return np.asarray(np.round((times - self.phase) / self.step), np.int64)

    def _ranks(self, positions: Integers) -> Integers:
        cycles, places = np.divmod(positions, self.cycle)
        return np.asarray(cycles * len(self.slots) + np.searchsorted(self.slots, places))


def drop_repeated_times(series: list[Series], grid: TimeGrid) -> tuple[list[Series], int]:
    """Keep the last row of each step, and count the dropped rows. Refuse if they are many."""
    pairs = [(one, np.append(np.diff(grid.steps(one)) > 0, True)) for one in series]
    repeats = sum(int(np.sum(~is_last)) for _, is_last in pairs)
    if repeats > _MAX_SHARE_REPEATED * sum(len(one.times) for one in series):
        example = next(one.time_labels[int(last.argmin())] for one, last in pairs if not last.all())
        shown = str(example).replace(Features.id_separator, " ")
        raise UserError(
            f"{repeats:,} rows repeat a time, such as {shown}.",
            "If the table holds several series, name the column that tells them apart with "
            "problem.group=COLUMN.",
            "If the hour has a column of its own, set problem.time=[DATE,HOUR].",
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


def _days_in(months: Integers) -> Integers:
    return (_month_start(months + 1) - _month_start(months)) // DAY


def _is_monthly(times: Floats) -> bool:
    """Tell whether all times are about equally far from their month's start, or from its end."""
    offsets = (times - _month_start(_months(times) + later) for later in (0, 1))
    return any(np.ptp(offset) <= 4 * DAY for offset in offsets)


def _later_months(times: Floats, counts: Integers) -> Floats:
    """Keep the series' day of the month, as far as each month has it."""
    months = _months(times)
    days = (times - _month_start(months)) // DAY + 1
    # A series of the 30th has the 28th in February, and one of last days has every length.
    fitting = (d for d in (31, days.max()) if np.all(np.minimum(d, _days_in(months)) == days))
    day, wanted = next(fitting, days[-1]), months[-1] + counts
    starts = _month_start(wanted) + times[-1] % DAY
    return np.asarray(starts + (np.minimum(day, _days_in(wanted)) - 1) * DAY)
