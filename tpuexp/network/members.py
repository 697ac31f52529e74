"""Heads for a model that is an ensemble in itself, and gives a vector for each of its members.

A head and a loss know nothing of members: each member of each example is one row to them.
"""

from keras import ops

from tpuexp.catalog.feature import OutputFeature
from tpuexp.typing import Tensor


def as_rows(values: Tensor) -> Tensor:
    """Merge the axes of the examples and the members."""
    return ops.reshape(values, (-1, *values.shape[2:]))


def by_member(rows: Tensor, members: int) -> Tensor:
    """Invert `as_rows`."""
    return ops.reshape(rows, (-1, members, *rows.shape[1:]))


def for_each_member(values: Tensor, members: int) -> Tensor:
    """Repeat each example's row, so that it lines up with `as_rows`."""
    return ops.repeat(values, members, axis=0)


def mean_of_members(feature: OutputFeature, rows: Tensor, members: int) -> Tensor:
    """Return each example's raw scores, averaged over its members as in any ensemble."""
    terms = by_member(feature.before_averaging(rows), members)
    return feature.after_averaging(ops.mean(terms, axis=1))
