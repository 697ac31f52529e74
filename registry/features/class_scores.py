"""Classification metrics from running counts."""

from typing import Any

import numpy as np


class ClassScores:
    """Means are over the classes that occur in the truth or the predictions, as in scikit-learn.

    Classes that training never saw have targets of all zeros. They count as one more class.
    """

    def __init__(self, classes: int) -> None:
        self._actual, self._predicted, self._right = np.zeros((3, classes + 1), np.int64)
        self._in_top_five = 0

    def update(self, targets: Any, scores: Any) -> None:
        is_seen, position = targets.any(axis=-1), targets.argmax(axis=-1)
        actual, predicted = np.where(is_seen, position, -1), scores.argmax(axis=-1)
        np.add.at(self._actual, actual, 1)
        np.add.at(self._predicted, predicted, 1)
        np.add.at(self._right, actual[actual == predicted], 1)
        own = np.take_along_axis(scores, position[:, None], axis=-1)
        # A tie goes to the earlier class, as it does for accuracy.
        is_earlier = np.arange(scores.shape[-1]) < position[:, None]
        ahead = (scores > own) | ((scores == own) & is_earlier)
        self._in_top_five += int(np.sum(is_seen & (ahead.sum(axis=-1) < 5)))

    def result(self) -> dict[str, float]:
        examples = int(self._actual.sum())
        occurs = self._actual + self._predicted > 0
        means = {name: float(np.mean(of[occurs])) for name, of in self._by_class().items()}
        return {
            "accuracy": int(self._right.sum()) / examples,
            "top5_accuracy": self._in_top_five / examples,
            "macro_f1": means.pop("f1"),
            **means,
        }

    def _by_class(self) -> dict[str, Any]:
        return {
            "f1": 2 * self._right / np.maximum(self._actual + self._predicted, 1),
            "precision": self._right / np.maximum(self._predicted, 1),
            "recall": self._right / np.maximum(self._actual, 1),
        }


class BinaryScores(ClassScores):
    """`f1`, `precision` and `recall` are those of the positive class, which is the second."""

    def __init__(self) -> None:
        super().__init__(2)
        self._negatives: list[Any] = []
        self._positives: list[Any] = []

    def update(self, targets: Any, scores: Any) -> None:
        super().update(targets, scores)
        margins = scores[:, 1] - scores[:, 0]
        self._negatives.append(margins[targets[:, 0] > 0])
        self._positives.append(margins[targets[:, 1] > 0])

    def result(self) -> dict[str, float]:
        overall = super().result()
        negatives, positives = np.sort(np.hstack(self._negatives)), np.hstack(self._positives)
        auc = {}
        if len(negatives) and len(positives):
            below = negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")
            auc["auc"] = float(np.mean(below)) / (2 * len(negatives))  # a tie counts as half
        own = {name: float(of[1]) for name, of in self._by_class().items()}
        return {"accuracy": overall["accuracy"], **auc, **own, "macro_f1": overall["macro_f1"]}
