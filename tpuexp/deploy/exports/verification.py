"""Scores an export, and checks that it predicts the same as the run that it was made from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tpuexp.catalog.feature import Features, GeneratedFeature, UnusableValue
from tpuexp.core.events import Task
from tpuexp.data.batches import EvaluationBatches
from tpuexp.data.shards import Split, record_key
from tpuexp.deploy.runtimes import Arrays, Columns, Runtime
from tpuexp.evaluation.scoring import BatchPredictions, compute_metrics, drop_padding
from tpuexp.training.costs import median_ms
from tpuexp.training.objective import with_losses
from tpuexp.typing import Batch

_BATCH_SIZE = 32
# A range clips whatever the calibration missed, so small examples are taken by the thousand.
_CALIBRATION_NUMBERS = 500_000
_CALIBRATION_EXAMPLES = 256, 8192
_TOLERANCE = 0.02  # rounding moves a logit or a standardised value by far less


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, float]
    latency_ms: float
    scores: Arrays


def measure(runtime: Runtime, split: Split, label: str) -> Measurement:
    """Score the split, and time the model on one example."""
    parts: list[Arrays] = []
    generates = any(isinstance(f, GeneratedFeature) for f in split.features.outputs.values())

    def predictions(task: Task) -> Iterator[BatchPredictions]:
        stored = _read_columns(tf.data.TFRecordDataset(list(split.files)), split.features)
        for batch, columns in zip(EvaluationBatches(split, _BATCH_SIZE), stored, strict=True):
            parts.append(scores := runtime.scores(columns))
            # The batch is padded to its full size, so the scores must be too.
            padded = {n: s[np.arange(_BATCH_SIZE) % len(batch.ids)] for n, s in scores.items()}
            task.advance(len(batch.ids))
            # A decoder's loss needs teacher forcing, which an export cannot do.
            tensors = Batch(inputs={}) if generates else batch.tensors
            yield drop_padding(batch, with_losses(split.features, tensors, padded))

    with Task(label, split.examples, "examples") as task:
        metrics = compute_metrics(predictions(task), split)
    if generates:
        del metrics["loss"]
    first = next(_read_columns(tf.data.TFRecordDataset(list(split.files)).take(1), split.features))
    inputs = runtime.inputs(first)
    scores = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return Measurement(metrics, median_ms(lambda: runtime.run(inputs)), scores)


def agreement(features: Features, first: Arrays, second: Arrays) -> float:
    """Return the fraction of examples with the same prediction, or nearly the same scores."""
    is_same = np.ones(len(next(iter(first.values()))), bool)
    for name, feature in features.outputs.items():
        of_example = tuple(range(1, first[name].ndim))
        is_close = np.abs(first[name] - second[name]).max(axis=of_example) <= _TOLERANCE
        with np.errstate(invalid="ignore"):
            pairs = zip(feature.decode(first[name]), feature.decode(second[name]), strict=True)
        is_same &= is_close | np.array([one == other for one, other in pairs])
        is_same &= np.isfinite(second[name]).all(axis=of_example)
    return float(np.mean(is_same))


def agree_on_missing_values(first: Runtime, second: Runtime) -> bool:
    """Compare them on an example with every value missing, which validation data may lack."""
    try:
        missing = {name: [feature.store(None)] for name, feature in first.features.inputs.items()}
    except UnusableValue:
        return True
    return agreement(first.features, first.scores(missing), second.scores(missing)) == 1


def calibration_batches(runtime: Runtime, split: Split) -> Iterator[Arrays]:
    """Yield inputs from all over the split, since it may be sorted by class."""
    size = sum(math.prod(feature.shape) for feature in split.features.inputs.values())
    count = int(np.clip(_CALIBRATION_NUMBERS // size, *_CALIBRATION_EXAMPLES))
    records = tf.data.TFRecordDataset(list(split.files))
    spread = records.shard(max(split.examples // count, 1), 0)
    return map(runtime.inputs, _read_columns(spread, split.features))


def _read_columns(records: tf.data.Dataset, features: Features) -> Iterator[Columns]:
    inputs = features.inputs.items()
    schema = {record_key(name): tf.io.FixedLenFeature([], f.stored_as) for name, f in inputs}
    for batch in records.batch(_BATCH_SIZE):
        columns = tf.io.parse_example(batch, schema)
        yield {name: columns[record_key(name)].numpy().tolist() for name in features.inputs}
