"""Seeded, stratified splits."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence


def stratified_split(
    labels: Sequence[Hashable], fractions: Mapping[str, float], seed: int
) -> dict[str, list[int]]:
    """Hold out each fraction of every class; the rest is `train`, which keeps every class.

    scikit-learn's splitter refuses a class of one, which real folders have. Held-out positions
    come sorted. Training positions come shuffled, as a shuffle buffer cannot undo a class order.
    """
    shuffled = sorted(range(len(labels)), key=lambda position: _lot(seed, "split", position))
    remaining: dict[Hashable, list[int]] = defaultdict(list)
    for position in shuffled:
        remaining[labels[position]].append(position)
    sizes = {label: len(members) for label, members in remaining.items()}

    held_out = {}
    for name, fraction in fractions.items():
        shares = {label: size * fraction for label, size in sizes.items()}
        spare = {label: len(members) - 1 for label, members in remaining.items()}
        counts = _apportion(shares, spare)
        held_out[name] = sorted(
            remaining[label].pop() for label, count in counts.items() for _ in range(count)
        )
    train = [position for members in remaining.values() for position in members]
    return {"train": sorted(train, key=lambda position: _lot(seed, "order", position)), **held_out}


def _lot(seed: int, purpose: str, position: int) -> bytes:
    # A hash, since no library promises to keep its shuffle the same between versions.
    return hashlib.blake2b(f"{seed}:{purpose}:{position}".encode(), digest_size=8).digest()


def _apportion(
    shares: Mapping[Hashable, float], limits: Mapping[Hashable, int]
) -> dict[Hashable, int]:
    """Round each share up or down, by largest remainder, so that they add up to their total."""
    counts = {label: min(math.floor(share), limits[label]) for label, share in shares.items()}
    total = sum(shares.values())
    missing = (max(round(total), 1) if total else 0) - sum(counts.values())
    open_labels = [label for label in shares if counts[label] < min(limits[label], shares[label])]
    open_labels.sort(key=lambda label: counts[label] - shares[label])
    for label in open_labels[:missing]:
        counts[label] += 1
    return counts
