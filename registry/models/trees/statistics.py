"""Target statistics: for a value or a pair of values, how common it is and its mean label.

They let trees use a column of thousands of codes, each of which is too rare for a split. In
training, a row gets the mean of only the rows before it in a random order, so that its own label
cannot leak. This follows Prokhorenkova and others, "CatBoost: unbiased boosting with categorical
features" (2018).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from keras import ops

from tpuexp.typing import Array, Tensor

from .layers import Lookup

_FEW_VALUES = 32  # of a category, which LightGBM's own splits then serve as well
_MAX_COLUMNS = 32
_MAX_KEYS = 50_000
_IDS = 4096  # The key of a pair is below its square, and so exact in float32.
_TOLERANCE = 1e-6  # a few steps of a float32, by which a number may miss its training value
_MIN_REPEATS, _MIN_REPEATED_VALUES = 3, 20
_MIN_ROUGHNESS = 5  # standard errors


@dataclass(frozen=True)
class TargetStatistics:
    """Adds the statistics of the whole training split to rows, as further columns."""

    columns: Array
    of_values: Lookup
    """Gives each value an id, followed by its statistics."""
    pairs: Array
    """Two rows of positions among `columns`."""
    of_pairs: Lookup | None

    def __call__(self, rows: Tensor) -> Tensor:
        found = self.of_values(ops.take(rows, self.columns, axis=1))
        parts = [found[:, :, 1:]]
        if self.of_pairs:
            first, second = (ops.take(found[:, :, 0], side, axis=1) for side in self.pairs)
            parts.append(self.of_pairs(first * _IDS + second))
        flat = [ops.reshape(part, (-1, part.shape[1] * part.shape[2])) for part in parts]
        return ops.concatenate([rows, *flat], axis=1)


def code_columns(rows: Array, labels: Array, categories: int, numbers: int) -> list[int]:
    """Return the columns that are worth statistics, the most telling first.

    They are the categories with many values, and the numbers that behave like codes.
    """
    roughness = {}
    for column in range(categories + numbers):
        values, groups = np.unique(rows[:, column], return_inverse=True)
        own = max(_roughness(groups, label) for label in labels.T)
        if len(values) > _FEW_VALUES and (column < categories or own > _MIN_ROUGHNESS):
            roughness[column] = own
    return sorted(roughness, key=lambda column: -roughness[column])[:_MAX_COLUMNS]


def _roughness(groups: Array, label: Array) -> float:
    """Return by how many standard errors neighbouring values' mean labels differ beyond chance.

    It is about 0 for a quantity on which the label depends smoothly, or not at all.
    """
    counts = np.bincount(groups)
    means, is_repeated = np.bincount(groups, label) / counts, counts >= _MIN_REPEATS
    if is_repeated.sum() < _MIN_REPEATED_VALUES:
        return 0.0
    squares = np.bincount(groups, (label - means[groups]) ** 2)
    counts, means, squares = counts[is_repeated], means[is_repeated], squares[is_repeated]
    variance = squares.sum() / (counts - 1).sum() + 1e-12
    steps = np.diff(means) ** 2 / (variance * (1 / counts[1:] + 1 / counts[:-1]))
    # By chance these have a mean of 1. The limit keeps a few sharp edges from deciding.
    return float((np.minimum(steps, 16).mean() - 1) / np.sqrt(3 / len(steps)))


@dataclass(frozen=True)
class Averaging:
    """How the training labels are averaged."""

    labels: Array
    """A few columns, each centred on its mean."""
    weights: Array
    order: Array
    """The random order of the rows."""
    smoothing: float
    """The weight of the overall mean, in rows."""

    def over(self, keys: Array, is_known: Array) -> tuple[Array, Array, Array]:
        """Return the distinct keys, their statistics, and those that each row has in training.

        The commonest key comes first. A row without a known key gets zeros, as an unseen one does.
        """
        rows = self.order[is_known[self.order]]
        rows = rows[np.argsort(keys[rows], kind="stable")]
        distinct, starts, counts = np.unique(keys[rows], return_index=True, return_counts=True)
        weighted = (
            np.column_stack([np.ones(len(rows)), self.labels[rows]]) * self.weights[rows, None]
        )
        totals = np.pad(np.cumsum(weighted, axis=0), ((1, 0), (0, 0)))
        whole = np.column_stack([counts, self._means(totals[starts + counts] - totals[starts])])
        before = self._means(totals[:-1] - totals[np.repeat(starts, counts)])
        in_training = np.zeros((len(keys), whole.shape[1]), np.float32)
        in_training[rows] = np.column_stack([np.repeat(counts - 1, counts), before])
        kept = np.argsort(-counts, kind="stable")[:_MAX_KEYS]
        if len(kept) < len(distinct):
            in_training[~np.isin(keys, distinct[kept])] = 0
        return distinct[kept], whole[kept], in_training

    def _means(self, totals: Array) -> Array:
        return np.asarray(totals[:, 1:] / (totals[:, :1] + max(self.smoothing, 1e-3)))


def fit_statistics(
    rows: Array, columns: Sequence[int], averaging: Averaging, most_pairs: int
) -> tuple[TargetStatistics, Array]:
    """Return the statistics, and the training rows with the columns that they have in training."""
    of_values, of_pairs, added, ids = [], [], [], []
    for values in rows[:, columns].T:
        keys, statistics, in_training = averaging.over(values, np.ones(len(rows), bool))
        numbers = np.arange(1, len(keys) + 1)
        numbers[numbers >= _IDS] = 0  # the rarest values are in no pair
        of_values.append((keys, np.column_stack([numbers, statistics])))
        added.append(in_training)
        order = np.argsort(keys)
        nearest = order[np.searchsorted(keys, values, sorter=order).clip(max=len(keys) - 1)]
        ids.append(np.where(keys[nearest] == values, numbers[nearest], 0))
    pairs = sorted(combinations(range(len(columns)), 2), key=max)[:most_pairs]
    for first, second in pairs:
        is_known = ids[first] * ids[second] > 0
        keys, statistics, in_training = averaging.over(ids[first] * _IDS + ids[second], is_known)
        of_pairs.append((keys, statistics))
        added.append(in_training)
    fitted = TargetStatistics(
        columns=np.array(columns, np.int32),
        of_values=Lookup.of(of_values, _TOLERANCE),
        pairs=np.array(pairs, np.int32).T,
        of_pairs=Lookup.of(of_pairs, tolerance=0) if pairs else None,
    )
    return fitted, np.column_stack([rows, *added])
