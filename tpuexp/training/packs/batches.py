"""A pack's batches, which `tf.data` makes once and the devices then keep for the later members."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from weakref import WeakKeyDictionary

import keras
import numpy as np

from tpuexp.data.batches import EvaluationBatch, FlippedBatches
from tpuexp.training.engines.base import BatchSource
from tpuexp.typing import Batch, Tensor

KEPT_BYTES = 512 * 2**20  # of training batches, on each device
_BATCHES_SCORED_AT_ONCE = 8  # which takes about the memory of training on one

Place = Callable[[Tensor], Tensor]


class Stream(Iterator[Batch]):
    """One member's place in its training batches. It reads them only if no other member has."""

    def __init__(self, source: BatchSource, seed: int, step: int) -> None:
        self.source, self.seed, self.step = source, seed, step
        self._iterator: Iterator[Batch] = iter(())
        self._iterator_step = -1

    @property
    def epoch(self) -> int:
        return self.step // self.source.steps_per_epoch

    def __next__(self) -> Batch:
        return next(self._iterator)

    def read(self, count: int) -> list[Batch]:
        """Return the batches from `step` on, which the caller then advances."""
        if self._iterator_step != self.step:
            self._iterator = iter(self.source.dataset(self.seed, self.step))
        self._iterator_step = self.step + count
        return list(islice(self, count))


class DeviceBatches:
    """Groups of batches on the devices. Each depends only on its source, its seed and its step."""

    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[BatchSource, dict[tuple[int, ...], Batch]]
        self._kept = WeakKeyDictionary()
        self._bytes: WeakKeyDictionary[BatchSource, int] = WeakKeyDictionary()
        self._validation: WeakKeyDictionary[object, dict[int, Validation]] = WeakKeyDictionary()

    def training(self, stream: Stream, count: int, length: int, place: Place) -> Batch:
        """Return the stream's next `count` batches as one, with a first axis of `length` steps."""
        kept, key = (
            self._kept.setdefault(stream.source, {}),
            (stream.seed, stream.step, count, length),
        )
        if key in kept:
            return kept[key]
        arrays = joined(np.stack, stream.read(count), length)
        batches: Batch = place(arrays)
        # Every member reads from the first step on, so a later group is no better to keep.
        if sum(self._bytes.values()) + bytes_of(arrays) <= KEPT_BYTES:
            kept[key] = batches
            self._bytes[stream.source] = self._bytes.get(stream.source, 0) + bytes_of(arrays)
        return batches

    def validation(self, batches: FlippedBatches, place: Place) -> "Validation":
        by_views = self._validation.setdefault(batches.views[-1], {})
        if len(batches.views) not in by_views:
            by_views[len(batches.views)] = Validation(list(batches), place)
        return by_views[len(batches.views)]


class Validation:
    """The validation split in a few large batches of one size, on the host and on the devices."""

    def __init__(self, batches: Sequence[EvaluationBatch], place: Place) -> None:
        size = even_share(len(batches), _BATCHES_SCORED_AT_ONCE)
        groups = (batches[start : start + size] for start in range(0, len(batches), size))
        self.batches = [_merged(group, size) for group in groups]
        self.on_devices: list[Batch] = [place(batch.tensors) for batch in self.batches]


def even_share(total: int, most: int) -> int:
    """Return the size of the fewest equal parts of `total` that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / max(most, 1)))


def bytes_of(tensors: Tensor) -> int:
    return sum(np.asarray(tensor).nbytes for tensor in keras.tree.flatten(tensors))


def _merged(batches: Sequence[EvaluationBatch], count: int) -> EvaluationBatch:
    """Only a split's last batch has padding, so the real examples still come first."""
    weights = [batch.weights for batch in batches if batch.weights is not None]
    return EvaluationBatch(
        ids=[name for batch in batches for name in batch.ids],
        tensors=joined(np.concatenate, [batch.tensors for batch in batches], count),
        weights=np.concatenate(weights) if weights else None,
    )


def joined(join: Callable[..., Tensor], batches: Sequence[Batch], count: int) -> Batch:
    """Join `count` batches, with the last one repeated if there are fewer."""
    filled = [*batches, *[batches[-1]] * (count - len(batches))]
    together: Batch = keras.tree.map_structure(
        lambda *each: join(list(map(np.asarray, each))), *filled
    )
    return together
