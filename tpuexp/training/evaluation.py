"""One pass over a split: ids, targets and scores together, each example once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpuexp.catalog.feature import Features
from tpuexp.data.batches import EvaluationBatch
from tpuexp.training.engine import Scored


@dataclass(frozen=True)
class Outcomes:
    """The real examples of one batch."""

    ids: list[str]
    scores: dict[str, NDArray[Any]]
    targets: dict[str, NDArray[Any]]
    losses: NDArray[Any] | None


def outcomes(
    score: Callable[[Any], Scored], batches: Iterable[EvaluationBatch]
) -> Iterator[Outcomes]:
    for batch in batches:
        real, scored = len(batch.ids), score(batch.tensors)
        targets = batch.tensors.get("targets", {})
        yield Outcomes(
            ids=batch.ids,
            scores={name: scores[:real] for name, scores in scored.scores.items()},
            targets={name: values.numpy()[:real] for name, values in targets.items()},
            losses=None if scored.losses is None else scored.losses[:real],
        )


def metrics_of(batches: Iterable[Outcomes], features: Features) -> dict[str, float]:
    scorers = {name: feature.scorer() for name, feature in features.outputs.items()}
    loss, examples = 0.0, 0
    for batch in batches:
        assert batch.losses is not None
        loss += float(np.sum(batch.losses, dtype=np.float64))
        examples += len(batch.ids)
        for name, scorer in scorers.items():
            scorer.update(batch.targets[name], batch.scores[name])
    metrics = {
        features.metric_name(name, metric): value
        for name, scorer in scorers.items()
        for metric, value in scorer.result().items()
    }
    return {**metrics, "loss": loss / examples}
