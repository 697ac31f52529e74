"""ROC and precision-recall curves."""

import numpy as np

from tpuexp.typing import Array, JsonObject

_MAX_POINTS = 200


def class_curves(is_positive: Array, scores: Array, weights: Array) -> JsonObject | None:
    """Return both curves of one class against the rest, or None if either side has no example."""
    order = np.argsort(-scores, kind="stable")
    # Examples with the same score are on the same side of every threshold.
    last_of_ties = np.flatnonzero(np.append(np.diff(scores[order]), 1))
    true, false = (
        np.cumsum((weights * side)[order], dtype=np.float64)[last_of_ties]
        for side in (is_positive, ~is_positive)
    )
    if not (true[-1] and false[-1]):
        return None
    is_counted = true + false > 0  # the first examples may weigh nothing
    true, false = np.append(0, true[is_counted]), np.append(0, false[is_counted])
    recall, false_rate = true / true[-1], false / false[-1]
    precision = true[1:] / (true + false)[1:]
    average_precision = np.sum(np.diff(recall) * precision)
    # The points that are kept lie evenly along the ROC curve.
    kept = np.unique(np.searchsorted(recall + false_rate, np.linspace(0, 2, _MAX_POINTS)))
    return {
        "auc": float(np.sum(np.diff(false_rate) * (recall[1:] + recall[:-1]) / 2)),
        "average_precision": float(average_precision),
        "recall": recall[kept].round(4).tolist(),
        "precision": np.append(precision[0], precision)[kept].round(4).tolist(),
        "false_positive_rate": false_rate[kept].round(4).tolist(),
    }
