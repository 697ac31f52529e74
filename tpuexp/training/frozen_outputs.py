"""Passes each view of an example through a network's frozen part once, and caches the output."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tpuexp.catalog.feature import InputFeature, Stored
from tpuexp.catalog.model import Graph
from tpuexp.catalog.trainer import Hardware
from tpuexp.core.context import timed
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task, notify
from tpuexp.data import budget, inventory
from tpuexp.data.batches import EvaluationBatches
from tpuexp.data.cache import CacheEntry, build_lock, digest_of, is_url, path_or_url
from tpuexp.data.records import encode_record, read_tfrecord
from tpuexp.data.shards import SHUFFLE_VALUES, Split, record_key
from tpuexp.data.views import View, is_augmented
from tpuexp.network.digests import network_digest
from tpuexp.network.folded import call_folded
from tpuexp.network.network import Network
from tpuexp.network.step_inputs import transform_inputs
from tpuexp.training.engines.base import transforms_in_step
from tpuexp.training.engines.factory import create_runner
from tpuexp.training.engines.hosts import Hosts
from tpuexp.typing import Array, Tensor

BATCH_PER_REPLICA = 32  # not the run's batch size, so that the bytes do not depend on it
_PHOTOS_IN_CPU_CACHE = 8  # of a vision Transformer, whose attention scores are large
_DISK_LEFT_FREE = 1e9


@dataclass(kw_only=True)
class _FrozenOutput(InputFeature):
    name = "frozen_output"
    stored_as = "string"
    dimensions: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.dimensions

    def store(self, value: Array) -> Stored:
        return np.asarray(value, "<f4").tobytes()

    def parse(self, stored: Tensor) -> Tensor:
        return tf.reshape(tf.io.decode_raw(stored, tf.float32), [-1, *self.shape])

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        return value


class FrozenOutputs:
    def __init__(self, network: Network, hardware: Hardware) -> None:
        self._network = network
        self._batch_size = BATCH_PER_REPLICA * hardware.replicas
        is_one_cpu = hardware.kind == "cpu" and hardware.replicas == 1
        if is_one_cpu and network.spec.model._is_vision_transformer():
            # Unlike a convolutional network, it is a quarter faster there under XLA.
            hardware, self._batch_size = replace(hardware, xla=True), _PHOTOS_IN_CPU_CACHE
        self._in_step, self._hosts = transforms_in_step(hardware), Hosts.of(hardware)
        self._needs_full_batches = self._in_step or hardware.replicas > 1
        self._folds = hardware.kind == "cpu" and not hardware.xla
        any_size = {
            n: tf.TensorSpec(p.input.shape, p.input.dtype) for n, p in network.frozen.items()
        }
        signature = None if self._needs_full_batches else [any_size]
        self._runner = create_runner(
            self._forward, hardware, network.full_model.variables, signature
        )
        self._inputs = {
            name: _FrozenOutput(dimensions=tuple(part.output.shape[1:]))
            for name, part in network.frozen.items()
        }
        self._computation = [hardware.kind, hardware.xla, keras.backend.backend()]
        if self._in_step:  # which rounds differently from tf.data
            self._computation.append("transformed in the step")
        self.update_digest()

    @property
    def varies_with_augmentation(self) -> bool:
        return any(is_augmented(self._network.features.inputs[name]) for name in self._inputs)

    def update_digest(self) -> None:
        """Call this when the frozen weights have changed, since the cache is keyed on them."""
        model = self._network.spec.model
        parts = {name: network_digest(part) for name, part in self._network.frozen.items()}
        self._digest = digest_of(model.name, model.version, parts, self._computation)

    def why_not_cached(self, wanted: Sequence[tuple[Split, View]], budget_gb: float) -> str:
        """Return why these cannot be cached, or else "". The first is the training split."""
        values, train = sum(math.prod(f.shape) for f in self._inputs.values()), wanted[0][0]
        if values * min(train.examples, train.shuffle_buffer) > SHUFFLE_VALUES:
            return "their output is too large to shuffle"
        wanted = [(part, view) for split, view in wanted for part in split.folds or [split]]
        sizes = {self._entry(*pair).key: 4 * values * pair[0].examples for pair in wanted}
        missing = {e.key for e in (self._entry(*pair) for pair in wanted) if e.read() is None}
        needed = sum(sizes[key] for key in missing)
        if not budget_gb:
            return "trainer.cache_gb is 0"
        if not needed:
            return ""
        # A killed process may have begun the missing entries. Those will be overwritten.
        others = [entry for entry in inventory.list_entries("frozen") if entry.key not in missing]
        used, room = sum(entry.size for entry in others), budget_gb * 1e9 - needed
        if 0 <= room < used:
            with suppress(OSError):  # the cache is read-only
                used -= budget.evict(others, used - room)
        need = f"their output needs {needed / 1e9:.3g} GB"
        if used > room:
            taken = f", of which `tpuexp cache` shows {used / 1e9:.3g} in use" if used else ""
            return f"{need}, and trainer.cache_gb is {budget_gb:g}{taken}"
        if needed > inventory.free_bytes() - _DISK_LEFT_FREE:
            return f"{need}, which would fill the disk"
        notify(f"Caching the frozen blocks: {need} (trainer.cache_gb is {budget_gb:g}).")
        return ""

    def cached_split(self, split: Split, view: View, label: str) -> Split:
        """Return the same examples in the same order, each with its frozen output as input."""
        if split.folds:  # each is cached by itself, since the other folds train on it too
            return reduce(Split.joined, (self.cached_split(f, view, label) for f in split.folds))
        entry = self._entry(split, view)
        if self._hosts.any(entry.read() is None):
            with timed("preparing"):
                self._make(entry, split, view, label)
                budget.keep_to_budget()
        return replace(
            split,
            features=replace(split.features, inputs={**split.features.inputs, **self._inputs}),
            files=tuple(str(entry.folder / Path(file).name) for file in split.files),
            digest=entry.key,
        )

    def _entry(self, split: Split, view: View) -> CacheEntry:
        features = split.features.to_config(with_network=False)
        versions = [feature.version for feature in split.features.inputs.values()]
        seen = view if self.varies_with_augmentation else View(view.flipped)
        key = digest_of(self._digest, split.digest, features, versions, split.image_size, seen)
        return CacheEntry("frozen", key)

    def _make(self, entry: CacheEntry, split: Split, view: View, label: str) -> None:
        if self._hosts.count == 1:
            with build_lock(entry.folder):
                if entry.read() is None:
                    self._write(entry, split, view, label)
            return
        # All hosts compute together, so none may wait for a lock. Of those that share a cache,
        # one writes.
        with build_lock(entry.folder, wait=False) as is_ours:
            is_ours &= self._hosts.is_primary or not is_url(entry.folder)
            if is_ours and entry.read() is None:
                self._write(entry, split, view, label)
            else:
                deque(self._outputs(split, view, Task(label)), maxlen=0)
        self._hosts.barrier()
        with build_lock(entry.folder):  # in case it was another job that held the lock
            if entry.read() is None:
                raise UserError(f"{entry.folder} was left unfinished. Run the same command again.")

    def _write(self, entry: CacheEntry, split: Split, view: View, label: str) -> None:
        entry.start()
        with Task(f"Backbone on {label}", split.examples, "examples") as task:
            outputs = self._outputs(split, view, task)
            for file in split.files:
                records = read_tfrecord(path_or_url(file))
                entry.write(Path(file).name, map(partial(_with_outputs, outputs), records))
        spec = self._network.spec
        about = f"{spec.model.name} with hparams.unfreeze={spec.unfreeze}"
        entry.commit({"examples": split.examples}, about)

    def _outputs(self, split: Split, view: View, task: Task) -> Iterator[dict[str, Stored]]:
        where = self._in_step, self._hosts.share
        for batch in EvaluationBatches(split, self._batch_size, view, *where):
            real = len(batch.ids)
            inputs = {name: batch.tensors["inputs"][name] for name in self._inputs}
            if not self._needs_full_batches:
                # At least two, since a CPU may convolve one example very slowly.
                inputs = {name: values[: max(real, 2)] for name, values in inputs.items()}
            results = self._runner(inputs)
            task.advance(real)
            for row in range(real):
                yield {record_key(n): f.store(results[n][row]) for n, f in self._inputs.items()}

    def _forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = transform_inputs(inputs, self._network.features)
        parts = self._network.frozen.items()
        if self._folds:
            return {name: call_folded(part, inputs[name]) for name, part in parts}
        return {name: part(inputs[name], training=False) for name, part in parts}


def _with_outputs(outputs: Iterator[dict[str, Stored]], record: dict[str, list[Stored]]) -> bytes:
    return encode_record({key: values[0] for key, values in record.items()} | next(outputs))
