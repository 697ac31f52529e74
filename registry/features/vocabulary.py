"""Counting the values or tokens of a training split, and looking them up in a batch."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

Counts = dict[str, int]

_MOST_COUNTED = 200_000
_BUCKETS = 2**63 - 1


def as_texts(values: Any) -> Any:
    """A column as a pyarrow array of strings, with the empty string for a blank."""
    import pyarrow as pa

    if not isinstance(values, pa.Array):
        values = pa.array(map(as_text, values), pa.string())
    return values.cast(pa.string()).fill_null("")


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def counted(texts: Any) -> Counts:
    values, counts = as_texts(texts).value_counts().flatten()
    return dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))


def merged(counts: Counts, other: Counts) -> Counts:
    """The rarest are dropped once there are very many, so that memory stays flat."""
    total = Counter(counts)
    total.update(other)
    return dict(total.most_common(_MOST_COUNTED) if len(total) > 2 * _MOST_COUNTED else total)


def commonest(counts: Counts, min_count: int, limit: int) -> list[str]:
    frequent = (value for value, count in counts.items() if count >= min_count)
    return sorted(frequent, key=lambda value: (-counts[value], value))[:limit]


def listed(values: list[Any], noun: str, plural: str = "") -> str:
    """As in `7 classes (a, b, c, d, e, ...)`."""
    shown = [str(value)[:24] or "blank" for value in values[:5]] + ["..."] * (len(values) > 5)
    counted_noun = noun if len(values) == 1 else plural or f"{noun}s"
    return f"{len(values):,} {counted_noun}" + f" ({', '.join(shown)})" * bool(values)


def looked_up(texts: Any, positions: Mapping[str, int], default: int) -> Any:
    """By 63-bit hashes: a lookup table would tie the pipeline to the process that made it."""
    import tensorflow as tf

    with tf.init_scope():
        known = tf.constant(list(positions), tf.string)
        hashes = tf.strings.to_hash_bucket_fast(known, _BUCKETS).numpy()
    order = np.argsort(hashes)
    keys = tf.constant(np.append(hashes[order], _BUCKETS))
    values = np.append(np.array(list(positions.values()))[order], default).astype(np.int32)
    wanted = tf.strings.to_hash_bucket_fast(texts, _BUCKETS)
    found = tf.searchsorted(keys, wanted)
    return tf.where(tf.gather(keys, found) == wanted, tf.gather(values, found), default)
