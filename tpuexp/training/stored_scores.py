"""Keeps a model's raw scores on its held-out splits, so that they need not be computed again."""

import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from pathlib import Path

import keras
import numpy as np

from tpuexp.catalog.feature import Features
from tpuexp.catalog.trainer import Hardware
from tpuexp.core import atomic, zip_files
from tpuexp.core.context import timed
from tpuexp.data.batches import untraced_batches
from tpuexp.data.shards import Prepared, Split
from tpuexp.evaluation.scoring import BatchPredictions, BatchScores, compute_metrics, drop_padding
from tpuexp.runs.result import FORMAT
from tpuexp.training.costs import latency_ms
from tpuexp.training.objective import with_losses
from tpuexp.training.predictors import Predictor, ScoredBatches
from tpuexp.typing import Array, JsonObject

HeldOutScores = dict[str, BatchScores]
"""The scores of all examples of each held-out split, by its name."""

_BATCH_SIZE = 8192


def held_out_scores(predictor: Predictor, data: Prepared) -> HeldOutScores:
    """Score the validation split, and the test split if it has labels."""
    scores = {}
    for name in _held_out_splits(data):
        batches = [drop_padding(*scored) for scored in predictor.score(data.splits[name])]
        scores[name] = BatchScores(
            concatenated([batch.scores for batch in batches]),
            concatenated([batch.losses for batch in batches]),
        )
    return scores


def _held_out_splits(data: Prepared) -> list[str]:
    return [n for n in ("validation", "test") if n in data.splits and data.splits[n].labelled]


def concatenated(parts: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def with_labels(split: Split, scored: BatchScores) -> ScoredBatches:
    """Pair the scores of a whole split with its labels, and compute any losses that they lack."""
    start = 0
    for batch in untraced_batches(split, _BATCH_SIZE, with_inputs=False):
        rows, start = slice(start, start + len(batch.ids)), start + len(batch.ids)
        scores = {name: values[rows] for name, values in scored.scores.items()}
        if scored.losses:
            yield batch, BatchScores(scores, {n: v[rows] for n, v in scored.losses.items()})
        else:
            yield batch, with_losses(split.features, batch.tensors, scores)


def to_bytes(scores: HeldOutScores, facts: JsonObject) -> bytes:
    """Return an NPZ file. Its arrays are numbered, since an output may have any name."""
    names, arrays = [], list[Array]()
    for split, scored in scores.items():
        for kind, by_output in vars(scored).items():
            names += [(split, kind, output) for output in by_output or {}]
            arrays += (by_output or {}).values()
    header = json.dumps({"format": FORMAT, "arrays": names, **facts})
    np.savez(buffer := io.BytesIO(), *arrays, facts=np.frombuffer(header.encode(), np.uint8))
    return buffer.getvalue()


def from_bytes(content: bytes) -> tuple[HeldOutScores, JsonObject] | None:
    """Invert `to_bytes`, or return None if the content is damaged."""
    if not zip_files.is_intact(content):
        return None
    with np.load(io.BytesIO(content), allow_pickle=False) as stored:
        facts = json.loads(stored["facts"].tobytes())
        splits: dict[str, dict[str, dict[str, Array]]] = {}
        for number, (split, kind, output) in enumerate(facts.pop("arrays")):
            splits.setdefault(split, {}).setdefault(kind, {})[output] = stored[f"arr_{number}"]
    return {split: BatchScores(**kinds) for split, kinds in splits.items()}, facts


def write_scores(file: Path, scores: HeldOutScores, facts: JsonObject | None = None) -> None:
    with atomic.replacing(file) as scratch:
        scratch.write_bytes(to_bytes(scores, facts or {}))


@dataclass
class MergedPredictor:
    """A model of several members. Its scores are theirs, so it is built only to be saved."""

    data: Prepared
    scores: HeldOutScores
    build: Callable[[], tuple[keras.Model, Features]]
    hardware: Hardware

    @cached_property
    def _built(self) -> tuple[keras.Model, Features]:
        return self.build()

    @property
    def features(self) -> Features:
        return self._built[1]

    @property
    def model(self) -> keras.Model:
        return self._built[0]

    def score(self, split: Split) -> ScoredBatches:
        name = next(name for name, own in self.data.splits.items() if own is split)
        return with_labels(split, self.scores[name])

    def save(self, path: Path) -> None:
        with atomic.replacing(path) as scratch:
            self.model.save(scratch)

    def latency_ms(self) -> float:
        return latency_ms(self.model, self.hardware)


class HeldOut:
    """A fitted model's predictions for the validation split and a labelled test split.

    Unless its scores are kept, they are computed on each reading, so that memory stays flat.
    """

    def __init__(self, predictor: Predictor, data: Prepared, *, keeps_scores: bool) -> None:
        self._predictor, self._data = predictor, data
        self.scores: HeldOutScores = {}
        if isinstance(predictor, MergedPredictor):
            self.scores = predictor.scores
        elif keeps_scores:
            with timed("evaluating"):
                self.scores = held_out_scores(predictor, data)
        self.splits = list(self.scores) or _held_out_splits(data)

    def predictions(self, name: str) -> Iterator[BatchPredictions]:
        split = self._data.splits[name]
        scored = (
            with_labels(split, self.scores[name]) if self.scores else self._predictor.score(split)
        )
        return starmap(drop_padding, scored)

    def metrics(self, name: str) -> dict[str, float]:
        return compute_metrics(self.predictions(name), self._data.splits[name])
