"""Passes each example through a network's frozen part once, and keeps the output in the cache."""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tpuexp.catalog.feature import InputFeature, Stored, Tensor
from tpuexp.catalog.trainer import Hardware
from tpuexp.data.batches import EvaluationBatches
from tpuexp.data.cache import CacheEntry, building, digest_of, path_or_url
from tpuexp.data.records import encode_record, read_tfrecord
from tpuexp.data.shards import Split, record_key
from tpuexp.events import Task
from tpuexp.training.blocks import nodes_of
from tpuexp.training.network import Network
from tpuexp.training.runners import runner

BATCH_PER_REPLICA = 32  # not the run's batch size, so that the bytes do not depend on it
_ALWAYS_WORTH_KEEPING = 4096  # values
_MOST_FROM_TOKENS = 256_000_000  # values, of all examples: a shuffle buffer may hold them at once


@dataclass(kw_only=True)
class _FrozenOutput(InputFeature):
    name = "frozen_output"
    stored_as = "string"
    dimensions: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.dimensions

    def store(self, value: Any) -> Stored:
        return np.asarray(value, "<f4").tobytes()

    def parse(self, stored: Tensor) -> Tensor:
        return tf.reshape(tf.io.decode_raw(stored, tf.float32), [-1, *self.shape])

    def encode(self, value: Tensor, graph: Any) -> Tensor:
        return value


def is_worth_caching(network: Network, examples: int) -> bool:
    """Early in a network, an output takes many times the room of the image that it came from.

    Any output does of tokens, so that is kept as long as the whole of it is small.
    """

    def fits(part: Any) -> bool:
        room = math.prod(part.input.shape[1:]) // 2
        if part.input.dtype == "int32":
            room = _MOST_FROM_TOKENS // (examples * len(network.frozen))
        return bool(math.prod(part.output.shape[1:]) <= max(room, _ALWAYS_WORTH_KEEPING))

    return bool(network.frozen) and all(map(fits, network.frozen.values()))


class FrozenOutputs:
    def __init__(self, network: Network, hardware: Hardware) -> None:
        self._network = network
        self._batch_size = BATCH_PER_REPLICA * hardware.replicas
        self._needs_full_batches = hardware.xla or hardware.replicas > 1
        any_size = {
            n: tf.TensorSpec(p.input.shape, p.input.dtype) for n, p in network.frozen.items()
        }
        signature = None if self._needs_full_batches else [any_size]
        self._runner = runner(self._forward, hardware, network.whole.variables, signature)
        self._inputs = {
            name: _FrozenOutput(dimensions=tuple(part.output.shape[1:]))
            for name, part in network.frozen.items()
        }
        self._computation = [hardware.kind, hardware.xla, keras.backend.backend()]
        self.weights_changed()

    def weights_changed(self) -> None:
        model = self._network.blueprint.model
        parts = {name: _network_digest(part) for name, part in self._network.frozen.items()}
        self._digest = digest_of(model.name, model.version, parts, self._computation)

    def of(self, split: Split, split_name: str) -> Split:
        """The same examples in the same files and order, each with its frozen output as input."""
        entry = CacheEntry(
            "frozen",
            digest_of(self._digest, split.digest, split.features.to_config(with_network=False)),
        )
        names = [Path(file).name for file in split.files]
        if entry.read() is None:
            with building(entry.folder):
                if entry.read() is None:
                    self._write(entry, split, names, split_name)
        return replace(
            split,
            features=replace(split.features, inputs={**split.features.inputs, **self._inputs}),
            files=tuple(str(entry.folder / name) for name in names),
            digest=entry.key,
        )

    def _write(self, entry: CacheEntry, split: Split, names: list[str], split_name: str) -> None:
        entry.start()
        with Task(f"Backbone on {split_name}", split.examples, "examples") as task:
            outputs = self._outputs(split, task)
            for file, name in zip(split.files, names, strict=True):
                records = read_tfrecord(path_or_url(file))
                entry.write(name, map(partial(_with_outputs, outputs), records))
        entry.commit({"examples": split.examples})

    def _outputs(self, split: Split, task: Task) -> Iterator[dict[str, Stored]]:
        for batch in EvaluationBatches(split, self._batch_size):
            real = len(batch.ids)
            rows = self._batch_size if self._needs_full_batches else real
            results = self._runner({n: batch.tensors["inputs"][n][:rows] for n in self._inputs})
            task.advance(real)
            for row in range(real):
                yield {record_key(n): f.store(results[n][row]) for n, f in self._inputs.items()}

    def _forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {n: part(inputs[n], training=False) for n, part in self._network.frozen.items()}


def _with_outputs(outputs: Iterator[dict[str, Stored]], record: dict[str, list[Any]]) -> bytes:
    return encode_record({key: values[0] for key, values in record.items()} | next(outputs))


def _network_digest(model: Any) -> str:
    """Of what a model computes: its operations, their wiring, settings, precision and weights."""
    digest = hashlib.sha256()
    numbers = {id(tensor): number for number, tensor in enumerate(model.inputs)}
    for node in nodes_of(model):
        operation = node.operation
        arguments = node.arguments.fill_in({key: f"tensor {n}" for key, n in numbers.items()})
        settings = [type(operation).__name__, _meaningful(operation.get_config()), arguments]
        digest.update(json.dumps(settings, sort_keys=True, default=str).encode())
        for weight in getattr(operation, "weights", []):
            digest.update(weight.numpy().tobytes())
        numbers.update({id(tensor): len(numbers) for tensor in node.outputs})
    return digest.hexdigest()


def _meaningful(config: Any) -> Any:
    """A layer's config without what differs between two builds of the same layer."""
    if not isinstance(config, dict):
        return config
    incidental = ("name", "trainable", "shared_object_id", "seed")
    kept = {key: value for key, value in config.items() if key not in incidental}
    return {key: value if key == "dtype" else _meaningful(value) for key, value in kept.items()}
