"""The built-in metrics. They agree with scikit-learn's, and all but `auc` need constant memory."""

import math
from abc import abstractmethod
from typing import ClassVar, Literal

import numpy as np

from tpuexp import Metric, OutputFeature, Scorer, register
from tpuexp.typing import Array

from .features.scalar.number import Regression
from .features.sequence.label_set import Set
from .features.sequence.tokens import END, FIRST, PADDING
from .features.statistics import merge_moments, moments_of

_CLASSES = ("category", "binary")


class _Streaming(Metric):
    """A metric that is computed from statistics which add up over batches."""

    @abstractmethod
    def statistics(self, targets: Array, scores: Array) -> Array: ...

    def merge(self, totals: Array, statistics: Array) -> Array:
        return totals + statistics

    def value(self, totals: Array) -> float | None:
        """By default the totals are a numerator and a denominator."""
        return float(totals[0] / totals[1]) if totals[1] else None

    def compute(self, targets: Array, scores: Array) -> float | None:
        return self.value(self.statistics(targets, scores))

    def scorer(self) -> Scorer:
        return _RunningTotals(self)


class _RunningTotals:
    def __init__(self, metric: _Streaming) -> None:
        self._metric = metric
        self._totals: Array | None = None

    def update(self, targets: Array, scores: Array) -> None:
        new = self._metric.statistics(targets, scores)
        self._totals = new if self._totals is None else self._metric.merge(self._totals, new)

    def result(self) -> dict[str, float]:
        value = None if self._totals is None else self._metric.value(self._totals)
        return {} if value is None else {self._metric.name: value}


# Classes and sets of labels


def _true_classes(targets: Array) -> Array:
    """A class that training never saw has a target of zeros. All such share a last column."""
    return np.asarray(np.where(targets.any(axis=-1), targets.argmax(axis=-1), targets.shape[-1]))


def _labels(output: OutputFeature, targets: Array, scores: Array) -> tuple[Array, Array]:
    """Return a set's true and predicted labels. The last column counts the unseen labels."""
    assert isinstance(output, Set)
    predicted = np.pad(scores > output.logit_threshold, ((0, 0), (0, 1)))
    return targets.astype(np.int64), predicted.astype(np.int64)


@register("accuracy")
class Accuracy(_Streaming):
    """The share of examples whose class, or whole set of labels, is right."""

    accepts = (*_CLASSES, "set")

    def statistics(self, targets: Array, scores: Array) -> Array:
        if self.output.base_type == "set":
            is_right = np.equal(*_labels(self.output, targets, scores)).all(axis=1)
        else:
            is_right = _true_classes(targets) == scores.argmax(axis=-1)
        return np.array([np.count_nonzero(is_right), len(targets)])


@register("top5_accuracy")
class Top5Accuracy(_Streaming):
    """The share of examples whose class is among the five with the highest scores."""

    accepts = _CLASSES

    def statistics(self, targets: Array, scores: Array) -> Array:
        position = targets.argmax(axis=-1)[:, None]
        own = np.take_along_axis(scores, position, axis=-1)
        # A tie goes to the earlier class, as it does for accuracy.
        ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[-1]) < position))
        is_right = targets.any(axis=-1) & (ahead.sum(axis=-1) < 5)
        return np.array([np.count_nonzero(is_right), len(targets)])


class _PerClass(_Streaming):
    """Its totals have three rows, with each class's right, true and predicted examples."""

    accepts: ClassVar[tuple[str, ...]] = (*_CLASSES, "set")

    def statistics(self, targets: Array, scores: Array) -> Array:
        if self.output.base_type == "set":
            true, predicted = _labels(self.output, targets, scores)
            return np.array([rows.sum(axis=0) for rows in (true * predicted, true, predicted)])
        true, predicted = _true_classes(targets), scores.argmax(axis=-1)
        groups = (true[true == predicted], true, predicted)
        return np.array([np.bincount(group, minlength=scores.shape[-1] + 1) for group in groups])

    def average(self, by_class: Array, totals: Array) -> float:
        """Return the value of a binary output's positive class, or else the macro average."""
        if self.output.base_type == "binary":
            return float(by_class[1])
        return self.macro_average(by_class, totals)

    def macro_average(self, by_class: Array, totals: Array) -> float:
        """Average over the classes that occur in the truth or in the predictions."""
        occurs = totals[1] + totals[2] > 0
        # The last column holds all the classes that training never saw, and each scores 0.
        count = np.count_nonzero(occurs[:-1]) + (self.output.unseen_count if occurs[-1] else 0)
        return float(np.sum(by_class[occurs]) / count) if count else 1.0


def _f1(totals: Array) -> Array:
    right, true, predicted = totals
    return np.asarray(2 * right / np.maximum(true + predicted, 1))


def _unseen_as_positives(totals: Array) -> Array:
    """Count a binary output's examples of any third class as positives that were missed."""
    counted = totals.copy()
    counted[1, 1] += totals[1, 2]
    return counted


@register("macro_f1")
class MacroF1(_PerClass):
    """The mean F1 score of the classes or labels that occur in the truth or the predictions."""

    def value(self, totals: Array) -> float:
        return self.macro_average(_f1(totals), totals)


@register("micro_f1")
class MicroF1(_PerClass):
    """The F1 score of all classes or labels together."""

    def value(self, totals: Array) -> float:
        return float(_f1(totals.sum(axis=1))) if totals.any() else 1.0


