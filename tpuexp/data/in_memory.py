"""Training batches of a small table, which is parsed once and then only shuffled.

Reading and parsing a row takes about as long as a small network needs to train on it.
"""

import math
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tpuexp.data.augmenting import no_autograph
from tpuexp.data.batches import loss_weights, untraced_batches, without_autotuning
from tpuexp.data.shards import Share, Split, rows_of, values_per_example
from tpuexp.typing import Batch, Tensor

_MAX_VALUES = 8_000_000


def fits_in_memory(split: Split) -> bool:
    inputs = split.features.inputs.values()
    has_files = any(feature.is_picture or feature.raw_type == "file" for feature in inputs)
    return not has_files and split.examples * values_per_example(split.features) <= _MAX_VALUES


class InMemoryBatches:
    """An endless stream in which each step's batch depends only on the seed and the step."""

    def __init__(
        self, split: Split, batch_size: int, class_weights: Mapping[str, Sequence[float] | None]
    ) -> None:
        self.batch_size, self.examples = batch_size, split.examples
        self.steps_per_epoch = math.ceil(split.examples / batch_size)
        whole = next(untraced_batches(split, split.examples, with_inputs=True))
        self._ids, self._all = tf.constant(whole.ids), whole.tensors
        self._all["weights"] = loss_weights(
            split, tf.ones(split.examples), batch_size, self._all.pop("known", {}), whole.weights
        )
        for name, weights in class_weights.items():
            if weights is not None:
                self._all["weights"][name] *= tf.reduce_sum(
                    self._all["targets"][name] * weights, -1
                )
        # It is traced once, so that a trial with another seed or first step builds nothing.
        self._traced = tf.function(self._pipeline, autograph=False)

    def dataset(self, seed: int, first_step: int = 0, share: Share = (0, 1)) -> tf.data.Dataset:
        start = tf.constant(seed, tf.int64), tf.constant(first_step, tf.int64)
        return without_autotuning(self._traced(*start, share))

    def batch_at(self, seed: int, step: int) -> Batch:
        """Return that step's batch again, with its `ids`."""
        batch: Batch = next(iter(self.dataset(seed, step)))
        epoch, within = divmod(step, self.steps_per_epoch)
        order = self._order(tf.constant(seed, tf.int64), tf.constant(epoch, tf.int64))
        batch["ids"] = tf.gather(self._ids, order[within])
        return batch

    def _pipeline(self, seed: Tensor, first_step: Tensor, share: Share) -> tf.data.Dataset:
        rows = rows_of(share, self.batch_size)

        def batches(epoch: Tensor) -> tf.data.Dataset:
            order = self._order(seed, epoch)[:, rows]
            steps = tf.nest.map_structure(lambda values: tf.gather(values, order), self._all)
            is_real = tf.cast(self._places()[:, rows] < self.examples, tf.float32)
            steps["weights"] = {name: own * is_real for name, own in steps["weights"].items()}
            return tf.data.Dataset.from_tensor_slices(steps)

        epochs = tf.data.Dataset.range(first_step // self.steps_per_epoch, 2**31)
        return epochs.flat_map(no_autograph(batches)).skip(first_step % self.steps_per_epoch)

    def _order(self, seed: Tensor, epoch: Tensor) -> Tensor:
        """Return the examples of each step. The first ones come again, to fill the last batch."""
        draws = tf.random.stateless_uniform([self.examples], [~seed, epoch], dtype=tf.float64)
        return tf.gather(tf.argsort(draws), self._places() % self.examples)

    def _places(self) -> Tensor:
        return tf.reshape(tf.range(self.steps_per_epoch * self.batch_size), (-1, self.batch_size))
