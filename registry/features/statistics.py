"""Means and deviations that can be gathered shard by shard."""

import math
from typing import Any

import numpy as np

Moments = list[list[float]]
"""For each column: the counts, the means, and the sums of squared distances from the means."""


def moments_of(values: Any) -> Moments:
    """Of each column of a matrix, in which NaN is a blank."""
    counts = np.sum(~np.isnan(values), axis=0)
    means = np.nansum(values, axis=0) / np.maximum(counts, 1)
    squares = np.nansum((values - means) ** 2, axis=0)
    return [counts.tolist(), means.tolist(), squares.tolist()]


def merged_moments(first: Moments, second: Moments) -> Moments:
    """By Chan's formula, which stays exact for values far from zero."""
    width = max(len(first[0]), len(second[0]))
    ours, theirs = (np.pad(side, ((0, 0), (0, width - len(side[0])))) for side in (first, second))
    counts, gap = ours[0] + theirs[0], theirs[1] - ours[1]
    share = theirs[0] / np.maximum(counts, 1)
    squares = ours[2] + theirs[2] + gap**2 * ours[0] * share
    return [counts.tolist(), (ours[1] + gap * share).tolist(), squares.tolist()]


def deviations(moments: Moments) -> list[float]:
    """1 for a column that never varies, so that it can be divided by."""
    spreads = (math.sqrt(s / max(n, 1)) for n, s in zip(moments[0], moments[2], strict=True))
    pairs = zip(spreads, moments[1], strict=True)
    return [spread if spread > 1e-14 * abs(mean) else 1.0 for spread, mean in pairs]


Sketch = list[list[float]]
"""Sorted values of the column, and how many values each stands for."""

_POINTS = 1024


def sketch_of(values: Any) -> Sketch:
    return _thinned(*np.unique(values, return_counts=True))


def merged_sketch(first: Sketch, second: Sketch) -> Sketch:
    values, owners = np.unique(first[0] + second[0], return_inverse=True)
    return _thinned(values, np.bincount(owners, first[1] + second[1]))


def quantiles(sketch: Sketch, shares: list[float]) -> list[float]:
    values, reached = np.array(sketch[0]), np.cumsum(sketch[1])
    return list(map(float, values[reached.searchsorted(np.array(shares) * reached[-1])]))


def landmarks(sketch: Sketch, count: int) -> list[float]:
    """Up to `count` different values, with about equally many others between them."""
    values, weights = map(np.array, sketch)
    if len(values) <= count:
        return sketch[0]
    reached = np.cumsum(_capped(weights, count))
    inner = reached.searchsorted(np.linspace(0, reached[-1], count)[1:-1])
    return list(map(float, values[np.unique([0, *inner, len(values) - 1])]))


def _thinned(values: Any, weights: Any) -> Sketch:
    if len(values) > _POINTS:
        capped = _capped(weights, _POINTS)
        groups = ((np.cumsum(capped) - capped) * _POINTS / capped.sum()).astype(int)
        starts = np.unique([0, 1, *np.flatnonzero(np.diff(groups)) + 1, len(values) - 1])
        reached, totals = np.cumsum(weights), np.add.reduceat(weights, starts)
        middles = reached.searchsorted(reached[starts] - weights[starts] + totals / 2)
        values, weights = values[middles], totals
    return [values.tolist(), weights.tolist()]


def _capped(weights: Any, count: int) -> Any:
    """So that a value as common as 0 often is takes one of `count` places, and not most."""
    for _ in range(32):
        if weights.max() <= (cap := weights.sum() / count) * 1.01:
            break
        weights = np.minimum(weights, cap)
    return weights
