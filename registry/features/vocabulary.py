"""Counts the values or tokens of a training split, and looks them up however they are spelled."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence

import numpy as np

from ..lazy import pa, tf

Counts = dict[str, int]

_TRUE = ("true", "yes", "y", "t", "1", "on", "ja", "wahr", "oui", "vrai", "sí", "verdadero")
_FALSE = ("false", "no", "n", "f", "0", "off", "nein", "falsch", "non", "faux", "falso")
# The loss of a label that training never saw: Keras clips a probability at 1e-7.
UNSEEN_LOSS = -math.log(1e-7)
_MAX_COUNTED = 200_000
_BUCKETS = 2**63 - 1


def as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def as_texts(values: Iterable[object]) -> pa.Array:
    """Convert a column to strings, with the empty string for a missing value."""
    array = values if isinstance(values, pa.Array) else pa.array(map(as_text, values), pa.string())
    return array.cast(pa.string()).fill_null("")


def count_values(texts: pa.Array) -> Counts:
    values, counts = as_texts(texts).value_counts().flatten()
    return dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))


def merge_counts(counts: Counts, other: Counts) -> Counts:
    """The rarest values are dropped once there are very many, so that memory stays bounded."""
    total = Counter(counts)
    total.update(other)
    return dict(total.most_common(_MAX_COUNTED) if len(total) > 2 * _MAX_COUNTED else total)


def most_common(counts: Counts, min_count: int, limit: int) -> list[str]:
    frequent = (value for value, count in counts.items() if count >= min_count)
    return sorted(frequent, key=lambda value: (-counts[value], value))[:limit]


def unknown_counts(counts: Counts, known: Container[str]) -> Counts:
    return {value: count for value, count in counts.items() if value not in known}


def other_values(values: Iterable[str], known: Iterable[str]) -> list[str]:
    """Return the values that are none of the known ones, in any spelling or case."""
    spellings = {canonical(value).casefold() for value in known}
    return [value for value in values if canonical(value).casefold() not in spellings]


def describe_values(values: Sequence[object], noun: str, plural: str = "") -> str:
    """Return text such as `7 classes (a, b, c, d, e, ...)`."""
    count = f"{len(values):,} {noun if len(values) == 1 else plural or noun + 's'}"
    shown = [str(value)[:24] or "missing" for value in values[:5]]
    if len(values) > 5:
        shown.append("...")
    return f"{count} ({', '.join(shown)})" if shown else count


def look_up(texts: tf.Tensor, positions: Mapping[str, int], default: int) -> tf.Tensor:
    """Map strings to positions by 63-bit hashes. A table would tie the pipeline to one process."""
    with tf.init_scope():
        known = tf.constant(list(positions), tf.string)
        hashes = tf.strings.to_hash_bucket_fast(known, _BUCKETS).numpy()
    order = np.argsort(hashes)
    keys = tf.constant(np.append(hashes[order], _BUCKETS))
    values = np.append(np.array(list(positions.values()))[order], default).astype(np.int32)
    wanted = tf.strings.to_hash_bucket_fast(texts, _BUCKETS)
    found = tf.searchsorted(keys, wanted)
    return tf.where(tf.gather(keys, found) == wanted, tf.gather(values, found), default)


def canonical(value: str) -> str:
    """Undo what tools do to a value: pandas writes 3 as 3.0, and macOS é as two characters."""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", unicodedata.normalize("NFC", value))


def as_boolean(value: str) -> bool | None:
    word = canonical(value).casefold()
    return word in _TRUE if word in (*_TRUE, *_FALSE) else None


def group_counts(counts: Counts, key: Callable[[str], Hashable]) -> Counts:
    """Count the values that have the same key together, under their most common spelling."""
    groups: dict[Hashable, list[str]] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        groups.setdefault(key(value), []).append(value)
    return {values[0]: sum(counts[value] for value in values) for values in groups.values()}


def positions_of(classes: Sequence[object], first: int = 0) -> dict[str, int]:
    """Return the position of each class, also under the spellings that no other class has."""
    exact = {str(value): position for position, value in enumerate(classes, first)}
    loose = {other: position for value, position in exact.items() for other in _variants(value)}
    return loose | exact


def binary_positions(negative: str, positive: str) -> dict[str, int]:
    """If the two classes mean true and false, every word for those is accepted as well."""
    words: dict[str, int] = {}
    if {as_boolean(negative), as_boolean(positive)} == {False, True}:
        for position, value in enumerate((negative, positive)):
            spellings = _TRUE if as_boolean(value) else _FALSE
            words |= {other: position for word in spellings for other in _variants(word)}
    return words | positions_of([negative, positive])


def _variants(value: str) -> Iterable[str]:
    value = canonical(value)
    if re.fullmatch(r"-?\d+", value):
        return value, f"{value}.0", f"{value},0"
    cases = (value.lower(), value.upper(), value.title(), value.capitalize())
    return value, unicodedata.normalize("NFD", value), *cases


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    pieces = re.split("([0-9]{1,30})", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name
