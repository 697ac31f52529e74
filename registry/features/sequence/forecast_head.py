"""The network that turns a series' past and its known future into a forecast.

It works on each window's own scale: less its mean, and over its deviation. A series that is never
negative is first put on a log scale, where a promotion or a weekend has one effect at any level.
Only the result returns to the data's units, so that each loss keeps its meaning.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tpuexp import Graph
from tpuexp.typing import Array, Tensor

from ...lazy import layers, ops
from ..scalar.date import Date
from ..scalar.number import soft_clip
from ..scalar.vector import VectorInput
from .timeseries import TimeseriesInput

if TYPE_CHECKING:
    from .forecast import ForecastOutput

_LATEST_STEPS = 3
_MAX_LAGS = 7  # of each season
_MIN_CYCLES = 3
_MIN_STEPS = 4.5  # in a cycle. A month has fewer weeks, and a week has more workdays.
_MAX_LOG = 60.0  # Its exponential fits a float32.
_LEAST_SCALE = 1e-4


class Window:
    """A target's past on its own scale, with the latest step first."""

    def __init__(self, output: ForecastOutput, graph: Graph) -> None:
        past = graph.features.inputs[str(output.continues)]
        assert isinstance(past, TimeseriesInput)
        self._output, self._past = output, past
        value = graph.inputs[str(output.continues)]
        numbers, self.known = value[:, :, 0], value[:, :, 1]
        if output.is_never_negative:
            numbers = ops.log(1 + ops.relu(numbers * past.deviation + past.mean))
        count = ops.maximum(ops.sum(self.known, axis=1, keepdims=True), 1)
        self.level = ops.sum(numbers * self.known, axis=1, keepdims=True) / count
        if output.is_never_negative:  # with no value at all, the training mean is the level
            is_empty = 1 - ops.max(self.known, axis=1, keepdims=True)
            self.level = self.level + is_empty * float(np.log1p(max(past.mean, 0)))
        distances = (numbers - self.level) * self.known
        variance = ops.sum(ops.square(distances), axis=1, keepdims=True) / count
        self.scale = ops.sqrt(variance + (_LEAST_SCALE * self.usual_scale) ** 2)
        self.values = distances / self.scale

    @property
    def usual_scale(self) -> float:
        """About the deviation of a window, before it is divided by its own."""
        past = self._past
        if not self._output.is_never_negative:
            return past.swing
        return min(past.swing * past.deviation / (1 + max(past.mean, 0)), 1.0)

    def same_phase_means(self, season: int, steps: Array) -> Tensor:
        """For each step, counted from the origin, the window's mean at that point of the season."""
        ages = np.arange(1, self.values.shape[1] + 1)[:, None] + steps
        is_same = (ages % season == 0).astype(np.float32)
        return ops.matmul(self.values, is_same) / ops.maximum(ops.matmul(self.known, is_same), 1)

    def plain_forecast(self, seasons: list[int]) -> Tensor:
        """The network starts from the season's means, and the last distance from them, fading."""
        steps = np.arange(-1, self._output.horizon)
        # A single season would pass on all of its noise.
        season = max((n for n in seasons if 2 * n <= self.values.shape[1]), default=1)
        means = self.same_phase_means(season, steps)
        distance = (self.values[:, :1] - means[:, :1]) * self.known[:, :1]
        fading = min(self._past.persistence, 1.0) ** (steps[1:] + 1)
        return means[:, 1:] + distance * fading.astype(np.float32)

    def to_scores(self, unscaled: Tensor) -> Tensor:
        past, mean, deviation = self._past, self._output.means[0], self._output.deviations[0]
        if self._output.is_never_negative:
            return (ops.exp(ops.minimum(unscaled, _MAX_LOG)) - 1 - mean) / deviation
        return unscaled * (past.deviation / deviation) + (past.mean - mean) / deviation

    def from_scores(self, scores: Array) -> Array:
        """Invert `to_scores`."""
        values = scores * self._output.deviations[0] + self._output.means[0]
        if self._output.is_never_negative:
            return np.asarray(np.log1p(np.maximum(values, 0)), np.float32)
        return np.asarray((values - self._past.mean) / self._past.deviation, np.float32)


def forecast_scores(output: ForecastOutput, representation: Tensor, graph: Graph) -> Tensor:
    window = Window(output, graph)
    horizon, length = output.horizon, window.values.shape[1]
    seasons = [season for season in output.seasons if season <= length]
    # Each step gets a change on its own scale, one on the usual scale, a median and the gaps.
    width = 3 + len(output.quantiles)
    if graph.memory:
        hidden = _decoded_steps(output, window, seasons, representation, graph)
        changes = _zero_dense(width)(hidden)
    else:
        changes = layers.Reshape((horizon, width), dtype="float32")(
            _zero_dense(horizon * width)(representation)
        )
    # The window reaches the head directly, so that it can always learn a linear forecast. Adam
    # moves each weight equally far, so a long window is scaled down, or it would only add noise.
    linear = _zero_dense(horizon)(window.values * length**-0.5)
    point = window.level + window.scale * (
        window.plain_forecast(seasons) + linear + changes[..., 0]
    )
    unit = window.scale
    if output.is_never_negative and output.known:  # a promotion lifts even a series that was flat
        point = point + window.usual_scale * changes[..., 1]
        unit = unit + 0.1 * window.usual_scale
    columns = [point, *_quantiles(output, point, unit, changes)]
    return window.to_scores(ops.concatenate(columns, axis=1) if output.quantiles else point)


