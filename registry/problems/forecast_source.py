"""Opens the forecast problem. Each time is an example, with a window before it and a horizon."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tpuexp import ConfigError, Features, Part, Rows, Source, UserError
from tpuexp.typing import JsonObject

from ..features.vocabulary import canonical
from ..tables.blocks import Block
from ..tables.future_times import FutureTimes
from ..tables.names import abridge, quote, resolve_columns
from ..tables.schema.profile import TableProfile, profile_table
from ..tables.series import Series
from ..tables.time_grid import TimeGrid, drop_repeated_times
from ..tables.zones import zone_warnings
from .forecast_backtests import Backtests
from .forecast_columns import column_notes, parser_of, read_by_roles, time_columns, unused_columns
from .forecast_features import features_of, series_notes
from .forecast_windows import Windows
from .row_splits import SPLIT_NAMES, fractions_of, split_boundaries
from .table_source import profile_of

if TYPE_CHECKING:
    from .forecast import Forecast

_SERIES_PER_PART = 1000


def infer_features(problem: Forecast) -> Features:
    profile = profile_of(problem)
    notes = column_notes(problem, profile)
    return features_of(problem, notes, _targets(problem, profile), profile.rows)


def open_windows(problem: Forecast) -> Source:
    profile = profile_of(problem)
    notes, targets = column_notes(problem, profile), _targets(problem, profile)
    series = read_by_roles(profile, notes, problem)
    if problem.end is not None:
        series = _before(series, _end_time(problem, notes))
    is_dated = bool(notes["time"]) and notes["time"][1] == "date"
    grid = TimeGrid.detect(series, is_dated=is_dated, by_calendar=problem.data_rules > 1)
    series, repeats = drop_repeated_times(series, grid)
    bounds, backtests = _split(problem, series, grid, targets)
    notes["grid"], training = grid.to_config(), _before(series, bounds[0])
    if problem.data_rules > 1:
        notes |= series_notes(problem, notes, targets, training, grid)
    windows = Windows(features_of(problem, notes, targets, profile.rows), grid)
    times = _future_times(problem, profile, series, windows)

    def examples(one: Series) -> Iterator[Rows]:
        yield from windows.examples(one, bounds, with_test=backtests is None)
        if backtests:
            yield from windows.backtests(one, backtests.origins_in(one), times)

    starts = [
        f"{name} from {grid.format(bound)}"
        for name, bound, end in zip(SPLIT_NAMES[1:], bounds, [bounds[1], np.inf], strict=True)
        if bound < end
    ]
    several = f" in {len(series):,} series" if len(series) > 1 else ""
    warnings = [f"{repeats:,} rows repeat a time. The last of each is kept."] if repeats else []
    warnings += [*unused_columns(profile, notes, problem), *_unknown_categories(series, notes)]
    warnings += _mostly_zeros(problem, training, targets)
    return Source(
        description=", ".join([problem.path, f"{profile.rows:,} rows{several}", *starts]),
        fingerprint=profile.fingerprint,
        features=windows.features,
        parts=lambda: {"train": _parts(series, examples)},
        remarks=[*profile.notices, _describe_steps(series, grid, notes), *_describe_naive(notes)],
        warnings=warnings,
        folding="time",
    )


def open_new_windows(
    problem: Forecast, location: str, features: Features, *, labelled: bool
) -> Source:
    """Open every time in the data for scoring, or the one after each series' end for predicting."""
    notes, grid = dict(features.notes), TimeGrid(**features.notes["grid"])
    profile = profile_table(location, problem, expected=notes["seen"])
    series, closed = _at_open_times(read_by_roles(profile, notes, problem), grid, location)
    series, _ = drop_repeated_times(series, grid)
    windows = Windows(features, grid)
    warnings = [*zone_warnings(profile, features, problem), *_unknown_categories(series, notes)]
    never_negative = [n for n, f in features.outputs.items() if getattr(f, "is_never_negative", 0)]
    warnings += _negative_values(series, never_negative)
    if closed:
        warnings.append(f"Left out {closed:,} rows, at times of the week that training never had.")
    if labelled:
        description = f"windows of {location}"
        parts = _parts(series, partial(windows.examples, bounds=[-np.inf] * 2))  # all are `test`
    else:
        description = f"what follows {location}"
        warnings += _check_future(series, windows, location)
        times = _future_times(problem, profile, series, windows)
        parts = [Part(lambda: (windows.future(one, times) for one in series), len(series))]
    key = f"{profile.fingerprint} {'labelled' if labelled else 'future'}"
    return Source(
        description,
        key,
        features,
        lambda: {"test": parts},
        remarks=profile.notices,
        warnings=warnings,
    )


def _targets(problem: Forecast, profile: TableProfile) -> list[str]:
    return resolve_columns(problem.target, profile.columns, "problem.target")


def _end_time(problem: Forecast, notes: JsonObject) -> float:
    block = Block(pa.table({"end": [str(problem.end)]}))
    kind = notes["time"][1] if notes["time"] else "number"
    try:
        end = float(parser_of(notes, problem).floats(block, "end", kind)[0])
    except UserError:
        end = np.nan
    if np.isnan(end):
        example = "a date such as 2025-12-31" if kind == "date" else "a number"
        raise ConfigError(f"problem.end takes {example}, not {problem.end}.", key="problem.end")
    return end


def _before(series: list[Series], end: float) -> list[Series]:
    kept = [one.take(np.flatnonzero(one.times < end)) for one in series if one.times[0] < end]
    if not kept:
        raise ConfigError("No row lies before problem.end.", key="problem.end")
    return kept


