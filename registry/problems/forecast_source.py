"""The forecast problem at work. An example is a time: the window before it, the horizon from it."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import ConfigError, Features, InputFeature, Part, Rows, Source, UserError

from ..features.scalar.category import CategoryInput
from ..features.scalar.date import Date
from ..features.sequence.timeseries import Timeseries, TimeseriesInput
from ..tables.names import match_columns
from ..tables.parse.columns import Conventions
from ..tables.parse.values import Converter, conventions_shown
from ..tables.read.locations import find_files
from ..tables.schema.inference import Column
from ..tables.schema.profile import Survey, survey
from ..tables.schema.roles import columns_named
from ..tables.series import Series, read_series, without_repeats
from ..tables.time_grid import Grid
from .forecast import Forecast
from .row_splits import SPLIT_NAMES, fractions_of, split_boundaries, splits_by_key

_WINDOW = 28
_VALUES_AT_ONCE = 1_000_000
_SERIES_A_PART = 1000


def plan_forecast(problem: Forecast) -> tuple[Survey, Features]:
    targets = [problem.target] if isinstance(problem.target, str) else problem.target
    found = survey(find_files(problem.path), problem, targets)

    def named(key: str) -> list[str]:
        return columns_named(getattr(problem, key) or [], found.columns, f"problem.{key}")

    def type_of(name: str) -> str | None:
        column = Column(found, name, problem)
        if name not in (*named("time"), *targets) and column.is_id(is_first=False):
            return None
        return column.verdict(is_output=False, is_alone=False).settings.get("type")

    targets, groups = named("target"), named("group")
    others = {name: type_of(name) for name in found.columns if name not in (*targets, *groups)}
    time = _time_column(named("time"), others)
    numbers = [name for name, kind in others.items() if kind == "number" and name != time]
    seen = list(dict.fromkeys(targets + (numbers if problem.inputs is None else named("inputs"))))
    # A tenth of a short series, so that most examples have a full window.
    window = problem.window or max(min(max(_WINDOW, 2 * problem.horizon), found.rows // 10), 2)
    inputs: dict[str, InputFeature] = {
        _past(name): TimeseriesInput(length=window, relative=True) for name in seen
    }
    inputs |= {name: CategoryInput() for name in groups}
    if time and others[time] == "date":
        inputs[time] = Date(trend=False)
    types = dict.fromkeys(seen, "number") | ({time: str(others[time])} if time else {})
    notes = {
        "conventions": conventions_shown(found, types),
        "time": time and [time, others[time]],
        "groups": groups,
        "seen": seen,
    }
    outputs = {name: Timeseries(length=problem.horizon, continues=_past(name)) for name in targets}
    return found, Features(inputs, outputs, (*groups, time or "step"), notes)


def open_windows(problem: Forecast) -> Source:
    found, features = plan_forecast(problem)
    series = _read(found, features, problem)
    is_dated = any(isinstance(feature, Date) for feature in features.inputs.values())
    grid = Grid.of([one.times for one in series], is_dated=is_dated)
    features = replace(features, notes={**features.notes, "grid": asdict(grid)})
    series, repeats = without_repeats(series, grid)
    times = np.concatenate([one.times[_has_target(one, features)] for one in series])
    if len(times) < 5:
        raise UserError(f"{problem.path} has only {len(times)} values to learn from.")
    bounds = split_boundaries(times, np.ones(len(times)), fractions_of(problem, {}))
    starts = [
        f"{name} from {grid.spelled(bound)}"
        for name, bound, end in zip(SPLIT_NAMES[1:], bounds, [bounds[1], np.inf], strict=True)
        if bound < end
    ]
    several = f" in {len(series):,} series" * (len(series) > 1)
    return Source(
        f"{problem.path}, {found.rows:,} rows{several}, {', '.join(starts)}",
        found.fingerprint,
        features,
        lambda: {"train": _parts(series, features, bounds)},
        remarks=[*found.notices, _steps_remark(series, grid, features)],
        warnings=[f"{repeats:,} rows repeat a time. The last of each is kept."] * bool(repeats),
    )


def open_new_windows(
    problem: Forecast, location: str, features: Features, *, labelled: bool
) -> Source:
    """To score, every time in the data. To predict, the one after each series' last value."""
    found = survey(find_files(location), problem, features.notes["seen"])
    series, _ = without_repeats(_read(found, features, problem), Grid(**features.notes["grid"]))
    future = [Part(partial(_future, series, features), len(series))]
    parts = {"test": _parts(series, features, None) if labelled else future}
    what = "windows of" if labelled else "what follows"
    fingerprint = f"{found.fingerprint} {labelled}"
    return Source(f"{what} {location}", fingerprint, features, lambda: parts, remarks=found.notices)


def _past(name: str) -> str:
    return f"past_{name}"


