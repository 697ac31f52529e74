"""Scores a constant prediction or a naive forecast, which is what a model has to beat."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tpuexp.data.batches import untraced_batches
from tpuexp.data.shards import Prepared, values_per_example
from tpuexp.evaluation.scoring import BatchPredictions, compute_metrics, drop_padding
from tpuexp.training.objective import with_losses
from tpuexp.training.predictors import as_output

_MAX_BATCH_VALUES = 500_000  # of whole records, since the inputs are read too


def baselines(data: Prepared, splits: Iterable[str]) -> dict[str, dict[str, float]]:
    return {name: metrics for name in splits if (metrics := _metrics(data, name))}


def _metrics(data: Prepared, name: str) -> dict[str, float]:
    """Return the metrics of the training split's class shares or mean, for outputs with those."""
    split, features = data.splits[name], data.features
    outputs = {n: f for n, f in features.outputs.items() if f.baseline_scores() is not None}
    if not outputs:
        return {}
    labels = replace(features, inputs={}, outputs=outputs)
    size = max(_MAX_BATCH_VALUES // values_per_example(features), 256)
    # Out of fold, the constant may know only what that fold's model did.
    parts = list(zip(split.folds, data.folds, strict=False)) or [(split, data)]

    def batches() -> Iterator[BatchPredictions]:
        for part, fitted in parts:
            constants = {n: fitted.features.outputs[n].baseline_scores() for n in outputs}
            scores = {n: np.array([row], np.float32) for n, row in constants.items()}
            scores = as_output(scores, fitted.features, labels)
            for batch in untraced_batches(part, size, with_inputs=False):
                rows = {n: np.tile(row, (len(batch.ids), 1)) for n, row in scores.items()}
                for n in outputs:
                    own = labels.outputs[n]._baseline_of(np.asarray(batch.tensors["targets"][n]))
                    rows[n] = rows[n] if own is None else own
                yield drop_padding(batch, with_losses(labels, batch.tensors, rows))

    metrics = compute_metrics(batches(), split)
    if len(outputs) < len(features.outputs):  # the run's loss is that of all its outputs
        del metrics["loss"]
    return metrics
