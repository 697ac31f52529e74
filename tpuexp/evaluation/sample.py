"""A sample of held-out examples in memory, which a model scores with some values exchanged."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np
from keras import tree

from tpuexp.data.batches import EvaluationBatch
from tpuexp.data.cache import path_or_url
from tpuexp.data.records import framed_records
from tpuexp.data.shards import Split
from tpuexp.data.stacks import stacks_of
from tpuexp.evaluation.scoring import BatchPredictions, BatchScores, drop_padding
from tpuexp.typing import Array, Batch, Inputs

_Nested = TypeVar("_Nested")  # arrays with a row for each example, in dicts and lists


class Part(NamedTuple):
    """Examples, and a model that did not train on them. A run with folds has one for each fold."""

    split: Split
    batches: Iterable[EvaluationBatch]
    score: Callable[[Batch], BatchScores]


@dataclass(frozen=True)
class Variant:
    """Some rows of the sample, in which `columns` have the values of the rows `donors`."""

    rows: Array
    donors: Array
    columns: Sequence[str] = ()


class Sample:
    """Its rows are in a random order, so that the first few are a sample too."""

    def __init__(self, parts: Sequence[Part], size: int, random: np.random.Generator) -> None:
        self.features = features = parts[0].split.features
        self._parts = parts
        ends = np.cumsum([part.split.examples for part in parts])
        self._positions = random.choice(ends[-1], min(size, ends[-1]), replace=False)
        self._part_of = np.searchsorted(ends, self._positions, "right")
        self._batch_sizes: list[int] = []
        self._tensors, self._weights = self._read()
        # Each column's inputs: their key in a batch, and their place there if that is a stack.
        places: dict[str, tuple[str, int | slice]] = {n: (n, slice(None)) for n in features.inputs}
        for key, names in stacks_of(features.inputs).items():
            places |= {name: (key, place) for place, name in enumerate(names)}
        self._places: dict[str, list[tuple[str, int | slice]]] = {}
        for name, place in places.items():
            self._places.setdefault(features.column_of(name), []).append(place)

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def columns(self) -> list[str]:
        return list(self._places)

    def records(self, count: int) -> list[bytes]:
        """Return the first rows as the shards hold them."""
        wanted = dict.fromkeys(self._positions[:count].tolist(), b"")
        files = (file for part in self._parts for file in part.split.files)
        records = chain.from_iterable(framed_records(path_or_url(file)) for file in files)
        for position, record in enumerate(islice(records, max(wanted) + 1)):
            if position in wanted:
                wanted[position] = record
        return list(wanted.values())

    def predict(self, variants: Iterable[Variant]) -> Iterator[BatchPredictions]:
        """Score each variant. Small ones share batches, whose size the models were compiled for."""
        waiting: list[Variant] = []
        for variant in variants:
            waiting.append(variant)
            if sum(len(each.rows) for each in waiting) >= 4 * sum(self._batch_sizes):
                yield from self._predict_together(waiting)
                waiting = []
        if waiting:
            yield from self._predict_together(waiting)

    def _read(self) -> tuple[Batch, Array | None]:
        """Keep the sampled examples of each batch, so that a large split is never in memory."""
        wanted, kept, weights, start = np.sort(self._positions), [], [], 0
        for part in self._parts:
            for batch in part.batches:
                first, last = np.searchsorted(wanted, [start, start + len(batch.ids)])
                if first < last:
                    rows = wanted[first:last] - start
                    kept.append(_take(batch.tensors, rows))
                    weights += [] if batch.weights is None else [batch.weights[rows]]
                start += len(batch.ids)
            self._batch_sizes.append(len(tree.flatten(batch.tensors["inputs"])[0]))
        # A part has no flags for an output of which it has every label.
        for name in {name for batch in kept for name in batch.get("known", {})}:
            for tensors in kept:
                labelled = np.ones(len(tensors["targets"][name]), np.float32)
                tensors.setdefault("known", {}).setdefault(name, labelled)
        order = np.searchsorted(wanted, self._positions)
        return _take(_concatenate(kept), order), np.concatenate(weights)[order] if weights else None

    def _predict_together(self, variants: Sequence[Variant]) -> Iterator[BatchPredictions]:
        tensors = _concatenate([self._exchanged(variant) for variant in variants])
        part_of = self._part_of[np.concatenate([variant.rows for variant in variants])]
        results, places = [], []
        for number, (part, size) in enumerate(zip(self._parts, self._batch_sizes, strict=True)):
            own = np.flatnonzero(part_of == number)
            for start in range(0, len(own), size):
                real = own[start : start + size]
                scored = part.score(_take(tensors, np.resize(real, size)))
                results.append(_take(vars(scored), slice(len(real))))
                places.append(real)
        scores = _take(_concatenate(results), np.argsort(np.concatenate(places)))
        labels = tensors | {"inputs": {}}
        start = 0
        for variant in variants:
            rows = slice(start, start := start + len(variant.rows))
            weights = None if self._weights is None else self._weights[variant.rows]
            batch = EvaluationBatch([""] * len(variant.rows), _take(labels, rows), weights)
            yield drop_padding(batch, BatchScores(**_take(scores, rows)))

    def _exchanged(self, variant: Variant) -> Batch:
        tensors = _take(self._tensors, variant.rows)
        for changed, original in zip(_views(tensors), _views(self._tensors), strict=True):
            for key, place in (place for name in variant.columns for place in self._places[name]):
                pairs = zip(tree.flatten(changed[key]), tree.flatten(original[key]), strict=True)
                for values, source in pairs:
                    if isinstance(place, slice):
                        values[:] = source[variant.donors]
                    else:
                        values[:, place] = source[variant.donors, place]
        return tensors


def _views(batch: Batch) -> list[Inputs]:
    return [batch["inputs"], *batch.get("flipped", ())]


def _take(nested: _Nested, rows: Array | slice) -> _Nested:
    taken: _Nested = tree.map_structure(lambda values: np.asarray(values)[rows], nested)
    return taken


def _concatenate(nested: Sequence[_Nested]) -> _Nested:
    joined: _Nested = tree.map_structure(lambda *values: np.concatenate(values), *nested)
    return joined
