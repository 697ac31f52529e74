"""The `tf.data` pipelines that turn shards into batches of one static shape.

`tpuexp.typing.Batch` says what a batch holds. With `in_step`, the costly work on an input is left
to the compiled step, in `network/step_inputs.py`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from unittest.mock import patch

import tensorflow as tf

from tpuexp.catalog.feature import Feature, InputFeature
from tpuexp.config.hparams import Augmentation
from tpuexp.data.augmenting import Augmenter, apply_view, no_autograph
from tpuexp.data.record_index import RecordIndex, is_worth_indexing
from tpuexp.data.shards import (
    ID_KEY,
    MAX_SHUFFLE_BUFFER,
    WEIGHT_KEY,
    Share,
    Split,
    missing_key,
    record_key,
    rows_of,
    values_per_example,
)
from tpuexp.data.stacks import stacks_of
from tpuexp.data.views import View
from tpuexp.typing import Array, Batch, Inputs

# These are not autotuned, because the order of examples depends on them.
_INTERLEAVED_FILES = 8
_INTERLEAVED_TABLE_FILES = 32  # a table is often sorted, so a batch draws on many stretches of it
_MAX_VALUES_IN_MEMORY = 16_000_000


@dataclass(frozen=True)
class _Parser:
    """Parses a batch of serialized records into tensors."""

    split: Split
    in_step: bool

    @property
    def features(self) -> Mapping[str, InputFeature]:
        """The inputs as the network takes them."""
        return self.split.features.at_size(self.split.image_size).inputs

    def inputs(self, records: tf.Tensor) -> tuple[tf.Tensor, Inputs]:
        """Return the ids and the inputs."""
        features, resized = self.split.features.inputs, self.features
        stored, inputs = _stored_values(records, features), Inputs()
        for key, names in stacks_of(features).items():
            alike = [features[name] for name in names]
            values = alike[0].parse_all(
                alike, tf.stack([stored.pop(record_key(n)) for n in names], 1)
            )
            inputs[key] = tf.ensure_shape(values, [records.shape[0], len(names), *alike[0].shape])
        for name, feature in features.items():
            if record_key(name) not in stored:  # it is in a stack
                continue
            transform = feature.step_transform() if self.in_step else None
            values = (transform or feature).parse(stored[record_key(name)])
            values = tf.ensure_shape(values, [records.shape[0], *feature.shape])
            if transform:
                values = {"values": values, "drawn": {}}
            elif resized[name].shape != feature.shape:
                values = tf.image.resize(values, resized[name].shape[:2], antialias=True)
            inputs[name] = values
        return stored[ID_KEY], inputs

    def with_labels(self, inputs: Inputs, records: tf.Tensor) -> tuple[tf.Tensor, Batch]:
        """Return the records' ids, and a batch of the inputs with any labels the split has."""
        outputs = self.split.features.outputs if self.split.labelled else {}
        incomplete = self.split.missing_labels if self.split.labelled else {}
        stored = _stored_values(records, outputs, flags=list(map(missing_key, incomplete)))
        batch = Batch(inputs=inputs)
        for name, feature in outputs.items():
            target = feature.parse(stored[record_key(name)])
            target = tf.ensure_shape(target, [records.shape[0], *feature.shape])
            batch.setdefault("targets", {})[name] = target
        for name in incomplete:
            batch.setdefault("known", {})[name] = 1 - tf.cast(stored[missing_key(name)], tf.float32)
        return stored[ID_KEY], batch

    def weights(self, records: tf.Tensor) -> tf.Tensor | None:
        """Return the records' weights in float64, if the split has any."""
        if not (self.split.labelled and self.split.total_weight):
            return None
        stored = tf.io.parse_example(records, {WEIGHT_KEY: tf.io.FixedLenFeature([], tf.string)})
        return tf.ensure_shape(
            tf.io.decode_raw(stored[WEIGHT_KEY], tf.float64)[:, 0], records.shape
        )


