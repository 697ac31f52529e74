"""Asynchronous training: the chief hands steps to idle workers, and servers hold the weights."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tpuexp.catalog.trainer import Hardware
from tpuexp.core.context import timed
from tpuexp.training.engines.base import BatchSource
from tpuexp.training.engines.tf_engine import TensorFlowEngine
from tpuexp.training.objective import Objective
from tpuexp.typing import Array, Batch, Tensor

_STEPS_PER_WORKER = 8  # in one call of `train`, at whose end all wait for the slowest


class ParameterServerEngine(TensorFlowEngine):
    """Sends each step to a worker together with its batch and its `StepHParams`."""

    def __init__(self, objective: Objective, hardware: Hardware, micro_batches: int) -> None:
        super().__init__(objective, hardware, micro_batches)
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(self._strategy)
        workers = len(self._coordinator._cluster.workers)  # TensorFlow has no public count
        self.min_steps = _STEPS_PER_WORKER * workers
        self._remote_step = tf.function(self._run_step, autograph=False)

    def stream(self, batches: BatchSource, seed: int, first_step: int) -> Iterator[Batch]:
        return iter(batches.dataset(seed, first_step))

    def train(self, stream: tf.data.Iterator, rows: Array) -> Array:
        losses, shapes = [], str(stream.element_spec)
        for row in rows:
            with timed("input"):
                arguments = next(stream), tf.constant(row), self._optimizer_key
            with self._first_calls.timed(self._optimizer_key, shapes):
                losses.append(self._coordinator.schedule(self._remote_step, arguments))
        self._coordinator.join()
        return np.array(self._coordinator.fetch(losses))

    def _run_step(self, batch: Batch, row: Tensor, optimizer: str) -> Tensor:
        return self._strategy.run(self.one_step, (batch, row, optimizer))

    def _assign_weights(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        # Add the change, since assigning would undo what other workers did in the meantime.
        for variable, before, after in zip(self._weights, old, new, strict=True):
            variable.assign_add(after - before)
