"""Turns LightGBM's trees into the flat arrays of nodes that the layer `Trees` walks."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tpuexp.typing import Array

LARGEST = 1e30
"""Numbers are clipped to this size, so that `MISSING` lies beyond every threshold."""
MISSING = 1e37

_SMALL_GROUP, _LARGE_GROUP = 128, 512  # trees
_MARGIN = 4e-6  # about 30 steps of a float32
_ALMOST_ZERO = 1e-30
# The bits of a split's `decision_type`.
_IS_CATEGORICAL, _IS_MISSING_LEFT, _HAD_MISSING = 1, 2, 8


@dataclass(frozen=True)
class Nodes:
    """The splits and leaves of many trees. A split's two children stand side by side."""

    columns: Array
    """What a node reads. The columns count from 1, three times over: with missing values going
    right, with them going left, and as categories. A leaf has 0."""
    values: Array
    """A split's threshold or its row in `sets`, or a leaf's score."""
    jumps: Array
    """How far ahead a split's left child is, and 0 for a leaf."""
    sets: Array
    """A row of bytes for each set of categories, with a bit that is 1 for those that go left."""
    roots: Array
    """The first node of each tree, with the shape (groups, scores, trees)."""
    depths: Array
    """The depth of the deepest tree in each group."""


@dataclass(frozen=True)
class FittedTrees:
    """What one booster has learned."""

    text: str
    """The booster's `model_to_string()`."""
    scores: int = 1
    """How many scores it gives. Its trees take turns among them."""

    @property
    def rounds(self) -> int:
        return self.text.count("\nTree=") // self.scores


def nodes_of(boosters: Sequence[FittedTrees], training: Array) -> Nodes:
    """Return the nodes of boosters that were fitted to this matrix, with NaN for missing values."""
    text = "".join(booster.text for booster in boosters)
    leaves = _field(text, "num_leaves", int)
    splits, sizes = leaves - 1, 2 * leaves - 1
    roots, first_split = _starts(sizes), _starts(splits)
    tree_of_split = np.repeat(np.arange(len(leaves)), splits)
    lefts = 2 * np.arange(len(tree_of_split)) + tree_of_split + 1

    # LightGBM numbers each tree's splits from 0, and its leaves from -1 downwards.
    numbers = np.zeros(sizes.sum(), int)
    numbers[roots[splits == 0]] = -1
    numbers[lefts], numbers[lefts + 1] = (
        _field(text, f"{s}_child", int) for s in ("left", "right")
    )
    tree, is_split = np.repeat(np.arange(len(leaves)), sizes), numbers >= 0
    split = (first_split[tree] + numbers)[is_split]
    leaf = (_starts(leaves)[tree] + ~numbers)[~is_split]

    split_columns, thresholds, sets = _splits(text, tree_of_split, training)
    columns, jumps = np.zeros((2, len(numbers)), int)
    values = np.zeros(len(numbers), np.float32)
    columns[is_split], values[is_split] = 1 + split_columns[split], thresholds[split]
    values[~is_split] = _field(text, "leaf_value", float)[leaf]
    jumps[is_split] = lefts[split] - np.flatnonzero(is_split)

    # The last node is a tree of one leaf that scores 0, with which the groups are filled up.
    columns, values, jumps = (np.pad(array, (0, 1)) for array in (columns, values, jumps))
    roots = np.append(roots, len(numbers))
    depths = _depths(roots, jumps)
    groups = _groups(_trees_by_score(boosters), depths)
    return Nodes(columns, values, jumps, sets, roots[groups], depths[groups].max(axis=(1, 2)))


def _field(text: str, name: str, dtype: type) -> Array:
    """Return the numbers that all trees list under this name, one tree after another."""
    lines = " ".join(re.findall(f"\n{name}=(.*)", text)).strip()
    return np.fromstring(lines, dtype, sep=" ")


def _starts(sizes: Array) -> Array:
    return np.asarray(np.cumsum(sizes) - sizes)


