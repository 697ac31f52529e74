"""Classification metrics from running counts."""

from typing import Any

import numpy as np


class ClassScores:
    """Means are over the classes that occur in the truth or the predictions, as in scikit-learn."""

    def __init__(self, classes: int) -> None:
        self._actual, self._predicted, self._right = np.zeros((3, classes), np.int64)
        self._in_top_five = 0

    def update(self, targets: Any, scores: Any) -> None:
        actual, predicted = targets.argmax(axis=-1), scores.argmax(axis=-1)
        np.add.at(self._actual, actual, 1)
        np.add.at(self._predicted, predicted, 1)
        np.add.at(self._right, actual[actual == predicted], 1)
        own = np.take_along_axis(scores, actual[:, None], axis=-1)
        # A tie goes to the earlier class, as it does for accuracy.
        is_earlier = np.arange(scores.shape[-1]) < actual[:, None]
        ahead = (scores > own) | ((scores == own) & is_earlier)
        self._in_top_five += int(np.sum(ahead.sum(axis=-1) < 5))

    def result(self) -> dict[str, float]:
        examples = int(self._actual.sum())
        occurs = self._actual + self._predicted > 0

        def macro(numerators: Any, denominators: Any) -> float:
            return float(np.mean(numerators[occurs] / np.maximum(denominators[occurs], 1)))

        return {
            "accuracy": int(self._right.sum()) / examples,
            "top5_accuracy": self._in_top_five / examples,
            "macro_f1": macro(2 * self._right, self._actual + self._predicted),
            "precision": macro(self._right, self._predicted),
            "recall": macro(self._right, self._actual),
        }
