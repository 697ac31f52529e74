"""One pass over a split: ids, targets and scores together, each example once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpuexp.catalog.feature import Features, Scorer
from tpuexp.data.batches import EvaluationBatch


@dataclass(frozen=True)
class Scored:
    """For each output, one batch's raw scores, and if it is labelled each example's loss."""

    scores: Mapping[str, NDArray[Any]]
    losses: Mapping[str, NDArray[Any]] | None = None


@dataclass(frozen=True)
class Outcomes:
    """The real examples of one batch."""

    ids: list[str]
    scores: dict[str, NDArray[Any]]
    targets: dict[str, NDArray[Any]]
    losses: dict[str, NDArray[Any]]
    known: dict[str, NDArray[Any]]
    """For the outputs with blank labels, which examples have one."""


def outcomes(
    score: Callable[[Any], Scored], batches: Iterable[EvaluationBatch]
) -> Iterator[Outcomes]:
    return (outcome_of(batch, score(batch.tensors)) for batch in batches)


def outcome_of(batch: EvaluationBatch, scored: Scored) -> Outcomes:
    real, targets = len(batch.ids), batch.tensors.get("targets", {})
    return Outcomes(
        ids=batch.ids,
        scores={name: scores[:real] for name, scores in scored.scores.items()},
        targets={name: values.numpy()[:real] for name, values in targets.items()},
        losses={name: losses[:real] for name, losses in (scored.losses or {}).items()},
        known={n: k.numpy()[:real] > 0 for n, k in batch.tensors.get("known", {}).items()},
    )


def metrics_of(batches: Iterable[Outcomes], features: Features) -> dict[str, float]:
    scorers: dict[str, Scorer] = {}
    loss, examples = 0.0, 0
    for batch in batches:
        loss += float(np.sum(list(batch.losses.values()), dtype=np.float64))
        everyone = np.ones(len(batch.ids), bool)
        known = {name: batch.known.get(name, everyone) for name in features.outputs}
        examples += int(np.any(list(known.values()), axis=0).sum())
        for name, rows in known.items():
            if rows.any():
                scorers[name] = scorers.get(name) or features.outputs[name].scorer()
                scorers[name].update(batch.targets[name][rows], batch.scores[name][rows])
    metrics = {
        features.metric_name(name, metric): value
        for name in features.outputs
        if name in scorers
        for metric, value in scorers[name].result().items()
    }
    return {**metrics, "loss": loss / examples}
