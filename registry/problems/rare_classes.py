"""Gives every split a row of each rare class, which drawing splits block by block cannot."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from threading import Lock

from tpuexp.typing import Array

from .row_splits import Fractions

_SPLITS = ("train", "validation", "test")

_SMALL_SPLIT = 20  # A split may grow to this many rows, so that it has every class.
# The rows that are remembered in a split, so that memory does not grow with the data.
_ROWS_OF_EACH_CLASS, _ROWS_OF_ANY_CLASS = 4, 50_000
_MAX_CLASSES = 50_000
_SURE_COUNT = 20

_Row = tuple[Hashable, int]  # Its block's key, and its position in the block.


@dataclass(frozen=True)
class DrawnBlock:
    key: Hashable
    labels: Sequence[Hashable]
    """The class of each row, or None if it has none."""
    splits: Array


def may_lack_a_class(labels: Iterable[Hashable], fractions: Fractions, files: int) -> bool:
    """Tell from a sample's labels whether the draw might leave a split without one of them."""
    shares = [share for share in fractions.values() if share]
    counts = Counter(label for label in labels if label is not None)
    # The first of a class in each file is trained on.
    is_sure = (
        len(counts) > 1 and (min(counts.values()) - files) * min(shares, default=1) >= _SURE_COUNT
    )
    return bool(shares) and not is_sure


class RareClasses:
    """Corrects drawn splits. The first correction reads all blocks once, to plan the others."""

    def __init__(self, read: Callable[[], Iterable[DrawnBlock]], fractions: Fractions) -> None:
        self._read, self._fractions = read, fractions
        self._moves: dict[Hashable, dict[int, str]] | None = None
        self._lock = Lock()  # Parts are read in parallel.

    def corrected(self, key: Hashable, splits: Array) -> Array:
        with self._lock:
            if self._moves is None:
                self._moves = _Plan(self._read()).moves(self._fractions)
        splits = splits.copy()
        for position, split in self._moves.get(key, {}).items():
            splits[position] = split
        return splits


class _Plan:
    def __init__(self, blocks: Iterable[DrawnBlock]) -> None:
        self._counts: dict[str, Counter[Hashable]] = {name: Counter() for name in _SPLITS}
        self._sizes = Counter[str]()
        self._rows: dict[tuple[str, Hashable], list[_Row]] = defaultdict(list)
        self._moves: dict[Hashable, dict[int, str]] = defaultdict(dict)
        for block in blocks:
            if len(self._counts["train"]) > _MAX_CLASSES:  # These are no classes, but ids.
                self._counts = {name: Counter() for name in _SPLITS}
                break
            self._add(block)

    def _add(self, block: DrawnBlock) -> None:
        for position, place in enumerate(zip(block.splits.tolist(), block.labels, strict=True)):
            split, label = place
            if label is not None:
                self._counts[split][label] += 1
                self._sizes[split] += 1
                is_early = self._sizes[split] <= _ROWS_OF_ANY_CLASS
                if is_early or self._counts[split][label] <= _ROWS_OF_EACH_CLASS:
                    self._rows[place].append((block.key, position))

    def moves(self, fractions: Fractions) -> dict[Hashable, dict[int, str]]:
        """Training gets a row of each class first, then validation, and then test."""
        totals = sum(self._counts.values(), Counter[Hashable]())
        labels = [label for label, _ in totals.most_common()]
        names = ["train", *(name for name in _SPLITS[1:] if fractions[name])]
        for rank, name in enumerate(names):
            self._fill(name, [c for c in labels if totals[c] > rank], later=names[rank + 1 :])
        return self._moves

    def _fill(self, split: str, labels: list[Hashable], later: list[str]) -> None:
        """Bring in each class that the split lacks. Its commonest class gives a row in exchange."""
        counts = self._counts[split]
        absent = [label for label in labels if not counts[label]]
        # A class gives at most half of its rows, so that the split still looks like the data.
        offers = [
            (counts[label] - given, label)
            for label in counts
            for given in range(min(len(self._rows[split, label]) // 2, len(absent)))
        ]
        donors = [label for _, label in sorted(offers, key=lambda offer: offer[0])]
        for label in absent:
            sources = [s for s in _SPLITS if self._counts[s][label] > 1 or s in later]
            source = max(sources, key=lambda name: self._counts[name][label])
            if donors:
                self._move(donors.pop(), split, source)
            elif split != "train" and counts.total() >= _SMALL_SPLIT:
                return
            self._move(label, source, split)

    def _move(self, label: Hashable, source: str, target: str) -> None:
        key, position = row = self._rows[source, label].pop()
        self._rows[target, label].append(row)
        self._counts[source][label] -= 1
        self._counts[target][label] += 1
        self._moves[key][position] = target
