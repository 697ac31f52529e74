"""Lays a forecast out for trees, with a row for each step, so that one booster serves all steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import cast

import numpy as np

from tpuexp import Features, Graph
from tpuexp.typing import Array, JsonObject, Tensor

from ...features.sequence.forecast import ForecastOutput
from ...features.sequence.forecast_head import (
    Window,
    calendar_waves,
    known_columns,
    seasonal_columns,
)
from ...features.sequence.timeseries import TimeseriesInput
from ...lazy import ops
from ...problems.row_splits import hash_indices
from .columns import columns_of
from .labels import Labelling

_MOST_ROWS = 250_000  # Windows overlap, so a sample of the steps loses little.
_EXAMPLES_AT_ONCE = 4096
_LATEST_STEPS = 4
_SPANS = (4, 8, 16)
_GRID = 1024.0  # Values are rounded, or trees would split on the noise in their last digits.


class StepLabelling(Labelling):
    """Trees predict no level that training lacked, so they learn the distance from the window's."""

    has_example_per_row = False

    def __init__(self, name: str, features: Features) -> None:
        super().__init__(name, features)
        assert isinstance(self._output, ForecastOutput)
        self._forecast = self._output
        self._has_logs = self._output.is_never_negative and self._loss["name"] in (
            "mae",
            "quantile",
        )
        # A quantile of the logarithms is the logarithm of the quantile. A mean is not.
        self._on_scale = replace(self._output, allows_negatives=not self._has_logs)
        self._kept_share = 0.0

    def objective(self, column: int) -> JsonObject:
        if column == 0:
            return super().objective(column)
        return {"objective": "quantile", "alpha": self._forecast.quantiles[column - 1]}

    def rows(self, inputs: Mapping[str, Tensor]) -> Tensor:
        graph, horizon = self._graph(inputs), self._forecast.horizon
        window = Window(self._on_scale, graph)
        to_unit = window.scale / self._unit(window)
        seasons = [season for season in self._forecast.seasons if season <= window.values.shape[1]]
        for_each_step = ops.ones_like(window.level) * np.ones(horizon, np.float32)
        by_step = [
            for_each_step * np.arange(horizon, dtype=np.float32),
            *seasonal_columns(window, seasons, horizon, to_unit),
            *known_columns(self._forecast, graph),
        ]
        shared = ops.concatenate(list(self._of_whole_example(window, to_unit, inputs)), axis=1)
        parts = [
            ops.expand_dims(shared, 1) * ops.expand_dims(for_each_step, -1),
            _rounded(ops.stack(by_step, axis=-1)),
            *map(_rounded, calendar_waves(self._forecast, graph)),
        ]
        steps = ops.concatenate(parts, axis=-1)
        return ops.reshape(steps, (-1, steps.shape[-1]))

    def examples(
        self, inputs: Mapping[str, Array], targets: Array, weights: Array
    ) -> tuple[Array, Array, Array]:
        """The training split comes first, and decides which share of the steps is kept."""
        steps = len(targets) * self._forecast.horizon
        self._kept_share = self._kept_share or _MOST_ROWS / steps
        # They count from the end, since the training examples may end with those of validation.
        is_kept = hash_indices(np.arange(steps)[::-1]).reshape(len(targets), -1) < self._kept_share
        is_kept &= targets[..., 1] > 0
        parts = []
        for start in range(0, len(targets), _EXAMPLES_AT_ONCE):
            span = slice(start, start + _EXAMPLES_AT_ONCE)
            own = {name: ops.convert_to_tensor(values[span]) for name, values in inputs.items()}
            window, kept = Window(self._on_scale, self._graph(own)), is_kept[span]
            unit = np.asarray(self._unit(window))
            labels = np.asarray(window.from_scores(targets[span, :, 0]) - window.level) / unit
            # An error counts by its size in the data's units, as it does in the metrics.
            size = unit * np.exp(np.asarray(window.level)) if self._has_logs else unit
            counts = weights[span, None] * size ** (2 if self._loss["name"] == "mse" else 1)
            rows = np.asarray(self.rows(own))[kept.ravel()]
            parts.append((rows, labels[kept], np.broadcast_to(counts, kept.shape)[kept]))
        rows, labels, counts = map(np.concatenate, zip(*parts, strict=True))
        columns = np.tile(labels[:, None], 1 + len(self._forecast.quantiles))
        return rows, columns, counts / (counts.mean() if counts.any() else 1)

    def scores(self, boosted: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        window = Window(self._on_scale, self._graph(inputs))
        by_step = ops.reshape(boosted, (-1, self._forecast.horizon, boosted.shape[-1]))
        point, *quantiles = (by_step[:, :, column] for column in range(boosted.shape[-1]))
        # Each quantile has its own booster, so they must be kept from crossing.
        for place, level in enumerate(self._forecast.quantiles):
            if self._forecast.is_median:
                bound = ops.minimum if level < 0.5 else ops.maximum
                quantiles[place] = point if level == 0.5 else bound(quantiles[place], point)
            if place:
                quantiles[place] = ops.maximum(quantiles[place], quantiles[place - 1])
        changes = ops.concatenate([point, *quantiles], axis=1) if quantiles else point
        return window.to_scores(window.level + self._unit(window) * changes)

    def _graph(self, inputs: Mapping[str, Tensor]) -> Graph:
        """The head's functions read no more of a graph than this."""
        return cast(Graph, SimpleNamespace(features=self._features, inputs=inputs))

    def _unit(self, window: Window) -> Tensor:
        """A flat window still needs a unit, for a promotion that lifts it."""
        return window.scale + 0.1 * window.usual_scale

    def _of_whole_example(
        self, window: Window, to_unit: Tensor, inputs: Mapping[str, Tensor]
    ) -> Iterator[Tensor]:
        """Yield the series' names first, where LightGBM is told to find categories."""
        forecast, features = self._forecast, self._features
        read = {forecast.continues, forecast.calendar, *forecast.known}
        others = {name: f for name, f in features.inputs.items() if name not in read}
        windows = {name: f for name, f in others.items() if isinstance(f, TimeseriesInput)}
        if static := {name: f for name, f in others.items() if name not in windows}:
            yield columns_of(replace(features, inputs=static), inputs)
        values = window.values * to_unit
        numbers = [window.level, window.scale, values[:, :_LATEST_STEPS], window.known[:, :1]]
        for span in sorted({*_SPANS, *forecast.seasons}):
            known = ops.maximum(ops.sum(window.known[:, :span], axis=1, keepdims=True), 1)
            numbers.append(ops.sum(values[:, :span], axis=1, keepdims=True) / known)
        for name, past in windows.items():
            level, residuals = past.level_and_residuals(inputs[name])
            numbers += [level, residuals[:, :1]]
        yield _rounded(ops.concatenate(numbers, axis=1))


def _rounded(values: Tensor) -> Tensor:
    return ops.round(values * _GRID)