def _stored_values(
    records: tf.Tensor, features: Mapping[str, Feature], flags: Sequence[str] = ()
) -> dict[str, tf.Tensor]:
    """Return the ids, the features' values and the flags, by their keys. An absent flag is 0.

    `tf.io.parse_example` would add several ops for each key, which is slow in a wide table.
    """
    dtypes = {ID_KEY: "string"} | {record_key(name): f.stored_as for name, f in features.items()}
    required = {dtype: tf.constant([], dtype) for dtype in sorted(set(dtypes.values()))}
    defaults = {key: required[dtype] for key, dtype in dtypes.items()}
    defaults |= dict.fromkeys(flags, tf.zeros((), tf.int64))
    none = tf.constant([], tf.string)
    parsed = tf.raw_ops.ParseExampleV2(
        serialized=records,
        dense_keys=list(defaults),
        dense_defaults=list(defaults.values()),
        dense_shapes=[()] * len(defaults),
        **dict.fromkeys(("names", "sparse_keys", "ragged_keys"), none),
        **dict.fromkeys(("sparse_types", "ragged_value_types", "ragged_split_types"), ()),
        num_sparse=0,
    )
    return dict(zip(defaults, parsed.dense_values, strict=True))


@dataclass(frozen=True)
class EvaluationBatch:
    ids: list[str]
    """The ids of the real examples, which come first. The rest of the batch repeats them."""
    tensors: Batch
    weights: Array | None = None
    """The real examples' weights, as `problem.sample_weight` gives them."""


class EvaluationBatches:
    """Yields every example of a split once, in order. It can be iterated many times."""

    def __init__(
        self,
        split: Split,
        batch_size: int,
        view: View | None = None,
        in_step: bool = False,
        share: Share = (0, 1),
    ) -> None:
        """With a `share`, only its rows of the inputs are parsed. Ids and labels stay whole."""
        parser = _Parser(split, in_step)

        def decode(records: tf.Tensor) -> tuple[tf.Tensor, Batch, tf.Tensor | None]:
            real = tf.shape(records)[0]
            padded = tf.ensure_shape(tf.gather(records, tf.range(batch_size) % real), [batch_size])
            host_ids, inputs = parser.inputs(padded[rows_of(share, batch_size)])
            if view:
                inputs = apply_view(view, inputs, host_ids, parser.features)
            ids, batch = parser.with_labels(inputs, padded)
            return ids[:real], batch, parser.weights(records)

        records = tf.data.TFRecordDataset(list(split.files)).batch(batch_size)
        decoded = records.map(no_autograph(decode), tf.data.AUTOTUNE, deterministic=True)
        self._dataset = without_autotuning(decoded.prefetch(2))
        self.element_spec = self._dataset.element_spec[1]
        self.examples, self.features = split.examples, split.features
        self._in_memory: list[EvaluationBatch] | None = None
        values = split.examples * values_per_example(split.features)
        self._fits_in_memory = values <= _MAX_VALUES_IN_MEMORY

    def __iter__(self) -> Iterator[EvaluationBatch]:
        if self._in_memory is None and self._fits_in_memory:
            self._in_memory = list(self._read())
        return self._read() if self._in_memory is None else iter(self._in_memory)

    def _read(self) -> Iterator[EvaluationBatch]:
        return (_evaluation_batch(*element) for element in self._dataset)


def untraced_batches(split: Split, size: int, *, with_inputs: bool) -> Iterator[EvaluationBatch]:
    """Yield batches without padding. For a few large ones, tracing would take longer."""
    parser = _Parser(split, in_step=False)
    for records in without_autotuning(tf.data.TFRecordDataset(list(split.files)).batch(size)):
        inputs = parser.inputs(records)[1] if with_inputs else {}
        yield _evaluation_batch(*parser.with_labels(inputs, records), parser.weights(records))


