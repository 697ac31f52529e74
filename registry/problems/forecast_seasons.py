"""The seasons that a step suggests, and the seasonal naive forecast that a model has to beat."""

from collections.abc import Sequence

import numpy as np

from ..tables.blocks import Floats, Integers
from ..tables.series import Series
from ..tables.time_columns import DAY, HOUR
from ..tables.time_grid import WEEK, TimeGrid

MAX_SEASON = 400  # steps. A longer one would make every example large, and the calendar covers it.
_YEAR = DAY * 365.2425
_MIN_REPEATS = 1.5


def seasons_of(grid: TimeGrid, length: float) -> list[int]:
    """Return the steps in an hour, a day, a week and a year, for series of about this length."""
    if not grid.is_dated or grid.unit == "rows":
        return []
    counts = [period / grid.step for period in (HOUR, DAY, WEEK) if period % grid.step == 0]
    if grid.slots:
        per_day = np.bincount(np.array(grid.slots) // round(DAY / grid.step))
        is_weekly = grid.cycle * grid.step == WEEK
        days = np.count_nonzero(per_day) if is_weekly else 1
        # An open day may span midnight, and then only the whole cycle is sure to repeat.
        counts = [len(grid.slots) / days, len(grid.slots) * (1 if is_weekly else 7)]
    if grid.mean_step >= WEEK:
        counts = [round(_YEAR / grid.mean_step)]
    whole = {int(count) for count in counts if count == int(count)}
    return sorted(n for n in whole if 1 < n <= min(MAX_SEASON, length / _MIN_REPEATS))


def best_naive_season(
    series: Sequence[Series], grid: TimeGrid, target: str, seasons: Sequence[int], horizon: int
) -> int:
    """Return the season whose naive forecast errs least, where 1 stands for the last value."""

    def error(season: int) -> float:
        lags = np.unique(naive_lags(season, horizon))
        lags = lags[np.linspace(0, len(lags) - 1, 5).astype(int)]  # a few tell as much as all
        errors = []
        for one in series:
            steps = grid.steps(one)
            earlier = one.window(target, steps, steps[:, None] - lags)
            errors.append(np.abs(earlier - one.values[target][:, None]).ravel())
        known = np.ma.masked_invalid(np.concatenate(errors))
        return float(known.mean()) if known.count() else np.inf

    return min([1, *seasons], key=error)


def naive_lags(season: int, horizon: int) -> Integers:
    """Return how far back the latest value at the same point of the season is, for each step."""
    return season * (np.arange(horizon) // season + 1)


def naive_forecasts(
    series: Series, target: str, steps: Integers, origins: Integers, season: int, horizon: int
) -> Floats:
    """Where the season's value is missing, the latest value before it stands in."""
    known = np.flatnonzero(~np.isnan(series.values[target]))
    if not len(known):
        return np.full((len(origins), horizon), np.nan)
    wanted = origins[:, None] + np.arange(horizon) - naive_lags(season, horizon)
    # Before a series is a season old, that is its last value.
    wanted = np.where(wanted < steps[known[0]], origins[:, None] - 1, wanted)
    rows = steps[known].searchsorted(wanted, "right") - 1
    return np.where(rows >= 0, series.values[target][known[rows]], np.nan)


def naive_errors(
    series: Series, target: str, steps: Integers, origins: Integers, season: int
) -> Floats:
    """Return MASE's unit at each origin: the mean change over a season, in the series so far."""
    changes = np.abs(series.values[target] - series.window(target, steps, steps - season))
    totals, counts = (np.append(0, np.nancumsum(v)) for v in (changes, ~np.isnan(changes)))
    before = steps.searchsorted(origins)
    return np.asarray(totals[before] / np.maximum(counts[before], 1))
