"""The base class of the metrics that need constant memory, however large the split is."""

from abc import abstractmethod

import numpy as np

from tpuexp import Metric, Scorer
from tpuexp.typing import Array


class Streaming(Metric):
    """A metric that is computed from statistics which add up over batches."""

    @abstractmethod
    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array: ...

    def merge(self, totals: Array, statistics: Array) -> Array:
        return totals + statistics

    def value(self, totals: Array) -> float | None:
        """By default the totals are a numerator and a denominator."""
        return float(totals[0] / totals[1]) if totals[1] else None

    def compute(
        self, targets: Array, scores: Array, sample_weight: Array | None = None
    ) -> float | None:
        return self.value(self.statistics(targets, scores, or_ones(sample_weight, targets)))

    def scorer(self) -> Scorer:
        return _RunningTotals(self)


class _RunningTotals:
    def __init__(self, metric: Streaming) -> None:
        self._metric = metric
        self._totals: Array | None = None

    def update(self, targets: Array, scores: Array, sample_weight: Array | None = None) -> None:
        new = self._metric.statistics(targets, scores, or_ones(sample_weight, targets))
        self._totals = new if self._totals is None else self._metric.merge(self._totals, new)

    def result(self) -> dict[str, float]:
        value = None if self._totals is None else self._metric.value(self._totals)
        return {} if value is None else {self._metric.name: value}


def or_ones(weights: Array | None, targets: Array) -> Array:
    return np.ones(len(targets)) if weights is None else weights


def mean_of(values: Array, weights: Array) -> Array:
    """Return the numerator and the denominator of a weighted mean."""
    return np.array([np.sum(values * weights), np.sum(weights)])
