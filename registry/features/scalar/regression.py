"""The base classes of the outputs that are made of numbers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

import numpy as np

from tpuexp import ConfigError, Graph, OutputFeature, UserError
from tpuexp.typing import Array, JsonObject, Tensor

from ...lazy import layers, ops, pa, tf
from .. import statistics as stats
from ..floats import parse_rows, standardize, unpack_rows
from ..statistics import Moments
from .category import without_default

MIN_RATE = 1e-5  # A smaller one would be lost in the rounding of a standardized float32.
_MAX_LOG_RATE = 20.0
_MAX_LOG = 350.0  # Its exponential has a finite square.
_LOG_DOMAIN = "transform=log1p needs values above -1"


@dataclass(kw_only=True)
class Regression(OutputFeature):
    """The network predicts standardized values. Everything that a user sees is in data units."""

    stored_as = "string"
    metrics = {"rmse": "minimize", "mae": "minimize", "r2": "maximize"}  # noqa: RUF012
    fitted_keys: ClassVar[tuple[str, ...]] = ("means", "deviations")
    network_keys: ClassVar[tuple[str, ...]] = ("objective",)

    objective: Literal["squared", "absolute", "huber"] = "squared"
    """The error that training lowers, unless `loss` is set."""
    means: list[float] = field(default_factory=lambda: [0.0])
    deviations: list[float] = field(default_factory=lambda: [1.0])

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.means), 2)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return standardize(parse_rows(stored, len(self.means)), self.means, self.deviations)

    def head(self, representation: Tensor, graph: Graph) -> Tensor:
        return layers.Dense(len(self.means), dtype="float32")(representation)

    @property
    def default_loss(self) -> str:
        return {"squared": "mse", "absolute": "mae", "huber": "huber"}[self.objective]

    @property
    def _loss_name(self) -> str:
        return str(self.loss_config["name"]) if self.loss_config else self.default_loss

    @property
    def default_metric(self) -> str:
        return "pinball" if self._loss_name == "quantile" else super().default_metric

    def convert_scores(self, scores: Tensor, other: Self) -> Tensor:
        scales = np.divide(self.deviations, other.deviations).astype(np.float32)
        shifts = (np.subtract(self.means, other.means) / other.deviations).astype(np.float32)
        return ops.add(ops.multiply(scores, scales), shifts)

    def numbers(self, targets: Array, scores: Array) -> tuple[Array, Array]:
        truth = np.where(targets[..., 1] > 0, self.in_data_units(targets[..., 0]), np.nan)
        return truth, self.predictions(scores)

    def baseline_scores(self) -> Array:
        return np.zeros(len(self.means))

    def in_data_units(self, scores: Array) -> Array:
        return scores.astype(np.float64) * self.deviations + self.means

    def predictions(self, scores: Array) -> Array:
        """Return scores in the data's units, within the range that the output can have."""
        return self.in_data_units(scores)

    def activate(self, scores: Tensor) -> Tensor:
        return layers.Rescaling(self.deviations, self.means, dtype="float32")(scores)

    def scores_of(self, activated: Array) -> Array:
        return ((activated.astype(np.float64) - self.means) / self.deviations).astype(np.float32)

    def explain(self) -> str:
        return "Values are in the data's own units. Scores are (value - `means`) / `deviations`."


