"""What the types `category` and `binary` do for many columns at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tpuexp.typing import Tensor

from ...lazy import ops, tf
from ..vocabulary import look_up

MANY_COLUMNS = 32


def look_up_all(texts: tf.Tensor, positions: Sequence[Mapping[str, int]]) -> tf.Tensor:
    """Map each column of a matrix of strings by its own positions. Any other string is 0."""
    prefixes = [f"{column} " for column in range(len(positions))]
    pairs = zip(prefixes, positions, strict=True)
    known = {prefix + value: at for prefix, own in pairs for value, at in own.items()}
    found = look_up(tf.reshape(tf.constant(prefixes) + texts, [-1]), known, default=0)
    return tf.reshape(found, tf.shape(texts))


def one_hot_all(ids: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """Return the columns' one-hot vectors side by side. Each has its ids from 1 to its count."""
    columns = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    wanted = np.concatenate([np.arange(1, count + 1, dtype=np.int32) for count in counts])
    repeated = ops.take(ops.stack(list(ids), axis=1), columns, axis=1)
    return ops.cast(ops.equal(repeated, wanted), "float32")
