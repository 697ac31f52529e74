"""Metrics of forecasts: errors that compare series of any size, and the quality of quantiles."""

import numpy as np

from tpuexp import register
from tpuexp.typing import Array

from ..features.sequence.forecast import ForecastOutput
from .numbers import RegressionMetric
from .streaming import mean_of


@register("wape")
class WeightedAbsolutePercentageError(RegressionMetric):
    """The sum of the absolute errors, as a share of the sum of the absolute values."""

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        truth, predicted, weights = self.values(targets, scores, weights)
        return np.array([np.sum(np.abs(v) * weights) for v in (predicted - truth, truth)])


class _ForecastMetric(RegressionMetric):
    accepts = ("forecast",)
    output: ForecastOutput


@register("mase")
class MeanAbsoluteScaledError(_ForecastMetric):
    """The mean of the absolute errors, each over its series' mean change in a season so far."""

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        """A series that has not changed yet has no such unit, and is left out."""
        truth, predicted, weights = self.values(targets, scores, weights)
        units = targets[..., 3] * self.output.deviations[0]
        scaled = np.abs(predicted - truth) / np.where(units > 0, units, 1)
        return mean_of(scaled, weights * (units > 0))


@register("coverage")
class Coverage(_ForecastMetric):
    """The share of the values from the lowest quantile to the highest, or up to the only one."""

    direction = "maximize"

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        truth, _, weights = self.values(targets, scores, weights)
        if not self.output.quantiles:
            return np.zeros(2)
        bands = self.output.quantile_predictions(scores)
        lowest = bands[:, 0] if bands.shape[1] > 1 else -np.inf
        rounding = 1e-6 * (self.output.deviations[0] + abs(self.output.means[0]))  # of float32
        return mean_of((truth >= lowest - rounding) & (truth <= bands[:, -1] + rounding), weights)