@dataclass(kw_only=True)
class ColumnRegression(Regression):
    """Numbers that may be learned on a log scale, or as counts with the loss `poisson`.

    Scores are standardized values under any loss, so that those of all models can be averaged.
    """

    fitted_keys: ClassVar[tuple[str, ...]] = (*Regression.fitted_keys, "has_negatives")

    transform: Literal["none", "log1p"] = "none"
    """The scale that the target is learned on. Predictions are in the data's units."""
    has_negatives: bool = False
    """Under `log1p`, whether a training value is below 0. If none is, neither is a prediction."""

    def __post_init__(self) -> None:
        if self.is_logged and self.is_poisson:
            raise ConfigError(
                "The loss poisson does not go with transform=log1p.",
                "It works on a log scale by itself, so leave the transform out.",
            )

    def to_config(self) -> JsonObject:
        config = without_default(super().to_config(), "transform", "none")
        return without_default(config, "has_negatives", False)

    @property
    def is_logged(self) -> bool:
        return self.transform == "log1p"

    @property
    def is_poisson(self) -> bool:
        return self._loss_name == "poisson"

    @property
    def _is_never_negative(self) -> bool:
        return self.is_poisson or (self.is_logged and not self.has_negatives)

    @property
    def default_metric(self) -> str:
        if self.is_poisson:
            return "poisson_deviance"
        if self.is_logged and self._loss_name != "quantile":
            return "rmsle"
        return super().default_metric

    def _domain(self) -> str:
        metrics = {config["name"] for config in self.metric_configs}
        if self.is_poisson:
            return "the loss poisson needs values of 0 or more"
        if "poisson_deviance" in metrics:
            return "the metric poisson_deviance needs values of 0 or more"
        if self.is_logged:
            return _LOG_DOMAIN
        return "the metric rmsle needs values of 0 or more" if "rmsle" in metrics else ""

    def _first_outside_domain(self, stored: pa.Array) -> tuple[int, float] | None:
        rows = unpack_rows(stored)
        places = np.argwhere(rows <= -1 if self._domain() == _LOG_DOMAIN else rows < 0)
        return (int(places[0][0]), float(rows[*places[0]])) if len(places) else None

    def summarize(self, stored: pa.Array) -> Moments:
        """Under `log1p`, a fourth row counts the negative values."""
        rows = unpack_rows(stored)
        if not self.is_logged:
            return stats.moments_of(rows)
        return [*stats.moments_of(np.log1p(rows)), [int(np.sum(rows < 0))]]

    def merge(self, summary: Moments, other: Moments) -> Moments:
        negatives = np.add(summary[3:], other[3:]).tolist()
        return [*stats.merge_moments(summary[:3], other[:3]), *negatives]

    def fit(self, summary: Moments) -> Self:
        deviations, has_negatives = stats.standard_deviations(summary[:3]), np.any(summary[3:])
        return replace(
            self, means=summary[1], deviations=deviations, has_negatives=bool(has_negatives)
        )

    def extend(self, earlier: Self, summary: Moments) -> Self:
        if earlier.transform != self.transform:
            raise UserError(f"the earlier run learned it with transform={earlier.transform}.")
        has_negatives = earlier.has_negatives or bool(np.any(summary[3:]))
        return replace(super().extend(earlier, summary), has_negatives=has_negatives)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        rows = parse_rows(stored, len(self.means))
        rows = tf.math.log1p(rows) if self.is_logged else rows
        return standardize(rows, self.means, self.deviations)

    @property
    def rate_units(self) -> Array:
        """The unit of each column's Poisson rate: its mean, unless all its values are 0."""
        return np.where(np.greater(self.means, 0), self.means, self.deviations)

    def rates(self, scores: Tensor) -> Tensor:
        """Convert scores to rates, in `rate_units`."""
        scale, offset = (np.float32(v / self.rate_units) for v in (self.deviations, self.means))
        return scores * scale + offset

    def scores_of_log_rates(self, log_rates: Tensor) -> Tensor:
        """Add the layers from the logarithms of rates, in `rate_units`, to scores."""
        rates = ops.exp(ops.minimum(log_rates, _MAX_LOG_RATE))
        offset = (MIN_RATE * self.rate_units - self.means) / self.deviations
        scale = self.rate_units / self.deviations
        return layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")(rates)

    def head(self, representation: Tensor, graph: Graph) -> Tensor:
        linear = super().head(representation, graph)
        if not self.is_poisson:
            return linear
        # Counts that hardly vary around their mean would otherwise start far off.
        steps = np.minimum(self.deviations / self.rate_units, 1).tolist()
        return self.scores_of_log_rates(layers.Rescaling(steps, dtype="float32")(linear))

    def in_data_units(self, scores: Array) -> Array:
        values = super().in_data_units(scores)
        return np.expm1(np.minimum(values, _MAX_LOG)) if self.is_logged else values

    def convert_scores(self, scores: Tensor, other: Self) -> Tensor:
        if self.transform == other.transform:
            return super().convert_scores(scores, other)
        values = scores * _float32(self.deviations) + _float32(self.means)
        if self.is_logged:
            values = ops.exp(values) - 1
        else:
            values = ops.log(1 + ops.maximum(values, -0.999 if other.has_negatives else 0.0))
        return (values - _float32(other.means)) / _float32(other.deviations)

    def predictions(self, scores: Array) -> Array:
        values = self.in_data_units(scores)
        return np.maximum(values, 0) if self._is_never_negative else values

    def activate(self, scores: Tensor) -> Tensor:
        values = super().activate(scores)
        if self._is_never_negative:
            values = layers.ReLU(dtype="float32")(values)
        return ops.exp(values) - 1 if self.is_logged else values  # ONNX and LiteRT lack expm1

    def scores_of(self, activated: Array) -> Array:
        if self.is_logged:
            activated = np.log1p(np.maximum(activated.astype(np.float64), -1 + 1e-12))
        return super().scores_of(activated)

    def explain(self) -> str:
        if not (self.is_logged or self.is_poisson):
            return super().explain()
        value = "scores * `deviations` + `means`"
        value = f"exp({value}) - 1" if self.is_logged else value
        value = f"max({value}, 0)" if self._is_never_negative else value
        return f"Values are in the data's own units. From scores, they are {value}."


def _float32(values: list[float]) -> Array:
    return np.array(values, np.float32)
