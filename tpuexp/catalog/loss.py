"""The contracts of a loss and of a metric, which a config chooses for each output."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol

from tpuexp.catalog.entry import Entry
from tpuexp.typing import Array, Tensor

if TYPE_CHECKING:
    from tpuexp.catalog.feature import OutputFeature

Direction = Literal["maximize", "minimize"]


class Scorer(Protocol):
    """Accumulates metrics over the batches of one split."""

    def update(self, targets: Array, scores: Array) -> None:
        """Add one batch of labelled examples, as NumPy arrays with a row for each.

        To work with `problem.sample_weight`, also take `sample_weight=None`.
        """

    def result(self) -> dict[str, float]:
        """Return each metric by name, leaving out any that is undefined for these examples."""


class CombinedScorer:
    """Reports the metrics of several scorers."""

    def __init__(self, scorers: Iterable[Scorer]) -> None:
        self._scorers = list(scorers)

    def update(self, targets: Array, scores: Array, sample_weight: Array | None = None) -> None:
        for scorer in self._scorers:
            _call_with_weights(scorer.update, targets, scores, sample_weight)

    def result(self) -> dict[str, float]:
        return {name: value for scorer in self._scorers for name, value in scorer.result().items()}


class OutputEntry(Entry):
    """What a loss and a metric share. It is no dataclass, so that `output` is no config key."""

    accepts: ClassVar[tuple[str, ...] | None] = None
    """The names of the output types that it works with. None stands for all of them."""
    output: OutputFeature
    """The output feature that it is used for, with the statistics of the training split."""


@dataclass(kw_only=True)
class Loss(OutputEntry):
    """What training minimizes for one output. `problem.features.NAME.loss` chooses it."""

    kind = "loss"

    @abstractmethod
    def __call__(self, targets: Tensor, scores: Tensor, label_smoothing: Tensor) -> Tensor:
        """Return one loss for each example, computed with `keras.ops`.

        `targets` is a batch of the output's parsed values, and `scores` is what its head gives,
        before any activation. `label_smoothing` is a scalar tensor, which is 0 in evaluation.
        """


@dataclass(kw_only=True)
class Metric(OutputEntry):
    """One number that evaluation reports for an output. `problem.features.NAME.metrics` adds it."""

    kind = "metric"
    direction: ClassVar[Direction] = "maximize"
    """Whether a larger or a smaller value is better."""
    counts_decisions: ClassVar[bool] = False
    """Whether it looks only at which classes are predicted, as accuracy does."""

    @abstractmethod
    def compute(self, targets: Array, scores: Array) -> float | None:
        """Return the metric of a whole split, or None if it is undefined for these examples.

        `targets` holds the output's parsed values and `scores` its head's raw scores. Both are
        NumPy arrays with a row for each labelled example. To work with `problem.sample_weight`,
        also take `sample_weight=None`, which then gets a weight for each row.
        """

    def scorer(self) -> Scorer:
        """Return a new scorer, whose result holds this metric under its name.

        The default keeps every batch and then calls `compute`. Override it to keep running totals
        instead, if the scores of a split may not fit in memory.
        """
        return _BufferingScorer(self)


class _BufferingScorer:
    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._targets: list[Array] = []
        self._scores: list[Array] = []
        self._weights: list[Array] = []

    def update(self, targets: Array, scores: Array, sample_weight: Array | None = None) -> None:
        self._targets.append(targets)
        self._scores.append(scores)
        if sample_weight is not None:
            self._weights.append(sample_weight)

    def result(self) -> dict[str, float]:
        import numpy as np

        targets, scores = np.concatenate(self._targets), np.concatenate(self._scores)
        weights = np.concatenate(self._weights) if self._weights else None
        value = _call_with_weights(self._metric.compute, targets, scores, weights)
        if value is None or not np.isfinite(value):
            return {}
        return {self._metric.name: float(value)}


def methods_without_weights(scorer: Scorer) -> list[str]:
    """Return the names of the methods behind a scorer that take no `sample_weight`."""
    if isinstance(scorer, CombinedScorer):
        return [name for part in scorer._scorers for name in methods_without_weights(part)]
    method = scorer._metric.compute if isinstance(scorer, _BufferingScorer) else scorer.update
    return [] if "sample_weight" in inspect.signature(method).parameters else [method.__qualname__]


def _call_with_weights(
    method: Callable[..., float | None], targets: Array, scores: Array, weights: Array | None
) -> float | None:
    """A plugin's method need not have the parameter, unless the examples have weights."""
    if weights is None:
        return method(targets, scores)
    return method(targets, scores, sample_weight=weights)
