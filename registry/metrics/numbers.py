"""Metrics of numeric outputs. They cover all known values, in the data's own units."""

import math
from abc import abstractmethod
from typing import Annotated, ClassVar, Literal

import numpy as np
from annotated_types import Interval

from tpuexp import register
from tpuexp.typing import Array

from ..features.scalar.regression import ColumnRegression, Regression
from ..features.sequence.forecast import ForecastOutput
from ..features.statistics import merge_moments, ratio
from .streaming import Streaming, mean_of

_TINY = 1e-12  # It stands for 0 under a logarithm.


class RegressionMetric(Streaming):
    accepts: ClassVar[tuple[str, ...]] = ("number", "vector", "timeseries")
    direction: ClassVar[Literal["minimize", "maximize"]] = "minimize"
    output: Regression

    def values(self, targets: Array, scores: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Return the truth, the predictions and a weight for each. Unknown values weigh 0."""
        truth, predicted = self.output.numbers(targets, scores)
        is_known = ~np.isnan(truth)
        truth, predicted = np.where(is_known, [truth, predicted], 0.0)
        return truth, predicted, is_known * weights[:, None]


class _MeanError(RegressionMetric):
    @abstractmethod
    def errors(self, truth: Array, predicted: Array) -> Array: ...

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        truth, predicted, weights = self.values(targets, scores, weights)
        return mean_of(self.errors(truth, predicted), weights)


@register("mae")
class MeanAbsoluteError(_MeanError):
    """The mean absolute error."""

    def errors(self, truth: Array, predicted: Array) -> Array:
        return np.asarray(np.abs(predicted - truth))


@register("rmse")
class RootMeanSquaredError(_MeanError):
    """The root of the mean squared error."""

    def errors(self, truth: Array, predicted: Array) -> Array:
        return np.asarray(np.square(predicted - truth))

    def value(self, totals: Array) -> float | None:
        return math.sqrt(totals[0] / totals[1]) if totals[1] else None


@register("rmsle")
class RootMeanSquaredLogError(RootMeanSquaredError):
    """The root of the mean squared error of log(1 + value), which measures relative errors."""

    accepts = ("number", "vector")

    def errors(self, truth: Array, predicted: Array) -> Array:
        assert isinstance(self.output, ColumnRegression)
        lowest = -1 + _TINY if self.output.is_logged else 0
        return super().errors(*np.log1p(np.maximum([truth, predicted], lowest)))


@register("poisson_deviance")
class PoissonDeviance(_MeanError):
    """The mean Poisson deviance, which the loss poisson minimizes."""

    accepts = ("number", "vector")

    def errors(self, truth: Array, predicted: Array) -> Array:
        truth, predicted = np.maximum([truth, predicted], _TINY)
        return np.asarray(2 * (truth * np.log(truth / predicted) - truth + predicted))


@register("pinball")
class Pinball(_MeanError):
    """The mean pinball loss, which the loss quantile minimizes."""

    level: Annotated[float, Interval(gt=0, lt=1)] | None = None
    """By default each of a forecast's quantiles, or the level of the output's loss, or 0.5."""

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        output = self.output
        if self.level or not (isinstance(output, ForecastOutput) and output.quantiles):
            return super().statistics(targets, scores, weights)
        truth, _, weights = self.values(targets, scores, weights)
        errors = truth[:, None] - output.quantile_predictions(scores)
        return mean_of(_pinball(errors, np.array(output.quantiles)[:, None]).mean(axis=1), weights)

    def errors(self, truth: Array, predicted: Array) -> Array:
        level = self.level or (self.output.loss_config or {}).get("level", 0.5)
        return _pinball(truth - predicted, level)


def _pinball(errors: Array, levels: Array | float) -> Array:
    return np.asarray(np.maximum(levels * errors, (levels - 1) * errors))


@register("r2")
class R2(RegressionMetric):
    """The share of the variance that is explained. A vector's columns count by their variance."""

    direction = "maximize"

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        """The rows are the three moments of the truth, and the sum of the squared errors."""
        truth, predicted, weights = self.values(targets, scores, weights)
        # Around the training mean, a constant column has no variance from rounding.
        centred = truth - self.output.in_data_units(np.zeros(1))
        total = weights.sum(axis=0)
        mean = ratio((centred * weights).sum(axis=0), total)
        squares = (np.square(errors) * weights for errors in (centred - mean, predicted - truth))
        return np.array([total, mean, *(values.sum(axis=0) for values in squares)])

    def merge(self, totals: Array, statistics: Array) -> Array:
        moments = merge_moments(totals[:3].tolist(), statistics[:3].tolist())
        return np.array([*moments, totals[3] + statistics[3]])

    def value(self, totals: Array) -> float | None:
        count, _, variation, squared_error = totals.sum(axis=1)
        is_constant = variation <= 1e-20 * count * max(self.output.deviations) ** 2
        return None if is_constant else float(1 - squared_error / variation)
