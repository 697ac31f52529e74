"""Finds the entities that tags mark, as CoNLL's scorer does, in the BIO, BIOES and IO schemes."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from tpuexp.typing import Array

OUTSIDE = "O"
BEGINNING = "[BSU]([-_].+)?"
_PREFIXED = re.compile("([BIESLU])(?:[-_](.+))?")


def parts_of(tag: str) -> tuple[str, str]:
    """Return a tag's prefix and its type of entity. A tag such as PER counts as I-PER."""
    found = _PREFIXED.fullmatch(tag)
    return (found[1], found[2] or "entity") if found else ("I", tag)


def have_prefixes(tags: Collection[str]) -> bool:
    """Tell whether these are tags such as B-PER and O, and so can be nothing else."""
    others = [tag for tag in tags if tag != OUTSIDE]
    return any(len(tag) > 2 for tag in others) and all(map(_PREFIXED.fullmatch, others))


def with_every_prefix(tags: list[str]) -> list[str]:
    """Training may have only the one-word entities of a type, and other splits longer ones."""
    prefixed = [tag for tag in tags if len(tag) > 2 and _PREFIXED.fullmatch(tag)]
    starts, kinds = {tag[:2] for tag in prefixed}, {tag[2:] for tag in prefixed}
    return tags + sorted({start + kind for start in starts for kind in kinds} - set(tags))


def find_entities(ids: Array, tags: Sequence[str]) -> Array:
    """Return a row for each entity: its sentence, its first and last token, and its type.

    `ids` has a row for each sentence, in the numbering that `Tags` describes.
    """
    prefixes, kinds = zip(*map(parts_of, tags), strict=True)
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds), 1)}
    known = [0 if tag == OUTSIDE else numbers[kind] for tag, kind in zip(tags, kinds, strict=True)]
    types = np.array([0, *known, -1, -1])[ids]
    opens = np.isin(["I", *prefixes, "B", "I"], list("BSU"))[ids]
    closes = np.isin(["I", *prefixes, "I", "I"], list("ELSU"))[ids]
    is_joined = (types[:, 1:] == types[:, :-1]) & ~opens[:, 1:] & ~closes[:, :-1]
    sentences, firsts = np.nonzero((types != 0) & ~np.pad(is_joined, [(0, 0), (1, 0)]))
    _, lasts = np.nonzero((types != 0) & ~np.pad(is_joined, [(0, 0), (0, 1)]))
    return np.column_stack([sentences, firsts, lasts, types[sentences, firsts]])


def entities_in_words(tokens: Sequence[str], tags: Sequence[str]) -> str:
    """Spell a sentence's entities out, as in `Ada Lovelace (PER), London (LOC)`."""
    if not tags:
        return ""
    found = find_entities(np.arange(1, len(tags) + 1)[None], tags).tolist()
    return ", ".join(
        f"{' '.join(tokens[first : last + 1])} ({parts_of(tags[first])[1]})"
        for _, first, last, _ in found
    )