def _time_column(given: list[str], types: dict[str, str | None]) -> str | None:
    dates = given or [name for name, kind in types.items() if kind == "date"]
    if len(dates) > 1:
        raise ConfigError(f"Say which is the time, {' or '.join(dates[:5])}, with problem.time.")
    if dates and types.get(dates[0]) not in ("date", "number"):
        raise ConfigError(f"{dates[0]} holds neither dates nor numbers.", key="problem.time")
    return dates[0] if dates else None


def _read(found: Survey, features: Features, problem: Forecast) -> list[Series]:
    time, groups, seen = (features.notes[key] for key in ("time", "groups", "seen"))
    needed = [*seen, *groups, *(time or ())[:1]]
    own = match_columns(needed, found.columns)
    for name in needed:
        if name not in own:
            raise ConfigError.unknown("column", name, found.columns)
    return read_series(
        found,
        Converter(problem, Conventions(**features.notes["conventions"])),
        time and (own[time[0]], time[1]),
        [own[name] for name in groups],
        {name: own[name] for name in seen},
    )


def _steps_remark(series: list[Series], grid: Grid, features: Features) -> str:
    if not features.notes["time"]:
        return "There is no date column, so the rows are taken in order. problem.time= names one."
    if grid.unit == "rows":
        return "The times are not evenly spaced, so each row is taken as one step."
    missing = sum(int(grid.steps(one.times)[-1]) + 1 - len(one.times) for one in series)
    return f"A step is {grid.describe()}." + f" {missing:,} have no row, and are blank." * bool(
        missing
    )


def _has_target(series: Series, features: Features) -> Any:
    return ~np.all([np.isnan(series.values[name]) for name in features.outputs], axis=0)


def _parts(series: list[Series], features: Features, bounds: list[float] | None) -> list[Part]:
    def read(some: list[Series]) -> Iterator[Rows]:
        return (rows for one in some for rows in _examples(one, features, bounds))

    starts = range(0, len(series), _SERIES_A_PART)
    return [Part(partial(read, series[start : start + _SERIES_A_PART])) for start in starts]


def _examples(series: Series, features: Features, bounds: list[float] | None) -> Iterator[Rows]:
    """Which times are examples does not depend on the window, so that windows compare fairly."""
    steps = Grid(**features.notes["grid"]).steps(series.times)
    splits = splits_by_key(series.times, bounds or [-np.inf, -np.inf])
    origins = np.flatnonzero(_has_target(series, features))[1:]
    size = max(_VALUES_AT_ONCE // sum(f.shape[0] for f in features.all.values() if f.shape), 1)
    for rows in (origins[start : start + size] for start in range(0, len(origins), size)):
        columns = _inputs(series, features, steps, steps[rows], series.times[rows])
        for name, output in features.outputs.items():
            ahead = steps[rows, None] + np.arange(output.length)  # type: ignore[attr-defined]
            values = series.window(name, steps, ahead)
            # A horizon that reaches into a later split is cut there, or that would be learned.
            reached = splits[np.minimum(steps.searchsorted(ahead), len(steps) - 1)]
            columns[name] = _lists(np.where(reached == splits[rows, None], values, np.nan))
        yield Rows(_ids(series, series.spellings.take(rows)), columns, splits[rows])


def _future(all_series: list[Series], features: Features) -> Iterator[Rows]:
    grid = Grid(**features.notes["grid"])
    for series in all_series:
        known = np.flatnonzero(_has_target(series, features))
        last, steps = known[-1] if len(known) else -1, grid.steps(series.times)
        time = grid.after(series.times[last])
        columns = _inputs(series, features, steps, steps[[last]] + 1, np.array([time]))
        yield Rows(_ids(series, pa.array([grid.spelled(time)])), columns)


def _inputs(
    series: Series, features: Features, steps: Any, origins: Any, times: Any
) -> dict[str, Any]:
    columns = {}
    for name in features.notes["seen"]:
        back = np.arange(-features.inputs[_past(name)].shape[0], 0)
        past = series.window(name, steps, origins[:, None] + back)
        # After a gap longer than the window, the last value before it gives the level.
        known = np.flatnonzero(~np.isnan(series.values[name]))
        before = steps[known].searchsorted(origins) - 1
        is_empty = np.isnan(past).all(axis=1) & (before >= 0)
        past[is_empty, 0] = series.values[name][known[before[is_empty]]]
        columns[_past(name)] = _lists(past)
    for name, cell in zip(features.notes["groups"], series.group, strict=True):
        columns[name] = pa.repeat(cell, len(origins))
    return columns | {n: pa.array(times) for n, f in features.inputs.items() if isinstance(f, Date)}


def _lists(matrix: Any) -> Any:
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])


def _ids(series: Series, times: Any) -> Any:
    return pc.binary_join_element_wise(*series.group, times, Features.id_separator)