@register("f1")
class F1(_PerClass):
    """The F1 score of the positive class."""

    accepts = ("binary",)

    def value(self, totals: Array) -> float:
        return float(_f1(_unseen_as_positives(totals))[1])


@register("precision")
class Precision(_PerClass):
    """The precision of a binary output's positive class, or else its mean over the classes."""

    def value(self, totals: Array) -> float:
        return self.average(totals[0] / np.maximum(totals[2], 1), totals)


@register("recall")
class Recall(_PerClass):
    """The recall of a binary output's positive class, or else its mean over the classes."""

    def value(self, totals: Array) -> float:
        if self.output.base_type == "binary":
            totals = _unseen_as_positives(totals)
        return self.average(totals[0] / np.maximum(totals[1], 1), totals)


@register("auc")
class Auc(Metric):
    """The area under the ROC curve."""

    accepts = ("binary",)

    def compute(self, targets: Array, scores: Array) -> float | None:
        margins = scores[:, 1] - scores[:, 0]
        negatives, positives = np.sort(margins[targets[:, 0] > 0]), margins[targets[:, 1] > 0]
        if not len(negatives) or not len(positives):
            return None
        below = negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")
        # An example of a third class is ranked wrongly, on the side where that costs most.
        smaller, unseen = min(len(negatives), len(positives)), int(np.sum(~targets.any(axis=1)))
        side = min(smaller + unseen, len(targets) // 2)
        return float(np.sum(below)) / (2 * side * (len(targets) - side))  # A tie counts as half.


@register("jaccard")
class Jaccard(_Streaming):
    """The mean overlap of the true and the predicted set: their intersection over their union."""

    accepts = ("set",)

    def statistics(self, targets: Array, scores: Array) -> Array:
        true, predicted = _labels(self.output, targets, scores)
        both, either = (true * predicted).sum(axis=1), np.maximum(true, predicted).sum(axis=1)
        return np.array([np.where(either, both / np.maximum(either, 1), 1).sum(), len(targets)])


# Numbers


class _RegressionMetric(_Streaming):
    """It covers all known values, in the data's own units."""

    accepts = ("number", "vector", "timeseries")
    direction: ClassVar[Literal["minimize", "maximize"]] = "minimize"
    output: Regression

    def truth_and_errors(self, targets: Array, scores: Array) -> tuple[Array, Array]:
        """Where a value is unknown, the truth is NaN and the error is 0."""
        is_known, scale = targets[..., 1] > 0, np.array(self.output.deviations)
        truth = np.where(is_known, targets[..., 0] * scale, np.nan)
        return truth, np.where(is_known, scores * scale - truth, 0.0)


@register("mae")
class MeanAbsoluteError(_RegressionMetric):
    """The mean absolute error."""

    def statistics(self, targets: Array, scores: Array) -> Array:
        truth, errors = self.truth_and_errors(targets, scores)
        return np.array([np.abs(errors).sum(), np.count_nonzero(~np.isnan(truth))])


@register("rmse")
class RootMeanSquaredError(_RegressionMetric):
    """The root of the mean squared error."""

    def statistics(self, targets: Array, scores: Array) -> Array:
        truth, errors = self.truth_and_errors(targets, scores)
        return np.array([np.square(errors).sum(), np.count_nonzero(~np.isnan(truth))])

    def value(self, totals: Array) -> float | None:
        return math.sqrt(totals[0] / totals[1]) if totals[1] else None


@register("r2")
class R2(_RegressionMetric):
    """The share of the variance that is explained. A vector's columns count by their variance."""

    direction = "maximize"

    def statistics(self, targets: Array, scores: Array) -> Array:
        """The rows are the three moments of the truth, and the sum of the squared errors."""
        truth, errors = self.truth_and_errors(targets, scores)
        return np.array([*moments_of(truth), np.square(errors).sum(axis=0)])

    def merge(self, totals: Array, statistics: Array) -> Array:
        moments = merge_moments(totals[:3].tolist(), statistics[:3].tolist())
        return np.array([*moments, totals[3] + statistics[3]])

    def value(self, totals: Array) -> float | None:
        count, _, variation, squared_error = totals.sum(axis=1)
        is_constant = variation <= 1e-20 * count * max(self.output.deviations) ** 2
        return None if is_constant else float(1 - squared_error / variation)


# Generated tokens. A target that was cut, or that has an unknown token, is never right.


@register("sequence_accuracy")
class SequenceAccuracy(_Streaming):
    """The share of generated sequences that are wholly right."""

    accepts = ("sequence", "text")

    def statistics(self, targets: Array, scores: Array) -> Array:
        is_right = (targets == scores).all(axis=1) & (targets == END).any(axis=1)
        return np.array([np.count_nonzero(is_right), len(targets)])


@register("token_accuracy")
class TokenAccuracy(_Streaming):
    """The share of generated tokens that are right, in their right place."""

    accepts = ("sequence", "text")

    def statistics(self, targets: Array, scores: Array) -> Array:
        # It counts over the longer of the two sequences, so that writing too much costs as well.
        is_counted = ~np.isin(targets, (PADDING, END)) | (scores >= FIRST)
        return np.array([np.sum((targets == scores) & is_counted), np.sum(is_counted)])

    def value(self, totals: Array) -> float:
        return float(totals[0] / totals[1]) if totals[1] else 1.0
