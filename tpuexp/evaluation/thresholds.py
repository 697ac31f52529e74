"""Finds the probability above which predicting the positive class scores best."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from tpuexp.catalog.feature import Features
from tpuexp.catalog.output_mixins import ThresholdMetric
from tpuexp.data.shards import Split
from tpuexp.evaluation.scoring import BatchPredictions, compute_metrics
from tpuexp.typing import Array

# An export gives probabilities in float32, which must tell a threshold from 1 and from the scores.
_LOG_ODDS_RANGE = (-30.0, 10.0)
_MIN_GAP = 1e-5


def _f1(hits: Array, mistakes: Array) -> Array:
    return np.asarray(2 * hits / (2 * hits + mistakes))


# Each takes the weights of the true and false positives, and of the true and false negatives.
_METRICS: dict[ThresholdMetric, Callable[[Array, Array, Array, Array], Array]] = {
    "f1": lambda tp, fp, tn, fn: _f1(tp, fp + fn),
    "macro_f1": lambda tp, fp, tn, fn: _f1(tp, fp + fn) + _f1(tn, fp + fn),
    "balanced_accuracy": lambda tp, fp, tn, fn: tp / (tp + fn) + tn / (tn + fp),
    "accuracy": lambda tp, fp, tn, fn: tp + tn,
}


def validation_metrics(batches: Iterable[BatchPredictions], split: Split) -> dict[str, float]:
    """Return the metrics that compare models, with any threshold to be chosen at its best."""
    if any(output._threshold_metric for output in split.features.outputs.values()):
        batches = list(batches)
        split = replace(split, features=with_best_thresholds(batches, split.features))
    return compute_metrics(batches, split)


def with_best_thresholds(batches: Sequence[BatchPredictions], features: Features) -> Features:
    outputs = dict(features.outputs)
    for name, output in outputs.items():
        if metric := output._threshold_metric:
            examples = class_examples(batches, name)
            threshold = best_threshold(metric, *examples) if examples else 0.5
            outputs[name] = output._with_threshold(threshold)
    return replace(features, outputs=outputs)


def class_examples(
    batches: Sequence[BatchPredictions], output: str
) -> tuple[Array, Array, Array] | None:
    """Return the targets, scores and weights to fit to, or None without at least two classes."""
    targets = np.concatenate([batch.targets[output] for batch in batches])
    scores = np.concatenate([batch.scores[output] for batch in batches])
    weights = np.concatenate(
        [b.has_label(output) * (1.0 if b.weights is None else b.weights) for b in batches]
    )
    # A class that training never saw is wrong whatever is fitted.
    rows = (weights > 0) & targets.any(axis=1) & np.isfinite(scores).all(axis=1)
    if np.count_nonzero(targets[rows].any(axis=0)) < 2:
        return None
    return targets[rows], scores[rows], weights[rows]


def best_threshold(metric: ThresholdMetric, targets: Array, scores: Array, weights: Array) -> float:
    """Try every gap between the examples' scores. A tie goes to the threshold nearest to 0.5.

    `targets` are one-hot, and both classes must occur.
    """
    log_odds = np.clip(scores[:, 1].astype(np.float64) - scores[:, 0], *_LOG_ODDS_RANGE)
    order = np.argsort(log_odds)
    edges = np.concatenate([[log_odds.min() - 1], log_odds[order], [log_odds.max() + 1]])
    shares = targets[order] * (weights[order] / weights.sum())[:, None]
    tn, fn = np.pad(shares.cumsum(axis=0), ((1, 0), (0, 0))).T  # what lies below each gap
    values = _METRICS[metric](fn[-1] - fn, tn[-1] - tn, tn, fn)
    values[np.diff(edges) < _MIN_GAP] = -np.inf
    best = np.flatnonzero(values >= values.max() - 1e-12)
    gap = best[np.abs(edges[best] + edges[best + 1]).argmin()]
    return _short_probability(edges[gap], edges[gap + 1])


def _short_probability(low: float, high: float) -> float:
    """Return a probability of few digits whose log-odds are well between these two."""
    first, middle, last = (
        1 / (1 + math.exp(-(low + share * (high - low)))) for share in (0.25, 0.5, 0.75)
    )
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next(probability for probability in rounded if first <= probability <= last)
