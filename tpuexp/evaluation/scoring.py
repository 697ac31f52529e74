"""Scores a split batch by batch, and computes its metrics with each example counted once."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tpuexp.catalog.feature import OutputFeature
from tpuexp.catalog.loss import CombinedScorer
from tpuexp.typing import Array

if TYPE_CHECKING:
    from tpuexp.data.batches import EvaluationBatch
    from tpuexp.data.shards import Split


@dataclass(frozen=True)
class BatchScores:
    """Each output's raw scores for one padded batch, and its losses if the batch has labels."""

    scores: Mapping[str, Array]
    losses: Mapping[str, Array] | None = None


@dataclass(frozen=True)
class BatchPredictions:
    """The ids, scores, targets and losses of one batch, without its padding."""

    ids: list[str]
    scores: dict[str, Array]
    targets: dict[str, Array]
    losses: dict[str, Array]
    known: dict[str, Array]
    """For the outputs with missing labels, which examples have a label."""
    weights: Array | None = None
    """Each example's weight as the data gives it, if `problem.sample_weight` is set."""

    def has_label(self, output: str) -> Array:
        return self.known.get(output, np.ones(len(self.ids), bool))


def drop_padding(batch: EvaluationBatch, scored: BatchScores) -> BatchPredictions:
    def real_rows(arrays: Mapping[str, Array] | None) -> dict[str, Array]:
        return {name: np.asarray(rows)[: len(batch.ids)] for name, rows in (arrays or {}).items()}

    return BatchPredictions(
        ids=batch.ids,
        scores=real_rows(scored.scores),
        targets=real_rows(batch.tensors.get("targets")),
        losses=real_rows(scored.losses),
        known={name: flags > 0 for name, flags in real_rows(batch.tensors.get("known")).items()},
        weights=batch.weights,
    )


def compute_metrics(batches: Iterable[BatchPredictions], split: Split) -> dict[str, float]:
    """Return every output's metrics over its labelled examples, and the mean loss."""
    features, scorers = split.features, dict[str, CombinedScorer]()
    loss = total_weight = 0.0
    for batch in batches:
        weights = np.ones(len(batch.ids)) if batch.weights is None else batch.weights
        loss += sum(float(np.sum(losses * weights)) for losses in batch.losses.values())
        labelled = {name: batch.has_label(name) for name in batch.scores}
        total_weight += float(weights[np.any(list(labelled.values()), axis=0)].sum())
        for name, rows in labelled.items():
            if rows.any():
                if name not in scorers:
                    output = _for_split(features.outputs[name], split.unseen_labels.get(name, ()))
                    scorers[name] = output._full_scorer(weighted=batch.weights is not None)
                own = None if batch.weights is None else weights[rows]
                scorers[name].update(batch.targets[name][rows], batch.scores[name][rows], own)
    metrics = {
        features.metric_name(name, metric): value
        for name in features.outputs
        if name in scorers
        for metric, value in scorers[name].result().items()
    }
    return {**metrics, "loss": loss / total_weight}


def mean_loss(batch: BatchPredictions) -> float:
    """Return one batch's `loss`, without the time that its other metrics take."""
    return float(np.average(sum(batch.losses.values()), weights=batch.weights))


def _for_split(output: OutputFeature, unseen_labels: Sequence[str]) -> OutputFeature:
    output = copy.copy(output)
    vars(output)["unseen_count"] = max(len(unseen_labels), 1)
    return output
