"""Assigns each example to a fold of cross-validation."""

import numpy as np

from tpuexp.core.errors import ConfigError
from tpuexp.typing import Array, Folding

ALWAYS_TRAINED = -1
"""In place of a fold, for the earliest examples in time, which no fold can validate on."""
LEFT_OUT = -2

_KEY = "problem.folds"


def assign_folds(folding: Folding, keys: Array, count: int, seed: int) -> Array:
    """Return each example's fold. `keys` has two columns, as `Rows.fold_keys` describes."""
    if len(keys) < count:
        raise ConfigError(f"{len(keys)} examples are too few for {count} folds.", key=_KEY)
    # The legacy generator is the one whose numbers NumPy promises to keep.
    shuffled = np.random.RandomState(seed).permutation(len(keys))
    if folding == "time":
        return _by_time(keys[:, 0], keys[:, 1], count)
    if folding == "group":
        return _by_group(keys[:, 0], shuffled, count)
    strata = keys[:, 0] if folding == "stratified" else np.zeros(len(keys))
    folds = np.empty(len(keys), int)
    folds[np.lexsort((shuffled, strata))] = np.arange(len(keys)) % count
    return folds


def _by_group(groups: Array, shuffled: Array, count: int) -> Array:
    """Give each group, largest first, to the smallest fold. A missing group is one of its own."""
    _, first, group_of, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True, equal_nan=False
    )
    if len(sizes) < count:
        raise ConfigError(f"{len(sizes)} groups are too few for {count} folds.", key=_KEY)
    fold_of, filled = np.empty(len(sizes), int), [0] * count
    for group in np.lexsort((shuffled[first], -sizes)).tolist():
        fold_of[group] = fold = filled.index(min(filled))
        filled[fold] += sizes[group]
    return fold_of[group_of]


def _by_time(starts: Array, ends: Array, count: int) -> Array:
    """Cut the time into periods of about equally many examples. Each but the first is a fold."""
    times, sizes = np.unique(starts[~np.isnan(starts)], return_counts=True)
    if len(times) <= count:
        raise ConfigError(f"{len(times)} different times are too few for {count} folds.", key=_KEY)
    before, firsts = np.cumsum(sizes) - sizes, [0]
    for fold in range(count):
        nearest = int(np.abs(before - sizes.sum() * (fold + 1) / (count + 1)).argmin())
        firsts.append(min(max(nearest, firsts[-1] + 1), len(times) - count + fold))
    bounds = times[firsts[1:]]
    folds = np.where(np.isnan(starts), 0, bounds.searchsorted(starts, "right")) - 1
    # Its label would tell the model about the period that it is validated on.
    reaches_next = ends >= np.append(bounds, np.inf)[folds + 1]
    folds[reaches_next] = LEFT_OUT
    if len(set(folds.tolist()) - {LEFT_OUT}) <= count:
        raise ConfigError(
            f"With {count} folds, a period is shorter than what one example predicts.", key=_KEY
        )
    return folds


def without_duplicates(folds: Array, inputs: Array, test_inputs: Array) -> Array:
    """Leave out the examples whose inputs are in an earlier fold too, or in the test split."""
    kept = np.flatnonzero(folds != LEFT_OUT)
    kept = kept[np.argsort(folds[kept], kind="stable")]
    _, first, same_as = np.unique(inputs[kept], return_index=True, return_inverse=True)
    is_repeated = folds[kept] != folds[kept][first][same_as]
    result = folds.copy()
    result[kept[is_repeated | np.isin(inputs[kept], test_inputs)]] = LEFT_OUT
    return result
