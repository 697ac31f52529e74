"""Splits rows as they stream by, block by block, with no list of them all."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tpuexp import Problem

SPLIT_NAMES = np.array(["train", "validation", "test"])
Fractions = Mapping[str, float]


def fractions_of(problem: Problem, own_splits: Mapping[str, Any]) -> dict[str, float]:
    """What is to be drawn. A split that the data brings is not."""
    fractions = {"validation": problem.validation_fraction, "test": problem.test_fraction}
    return {name: 0.0 if own_splits.get(name) else share for name, share in fractions.items()}


def unused_fractions(problem: Problem, own_splits: Iterable[str]) -> list[str]:
    return [
        f"The data has its own {split} split, so problem.{split}_fraction is unused."
        for split in own_splits
        if getattr(problem, f"{split}_fraction") != getattr(Problem, f"{split}_fraction")
    ]


def drawn_splits(start: int, strata: Any, fractions: Fractions, seed: int) -> Any:
    """The split of each row of a block, which has `start` rows before it.

    Rows are lined up by stratum, and every so many is held out. So the totals are exact, and so
    is each stratum's share, to a row or two a block.
    """
    count = len(strata)
    lots = _lots(np.arange(start, start + count), seed)
    line = np.lexsort((lots, strata))
    splits = np.zeros(count, np.int8)
    is_first = np.r_[True, np.diff(np.asarray(strata)[line]) != 0][:count]
    for code, name in enumerate(SPLIT_NAMES[1:], start=1):
        wanted = _due(start + count, fractions[name]) - _due(start, fractions[name])
        is_free = splits[line] == 0
        # The first of each class stays, so that a class of one is trained on.
        spare = line[is_free & ~is_first]
        pool = spare if len(spare) >= wanted and is_first.mean() < 0.5 else line[is_free]
        if wanted := min(wanted, len(pool)):
            places = (np.arange(wanted) + lots[code % count]) * len(pool) / wanted
            splits[pool[places.astype(int)]] = code
    return SPLIT_NAMES[splits]


def boundaries(keys: Any, weights: Any, fractions: Fractions) -> list[float]:
    """The keys at which validation and test begin. Rows with one key are never parted."""
    values, owners = np.unique(keys, return_inverse=True)
    mass = np.bincount(owners, weights)
    before = (np.cumsum(mass) - mass) / mass.sum()
    bounds, held, end = [], 0.0, len(values)
    for name, others in (("test", 1 + (fractions["validation"] > 0)), ("validation", 1)):
        held += fractions[name]
        if fractions[name] and end > others:
            end = int(np.clip(np.abs(before - (1 - held)).argmin(), others, end - 1))
        bounds.append(float(values[end]) if end < len(values) else np.inf)
    return bounds[::-1]


def splits_by_key(keys: Any, bounds: list[float]) -> Any:
    """A row with NaN for its key is trained on."""
    return SPLIT_NAMES[(keys >= bounds[0]).astype(int) + (keys >= bounds[1])]


def lot_of_name(name: str, seed: int) -> float:
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _due(rows: int, fraction: float) -> int:
    return max(int(rows * fraction + 0.5), int(rows > 1 and fraction > 0))


def _lots(rows: Any, seed: int) -> Any:
    from ..tables.schema.sampling import lots_of

    return lots_of(rows + ((seed + 1) << 31))
