"""The ways in which new values differ from training that several feature types share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from tpuexp import Mismatch, UnusableValue
from tpuexp.typing import Array

from .floats import as_float_list
from .vocabulary import as_text, other_values

FAR_DEVIATIONS = 5
_REPEATS = 3
_LARGE_VOCABULARY = 1000
_EXAMPLE_LENGTH = 24


def unseen_values(values: Sequence[object], known: Iterable[str]) -> Mismatch:
    unseen = other_values(filter(None, map(as_text, values)), known)
    example = repr(unseen[0][:_EXAMPLE_LENGTH]) if unseen else ""
    share, usual = len(unseen) / len(values), 0.0 if _are_common(unseen) else None
    return Mismatch("are values that the model does not know", share, usual, example)


def unknown_tokens(rows: Sequence[list[str]], vocabulary: Iterable[str]) -> Mismatch:
    known = set(vocabulary)
    unknown = [[token for token in row if token not in known] for row in rows]
    strange = [own for own, row in zip(unknown, rows, strict=True) if 2 * len(own) > len(row)]
    is_sure = len(known) >= _LARGE_VOCABULARY or _are_common([t for row in strange for t in row])
    example = repr(strange[0][0][:_EXAMPLE_LENGTH]) if strange else ""
    how = "are mostly made of tokens that the model does not know"
    return Mismatch(how, len(strange) / len(rows), 0.0 if is_sure else None, example)


def too_long(lengths: Sequence[float], limit: float, unit: str, cut: float) -> Mismatch:
    """`cut` is the share of the training examples that were longer than the limit."""
    share = sum(length > 2 * limit for length in lengths) / len(lengths)
    return Mismatch(f"are over twice as long as the {limit:g} {unit} that are read", share, cut)


def number_lists(values: Iterable[object]) -> Iterator[Array]:
    """Yield each value's numbers. One that cannot be read is reported when it is stored."""
    for value in values:
        numbers = np.empty(0)
        with suppress(UnusableValue):
            numbers = as_float_list(value)
        yield numbers


def _are_common(items: Sequence[str]) -> bool:
    """Values that repeat even in a sample would have been learned, had training had them."""
    return len(items) >= _REPEATS * len(set(items))
