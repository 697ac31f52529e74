"""Asynchronous training: the chief hands steps to free workers, and servers hold the weights."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.hparams import HParams
from tpuexp.core.context import timed
from tpuexp.data.batches import TrainingBatches
from tpuexp.training.engines.tf_engine import TensorFlowEngine
from tpuexp.training.objective import Objective
from tpuexp.training.optimizers import Slots, settings_table
from tpuexp.typing import Batch, Tensor

_STEPS_A_WORKER = 8  # in one call, at whose end all wait for the slowest


class ServerEngine(TensorFlowEngine):
    """A step is sent with its batch and its number, since counts kept on a server lose updates."""

    def __init__(self, objective: Objective, hardware: Hardware, pieces: int) -> None:
        super().__init__(objective, hardware, pieces)
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(self._strategy)
        workers = len(self._coordinator._cluster.workers)  # it has no public count
        self.fewest_steps = _STEPS_A_WORKER * workers
        self._remote_step = tf.function(self._run_step, autograph=False)

    def stream(self, batches: TrainingBatches, seed: int, first_step: int) -> Any:
        return iter(batches.dataset(seed, first_step))

    def train(
        self, stream: Any, hparams: HParams, first_step: int, learning_rates: NDArray[Any]
    ) -> NDArray[Any]:
        losses = []
        for row in settings_table(hparams, first_step, learning_rates):
            with timed("input"):
                arguments = next(stream), tf.constant(row), hparams.optimizer
            with self._first_calls.as_tracing(hparams.optimizer, hparams.batch_size):
                losses.append(self._coordinator.schedule(self._remote_step, arguments))
        self._coordinator.join()
        return np.array(self._coordinator.fetch(losses))

    def _run_step(self, batch: Batch, row: Tensor, optimizer: str) -> Tensor:
        return self._strategy.run(self.one_step, (batch, row, optimizer))

    def _assign(self, variables: Slots, old: Slots, new: Slots) -> None:
        # Added, since assigning would undo what other workers did in the meantime.
        variables.weight.assign_add(new.weight - old.weight)
        variables.first.assign(new.first)
        variables.second.assign(new.second)
