"""Scores a constant prediction, which is what a model has to beat."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tpuexp.data.batches import untraced_batches
from tpuexp.data.shards import Prepared, Split, values_per_example
from tpuexp.evaluation.scoring import BatchPredictions, compute_metrics, drop_padding
from tpuexp.training.objective import with_losses

_MAX_BATCH_VALUES = 500_000  # of whole records, since the inputs are read too


def baselines(data: Prepared, splits: Iterable[str]) -> dict[str, dict[str, float]]:
    return {name: metrics for name in splits if (metrics := _metrics(data.splits[name]))}


def _metrics(split: Split) -> dict[str, float]:
    """Return the metrics of the training split's class shares or mean, for outputs with those."""
    features = split.features
    constants = {name: output.baseline_scores() for name, output in features.outputs.items()}
    scores = {name: row.astype(np.float32) for name, row in constants.items() if row is not None}
    if not scores:
        return {}
    labels = replace(features, inputs={}, outputs={name: features.outputs[name] for name in scores})
    size = max(_MAX_BATCH_VALUES // values_per_example(features), 256)

    def batches() -> Iterator[BatchPredictions]:
        for batch in untraced_batches(split, size, with_inputs=False):
            rows = {name: np.tile(row, (len(batch.ids), 1)) for name, row in scores.items()}
            yield drop_padding(batch, with_losses(labels, batch.tensors, rows))

    metrics = compute_metrics(batches(), split)
    if len(scores) < len(constants):  # the run's loss is that of all its outputs
        del metrics["loss"]
    return metrics
