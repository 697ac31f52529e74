"""Spreads batches and layers over the replicas of a `tf.distribute` strategy."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import cast
from unittest.mock import patch

import keras
import tensorflow as tf
from tensorflow.python.data.ops import multi_device_iterator_ops

from tpuexp.catalog.trainer import Hardware
from tpuexp.data.batches import without_autotuning
from tpuexp.training.engines.base import PREFETCHED_BATCHES, BatchSource, Runner
from tpuexp.typing import Batch, Tensor

# One object for all streams, or each would be of a new type, for which the step is traced again.
_PREFETCHING = tf.distribute.InputOptions(
    experimental_fetch_to_device=True, experimental_per_replica_buffer_size=PREFETCHED_BATCHES
)


def stream_for(
    hardware: Hardware, batches: BatchSource, seed: int, first_step: int
) -> Iterator[Batch]:
    """Return the training batches, each on its device before a step asks for it."""
    strategy = hardware.strategy
    if strategy is tf.distribute.get_strategy():
        dataset: tf.data.Dataset = batches.dataset(seed, first_step)
        if hardware.kind == "gpu":
            gpu = tf.config.list_logical_devices("GPU")[0].name
            dataset = dataset.apply(
                tf.data.experimental.prefetch_to_device(gpu, PREFETCHED_BATCHES)
            )
        return cast(Iterator[Batch], iter(dataset))

    def machine_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
        share = context.input_pipeline_id, context.num_input_pipelines
        dataset: tf.data.Dataset = batches.dataset(seed, first_step, share)
        size = context.get_per_replica_batch_size(batches.batch_size)
        return dataset.rebatch(size, drop_remainder=True)

    distributed = strategy.distribute_datasets_from_function(machine_dataset, _PREFETCHING)
    is_on_cpus = "device:CPU:" in strategy.extended.worker_devices[0]
    with _replicas_without_autotuning() if is_on_cpus else nullcontext():
        return cast(Iterator[Batch], iter(distributed))


def run_on_replicas(function: Runner, strategy: tf.distribute.Strategy, batch: Tensor) -> Tensor:
    """Give each replica an equal share of the batch, and concatenate their results."""

    def share(context: tf.distribute.experimental.ValueContext) -> Tensor:
        count, index = context.num_replicas_in_sync, context.replica_id_in_sync_group
        return tf.nest.map_structure(lambda tensor: tf.split(tensor, count)[index], batch)

    shares = strategy.experimental_distribute_values_from_function(share)
    results = strategy.experimental_local_results(strategy.run(function, (shares,)))
    return tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *results)


def synchronize_layers(model: keras.Model) -> bool:
    """Give each replica its own random numbers, and all of them the same BatchNorm statistics.

    Keras gets both wrong without an error. Returns whether any layer now exchanges values between
    the replicas.
    """
    exchanges = False
    for layer in model._flatten_layers():
        for seeds in layer._seed_generators:
            seeds.next = partial(_next_seed, seeds)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            layer.synchronized = exchanges = True
    return exchanges


def _next_seed(seeds: keras.random.SeedGenerator, ordered: bool = True) -> Tensor:
    seed, context = type(seeds).next(seeds, ordered), tf.distribute.get_replica_context()
    replica = context.replica_id_in_sync_group if context else 0
    return seed + tf.cast(replica, seed.dtype) * tf.constant([1, 0], seed.dtype)


@contextmanager
def _replicas_without_autotuning() -> Iterator[None]:
    """Each replica gets an iterator of its own, which no option reaches. On a CPU it autotunes."""
    create = multi_device_iterator_ops._create_device_dataset
    with patch.object(
        multi_device_iterator_ops,
        "_create_device_dataset",
        lambda *arguments: without_autotuning(create(*arguments)),
    ):
        yield