def _quantiles(
    output: ForecastOutput, point: Tensor, unit: Tensor, changes: Tensor
) -> list[Tensor]:
    """Each lies a gap beyond its neighbour towards the median, so that no two can cross."""
    median = point if output.is_median else point + unit * changes[..., 2]
    by_level = {0.5: median}
    places = {level: place for place, level in enumerate(output.quantiles, 3)}
    lower = [level for level in reversed(output.quantiles) if level < 0.5]
    for sign, levels in ((-1, lower), (1, [level for level in output.quantiles if level > 0.5])):
        inner = median
        for level in levels:
            inner = by_level[level] = inner + sign * unit * ops.softplus(
                changes[..., places[level]]
            )
    return [by_level[level] for level in output.quantiles]


def _decoded_steps(
    output: ForecastOutput, window: Window, seasons: list[int], context: Tensor, graph: Graph
) -> Tensor:
    """Pass each step through the same dense layers, so that what one step teaches serves all."""
    assert graph.memory
    width, depth = graph.memory.decoder["width"], graph.memory.decoder["depth"]
    horizon = output.horizon
    distance = np.log1p(np.arange(horizon, dtype=np.float32)) - np.float32(np.log1p(horizon) / 2)
    columns = [
        ops.ones_like(window.level) * distance,
        *seasonal_columns(window, seasons, horizon),
        *known_columns(output, graph),
    ]
    steps = ops.concatenate([ops.stack(columns, axis=-1), *calendar_waves(output, graph)], axis=-1)
    recent = [window.values[:, :_LATEST_STEPS], window.known[:, :1]]
    recent.append(soft_clip(ops.log(window.scale / window.usual_scale)))
    for span in sorted({min(8, window.values.shape[1]), *seasons}):
        known = ops.maximum(ops.sum(window.known[:, :span], axis=1, keepdims=True), 1)
        recent.append(ops.sum(window.values[:, :span], axis=1, keepdims=True) / known)
    shared = layers.Dense(width, use_bias=False)(layers.Concatenate()([*recent, context]))
    hidden = layers.ReLU()(layers.Dense(width)(steps) + ops.expand_dims(shared, 1))
    for _ in range(depth - 1):
        hidden = hidden + layers.Dense(width, "relu")(graph.dropout(hidden))
    return hidden


def seasonal_columns(
    window: Window, seasons: list[int], horizon: int, factor: Tensor = 1.0
) -> Iterator[Tensor]:
    length = window.values.shape[1]
    for season in seasons:
        yield window.same_phase_means(season, np.arange(horizon)) * factor
        latest = season - 1 - np.arange(horizon) % season
        for lag in range(min(length // season, _MAX_LAGS)):
            yield _at(window.values, latest + lag * season) * factor
        yield _at(window.known, latest)


def _at(values: Tensor, positions: Array) -> Tensor:
    """A product with a matrix of zeros and ones, which a TPU does faster than a look-up."""
    is_wanted = np.arange(values.shape[1])[:, None] == positions
    return ops.matmul(values, is_wanted.astype(np.float32))


def known_columns(output: ForecastOutput, graph: Graph) -> Iterator[Tensor]:
    """Yield each known value, its distance from its window's mean, and that of the step before."""
    for name, past_name in output.known.items():
        future, values = graph.features.inputs[name], graph.inputs[name]
        yield soft_clip(values)
        if past_name is None:
            continue
        past = graph.features.inputs[past_name]
        assert isinstance(future, VectorInput) and isinstance(past, TimeseriesInput)
        scale = np.array(future.deviations, np.float32) / np.float32(past.deviation)
        offset = ((np.array(future.means) - past.mean) / past.deviation).astype(np.float32)
        level, residuals = past.level_and_residuals(graph.inputs[past_name])
        distances = (values * scale + offset - level) / past.swing
        yield soft_clip(distances)
        yield soft_clip(ops.concatenate([residuals[:, :1], distances], axis=1)[:, :-1])


def calendar_waves(output: ForecastOutput, graph: Graph) -> Iterator[Tensor]:
    """Turn the waves of the first step's date on to each later step."""
    if output.calendar is None:
        return
    date = graph.features.inputs[output.calendar]
    assert isinstance(date, Date)
    # The waves of a cycle that is seen rarely, or at few points, would serve to memorize dates.
    periods, step = date.periods(), output.step_seconds
    is_used = (_MIN_CYCLES * periods <= date.last - date.first) & (periods > _MIN_STEPS * step)
    if not is_used.any():
        return
    turns = date.turns(step * np.arange(output.horizon))[:, :, is_used]
    waves = ops.matmul(graph.inputs[output.calendar][:, 1:], np.concatenate(turns, axis=1))
    yield ops.reshape(waves, (-1, output.horizon, turns.shape[-1]))


def _zero_dense(units: int) -> layers.Dense:
    return layers.Dense(units, kernel_initializer="zeros", dtype="float32")
