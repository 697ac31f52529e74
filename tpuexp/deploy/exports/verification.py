"""Scores an export beside the run that it was made from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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

_BATCH = 32
_SAMPLES = 256
_SAME_SCORE = 0.02  # rounding moves a logit or a standardised value by far less


@dataclass(frozen=True)
class Checked:
    metrics: dict[str, float]
    latency_ms: float
    scores: Arrays


def checked(runtime: Runtime, split: Split, label: str) -> Checked:
    parts: list[Arrays] = []
    generates = any(isinstance(f, GeneratedFeature) for f in split.features.outputs.values())

    def outcomes(task: Task) -> Iterator[BatchPredictions]:
        stored = _stored(tf.data.TFRecordDataset(list(split.files)), split.features)
        for batch, columns in zip(EvaluationBatches(split, _BATCH), stored, strict=True):
            parts.append(scores := runtime.scores(columns))
            filled = {n: s[np.arange(_BATCH) % len(batch.ids)] for n, s in scores.items()}
            task.advance(len(batch.ids))
            tensors = {} if generates else batch.tensors  # a decoder's loss needs its targets fed
            yield drop_padding(batch, with_losses(split.features, tensors, filled))

    with Task(label, split.examples, "examples") as task:
        metrics = compute_metrics(outcomes(task), split.features)
    if generates:
        del metrics["loss"]
    first = next(_stored(tf.data.TFRecordDataset(list(split.files)).take(1), split.features))
    inputs = runtime.inputs(first)
    scores = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return Checked(metrics, median_ms(lambda: runtime.run(inputs)), scores)


def agreement(features: Features, first: Arrays, second: Arrays) -> float:
    """The share of examples with the same prediction, or as good as the same scores."""
    is_same: Any = True
    for name, feature in features.outputs.items():
        is_close = np.abs(first[name] - second[name]).max(axis=-1) <= _SAME_SCORE
        with np.errstate(invalid="ignore"):
            pairs = zip(feature.decode(first[name]), feature.decode(second[name]), strict=True)
        is_same &= is_close | np.array([one == other for one, other in pairs])
        is_same &= np.isfinite(second[name]).all(axis=-1)
    return float(np.mean(is_same))


def agree_on_blanks(first: Runtime, second: Runtime) -> bool:
    """The validation split may have no blank, and no value that training never saw."""
    try:
        blank = {name: [feature.store(None)] for name, feature in first.features.inputs.items()}
    except UnusableValue:
        return True
    return agreement(first.features, first.scores(blank), second.scores(blank)) == 1


def samples(runtime: Runtime, split: Split) -> Iterator[Arrays]:
    """From all over the split, which may be sorted by class."""
    records = tf.data.TFRecordDataset(list(split.files))
    spread = records.shard(max(split.examples // _SAMPLES, 1), 0)
    return map(runtime.inputs, _stored(spread, split.features))


def _stored(records: Any, features: Features) -> Iterator[Columns]:
    inputs = features.inputs.items()
    schema = {record_key(name): tf.io.FixedLenFeature([], f.stored_as) for name, f in inputs}
    for batch in records.batch(_BATCH):
        columns = tf.io.parse_example(batch, schema)
        yield {name: columns[record_key(name)].numpy().tolist() for name in features.inputs}