def _split(
    problem: Forecast, series: list[Series], grid: TimeGrid, targets: list[str]
) -> tuple[list[float], Backtests | None]:
    """Return the times at which validation and test begin."""
    times = np.concatenate([one.times[one.rows_with(targets)] for one in series])
    if len(times) < 5:
        raise UserError(f"{problem.path} has only {len(times)} values to learn from.")
    fractions = fractions_of(problem, {"validation": problem.folds})
    if not problem.backtests:
        return split_boundaries(times, np.ones(len(times)), fractions), None
    backtests = Backtests.at_end(series, grid, times.max(), problem.backtests, problem.horizon)
    times = times[times < backtests.start]
    if not len(times):
        raise ConfigError("The backtests leave no value to learn from.", key="problem.backtests")
    validation = split_boundaries(times, np.ones(len(times)), fractions)[0]
    return [min(validation, backtests.start), backtests.start], backtests


def _future_times(
    problem: Forecast, profile: TableProfile, series: list[Series], windows: Windows
) -> FutureTimes:
    notes = dict(windows.features.notes)
    time, parser = time_columns(profile, notes), parser_of(notes, problem)
    return FutureTimes(series, windows.grid, time, parser, keeps_spelling=problem.data_rules > 1)


def _parts(series: list[Series], examples: Callable[[Series], Iterable[Rows]]) -> list[Part]:
    def read(some: list[Series]) -> Iterator[Rows]:
        return (rows for one in some for rows in examples(one))

    starts = range(0, len(series), _SERIES_PER_PART)
    return [Part(partial(read, series[start : start + _SERIES_PER_PART])) for start in starts]


def _at_open_times(series: list[Series], grid: TimeGrid, location: str) -> tuple[list[Series], int]:
    kept = [one.take(rows) for one in series if len(rows := np.flatnonzero(grid.is_open(one)))]
    if not kept:
        raise UserError(f"No row of {location} lies at a time of the week that training had.")
    return kept, sum(len(one.times) for one in series) - sum(len(one.times) for one in kept)


def _check_future(series: list[Series], windows: Windows, location: str) -> Iterator[str]:
    """Refuse data that lacks the known future, and yield a warning if it has too little or much."""
    known, horizon = windows.features.notes.get("known"), windows.horizon
    if not known:
        return
    numbers = [name for name, kind in known.items() if kind == "number"]
    given = beyond = 0
    for one in series:
        ahead = windows.grid.steps(one) - windows.next_origin(one)
        is_given = (ahead >= 0) & (ahead < horizon)
        for name in numbers:
            is_given &= ~np.isnan(one.values[name])
        given, beyond = given + int(is_given.sum()), beyond + int(np.sum(ahead >= horizon))
    if not given:
        raise UserError(
            f"The model needs {abridge(list(known))} for the steps that it forecasts.",
            f"End each series of {location} with {horizon} rows that have them, and a blank "
            f"{abridge(list(windows.features.outputs))}.",
        )
    if missing := horizon * len(series) - given:
        yield (
            f"{missing:,} of the {horizon * len(series):,} steps ahead lack known values, "
            "and get the training means."
        )
    if beyond:
        yield f"{beyond:,} rows lie beyond the horizon of {horizon} steps, and get no forecast."


def _unknown_categories(series: list[Series], notes: JsonObject) -> Iterator[str]:
    for name, categories in notes.get("categories", {}).items():
        cells = pa.concat_arrays([one.texts[name] for one in series]).unique().to_pylist()
        if others := [quote(c) for c in cells if c and canonical(c) not in categories]:
            yield (
                f"These values of {name} count as blank, since they are not among the "
                f"{len(categories)} most common in training: {abridge(others)}"
            )


def _negative_values(series: list[Series], targets: list[str]) -> Iterator[str]:
    for name in targets:
        if count := sum(int(np.sum(one.values[name] < 0)) for one in series):
            yield (
                f"{count:,} values of {name} are negative. Training had none, so the model reads "
                f"them as 0 and forecasts none. Train with problem.features.{name}"
                ".allows_negatives=true."
            )


def _mostly_zeros(problem: Forecast, training: list[Series], targets: list[str]) -> Iterator[str]:
    for name in targets if problem.data_rules > 1 else ():
        values = np.concatenate([one.values[name] for one in training])
        is_chosen = problem.features.get(name, {}).keys() & {"loss", "objective"}
        if 2 * np.sum(values == 0) > np.sum(~np.isnan(values)) and not is_chosen:
            yield (
                f"Most values of {name} are 0, so its median, which is forecast, will often be 0. "
                f"For the mean, set problem.features.{name}.loss=mse."
            )


def _describe_steps(series: list[Series], grid: TimeGrid, notes: JsonObject) -> str:
    if not notes["time"]:
        return "There is no date column, so the rows are taken in order. problem.time= names one."
    if grid.unit == "rows":
        return "The times are not evenly spaced, so each row is taken as one step."
    missing = sum(int(grid.steps(one)[-1]) + 1 - len(one.times) for one in series)
    gaps = f" {missing:,} have no row, and are missing values." if missing else ""
    return f"A step is {grid.describe_step()}.{gaps}"


def _describe_naive(notes: JsonObject) -> Iterator[str]:
    if seasons := notes.get("seasons"):
        yield f"A season has {' or '.join(map(str, seasons))} steps."
    if naive := notes.get("naive_seasons"):
        repeated = [
            f"the last {'value' if season == 1 else f'{season} steps'} of {name}"
            for name, season in naive.items()
        ]
        yield f"The baseline is the seasonal naive forecast, which repeats {abridge(repeated, 3)}."
