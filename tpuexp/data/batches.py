"""`tf.data` pipelines from shards to batches of one static shape.

A batch has `inputs`, and if it is labelled `targets`, each by feature name. A training batch also
has `weights` for each output, such that the weighted sum of its losses is the batch's loss.
Where some labels are blank, `known` tells for those outputs which are not. With test-time flips,
`flipped` lists further `inputs` for the same examples.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tpuexp.catalog.feature import Tensor
from tpuexp.config.hparams import Augmentation
from tpuexp.data.shards import (
    ID_KEY,
    MOST_SHUFFLED,
    Split,
    blank_key,
    record_key,
    values_an_example,
)
from tpuexp.data.views import Inputs, View

Batch = dict[str, Any]

# Not autotuned, because the order of examples depends on them.
_FILES_AT_ONCE = 8
_FILES_OF_ROWS_AT_ONCE = 32  # a table is often sorted, so a batch draws on many stretches of it
_VALUES_KEPT_IN_MEMORY = 16_000_000


@dataclass(frozen=True)
class EvaluationBatch:
    ids: list[str]
    """Of the real examples, which come first. The rest of the batch repeats them."""
    tensors: Batch


class EvaluationBatches:
    """Every example of a split once, in order. It can be iterated again and again."""

    def __init__(self, split: Split, batch_size: int, view: View | None = None) -> None:
        def decode(records: Tensor) -> tuple[Tensor, Batch]:
            real = tf.shape(records)[0]
            filled = tf.ensure_shape(tf.gather(records, tf.range(batch_size) % real), [batch_size])
            ids, batch = _parse(filled, split)
            if view:
                batch["inputs"] = view.of(batch["inputs"], ids, split.features.inputs)
            return ids[:real], batch

        records = tf.data.TFRecordDataset(list(split.files)).batch(batch_size)
        decode = tf.autograph.experimental.do_not_convert(decode)
        self._dataset = records.map(decode, tf.data.AUTOTUNE, deterministic=True).prefetch(2)
        self._kept: list[EvaluationBatch] | None = None
        values = values_an_example(split.features)
        self._is_small = split.examples * values <= _VALUES_KEPT_IN_MEMORY
        self.examples = split.examples

    def __iter__(self) -> Iterator[EvaluationBatch]:
        if self._kept is None and self._is_small:
            self._kept = list(self._read())
        return self._read() if self._kept is None else iter(self._kept)

    def _read(self) -> Iterator[EvaluationBatch]:
        for ids, batch in self._dataset:
            yield EvaluationBatch([text.decode() for text in ids.numpy()], batch)


class FlippedBatches:
    """The batches of the first view, each with the inputs of the others."""

    def __init__(self, views: Sequence[EvaluationBatches]) -> None:
        self._views = views

    def __iter__(self) -> Iterator[EvaluationBatch]:
        for first, *others in zip(*self._views, strict=True):
            flipped = {"flipped": [other.tensors["inputs"] for other in others]} if others else {}
            yield EvaluationBatch(first.ids, first.tensors | flipped)


class TrainingBatches:
    """An endless stream in which each step's batch depends on the seed and the step alone."""

    def __init__(
        self,
        split: Split,
        batch_size: int,
        augmentation: Augmentation,
        class_weights: Mapping[str, Sequence[float] | None],
        views: int | None = None,
        copies: Sequence[Sequence[str]] = (),
    ) -> None:
        """With `views`, epochs take so many fixed ones in turn, each from its copy of the files."""
        self._split, self._views = split, views
        self._files = [list(files) for files in copies or [split.files]]
        self.batch_size = batch_size
        self._augmentation = augmentation
        self._class_weights = class_weights
        self.examples = split.examples
        self.steps_per_epoch = math.ceil(split.examples / batch_size)
        # Traced once, so that a trial with another seed or starting point builds nothing.
        self._traced = tf.function(self._dataset, autograph=False)
        self._traced_for: set[Any] = set()

    def dataset(self, seed: int, first_step: int = 0, share: tuple[int, int] = (0, 1)) -> Any:
        """With a `share` of (i, n), each batch is the i-th n-th of the whole one."""
        return self._made(seed, first_step, share, False)

    def batch_at(self, seed: int, step: int) -> Batch:
        """That step's batch once more, with its `ids`."""
        return dict(next(iter(self._made(seed, step, (0, 1), True))))

    def _made(self, seed: int, first_step: int, *settings: Any) -> Any:
        if settings not in self._traced_for:
            # A shuffle's trace holds the global seed, so that must not vary. Setting it drops
            # every compiled function, so it is set only before a trace.
            tf.random.set_seed(1)
            self._traced_for.add(settings)
        return self._traced(
            tf.constant(seed, tf.int64), tf.constant(first_step, tf.int64), *settings
        )

    def _dataset(
        self, seed: Tensor, first_step: Tensor, share: tuple[int, int], with_ids: bool
    ) -> Any:
        size = self.batch_size // share[1]
        own = slice(share[0] * size, (share[0] + 1) * size)
        plain = tf.autograph.experimental.do_not_convert
        epochs = tf.data.Dataset.range(first_step // self.steps_per_epoch, 2**31)
        records = epochs.flat_map(plain(lambda epoch: self._epoch(seed, epoch)))
        steps = records.skip(first_step % self.steps_per_epoch).enumerate(first_step)
        if with_ids:
            steps = steps.take(1)
        decode = plain(lambda step, batch: self._decode(batch, own, step, seed, with_ids))
        return steps.map(decode, tf.data.AUTOTUNE, deterministic=True).prefetch(tf.data.AUTOTUNE)

    def _epoch(self, run_seed: Tensor, epoch: Tensor) -> Any:
        split, names = self._split, tf.gather(self._files, epoch % len(self._files))
        seed = tf.random.stateless_uniform([], tf.stack([~run_seed, epoch]), 1, 2**31 - 1, tf.int64)
        at_once = (
            _FILES_OF_ROWS_AT_ONCE if split.shuffle_buffer == MOST_SHUFFLED else _FILES_AT_ONCE
        )
        files = tf.data.Dataset.from_tensor_slices(names)
        records = files.shuffle(len(split.files), seed, reshuffle_each_iteration=False).interleave(
            tf.data.TFRecordDataset,
            cycle_length=min(at_once, len(split.files)),
            block_length=4,
            # Threads hide an object store's latency; on a disk they only cost.
            num_parallel_calls=tf.data.AUTOTUNE if "://" in split.files[0] else None,
        )
        records = records.shuffle(split.shuffle_buffer, seed, reshuffle_each_iteration=False)
        # Real examples fill the last batch, since zeros or one repeated would skew BatchNorm.
        filling = tf.data.TFRecordDataset(names).repeat()
        filling = filling.take(-split.examples % self.batch_size)
        return records.concatenate(filling).batch(self.batch_size, drop_remainder=True)

    def _decode(
        self, records: Tensor, own: slice, step: Tensor, seed: Tensor, with_ids: bool
    ) -> Batch:
        size, features = self.batch_size, self._split.features
        ids, batch = _parse(records[own], self._split)
        known = batch.pop("known", {})
        if self._augmentation.is_on:
            batch = self._augmented(batch, ids, seed + (own.start << 32), step)
        position = (step % self.steps_per_epoch) * size + tf.range(
            own.start, own.stop, dtype=tf.int64
        )
        is_real = tf.cast(position < self._split.examples, tf.float32)
        # One divisor for all steps: an example in a short last batch counts as any other does.
        share = is_real / min(size, self._split.examples)
        batch["weights"] = {
            name: share * output.weight * known.get(name, 1.0)
            for name, output in features.outputs.items()
        }
        for name, weights in self._class_weights.items():
            if weights is not None:
                batch["weights"][name] *= tf.reduce_sum(batch["targets"][name] * weights, axis=-1)
        return batch | ({"ids": ids} if with_ids else {})

    def _augmented(self, batch: Batch, ids: Tensor, seed: Tensor, step: Tensor) -> Batch:
        settings, features = self._augmentation, self._split.features.inputs
        *seeds, mixing_seed = tf.unstack(tf.random.split(tf.stack([seed, step]), len(features) + 1))
        if self._views:
            view = View((), settings.of_one_example, step // self.steps_per_epoch % self._views)
            inputs = view.of(batch["inputs"], ids, features)
        else:
            inputs = {
                name: feature.augment(batch["inputs"][name], settings, own_seed)
                for (name, feature), own_seed in zip(features.items(), seeds, strict=True)
            }
        targets = batch["targets"]
        if settings.mixes:
            ((name, feature),) = features.items()
            mixed = feature.mix(inputs[name], _partners(inputs[name]), settings, mixing_seed)
            if mixed is not None:
                inputs[name], share = mixed
                targets = {key: _blend(target, share) for key, target in targets.items()}
        return {"inputs": inputs, "targets": targets}


def _parse(records: Tensor, split: Split) -> tuple[Tensor, Batch]:
    groups: dict[str, Mapping[str, Any]] = {"inputs": split.features.inputs}
    if split.labelled:
        groups["targets"] = split.features.outputs
    schema = {ID_KEY: tf.io.FixedLenFeature([], tf.string)}
    for features in groups.values():
        for name, feature in features.items():
            schema[record_key(name)] = tf.io.FixedLenFeature([], tf.as_dtype(feature.stored_as))
    with_blanks = split.blank_labels if split.labelled else {}
    schema |= {blank_key(name): tf.io.FixedLenFeature([], tf.int64, 0) for name in with_blanks}
    stored = tf.io.parse_example(records, schema)
    size = records.shape[0]
    batch = {
        group: {
            name: tf.ensure_shape(feature.parse(stored[record_key(name)]), [size, *feature.shape])
            for name, feature in features.items()
        }
        for group, features in groups.items()
    }
    if split.image_size:
        batch["inputs"] = _reduced(batch["inputs"], split)
    if with_blanks:
        batch["known"] = {n: 1 - tf.cast(stored[blank_key(n)], tf.float32) for n in with_blanks}
    return stored[ID_KEY], batch


def _reduced(inputs: Inputs, split: Split) -> Inputs:
    wanted = split.features.at_size(split.image_size).inputs
    return {
        name: tf.image.resize(values, wanted[name].shape[:2], antialias=True)
        if wanted[name].shape != split.features.inputs[name].shape
        else values
        for name, values in inputs.items()
    }


def _partners(values: Tensor) -> Tensor:
    return tf.roll(values, 1, axis=0)


def _blend(targets: Tensor, share: Tensor) -> Tensor:
    share = tf.reshape(share, [-1] + [1] * (targets.shape.rank - 1))
    return share * targets + (1 - share) * _partners(targets)
