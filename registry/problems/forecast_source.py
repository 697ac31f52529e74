"""Opens the forecast problem. Each time is an example, with a window before it and a horizon."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import ConfigError, Features, InputFeature, Part, Rows, Source, UserError

from ..features.scalar.category import CategoryInput
from ..features.scalar.date import Date
from ..features.sequence.timeseries import Timeseries, TimeseriesInput
from ..tables.blocks import Floats, Integers
from ..tables.names import abridge, match_columns, resolve_columns
from ..tables.parse.columns import Conventions
from ..tables.parse.values import NUMERIC_TYPES, ColumnParser
from ..tables.schema.inference import ColumnSample
from ..tables.schema.profile import TableProfile, profile_table
from ..tables.series import Series, TimeGrid, drop_repeated_times, read_series
from ..tables.zones import zone_notes, zone_warnings
from .row_splits import SPLIT_NAMES, fractions_of, split_boundaries, splits_by_key
from .table_source import profile_of

if TYPE_CHECKING:
    from .forecast import Forecast

_DEFAULT_WINDOW = 28
_VALUES_PER_BATCH = 1_000_000
_SERIES_PER_PART = 1000


def infer_features(problem: Forecast) -> Features:
    profile = profile_of(problem)

    def columns(key: str) -> list[str]:
        return resolve_columns(getattr(problem, key) or [], profile.columns, f"problem.{key}")

    def type_of(name: str) -> str | None:
        column = ColumnSample(profile, name, problem)
        if name not in columns("time") and column.is_id(is_first=False):
            return None
        # However they are stored, the times are parsed.
        as_text = _type_as_text(profile, name, problem) if name in profile.types else None
        if as_text == "date" or (as_text and name in columns("time")):
            return as_text
        return column.infer().settings.get("type")

    targets, groups = columns("target"), columns("group")
    others = {name: type_of(name) for name in profile.columns if name not in (*targets, *groups)}
    time = _time_column(columns("time"), others)
    numbers = [name for name, kind in others.items() if kind == "number" and name != time]
    seen = list(dict.fromkeys(targets + (numbers if problem.inputs is None else columns("inputs"))))
    # At most a tenth of a short series, so that most examples have a full window.
    longest = max(profile.rows // 10, 2)
    window = problem.window or min(max(_DEFAULT_WINDOW, 2 * problem.horizon), longest)
    inputs: dict[str, InputFeature] = {
        _past(name): TimeseriesInput(length=window, relative=True) for name in seen
    }
    inputs |= {name: CategoryInput() for name in groups}
    if time and others[time] == "date":
        inputs[time] = Date(trend=False)
    types = dict.fromkeys(seen, "number") | ({time: str(others[time])} if time else {})
    notes = {
        "conventions": asdict(Conventions.detect(profile.sample, types)),
        "time": [time, others[time]] if time else None,
        "groups": groups,
        "seen": seen,
        **profile.type_notes([*groups, *([time] if time else []), *targets]),
        **zone_notes(profile, [name for name in inputs if name == time], problem),
    }
    outputs = {name: Timeseries(length=problem.horizon, continues=_past(name)) for name in targets}
    return Features(inputs, outputs, id_columns=(*groups, time or "step"), notes=notes)


def open_windows(problem: Forecast) -> Source:
    profile, features = profile_of(problem), infer_features(problem)
    series = _read_series(profile, features, problem)
    is_dated = any(isinstance(feature, Date) for feature in features.inputs.values())
    grid = TimeGrid.detect([one.times for one in series], is_dated=is_dated)
    features = replace(features, notes={**features.notes, "grid": asdict(grid)})
    series, repeats = drop_repeated_times(series, grid)
    times = np.concatenate([one.times[_rows_with_target(one, features)] for one in series])
    if len(times) < 5:
        raise UserError(f"{problem.path} has only {len(times)} values to learn from.")
    fractions = fractions_of(problem, {"validation": problem.folds})
    bounds = split_boundaries(times, np.ones(len(times)), fractions)
    starts = [
        f"{name} from {grid.format(bound)}"
        for name, bound, end in zip(SPLIT_NAMES[1:], bounds, [bounds[1], np.inf], strict=True)
        if bound < end
    ]
    several = f" in {len(series):,} series" if len(series) > 1 else ""
    warnings = [f"{repeats:,} rows repeat a time. The last of each is kept."] if repeats else []
    if problem.inputs is None and (strings := _unused_number_strings(profile, features, problem)):
        warnings.append(
            f"Left out {abridge(strings)}: stored as strings, though they look like numbers."
            " Columns that problem.inputs= names are read as numbers."
        )
    return Source(
        description=", ".join([problem.path, f"{profile.rows:,} rows{several}", *starts]),
        fingerprint=profile.fingerprint,
        features=features,
        parts=lambda: {"train": _parts(series, features, bounds)},
        remarks=[*profile.notices, _describe_steps(series, grid, features)],
        warnings=warnings,
        folding="time",
    )


def open_new_windows(
    problem: Forecast, location: str, features: Features, *, labelled: bool
) -> Source:
    """Open every time in the data for scoring, or the one after each series' end for predicting."""
    profile = profile_table(location, problem, expected=features.notes["seen"])
    grid = TimeGrid(**features.notes["grid"])
    series, _ = drop_repeated_times(_read_series(profile, features, problem), grid)
    if labelled:
        description = f"windows of {location}"
        parts = _parts(series, features, bounds=[-np.inf, -np.inf])  # every row is in `test`
    else:
        description = f"what follows {location}"
        parts = [Part(partial(_future_rows, series, grid, features), len(series))]
    key = f"{profile.fingerprint} {labelled}"
    warnings = list(zone_warnings(profile, features, problem))
    return Source(
        description,
        key,
        features,
        lambda: {"test": parts},
        remarks=profile.notices,
        warnings=warnings,
    )


