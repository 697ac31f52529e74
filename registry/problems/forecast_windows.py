"""Cuts series into examples. Each has an origin, with a window before it and a horizon from it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import Features, Rows
from tpuexp.typing import Array

from ..features.scalar.date import Date
from ..features.sequence.timeseries import Timeseries
from ..features.vocabulary import canonical
from ..tables.blocks import Floats, Integers
from ..tables.future_times import FutureTimes
from ..tables.series import Series
from ..tables.time_grid import TimeGrid
from .forecast_features import future_name, past_name
from .forecast_seasons import naive_errors, naive_forecasts
from .row_splits import splits_by_key

_VALUES_PER_BATCH = 1_000_000


@dataclass(frozen=True)
class Windows:
    features: Features
    grid: TimeGrid

    @property
    def horizon(self) -> int:
        output = next(iter(self.features.outputs.values()))
        assert isinstance(output, Timeseries) and output.length
        return output.length

    def examples(
        self, series: Series, bounds: list[float], *, with_test: bool = True
    ) -> Iterator[Rows]:
        """Yield the same times whatever the window's length, so that windows compare fairly."""
        steps, splits = self.grid.steps(series), splits_by_key(series.times, bounds)
        rows = series.rows_with(list(self.features.outputs))[1:]
        if not with_test:
            rows = rows[splits[rows] != "test"]
        values = sum(f.shape[0] for f in self.features.all.values() if f.shape)
        size = max(_VALUES_PER_BATCH // values, 1)
        for some in (rows[start : start + size] for start in range(0, len(rows), size)):
            ahead = steps[some, None] + np.arange(self.horizon)
            # A horizon is cut where it reaches into a later split, which would otherwise leak.
            reached = splits[np.minimum(steps.searchsorted(ahead), len(steps) - 1)]
            is_kept = reached == splits[some, None]
            columns = self._labelled(series, steps, steps[some], series.times[some], is_kept)
            last_rows = steps.searchsorted(ahead[:, -1], "right") - 1
            spans = np.column_stack([series.times[some], series.times[last_rows]])
            yield Rows(_ids(series, series.time_labels.take(some)), columns, splits[some], spans)

    def backtests(self, series: Series, origins: Integers, times: FutureTimes) -> Iterator[Rows]:
        """Yield an example for each origin that has a value before it, and one in its horizon."""
        steps = self.grid.steps(series)
        known = steps[series.rows_with(list(self.features.outputs))]
        for origin in origins:
            earlier, within = known.searchsorted([origin, origin + self.horizon])
            if 0 < earlier < within:
                time, name = self._named(series, origin, times)
                columns = self._labelled(series, steps, np.array([origin]), time, np.array(True))
                yield Rows([name], columns, np.array(["test"]), np.column_stack([time, time]))

    def _named(self, series: Series, origin: int, times: FutureTimes) -> tuple[Floats, str]:
        """Return the origin's time, and an id that names all steps of its horizon."""
        moments, labels = times.at(series, origin + np.arange(self.horizon))
        return moments[:1], Features.step_separator.join(_ids(series, pa.array(labels)).to_pylist())

    def future(self, series: Series, times: FutureTimes) -> Rows:
        """Return the example after the series' last known value."""
        steps, origin = self.grid.steps(series), self.next_origin(series)
        time, name = self._named(series, origin, times)
        return Rows([name], self._inputs(series, steps, np.array([origin]), time, np.array(True)))

    def next_origin(self, series: Series) -> int:
        """If the rows of the future begin after a gap, the horizon moves on to cover them."""
        steps, known = self.grid.steps(series), series.rows_with(list(self.features.outputs))
        last = known[-1] if len(known) else len(steps) - 1
        if last == len(steps) - 1 or not self.features.notes.get("known"):
            return int(steps[last] + 1)
        return int(np.clip(steps[-1] - self.horizon + 1, steps[last] + 1, steps[last + 1]))

    def _labelled(
        self, series: Series, steps: Integers, origins: Integers, times: Floats, is_kept: Array
    ) -> dict[str, pa.Array]:
        columns = self._inputs(series, steps, origins, times, is_kept)
        ahead = origins[:, None] + np.arange(self.horizon)
        for name in self.features.outputs:
            parts = [np.where(is_kept, series.window(name, steps, ahead), np.nan)]
            if season := self.features.notes.get("naive_seasons", {}).get(name):
                parts.append(naive_forecasts(series, name, steps, origins, season, self.horizon))
                parts.append(naive_errors(series, name, steps, origins, season))
            columns[name] = _as_lists(np.column_stack(parts))
        return columns

    def _inputs(
        self, series: Series, steps: Integers, origins: Integers, times: Floats, is_kept: Array
    ) -> dict[str, pa.Array]:
        """Return the inputs of the examples whose horizons start at the steps `origins`."""
        notes, inputs = self.features.notes, self.features.inputs
        columns = {
            past_name(n): _as_lists(_past(series, n, steps, origins, inputs[past_name(n)].shape[0]))
            for n in notes["seen"]
        }
        ahead = origins[:, None] + np.arange(self.horizon)
        rows = np.minimum(steps.searchsorted(ahead), len(steps) - 1)
        has_row = (steps[rows] == ahead) & is_kept
        for name, values in _known_values(series, self.features):
            columns[name] = _as_lists(np.where(has_row, values[rows], np.nan))
        for name, cell in zip(notes["groups"], series.group, strict=True):
            columns[name] = pa.repeat(cell, len(origins))
        for name, kind in notes.get("static", {}).items():
            cells = pa.array(series.values[name], from_pandas=True) if kind == "number" else None
            cells = cells if cells is not None else _without_blanks(series.texts[name])
            # The latest value before the origin, in case it does change.
            before = np.maximum(steps.searchsorted(origins) - 1, 0)
            columns[name] = pc.fill_null_forward(cells).take(before)
        return columns | {n: pa.array(times) for n, f in inputs.items() if isinstance(f, Date)}


def _past(series: Series, name: str, steps: Integers, origins: Integers, length: int) -> Floats:
    past = series.window(name, steps, origins[:, None] + np.arange(-length, 0))
    # After a gap longer than the window, the last value before it gives the level.
    known = np.flatnonzero(~np.isnan(series.values[name]))
    before = steps[known].searchsorted(origins) - 1
    is_empty = np.isnan(past).all(axis=1) & (before >= 0)
    past[is_empty, 0] = series.values[name][known[before[is_empty]]]
    return past


def _known_values(series: Series, features: Features) -> Iterator[tuple[str, Floats]]:
    """Yield each input of known values, with its value in every row. A category is 0 or 1."""
    for name, kind in features.notes.get("known", {}).items():
        if kind == "number":
            yield future_name(name), series.values[name]
            continue
        encoded = series.texts[name].dictionary_encode()
        cells = np.array([canonical(cell) for cell in encoded.dictionary.to_pylist()])
        for category in features.notes["categories"][name]:
            matches = (cells == category)[encoded.indices.to_numpy()]
            yield future_name(name, category), matches.astype(float)


def _without_blanks(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(cells, ""), pa.scalar(None, pa.string()), cells)


def _as_lists(matrix: Floats) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])


def _ids(series: Series, times: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*series.group, times, Features.id_separator)
