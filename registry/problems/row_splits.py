"""Assigns rows to splits as they stream by, block by block, without holding them all."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from tpuexp import Problem
from tpuexp.typing import Array

SPLIT_NAMES = np.array(["train", "validation", "test"])
Fractions = Mapping[str, float]


def fractions_of(problem: Problem, given_splits: Mapping[str, object]) -> dict[str, float]:
    """Return the fraction to draw for each held-out split: 0 if the data already has it."""
    fractions = {"validation": problem.validation_fraction, "test": problem.test_fraction}
    return {name: 0.0 if given_splits.get(name) else share for name, share in fractions.items()}


def unused_fractions(problem: Problem, given_splits: Iterable[str]) -> list[str]:
    """Return a warning for each fraction that was set for a split that the data already has."""
    return [
        f"The data has its own {split} split, so problem.{split}_fraction is unused."
        for split in given_splits
        if getattr(problem, f"{split}_fraction") != getattr(Problem, f"{split}_fraction")
    ]


def draw_splits(start: int, strata: Array, fractions: Fractions, seed: int) -> Array:
    """Return the split of each row of a block that has `start` rows before it.

    This is systematic sampling: rows are sorted by stratum, and held out at equal intervals. So
    the totals are exact, and each stratum's share is off by at most a row or two a block.
    """
    count = len(strata)
    draws = hash_indices(np.arange(start, start + count) + ((seed + 1) << 31))
    order = np.lexsort((draws, strata))
    splits = np.zeros(count, np.int8)
    is_first = np.r_[True, np.diff(np.asarray(strata)[order]) != 0][:count]
    for code, name in enumerate(SPLIT_NAMES[1:], start=1):
        wanted = _held_out(start + count, fractions[name]) - _held_out(start, fractions[name])
        is_free = splits[order] == 0
        # The first row of each class stays, so that a class of one row is trained on.
        spare = order[is_free & ~is_first]
        pool = spare if len(spare) >= wanted and is_first.mean() < 0.5 else order[is_free]
        if wanted := min(wanted, len(pool)):
            positions = (np.arange(wanted) + draws[code % count]) * len(pool) / wanted
            splits[pool[positions.astype(int)]] = code
    names: Array = SPLIT_NAMES[splits]
    return names


def split_boundaries(keys: Array, weights: Array, fractions: Fractions) -> list[float]:
    """Return the keys at which validation and test begin. Rows with one key stay together."""
    values, inverse = np.unique(keys, return_inverse=True)
    mass = np.bincount(inverse, weights)
    share_before = (np.cumsum(mass) - mass) / mass.sum()
    bounds, held_out, end = [], 0.0, len(values)
    # Each earlier split must be left at least one key.
    earlier_splits = {"test": 2 if fractions["validation"] else 1, "validation": 1}
    for name, earlier in earlier_splits.items():
        held_out += fractions[name]
        if fractions[name] and end > earlier:
            end = int(np.clip(np.abs(share_before - (1 - held_out)).argmin(), earlier, end - 1))
        bounds.append(float(values[end]) if end < len(values) else np.inf)
    return bounds[::-1]


def splits_by_key(keys: Array, bounds: list[float]) -> Array:
    """Return the split of each key. A row whose key is NaN is trained on."""
    names: Array = SPLIT_NAMES[(keys >= bounds[0]).astype(int) + (keys >= bounds[1])]
    return names


def hash_name(name: str, seed: int) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on the name and the seed."""
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def hash_indices(indices: Array) -> Array:
    """Return a pseudo-random number in [0, 1) for each index, by SplitMix64."""
    mixed = (indices.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed >> np.uint64(11)).astype(np.float64) / 2.0**53


def _held_out(rows: int, fraction: float) -> int:
    """Return how many of the first `rows` rows are held out: at least one, where possible."""
    at_least = 1 if rows > 1 and fraction > 0 else 0
    return max(int(rows * fraction + 0.5), at_least)
