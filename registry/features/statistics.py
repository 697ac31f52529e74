"""Statistics that are gathered shard by shard and merged: moments, quantiles and lengths."""

import math

import numpy as np

from tpuexp.typing import Array

Moments = list[list[float]]
"""Three rows, with each column's count, mean and sum of squared distances from the mean."""
Sketch = list[list[float]]
"""Two rows: sorted values of a column, and how many values each stands for."""
Lengths = dict[str, int]
"""How many examples have each length. The keys are text, as JSON and `merge_counts` need."""

_SKETCH_SIZE = 1024


def ratio(numerators: Array, denominators: Array) -> Array:
    """Divide counts or sums of weights. Nothing out of nothing is 0."""
    return np.asarray(numerators / np.where(denominators > 0, denominators, 1))


def moments_of(values: Array) -> Moments:
    """Return the moments of each column of a matrix, in which NaN is a missing value."""
    counts = np.sum(~np.isnan(values), axis=0)
    means = np.nansum(values, axis=0) / np.maximum(counts, 1)
    squares = np.nansum((values - means) ** 2, axis=0)
    return [counts.tolist(), means.tolist(), squares.tolist()]


def merge_moments(first: Moments, second: Moments) -> Moments:
    """Merge by Chan's formula, which stays exact for values far from zero."""
    width = max(len(first[0]), len(second[0]))
    ours, theirs = (np.pad(side, ((0, 0), (0, width - len(side[0])))) for side in (first, second))
    counts, gap = ours[0] + theirs[0], theirs[1] - ours[1]
    share = ratio(theirs[0], counts)
    squares = ours[2] + theirs[2] + gap**2 * ours[0] * share
    return [counts.tolist(), (ours[1] + gap * share).tolist(), squares.tolist()]


def standard_deviations(moments: Moments) -> list[float]:
    """A constant column gets 1, so that values can be divided by it."""
    deviations = []
    for count, mean, squares in zip(*moments, strict=True):
        deviation = math.sqrt(squares / max(count, 1))
        deviations.append(deviation if deviation > 1e-14 * abs(mean) else 1.0)
    return deviations


def portable_dot(first: Array, second: Array) -> float:
    """Return a dot product with the same bits on every CPU, as the data's digest needs.

    NumPy's depends on the BLAS kernel. This one rounds once a term, as a fused multiply-add does.
    """
    # Halves of 26 bits (Veltkamp's splitting) can be multiplied without rounding.
    high = [(scaled := values * (2**27 + 1)) - (scaled - values) for values in (first, second)]
    products = [a * b for a in (high[0], first - high[0]) for b in (high[1], second - high[1])]
    total = 0.0
    for terms in np.column_stack(products).tolist():
        total = math.fsum([total, *terms])
    return total


def sketch_of(values: Array) -> Sketch:
    return _compress(*np.unique(values, return_counts=True))


def merge_sketches(first: Sketch, second: Sketch) -> Sketch:
    values, positions = np.unique(first[0] + second[0], return_inverse=True)
    return _compress(values, np.bincount(positions, first[1] + second[1]))


def quantiles(sketch: Sketch, shares: list[float]) -> list[float]:
    values, cumulative = np.array(sketch[0]), np.cumsum(sketch[1])
    return list(map(float, values[cumulative.searchsorted(np.array(shares) * cumulative[-1])]))


def bin_edges(sketch: Sketch, count: int) -> list[float]:
    """Return up to `count` distinct values, with about equally many others between them."""
    values, weights = map(np.array, sketch)
    if len(values) <= count:
        return sketch[0]
    cumulative = np.cumsum(_cap_weights(weights, count))
    inner = cumulative.searchsorted(np.linspace(0, cumulative[-1], count)[1:-1])
    return list(map(float, values[np.unique([0, *inner, len(values) - 1])]))


def _compress(values: Array, weights: Array) -> Sketch:
    """Replace each group of neighbours by its median, but keep the smallest and largest value."""
    if len(values) > _SKETCH_SIZE:
        capped = _cap_weights(weights, _SKETCH_SIZE)
        groups = ((np.cumsum(capped) - capped) * _SKETCH_SIZE / capped.sum()).astype(int)
        starts = np.unique([0, 1, *np.flatnonzero(np.diff(groups)) + 1, len(values) - 1])
        cumulative, totals = np.cumsum(weights), np.add.reduceat(weights, starts)
        middles = cumulative.searchsorted(cumulative[starts] - weights[starts] + totals / 2)
        values, weights = values[middles], totals
    return [values.tolist(), weights.tolist()]


def _cap_weights(weights: Array, count: int) -> Array:
    """Limit the weights, so that a very common value such as 0 takes only one of `count` bins."""
    for _ in range(32):
        cap = weights.sum() / count
        if weights.max() <= cap * 1.01:
            break
        weights = np.minimum(weights, cap)
    return weights


def count_lengths(lengths: Array | list[int]) -> Lengths:
    values, counts = np.unique(lengths, return_counts=True)
    return dict(zip(map(str, values), counts.tolist(), strict=True))


def length_quantile(lengths: Lengths, share: float) -> int:
    """Return the length that this share of the examples fits in. All are padded to it."""
    ordered = sorted(map(int, lengths))
    cumulative = np.cumsum([lengths[str(length)] for length in ordered])
    return max(ordered[int(cumulative.searchsorted(share * cumulative[-1]))], 1)


def truncated_share(lengths: Lengths, limit: int) -> float:
    return sum(n for length, n in lengths.items() if int(length) > limit) / sum(lengths.values())


def truncation_note(share: float) -> str:
    return f" ({max(share, 0.001):.1%} are cut)" if share else ""