def _past(name: str) -> str:
    return f"past_{name}"


def _type_as_text(profile: TableProfile, name: str, problem: Forecast) -> str | None:
    """Return the type that a typed column would get if it came from a text file."""
    with suppress(ConfigError):  # it holds numbers and words
        return ColumnSample(replace(profile, types={}), name, problem).infer().settings.get("type")
    return None


def _unused_number_strings(
    profile: TableProfile, features: Features, problem: Forecast
) -> list[str]:
    used = {*features.notes["seen"], *features.id_columns}
    strings = (n for n, kind in profile.types.items() if kind == pa.string() and n not in used)
    return [name for name in strings if _type_as_text(profile, name, problem) == "number"]


def _time_column(given: list[str], types: dict[str, str | None]) -> str | None:
    dates = given or [name for name, kind in types.items() if kind == "date"]
    if len(dates) > 1:
        raise ConfigError(f"Say which is the time, {' or '.join(dates[:5])}, with problem.time.")
    if dates and types.get(dates[0]) not in NUMERIC_TYPES:
        raise ConfigError(f"{dates[0]} holds neither dates nor numbers.", key="problem.time")
    return dates[0] if dates else None


def _read_series(profile: TableProfile, features: Features, problem: Forecast) -> list[Series]:
    time, groups, seen = (features.notes[key] for key in ("time", "groups", "seen"))
    needed = [*seen, *groups, time[0]] if time else [*seen, *groups]
    own = match_columns(needed, profile.columns)
    for name in needed:
        if name not in own:
            raise ConfigError.unknown("column", name, profile.columns)
    return read_series(
        profile,
        ColumnParser.of(features, problem),
        time=(own[time[0]], time[1]) if time else None,
        groups=[own[name] for name in groups],
        columns={name: own[name] for name in seen},
    )