def _evaluation_batch(ids: tf.Tensor, tensors: Batch, weights: tf.Tensor | None) -> EvaluationBatch:
    names = [text.decode() for text in ids.numpy()]
    return EvaluationBatch(names, tensors, None if weights is None else weights.numpy())


class FlippedBatches:
    """Yields the first view's batches, each with the other views' inputs under `flipped`."""

    def __init__(self, views: Sequence[EvaluationBatches]) -> None:
        self.views = views

    def __iter__(self) -> Iterator[EvaluationBatch]:
        for first, *others in zip(*self.views, strict=True):
            batch = first.tensors.copy()
            if others:
                batch["flipped"] = [other.tensors["inputs"] for other in others]
            yield EvaluationBatch(first.ids, batch, first.weights)


class TrainingBatches:
    """An endless stream in which each step's batch depends only on the seed and the step."""

    def __init__(
        self,
        split: Split,
        batch_size: int,
        augmentation: Augmentation,
        class_weights: Mapping[str, Sequence[float] | None],
        views: int | None = None,
        copies: Sequence[Sequence[str]] = (),
        in_step: bool = False,
    ) -> None:
        """Epochs cycle through `views` fixed views, and through the `copies` of the files."""
        self._split, self._views, self._parser = split, views, _Parser(split, in_step)
        self._files = [list(files) for files in copies or [split.files]]
        self._augmentation = augmentation
        self._class_weights = class_weights
        self.batch_size = batch_size
        self.examples = split.examples
        self.steps_per_epoch = math.ceil(split.examples / batch_size)
        # It is traced once, so that a trial with another seed or first step builds nothing.
        self._traced = tf.function(self._pipeline, autograph=False)

    def dataset(self, seed: int, first_step: int = 0, share: Share = (0, 1)) -> tf.data.Dataset:
        return self._start(seed, first_step, share, with_ids=False)

    def batch_at(self, seed: int, step: int) -> Batch:
        """Return that step's batch again, with its `ids`."""
        batch: Batch = next(iter(self._start(seed, step, (0, 1), with_ids=True)))
        return batch

    def _start(self, seed: int, step: int, share: Share, *, with_ids: bool) -> tf.data.Dataset:
        # A shuffle's trace holds the global seed, so that must not vary. Setting it would drop
        # every compiled function.
        with patch("tensorflow.python.eager.context.global_seed", lambda: 1):
            start = tf.constant(seed, tf.int64), tf.constant(step, tf.int64)
            dataset = self._traced(*start, share, with_ids)
        return without_autotuning(dataset)

    def _pipeline(
        self, seed: tf.Tensor, first_step: tf.Tensor, share: Share, with_ids: bool
    ) -> tf.data.Dataset:
        host_rows, index = rows_of(share, self.batch_size), None
        if share[1] > 1 and is_worth_indexing(self._files[0], self.examples):
            index = RecordIndex([file for files in self._files for file in files])
        read = no_autograph(index.positions) if index else tf.data.TFRecordDataset

        def decode(step: tf.Tensor, batch: tf.Tensor) -> Batch:
            records = index.read(batch[host_rows]) if index else batch[host_rows]
            return self._decode(records, host_rows, step, seed, with_ids)

        epochs = tf.data.Dataset.range(first_step // self.steps_per_epoch, 2**31)
        records = epochs.flat_map(no_autograph(lambda epoch: self._epoch(seed, epoch, read)))
        steps = records.skip(first_step % self.steps_per_epoch).enumerate(first_step)
        if with_ids:
            steps = steps.take(1)
        decoded = steps.map(no_autograph(decode), tf.data.AUTOTUNE, deterministic=True)
        return decoded.prefetch(tf.data.AUTOTUNE)

    def _epoch(
        self, run_seed: tf.Tensor, epoch: tf.Tensor, read: Callable[[tf.Tensor], tf.data.Dataset]
    ) -> tf.data.Dataset:
        """Return one epoch's shuffled records, in full batches."""
        split, names = self._split, tf.gather(self._files, epoch % len(self._files))
        seed = tf.random.stateless_uniform([], tf.stack([~run_seed, epoch]), 1, 2**31 - 1, tf.int64)
        has_small_rows = split.shuffle_buffer == MAX_SHUFFLE_BUFFER
        interleaved = _INTERLEAVED_TABLE_FILES if has_small_rows else _INTERLEAVED_FILES
        files = tf.data.Dataset.from_tensor_slices(names)
        records = files.shuffle(len(split.files), seed, reshuffle_each_iteration=False).interleave(
            read,
            cycle_length=min(interleaved, len(split.files)),
            block_length=4,
            # Threads hide an object store's latency; on a disk they only cost.
            num_parallel_calls=tf.data.AUTOTUNE if "://" in split.files[0] else None,
        )
        records = records.shuffle(split.shuffle_buffer, seed, reshuffle_each_iteration=False)
        # Real examples pad the last batch, since zeros or one repeated would skew BatchNorm.
        padding = files.flat_map(read).repeat().take(-split.examples % self.batch_size)
        return records.concatenate(padding).batch(self.batch_size, drop_remainder=True)

    def _decode(
        self, records: tf.Tensor, rows: slice, step: tf.Tensor, seed: tf.Tensor, with_ids: bool
    ) -> Batch:
        ids, inputs = self._parser.inputs(records)
        _, batch = self._parser.with_labels(inputs, records)
        known = batch.pop("known", {})
        if self._augmentation.is_on:
            batch = self._augment(batch, ids, rows, seed, step)
        first = (step % self.steps_per_epoch) * self.batch_size
        position = first + tf.range(rows.start, rows.stop, dtype=tf.int64)
        is_real = tf.cast(position < self.examples, tf.float32)
        row_weights = self._parser.weights(records)
        batch["weights"] = loss_weights(self._split, is_real, self.batch_size, known, row_weights)
        for name, weights in self._class_weights.items():
            if weights is None:
                continue
            class_weight = tf.reduce_sum(batch["targets"][name] * weights, axis=-1)
            if "mixing" in batch:  # the step has yet to blend the examples, and so their weights
                batch.setdefault("class_weights", {})[name] = class_weight
            else:
                batch["weights"][name] *= class_weight
        if with_ids:
            batch["ids"] = ids
        return batch

    def _augment(
        self, batch: Batch, ids: tf.Tensor, rows: slice, seed: tf.Tensor, step: tf.Tensor
    ) -> Batch:
        settings, features = self._augmentation, self._parser.features
        augmenter = Augmenter(features, settings, seed, step, self.batch_size, rows)
        if self._views:
            number = step // self.steps_per_epoch % self._views
            view = View(augmentation=settings.of_one_example, number=number)
            batch["inputs"] = apply_view(view, batch["inputs"], ids, features)
        else:
            batch["inputs"] = augmenter.augment(batch["inputs"])
        return augmenter.mix(batch) if settings.mixes else batch


def loss_weights(
    split: Split,
    is_real: tf.Tensor,
    batch_size: int,
    known: Mapping[str, tf.Tensor],
    row_weights: "tf.Tensor | Array | None",
) -> dict[str, tf.Tensor]:
    """Return each example's share of a step's loss, for each output."""
    # All steps have one divisor, so an example in a short last batch counts as any other does.
    share = is_real / min(batch_size, split.examples)
    if row_weights is not None and split.total_weight:
        # With a mean of 1, the scale of the weights changes neither step sizes nor clipping.
        share *= tf.cast(row_weights / split.total_weight * split.examples, tf.float32)
    outputs = split.features.outputs.items()
    return {name: share * output.weight * known.get(name, 1.0) for name, output in outputs}


def without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turn the autotuner off. AUTOTUNE then means one call for each core, up to 16.

    The autotuner's thread can miss that its iterator is dropped, and sleep on for up to a minute,
    while whoever dropped it waits.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