def _splits(text: str, tree_of_split: Array, training: Array) -> tuple[Array, Array, Array]:
    """Return the column and the value of each split, and the sets of the categorical ones."""
    columns, kinds = _field(text, "split_feature", int), _field(text, "decision_type", int)
    thresholds = _field(text, "threshold", float).clip(-2 * LARGEST, 2 * LARGEST)
    is_categorical = kinds & _IS_CATEGORICAL > 0
    # Where training had no missing value, LightGBM takes one for 0.
    is_left = np.where(kinds & _HAD_MISSING, kinds & _IS_MISSING_LEFT > 0, thresholds >= 0)
    for column in np.unique(columns[~is_categorical]):
        chosen = (columns == column) & ~is_categorical
        thresholds[chosen] = _away_from_ties(thresholds[chosen], training[:, column])
    sets, rows = _sets(text)
    in_tree = thresholds[is_categorical].astype(int)
    first_set = _starts(_field(text, "num_cat", int))[tree_of_split[is_categorical]]
    thresholds[is_categorical] = rows[first_set + in_tree]
    return columns + training.shape[1] * np.where(is_categorical, 2, is_left), thresholds, sets


def _away_from_ties(thresholds: Array, training: Array) -> Array:
    """Move thresholds a little, so that a rounding error in a value cannot change its side.

    Values often sit exactly on one: 3 is the midpoint of 2 and 4, and LightGBM cuts just above
    and just below 0. No threshold moves past a training value.
    """
    known = np.unique(training[~np.isnan(training)]).astype(float)
    bounds = np.concatenate([[-np.inf], known, [np.inf]])
    after = np.searchsorted(bounds, thresholds, side="right")
    below, above = bounds[after - 1], bounds[after]
    margin = _MARGIN * (1 + np.abs(thresholds))
    is_under_zero = (thresholds < 0) & (thresholds > -_ALMOST_ZERO)
    raised = thresholds + np.minimum(margin, (above - thresholds) / 2)
    lowered = thresholds - np.minimum(margin, (thresholds - below) / 2)
    moved = np.where(is_under_zero, lowered, raised).astype(np.float32)
    return np.where(moved < above, moved, below)  # two values may have no float32 between them


def _sets(text: str) -> tuple[Array, Array]:
    """Return the distinct sets of categories, and the row of each categorical split among them."""
    words = _field(text, "cat_threshold", np.uint32)
    if not len(words):
        return np.zeros((0, 1), np.uint8), np.zeros(0, int)
    steps = np.diff(_field(text, "cat_boundaries", int))
    lengths = steps[steps > 0]  # each tree counts from 0 again
    # The last word stays 0, and stands for all further categories.
    padded = np.zeros((len(lengths), lengths.max() + 1), "<u4")
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = words
    sets, rows = distinct_rows(padded.view(np.uint8))
    return sets[:, : np.flatnonzero(sets.any(axis=0)).max() + 2], rows


def distinct_rows(matrix: Array) -> tuple[Array, Array]:
    """Return the distinct rows and each row's position among them, faster than `axis=0` does."""
    whole_rows = matrix.view(np.dtype((np.void, matrix[0].nbytes))).ravel()
    _, firsts, positions = np.unique(whole_rows, return_index=True, return_inverse=True)
    return matrix[firsts], positions


def _depths(roots: Array, jumps: Array) -> Array:
    depths, level = np.zeros(len(roots), int), roots
    while len(level := level[jumps[level] > 0]):
        depths[np.unique(np.searchsorted(roots, level, side="right") - 1)] += 1
        lefts = level + jumps[level]
        level = np.concatenate([lefts, lefts + 1])
    return depths


def _trees_by_score(boosters: Sequence[FittedTrees]) -> list[Array]:
    ends = np.cumsum([0, *(booster.rounds * booster.scores for booster in boosters)])
    return [
        np.arange(start + score, end, booster.scores)
        for booster, (start, end) in zip(boosters, pairwise(ends), strict=True)
        for score in range(booster.scores)
    ]


def _groups(by_score: Sequence[Array], depths: Array) -> Array:
    """Group trees of like depth, since a group takes as many steps as its deepest tree."""
    most = max(map(len, by_score))
    size = _LARGE_GROUP if len(depths) > 4 * _LARGE_GROUP else _SMALL_GROUP
    width = max(size // len(by_score), 1)
    count = math.ceil(most / width)
    trees = np.full((len(by_score), count * width), len(depths) - 1)
    for row, own in zip(trees, by_score, strict=True):
        row[: len(own)] = own[np.argsort(-depths[own], kind="stable")]
    return trees.reshape(len(by_score), count, -1).swapaxes(0, 1)
