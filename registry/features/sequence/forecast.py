"""The output type `forecast`: the next steps of a series, and their quantiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import Literal, Self

import numpy as np

from tpuexp import ConfigError, Graph, Metric, register
from tpuexp.typing import Array, Tensor

from ...lazy import layers, ops, pa, tf
from .. import floats
from .timeseries import Summary, Timeseries


@register("forecast")
class ForecastOutput(Timeseries):
    """What problem=forecast predicts: a series' next steps, from its past and its known future.

    A stored value has the steps, their seasonal naive forecast, and the unit of MASE. The scores
    have the steps of the point forecast, and then those of each quantile.
    """

    metrics = {  # noqa: RUF012
        **dict.fromkeys(("mae", "mase", "wape", "rmse"), "minimize"),
        "r2": "maximize",
    }
    fitted_keys = (
        *Timeseries.fitted_keys,
        *("known", "seasons", "calendar", "step_seconds", "quantiles", "has_negatives"),
    )
    network_keys = (*Timeseries.network_keys, "allows_negatives")

    objective: Literal["squared", "absolute", "huber"] = "absolute"
    allows_negatives: bool = False
    """Whether a forecast may be negative although no training value is."""
    known: dict[str, str | None] = field(default_factory=dict)
    """The inputs with a value for each step ahead, each with the input of its past, if any."""
    seasons: list[int] = field(default_factory=list)
    calendar: str | None = None
    """The input with the date of the first step."""
    step_seconds: float = 0.0
    quantiles: list[float] = field(default_factory=list)
    has_negatives: bool = False

    @classmethod
    def _set_name(cls, name: str) -> None:
        """Losses, metrics and models that take a timeseries take this too."""
        super()._set_name(name)
        cls.base_type = Timeseries.base_type

    def __post_init__(self) -> None:
        if self.continues is None:
            raise ConfigError("Only problem=forecast makes a forecast. Use the type timeseries.")

    @property
    def horizon(self) -> int:
        return self.length or 1

    @property
    def shape(self) -> tuple[int, ...]:
        """For each step: its value, whether that is known, the naive forecast, and MASE's unit."""
        return (self.horizon, 4)

    @property
    def is_never_negative(self) -> bool:
        return not (self.has_negatives or self.allows_negatives)

    @property
    def is_median(self) -> bool:
        return self._loss_name == "mae"

    @property
    def default_metric(self) -> str:
        return {"mse": "rmse", "quantile": "pinball"}.get(self._loss_name, "mae")

    def added_metrics(self) -> list[Metric]:
        of_quantiles = [{"name": name} for name in ("pinball", "coverage") if self.quantiles]
        configured = replace(self, metric_configs=[*of_quantiles, *self.metric_configs])
        return Timeseries.added_metrics(configured)

    def describe(self) -> str:
        levels = ", ".join(f"{level:g}" for level in self.quantiles)
        return super().describe() + (f", with the quantiles {levels}" if levels else "")

    def shown(self, stored: bytes) -> str:
        return floats.format_numbers(np.frombuffer(stored, "<f8")[: self.horizon])

    def summarize(self, stored: pa.Array) -> Summary:
        """In place of the products that only an input needs, it counts the negative values."""
        rows = floats.unpack_rows(stored)[:, : self.horizon]
        moments, lengths, _ = super().summarize(floats.pack_rows(rows))
        return moments, lengths, [float(np.sum(rows < 0))]

    def fit(self, summary: Summary) -> Self:
        return replace(super().fit(summary), has_negatives=summary[2][0] > 0)

    def extend(self, earlier: Self, summary: Summary) -> Self:
        if summary[2][0] and earlier.is_never_negative:
            raise ConfigError(
                "the earlier run forecasts no negative value, and this data has some."
            )
        return super().extend(earlier, summary)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        horizon, mean, deviation = self.horizon, self.means[0], self.deviations[0]
        rows = floats.parse_rows(stored, 2 * horizon + 1)
        truth = floats.standardize(rows[:, :horizon], mean, deviation)
        naive = floats.standardize(rows[:, horizon:-1], mean, deviation)[..., :1]
        unit = floats.standardize(tf.repeat(rows[:, -1:], horizon, axis=1), 0.0, deviation)
        return tf.concat([truth, naive, unit[..., :1]], axis=-1)

    def head(self, representation: Tensor, graph: Graph) -> Tensor:
        from .forecast_head import forecast_scores

        return forecast_scores(self, representation, graph)

    def _total_loss(self, targets: Tensor, scores: Tensor, label_smoothing: Tensor) -> Tensor:
        """The chosen loss of the point forecast, plus the mean pinball loss of the quantiles."""
        loss = super()._total_loss(targets[..., :2], scores[:, : self.horizon], label_smoothing)
        if not self.quantiles:
            return loss
        levels = np.array(self.quantiles, np.float32)[:, None]
        bands = ops.reshape(scores[:, self.horizon :], (-1, len(levels), self.horizon))
        errors, known = targets[:, None, :, 0] - bands, targets[..., 1]
        pinball = ops.mean(ops.maximum(errors * levels, errors * (levels - 1)), axis=1)
        return loss + ops.sum(pinball * known, axis=1) / ops.maximum(ops.sum(known, axis=1), 1)

    def convert_scores(self, scores: Tensor, other: Self) -> Tensor:
        shift = (self.means[0] - other.means[0]) / other.deviations[0]
        return scores * (self.deviations[0] / other.deviations[0]) + shift

    def in_data_units(self, scores: Array) -> Array:
        return scores.astype(np.float64) * self.deviations[0] + self.means[0]

    def predictions(self, scores: Array) -> Array:
        return self._columns(scores)[:, 0]

    def quantile_predictions(self, scores: Array) -> Array:
        """Return them in the data's units, by example, quantile and step."""
        return self._columns(scores)[:, 1:]

    def _columns(self, scores: Array) -> Array:
        values = self.in_data_units(scores).reshape(len(scores), -1, self.horizon)
        return np.maximum(values, 0) if self.is_never_negative else values

    def _baseline_of(self, targets: Array) -> Array:
        return np.tile(targets[..., 2], 1 + len(self.quantiles))

    def baseline_scores(self) -> Array:
        return np.zeros(self.horizon * (1 + len(self.quantiles)))

    def _by_step(self, scores: Array) -> Mapping[str, Sequence[Sequence[float]]]:
        suffixes = ["", *(f"_q{level:g}" for level in self.quantiles)]
        # Small series keep their digits beside large ones, down to the noise of float32.
        columns = floats.round_to_float32(self._columns(scores), self.deviations[0] / 10)
        return dict(zip(suffixes, columns.swapaxes(0, 1).tolist(), strict=True))

    def activate(self, scores: Tensor) -> Tensor:
        values = layers.Rescaling(self.deviations[0], self.means[0], dtype="float32")(scores)
        return layers.ReLU(dtype="float32")(values) if self.is_never_negative else values

    def scores_of(self, activated: Array) -> Array:
        scores = (activated.astype(np.float64) - self.means[0]) / self.deviations[0]
        return np.asarray(scores, np.float32)

    def explain(self) -> str:
        order = " The steps of the forecast come first, and then those of each of `quantiles`."
        return super().explain() + (order if self.quantiles else "")
