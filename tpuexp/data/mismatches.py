"""Samples each split's inputs as they are prepared, and says how new ones differ from training."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tpuexp.catalog.feature import Features, InputFeature, Mismatch
from tpuexp.catalog.problem import SPLITS, Example, Rows
from tpuexp.core.events import notify
from tpuexp.typing import Array, JsonObject

_MIN_ROWS, _MAX_ROWS, _MAX_VALUES = 100, 500, 100_000
_ROWS_TO_TELL = 10
_MIN_EXCESS = 0.3
_STANDARD_ERRORS = 4
_LINES_SHOWN = 8
_HEADING = "This data does not look like the training data, so predictions may be poor:"

_Row = tuple[float, list[object]]  # a random key, and the value of each input


class InputSampler:
    """Keeps a uniform sample of each split. It is the same in whatever order parts are read."""

    def __init__(self, features: Features) -> None:
        self._names = list(features.by_column().inputs)
        has_files = any(feature.raw_type == "file" for feature in features.inputs.values())
        affordable = 0 if has_files else _MAX_VALUES // max(len(self._names), 1)
        self._size = min(max(affordable, _MIN_ROWS), _MAX_ROWS)
        self._rows: dict[str, list[_Row]] = defaultdict(list)
        self._lock = threading.Lock()

    def watch(
        self, items: Iterable[Example | Rows], split: str, part: int
    ) -> Iterator[Example | Rows]:
        """Yield what a part reads, and sample it on the way."""
        random = np.random.default_rng(part)
        for item in items:
            if isinstance(item, Example):
                if (key := random.random()) < self._bar(split):
                    self._add(split, [(key, [item.values.get(name) for name in self._names])])
            else:
                keys = random.random(len(item.ids))
                splits = np.asarray(split if item.splits is None else item.splits)
                for name in SPLITS:
                    rows = np.flatnonzero((keys < self._bar(name)) & (splits == name))
                    rows = rows[np.argsort(keys[rows])[: self._size]]
                    if len(rows):
                        columns = (_take(item.columns[column], rows) for column in self._names)
                        values = map(list, zip(*columns, strict=True))
                        self._add(name, list(zip(keys[rows].tolist(), values, strict=True)))
            yield item

    def measure(self, fitted: Features) -> dict[str, JsonObject]:
        """Return, for each split, the size of its sample and each input's mismatches, as JSON."""
        measured = {}
        for split, rows in self._rows.items():
            columns = zip(self._names, zip(*(row for _, row in rows), strict=True), strict=False)
            found = {name: _mismatches(fitted.inputs[name], values) for name, values in columns}
            measured[split] = {"rows": len(rows), "inputs": found}
        return {split: sample for split, sample in measured.items() if sample["rows"]}

    def _bar(self, split: str) -> float:
        """Return the key that a row must be below to enter the sample."""
        with self._lock:
            rows = self._rows[split]
            return rows[-1][0] if len(rows) == self._size else 1.0

    def _add(self, split: str, rows: list[_Row]) -> None:
        with self._lock:
            self._rows[split] = sorted(self._rows[split] + rows, key=lambda row: row[0])[
                : self._size
            ]


def _take(column: Any, rows: Array) -> list[object]:
    if hasattr(column, "to_pylist"):
        return list(column.take(rows).to_pylist())
    return [column[row] for row in rows]


def _mismatches(feature: InputFeature, values: Sequence[object]) -> list[JsonObject]:
    missing = Mismatch(Mismatch.MISSING, sum(value is None for value in values) / len(values))
    by_wording = {found.how: found for found in (missing, *feature.mismatches(values))}
    return [asdict(found) for found in by_wording.values()]


def training_shares(measured: Mapping[str, JsonObject]) -> dict[str, dict[str, float]]:
    """Return how common each mismatch of each input is in the data that a run trains with.

    The validation split counts too, since only it has the values that fitting never saw.
    """
    shares: dict[str, dict[str, float]] = defaultdict(dict)
    for split in measured.keys() & {"train", "validation"}:
        for name, mismatches in measured[split]["inputs"].items():
            for found in mismatches:
                shares[name][found["how"]] = max(found["share"], shares[name].get(found["how"], 0))
    return dict(shares)


def warn_of_mismatches(
    sample: JsonObject, shares: Mapping[str, Mapping[str, float]], heading: str = _HEADING
) -> None:
    """Warn of each mismatch that is clearly more common in a sample than it was in training."""
    lines = []
    for name, mismatches in sample.get("inputs", {}).items():
        for found in (Mismatch(**fields) for fields in mismatches):
            usual = shares.get(name, {}).get(found.how, found.usual)
            if usual is not None and _is_clear(found, usual, sample["rows"]):
                example = f", such as {found.example}" if found.example else ""
                before = f"at most {max(usual, 0.01):.0%}" if usual else "none"
                share = f"{max(found.share, 0.01):.0%}"
                lines.append(f"  {name}: {share} {found.how}{example}. In training, {before}.")
    if len(lines) > _LINES_SHOWN + 1:
        lines[_LINES_SHOWN:] = [f"  and {len(lines) - _LINES_SHOWN:,} more"]
    if lines:
        notify("\n".join([heading, *lines]), warning=True)


def _is_clear(found: Mismatch, usual: float, rows: int) -> bool:
    """Return whether the excess is large, and more than a sample of this size gets by chance."""
    if found.is_systematic and not usual:
        return found.share > 0
    excess = found.share - usual
    by_chance = _STANDARD_ERRORS * math.sqrt(max(usual * (1 - usual), 0.1) / rows)
    is_large = excess >= min(_MIN_EXCESS, 0.9 * (1 - usual))
    return rows >= _ROWS_TO_TELL and is_large and excess >= by_chance
