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
