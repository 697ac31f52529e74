"""`tf.data` pipelines from shards to batches of one static shape.

A batch has `inputs`, and if it is labelled `targets`, each by feature name. A training batch also
has `weights` for each output, such that the weighted sum of its losses is the batch's loss.
Where some labels are blank, `known` tells for those outputs which are not. With test-time flips,
`flipped` lists further `inputs` for the same examples.

With `in_step`, the costly work on an input is left to the compiled step, in
`training/step_inputs.py`. `mixing` and `class_weights` then tell it how to blend the examples.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import tensorflow as tf

from tpuexp.config.hparams import Augmentation
from tpuexp.data.augmenting import Augmenter
from tpuexp.data.parsing import Parser
from tpuexp.data.record_index import RecordIndex, is_worth_indexing
from tpuexp.data.shards import MOST_SHUFFLED, Split, values_per_example
from tpuexp.data.views import View
from tpuexp.typing import Batch, Tensor

Share = tuple[int, int]
"""(i, n) stands for the i-th of n equal parts of a batch."""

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

    def __init__(
        self,
        split: Split,
        batch_size: int,
        view: View | None = None,
        in_step: bool = False,
        share: Share = (0, 1),
    ) -> None:
        """With a `share`, the inputs are of that share alone. Ids and labels are always whole."""
        parser = Parser(split, in_step)

        def decode(records: Tensor) -> tuple[Tensor, Batch]:
            real = tf.shape(records)[0]
            filled = tf.ensure_shape(tf.gather(records, tf.range(batch_size) % real), [batch_size])
            own_ids, inputs = parser.inputs(filled[rows_of(share, batch_size)])
            if view:
                inputs = view.of(inputs, own_ids, parser.features)
            ids, labels = parser.labels(filled)
            return ids[:real], {"inputs": inputs, **labels}

        records = tf.data.TFRecordDataset(list(split.files)).batch(batch_size)
        decode = tf.autograph.experimental.do_not_convert(decode)
        decoded = records.map(decode, tf.data.AUTOTUNE, deterministic=True)
        self._dataset = without_autotuning(decoded.prefetch(2))
        self.element_spec = self._dataset.element_spec[1]
        self._kept: list[EvaluationBatch] | None = None
        values = values_per_example(split.features)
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
        in_step: bool = False,
    ) -> None:
        """With `views`, epochs take so many fixed ones in turn, each from its copy of the files."""
        self._split, self._views, self._parser = split, views, Parser(split, in_step)
        self._files = [list(files) for files in copies or [split.files]]
        self.batch_size = batch_size
        self._augmentation = augmentation
        self._class_weights = class_weights
        self.examples = split.examples
        self.steps_per_epoch = math.ceil(split.examples / batch_size)
        # Traced once, so that a trial with another seed or starting point builds nothing.
        self._traced = tf.function(self._dataset, autograph=False)

    def dataset(self, seed: int, first_step: int = 0, share: Share = (0, 1)) -> Any:
        return without_autotuning(self._made(seed, first_step, share, False))

    def batch_at(self, seed: int, step: int) -> Batch:
        """That step's batch once more, with its `ids`."""
        return dict(next(iter(without_autotuning(self._made(seed, step, (0, 1), True)))))

    def _made(self, seed: int, first_step: int, *settings: Any) -> Any:
        # A shuffle's trace holds the global seed, so that must not vary. Setting it would drop
        # every compiled function.
        with patch("tensorflow.python.eager.context.global_seed", lambda: 1):
            start = tf.constant(seed, tf.int64), tf.constant(first_step, tf.int64)
            return self._traced(*start, *settings)

    def _dataset(self, seed: Tensor, first_step: Tensor, share: Share, with_ids: bool) -> Any:
        own, index = rows_of(share, self.batch_size), None
        if share[1] > 1 and is_worth_indexing(self._files[0], self.examples):
            index = RecordIndex([file for files in self._files for file in files])
        plain = tf.autograph.experimental.do_not_convert
        read = plain(index.places) if index else tf.data.TFRecordDataset

        def decode(step: Tensor, batch: Tensor) -> Batch:
            records = index.records(batch[own]) if index else batch[own]
            return self._decode(records, own, step, seed, with_ids)

        epochs = tf.data.Dataset.range(first_step // self.steps_per_epoch, 2**31)
        records = epochs.flat_map(plain(lambda epoch: self._epoch(seed, epoch, read)))
        steps = records.skip(first_step % self.steps_per_epoch).enumerate(first_step)
        if with_ids:
            steps = steps.take(1)
        decoded = steps.map(plain(decode), tf.data.AUTOTUNE, deterministic=True)
        return decoded.prefetch(tf.data.AUTOTUNE)

    def _epoch(self, run_seed: Tensor, epoch: Tensor, read: Callable[[Tensor], Any]) -> Any:
        split, names = self._split, tf.gather(self._files, epoch % len(self._files))
        seed = tf.random.stateless_uniform([], tf.stack([~run_seed, epoch]), 1, 2**31 - 1, tf.int64)
        at_once = (
            _FILES_OF_ROWS_AT_ONCE if split.shuffle_buffer == MOST_SHUFFLED else _FILES_AT_ONCE
        )
        files = tf.data.Dataset.from_tensor_slices(names)
        records = files.shuffle(len(split.files), seed, reshuffle_each_iteration=False).interleave(
            read,
            cycle_length=min(at_once, len(split.files)),
            block_length=4,
            # Threads hide an object store's latency; on a disk they only cost.
            num_parallel_calls=tf.data.AUTOTUNE if "://" in split.files[0] else None,
        )
        records = records.shuffle(split.shuffle_buffer, seed, reshuffle_each_iteration=False)
        # Real examples fill the last batch, since zeros or one repeated would skew BatchNorm.
        filling = files.flat_map(read).repeat().take(-split.examples % self.batch_size)
        return records.concatenate(filling).batch(self.batch_size, drop_remainder=True)

    def _decode(
        self, records: Tensor, own: slice, step: Tensor, seed: Tensor, with_ids: bool
    ) -> Batch:
        size, features = self.batch_size, self._split.features
        ids, inputs = self._parser.inputs(records)
        batch = {"inputs": inputs, **self._parser.labels(records)[1]}
        known = batch.pop("known", {})
        if self._augmentation.is_on:
            batch = self._augmented(batch, ids, own, seed, step)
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
            if weights is None:
                continue
            of_class = tf.reduce_sum(batch["targets"][name] * weights, axis=-1)
            if "mixing" in batch:
                batch.setdefault("class_weights", {})[name] = of_class
            else:
                batch["weights"][name] *= of_class
        return batch | ({"ids": ids} if with_ids else {})

    def _augmented(
        self, batch: Batch, ids: Tensor, own: slice, seed: Tensor, step: Tensor
    ) -> Batch:
        settings, features = self._augmentation, self._parser.features
        augmenter = Augmenter(features, settings, seed, step, self.batch_size, own)
        if self._views:
            view = View((), settings.of_one_example, step // self.steps_per_epoch % self._views)
            batch = batch | {"inputs": view.of(batch["inputs"], ids, features)}
        else:
            batch = batch | {"inputs": augmenter.varied(batch["inputs"])}
        return augmenter.mixed(batch) if settings.mixes else batch


def rows_of(share: Share, batch_size: int) -> slice:
    size = batch_size // share[1]
    return slice(share[0] * size, (share[0] + 1) * size)


def without_autotuning(dataset: Any) -> Any:
    """AUTOTUNE then means one call for each core, up to 16.

    The autotuner's thread can miss that its iterator is dropped, and sleep on for up to a minute,
    while whoever dropped it waits.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