def _describe_steps(series: list[Series], grid: TimeGrid, features: Features) -> str:
    if not features.notes["time"]:
        return "There is no date column, so the rows are taken in order. problem.time= names one."
    if grid.unit == "rows":
        return "The times are not evenly spaced, so each row is taken as one step."
    missing = sum(int(grid.steps(one.times)[-1]) + 1 - len(one.times) for one in series)
    gaps = f" {missing:,} have no row, and are missing values." if missing else ""
    return f"A step is {grid.describe_step()}.{gaps}"


def _rows_with_target(series: Series, features: Features) -> Integers:
    is_missing = [np.isnan(series.values[name]) for name in features.outputs]
    return np.flatnonzero(~np.all(is_missing, axis=0))


def _parts(series: list[Series], features: Features, bounds: list[float]) -> list[Part]:
    def read(some: list[Series]) -> Iterator[Rows]:
        return (rows for one in some for rows in _examples(one, features, bounds))

    starts = range(0, len(series), _SERIES_PER_PART)
    return [Part(partial(read, series[start : start + _SERIES_PER_PART])) for start in starts]


def _examples(series: Series, features: Features, bounds: list[float]) -> Iterator[Rows]:
    """Yield the same times whatever the window's length, so that windows compare fairly."""
    steps = TimeGrid(**features.notes["grid"]).steps(series.times)
    splits = splits_by_key(series.times, bounds)
    origins = _rows_with_target(series, features)[1:]
    size = max(_VALUES_PER_BATCH // sum(f.shape[0] for f in features.all.values() if f.shape), 1)
    for rows in (origins[start : start + size] for start in range(0, len(origins), size)):
        columns = _inputs(series, features, steps, steps[rows], series.times[rows])
        for name, output in features.outputs.items():
            ahead = steps[rows, None] + np.arange(output.length)  # type: ignore[attr-defined]
            values = series.window(name, steps, ahead)
            # A horizon is cut where it reaches into a later split, which would otherwise leak.
            reached = splits[np.minimum(steps.searchsorted(ahead), len(steps) - 1)]
            columns[name] = _as_lists(np.where(reached == splits[rows, None], values, np.nan))
        last_rows = steps.searchsorted(ahead[:, -1], "right") - 1
        spans = np.column_stack([series.times[rows], series.times[last_rows]])
        yield Rows(_ids(series, series.time_labels.take(rows)), columns, splits[rows], spans)


def _future_rows(all_series: list[Series], grid: TimeGrid, features: Features) -> Iterator[Rows]:
    for series in all_series:
        known = _rows_with_target(series, features)
        last = known[-1] if len(known) else -1
        steps, time = grid.steps(series.times), grid.next_time(series.times[last])
        columns = _inputs(series, features, steps, steps[[last]] + 1, np.array([time]))
        yield Rows(_ids(series, pa.array([grid.format(time)])), columns)


def _inputs(
    series: Series, features: Features, steps: Integers, origins: Integers, times: Floats
) -> dict[str, pa.Array]:
    """Return the inputs of the examples whose horizons start at the steps `origins`."""
    columns = {}
    for name in features.notes["seen"]:
        offsets = np.arange(-features.inputs[_past(name)].shape[0], 0)
        past = series.window(name, steps, origins[:, None] + offsets)
        # After a gap longer than the window, the last value before it gives the level.
        known = np.flatnonzero(~np.isnan(series.values[name]))
        before = steps[known].searchsorted(origins) - 1
        is_empty = np.isnan(past).all(axis=1) & (before >= 0)
        past[is_empty, 0] = series.values[name][known[before[is_empty]]]
        columns[_past(name)] = _as_lists(past)
    for name, cell in zip(features.notes["groups"], series.group, strict=True):
        columns[name] = pa.repeat(cell, len(origins))
    return columns | {n: pa.array(times) for n, f in features.inputs.items() if isinstance(f, Date)}


def _as_lists(matrix: Floats) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])


def _ids(series: Series, times: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*series.group, times, Features.id_separator)
