"""Metrics of classes and of sets of labels."""

from typing import ClassVar

import numpy as np

from tpuexp import Metric, OutputFeature, register
from tpuexp.typing import Array

from ..features.sequence.label_set import Set
from ..features.statistics import ratio
from .streaming import Streaming, mean_of, or_ones

_CLASSES = ("category", "binary")


def _true_classes(targets: Array) -> Array:
    """A class that training never saw has a target of zeros. All such share a last column."""
    return np.asarray(np.where(targets.any(axis=-1), targets.argmax(axis=-1), targets.shape[-1]))


def _labels(output: OutputFeature, targets: Array, scores: Array) -> tuple[Array, Array]:
    """Return a set's true and predicted labels. The last column counts the unseen labels."""
    assert isinstance(output, Set)
    predicted = np.pad(scores > output.logit_threshold, ((0, 0), (0, 1)))
    return targets.astype(np.int64), predicted.astype(np.int64)


@register("accuracy")
class Accuracy(Streaming):
    """The share of examples whose class, or whole set of labels, is right."""

    accepts = (*_CLASSES, "set")
    counts_decisions = True

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        if self.output.base_type == "set":
            true, predicted = _labels(self.output, targets, scores)
            return mean_of((true != predicted).sum(axis=1) == 0, weights)
        return mean_of(_true_classes(targets) == self.output.predicted_classes(scores), weights)


@register("top5_accuracy")
class Top5Accuracy(Streaming):
    """The share of examples whose class is among the five with the highest scores."""

    accepts = _CLASSES
    counts_decisions = True

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        position = targets.argmax(axis=-1)[:, None]
        own = np.take_along_axis(scores, position, axis=-1)
        # A tie goes to the earlier class, as it does for accuracy.
        ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[-1]) < position))
        return mean_of(targets.any(axis=-1) & (ahead.sum(axis=-1) < 5), weights)


class _PerClass(Streaming):
    """Its totals have a column for each class.

    Three rows hold the weight of its right, true and predicted examples. The fourth counts how
    often it occurs, since scikit-learn averages over a class even if its examples weigh nothing.
    """

    accepts: ClassVar[tuple[str, ...]] = (*_CLASSES, "set")
    counts_decisions = True

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        if self.output.base_type == "set":
            true, predicted = _labels(self.output, targets, scores)
            weighted = [weights @ rows for rows in (true * predicted, true, predicted)]
            return np.array([*weighted, (true + predicted).sum(axis=0)])
        true, predicted = _true_classes(targets), self.output.predicted_classes(scores)
        groups = [
            (true, weights * (true == predicted)),
            (true, weights),
            (predicted, weights),
            (np.concatenate([true, predicted]), None),
        ]
        return np.array([np.bincount(*group, scores.shape[-1] + 1) for group in groups])

    def average(self, by_class: Array, totals: Array) -> float:
        """Return the value of a binary output's positive class, or else the macro average."""
        if self.output.base_type == "binary":
            return float(by_class[1])
        return self.macro_average(by_class, occurs=totals[3] > 0)

    def macro_average(self, by_class: Array, occurs: Array) -> float:
        # The last column holds all the classes that training never saw, and each scores 0.
        count = np.count_nonzero(occurs[:-1]) + (self.output.unseen_count if occurs[-1] else 0)
        return float(np.sum(by_class[occurs]) / count) if count else 1.0


def _f1(totals: Array) -> Array:
    right, true, predicted, _ = totals
    return ratio(2 * right, true + predicted)


def _unseen_as_positives(totals: Array) -> Array:
    """Count a binary output's examples of any third class as positives that were missed."""
    counted = totals.copy()
    counted[1, 1] += totals[1, 2]
    return counted


@register("macro_f1")
class MacroF1(_PerClass):
    """The mean F1 score of the classes or labels that occur in the truth or the predictions."""

    def value(self, totals: Array) -> float:
        return self.macro_average(_f1(totals), occurs=totals[3] > 0)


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
        return self.average(ratio(totals[0], totals[2]), totals)


@register("recall")
class Recall(_PerClass):
    """The recall of a binary output's positive class, or else its mean over the classes."""

    def value(self, totals: Array) -> float:
        if self.output.base_type == "binary":
            totals = _unseen_as_positives(totals)
        return self.average(ratio(totals[0], totals[1]), totals)


@register("balanced_accuracy")
class BalancedAccuracy(_PerClass):
    """The mean recall of the classes that occur in the truth, however rare each is."""

    accepts = _CLASSES

    def value(self, totals: Array) -> float | None:
        occurs = totals[1] > 0
        return self.macro_average(ratio(totals[0], totals[1]), occurs) if occurs.any() else None


def _by_score(targets: Array, scores: Array, weights: Array | None) -> tuple[Array, Array, float]:
    """Return the weight of the negatives and the positives at each score, from the highest down.

    The third value is the weight of the examples of a third class.
    """
    weights = or_ones(weights, targets)
    _, ranks = np.unique(scores[:, 0] - scores[:, 1], return_inverse=True)
    negatives, positives = (np.bincount(ranks, weights * column) for column in targets.T)
    return negatives, positives, float(weights[~targets.any(axis=1)].sum())


@register("auc")
class Auc(Metric):
    """The area under the ROC curve."""

    accepts = ("binary",)

    def compute(
        self, targets: Array, scores: Array, sample_weight: Array | None = None
    ) -> float | None:
        negatives, positives, unseen = _by_score(targets, scores, sample_weight)
        if not negatives.any() or not positives.any():
            return None
        total = negatives.sum() + positives.sum() + unseen
        above = np.cumsum(positives) - positives / 2  # A tie counts as half.
        # An example of a third class is ranked wrongly, on the side where that costs most.
        side = min(min(negatives.sum(), positives.sum()) + unseen, total / 2)
        return float(np.sum(negatives / side * above) / (total - side))


@register("average_precision")
class AveragePrecision(Metric):
    """The area under the precision-recall curve, which says more than `auc` of a rare class."""

    accepts = ("binary",)

    def compute(
        self, targets: Array, scores: Array, sample_weight: Array | None = None
    ) -> float | None:
        negatives, positives, unseen = _by_score(targets, scores, sample_weight)
        if not positives.any():
            return None
        precisions = ratio(np.cumsum(positives), np.cumsum(positives + negatives))
        # An example of a third class is a positive that is never found.
        return float(np.sum(precisions * positives) / (positives.sum() + unseen))


@register("jaccard")
class Jaccard(Streaming):
    """The mean overlap of the true and the predicted set: their intersection over their union."""

    accepts = ("set",)
    counts_decisions = True

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        true, predicted = _labels(self.output, targets, scores)
        both, either = (true * predicted).sum(axis=1), np.maximum(true, predicted).sum(axis=1)
        return mean_of(np.where(either, ratio(both, either), 1), weights)
