"""Training batches for the TensorFlow engine, each on its device before a step asks for it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import tensorflow as tf
from tensorflow.python.data.ops import multi_device_iterator_ops

from tpuexp.catalog.trainer import Hardware
from tpuexp.data.batches import TrainingBatches, without_autotuning
from tpuexp.training.engines.base import BATCHES_AHEAD

# One object for all streams, or each would be of a new type, for which the step is traced again.
_PREFETCHING = tf.distribute.InputOptions(
    experimental_fetch_to_device=True, experimental_per_replica_buffer_size=BATCHES_AHEAD
)


def stream_for(hardware: Hardware, batches: TrainingBatches, seed: int, first_step: int) -> Any:
    strategy = hardware.strategy
    if strategy is tf.distribute.get_strategy():
        dataset = batches.dataset(seed, first_step)
        if hardware.kind == "gpu":
            gpu = tf.config.list_logical_devices("GPU")[0].name
            dataset = dataset.apply(tf.data.experimental.prefetch_to_device(gpu, BATCHES_AHEAD))
        return iter(dataset)

    def of_one_machine(context: Any) -> Any:
        share = context.input_pipeline_id, context.num_input_pipelines
        size = context.get_per_replica_batch_size(batches.batch_size)
        return batches.dataset(seed, first_step, share).rebatch(size, drop_remainder=True)

    distributed = strategy.distribute_datasets_from_function(of_one_machine, _PREFETCHING)
    is_on_cpus = "device:CPU:" in strategy.extended.worker_devices[0]
    with _replicas_without_autotuning() if is_on_cpus else nullcontext():
        return iter(distributed)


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
