"""The inputs and outputs of a forecast, from the roles of its columns and from its series."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tpuexp import ConfigError, Features, InputFeature, OutputFeature
from tpuexp.typing import JsonObject

from ..features.scalar.category import CategoryInput
from ..features.scalar.date import Date
from ..features.scalar.number import NumberInput
from ..features.scalar.vector import VectorInput
from ..features.sequence.forecast import ForecastOutput
from ..features.sequence.timeseries import Timeseries, TimeseriesInput
from ..features.vocabulary import canonical, most_common
from ..tables.series import Series
from ..tables.time_grid import TimeGrid
from .forecast_seasons import MAX_SEASON, best_naive_season, seasons_of

if TYPE_CHECKING:
    from .forecast import Forecast

_DEFAULT_WINDOW = 28
_MAX_CATEGORIES = 16  # of a known column, since each is an input of its own


def past_name(column: str) -> str:
    return f"past_{column}"


def future_name(column: str, category: str | None = None) -> str:
    return f"future_{column}" if category is None else f"future_{column}={category}"


def series_notes(
    problem: Forecast,
    notes: JsonObject,
    targets: Sequence[str],
    training: Sequence[Series],
    grid: TimeGrid,
) -> JsonObject:
    """Return what the training period says about seasons and about known categories."""
    length = float(np.median([grid.steps(one)[-1] + 1 for one in training]))
    seasons = seasons_of(grid, length) if problem.seasons is None else sorted(set(problem.seasons))
    categories = {}
    for name in (name for name, kind in notes["known"].items() if kind == "category"):
        cells = (cell for one in training for cell in one.texts[name].to_pylist())
        counts = Counter(map(canonical, filter(None, cells)))
        categories[name] = most_common(counts, 1, _MAX_CATEGORIES)
    return {
        "length": length,
        "seasons": seasons,
        "naive_seasons": {
            name: best_naive_season(training, grid, name, seasons, problem.horizon)
            for name in targets
        },
        "categories": categories,
    }


def features_of(problem: Forecast, notes: JsonObject, targets: list[str], rows: int) -> Features:
    """Without the notes on its series, the windows have their length for no seasons."""
    # At most a tenth of a short table, so that most examples have a full window.
    longest = max(rows // 10, 2)
    plain = problem.window or min(max(_DEFAULT_WINDOW, 2 * problem.horizon), longest)
    window = problem.window or max(plain, _seasonal_window(notes))
    inputs: dict[str, InputFeature] = {
        past_name(name): TimeseriesInput(length=window if name in targets else plain, relative=True)
        for name in notes["seen"]
    }
    futures = _future_inputs(notes)
    named_inputs: list[tuple[str, InputFeature]] = []
    named_inputs += [(name, VectorInput(size=problem.horizon)) for name in futures]
    named_inputs += [(name, CategoryInput()) for name in notes["groups"]]
    for name, kind in notes.get("static", {}).items():
        named_inputs.append((name, NumberInput() if kind == "number" else CategoryInput()))
    time, kind = notes["time"] or (None, None)
    if kind == "date":
        named_inputs.append((str(time), Date(trend=False)))
    for name, feature in named_inputs:
        if name in inputs:
            raise ConfigError(f"The column {name} has the name of another input. Rename it.")
        inputs[name] = feature

    def output(name: str) -> OutputFeature:
        if problem.data_rules == 1:
            return Timeseries(length=problem.horizon, continues=past_name(name))
        is_even = "grid" in notes and notes["grid"]["unit"] != "rows"
        return ForecastOutput(
            length=problem.horizon,
            continues=past_name(name),
            known=futures,
            seasons=notes.get("seasons", []),
            calendar=time if kind == "date" else None,
            step_seconds=TimeGrid(**notes["grid"]).mean_step if is_even else 0.0,
            quantiles=sorted(set(problem.quantiles)),
        )

    ids = (*notes["groups"], time or "step", *filter(None, [notes.get("hour")]))
    return Features(inputs, {name: output(name) for name in targets}, id_columns=ids, notes=notes)


def _seasonal_window(notes: JsonObject) -> int:
    """Cover the longest season, and several of it where the series are long enough."""
    if not notes.get("seasons"):
        return 0
    season = max(notes["seasons"])
    return int(season * np.clip(min(MAX_SEASON, notes["length"] / 4) // season, 1, 8))


def _future_inputs(notes: JsonObject) -> dict[str, str | None]:
    """Return the name of each input of known values, with the name of its window of the past."""
    inputs: dict[str, str | None] = {}
    for name, kind in notes.get("known", {}).items():
        if kind == "number":
            inputs[future_name(name)] = past_name(name)
        for category in notes.get("categories", {}).get(name, ()):
            inputs[future_name(name, category)] = None
    return inputs
