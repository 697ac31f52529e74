"""Counting the values or tokens of a training split, and looking them up in a batch."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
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


TRUE = ("true", "yes", "y", "t", "1", "on", "ja", "wahr", "oui", "vrai", "sí", "verdadero")
FALSE = ("false", "no", "n", "f", "0", "off", "nein", "falsch", "non", "faux", "falso")


def plain(value: str) -> str:
    """pandas writes 3 as 3.0 once its column has a blank, and macOS é as two characters."""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", unicodedata.normalize("NFC", value))


def truth(value: str) -> bool | None:
    word = plain(value).casefold()
    return True if word in TRUE else False if word in FALSE else None


def grouped(counts: Counts, meaning: Callable[[str], Hashable]) -> Counts:
    """Values that mean the same, counted under the commonest of their spellings."""
    groups: dict[Hashable, list[str]] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        groups.setdefault(meaning(value), []).append(value)
    return {values[0]: sum(counts[value] for value in values) for values in groups.values()}


def positions_of(classes: Sequence[object], first: int = 0) -> dict[str, int]:
    """The position of each class, also under the spellings that no other class has."""
    exact = {str(value): position for position, value in enumerate(classes, first)}
    loose = {other: position for value, position in exact.items() for other in _variants(value)}
    return loose | exact


def two_positions(negative: str, positive: str) -> dict[str, int]:
    words: dict[str, int] = {}
    if {truth(negative), truth(positive)} == {False, True}:
        for position, value in enumerate((negative, positive)):
            spellings = TRUE if truth(value) else FALSE
            words |= {other: position for word in spellings for other in _variants(word)}
    return words | positions_of([negative, positive])


def natural_order(name: str) -> tuple[list[str | int], str]:
    """2 before 10."""
    pieces = re.split("([0-9]{1,30})", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def _variants(value: str) -> Iterable[str]:
    value = plain(value)
    if re.fullmatch(r"-?\d+", value):
        return value, f"{value}.0", f"{value},0"
    cases = (value.lower(), value.upper(), value.title(), value.capitalize())
    return value, unicodedata.normalize("NFD", value), *cases
