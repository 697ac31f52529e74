"""The TensorFlow engine: our own train step, since `Model.fit` goes wrong under `tf.distribute`.

Every hparam that does not change the graph enters the step as a tensor, so one trace serves all
the trials that share a network, an optimizer and a batch size.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.hparams import HParams
from tpuexp.core.context import current_context
from tpuexp.data.batches import TrainingBatches
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.network.step_inputs import transform_batch
from tpuexp.training import optimizers
from tpuexp.training.engines.base import Arrays, FirstCalls
from tpuexp.training.engines.replicas import keep_replicas_in_step
from tpuexp.training.engines.runners import compiled, needs_jit, runner
from tpuexp.training.engines.tf_streams import stream_for
from tpuexp.training.objective import Objective, piece_of
from tpuexp.training.optimizers import Slots, StepHParams
from tpuexp.typing import Batch, Tensor

_LOSSES_KEPT = 512  # on the device, and so the most steps between two reads


class TensorFlowEngine:
    fewest_steps = 1

    def __init__(self, objective: Objective, hardware: Hardware, pieces: int) -> None:
        self._objective, self._hardware, self._pieces = objective, hardware, pieces
        self._strategy, self._model = hardware.strategy, objective.parts.train_model
        self._scorer = runner(objective.score, hardware, objective.variables)
        self._weights = [variable.value for variable in self._model.trainable_variables]
        with self._strategy.scope():
            self._slots = [
                [tf.Variable(tf.zeros(w.shape, w.dtype), trainable=False) for w in self._weights]
                for _ in range(2)
            ]
            self._loss_scale = tf.Variable(optimizers.FIRST_LOSS_SCALE, trainable=False)
            self._losses = tf.Variable(tf.zeros(_LOSSES_KEPT), trainable=False)
        # Off a TPU, neither XLA nor a loop in the step can hold an exchange between replicas.
        self._exchanges = hardware.replicas > 1 and hardware.kind != "tpu"
        is_synchronized = hardware.replicas > 1 and keep_replicas_in_step(self._model)
        self._step, self._gradients = self._recorded_step, self._own_gradients
        if hardware.replicas == 1 and needs_jit(hardware):
            self._step = compiled(self._recorded_step, True)
        elif needs_jit(hardware) and not is_synchronized:
            self._gradients = compiled(self._own_gradients, True)
        self._steps = tf.function(self._many_steps, autograph=False)
        self._first_calls = FirstCalls()

    def stream(self, batches: TrainingBatches, seed: int, first_step: int) -> Any:
        return stream_for(self._hardware, batches, seed, first_step)

    def train(
        self, stream: Any, hparams: HParams, first_step: int, learning_rates: NDArray[Any]
    ) -> NDArray[Any]:
        table = optimizers.settings_table(hparams, first_step, learning_rates)
        signature = tf.TensorSpec([None, len(StepHParams._fields)]), hparams.optimizer
        with self._first_calls.as_tracing(hparams.optimizer, str(stream.element_spec)):
            steps = self._steps.get_concrete_function(stream, *signature)
            steps = partial(steps, stream, optimizer=hparams.optimizer)
            calls = np.split(table, range(_LOSSES_KEPT, len(table), _LOSSES_KEPT))
            return np.concatenate([self._call(steps, rows) for rows in calls])

    def _call(self, steps: Callable[[Tensor], Tensor], rows: NDArray[Any]) -> NDArray[Any]:
        began = time.perf_counter()
        waited = float(steps(tf.constant(rows)))
        sent = time.perf_counter()
        losses = np.asarray(self._losses.numpy()[-len(rows) :])
        ended = time.perf_counter()
        # A wait for a batch costs nothing while the device has steps queued. It works off the
        # queue after the last is sent, so a long end means that it was never idle.
        idle = ended - began - len(rows) * (ended - sent)
        current_context().timer.reassign(max(min(waited, idle), 0.0), "input")
        return losses

    def score(self, batch: Batch) -> BatchScores:
        return BatchScores(**self._scorer(batch))

    def get_weights(self) -> Arrays:
        return [np.array(variable.numpy()) for variable in self._model.variables]

    def set_weights(self, weights: Arrays) -> None:
        for variable, value in zip(self._model.variables, weights, strict=True):
            variable.assign(value.astype(variable.dtype))

    def change_weights(self, weights: Arrays) -> None:
        self.set_weights(weights)

    def get_slots(self) -> Arrays:
        return [np.array(slot.numpy()) for slot in tf.nest.flatten([self._slots, self._loss_scale])]

    def set_slots(self, slots: Arrays | None) -> None:
        for position, slot in enumerate(tf.nest.flatten(self._slots)):
            slot.assign(tf.zeros(slot.shape, slot.dtype) if slots is None else slots[position])
        self._loss_scale.assign(optimizers.FIRST_LOSS_SCALE if slots is None else slots[-1])
        self._losses.assign(tf.zeros(_LOSSES_KEPT))

    def one_step(
        self, batch: Batch, row: Tensor, optimizer: str, was_finite: Tensor = True
    ) -> Tensor:
        """One replica's step, which returns the loss of all. `row` holds the `StepHParams`."""
        settings = StepHParams(*tf.unstack(row))
        own = self._gradients(batch, settings.label_smoothing)
        is_alone = self._hardware.replicas == 1
        loss, *gradients = (
            own if is_alone else tf.distribute.get_replica_context().all_reduce("SUM", own)
        )
        variables = list(zip(self._weights, *self._slots, strict=True))
        with tf.control_dependencies(gradients):  # as late as can be, if others change them too
            states = [Slots(*map(tf.convert_to_tensor, group)) for group in variables]
        if self._hardware.precision == "float16":
            scale = tf.convert_to_tensor(self._loss_scale)
            updated, scale = optimizers.scaled_update(
                optimizer, states, gradients, settings, scale, was_finite
            )
            self._loss_scale.assign(scale)
            is_finite = was_finite
        else:
            updated, is_finite = optimizers.update(
                optimizer, states, gradients, settings, was_finite
            )
        updated = self._objective.with_zeros_kept(states, updated)
        for group, old, new in zip(variables, states, updated, strict=True):
            self._assign(Slots(*group), old, new)
        return optimizers.reported_loss(loss, is_finite)

    def _recorded_step(self, batch: Batch, row: Tensor, optimizer: str) -> Tensor:
        """The loss stays on the device, so that no step waits for the one before to be read."""
        losses = tf.convert_to_tensor(self._losses)
        loss = self.one_step(batch, row, optimizer, tf.math.is_finite(losses[-1]))
        self._losses.assign(tf.concat([losses[1:], loss[None]], axis=0))
        return loss

    def _assign(self, variables: Slots, old: Slots, new: Slots) -> None:
        for variable, value in zip(variables, new, strict=True):
            variable.assign(value)

    def _many_steps(self, stream: Any, rows: Tensor, optimizer: str) -> Tensor:
        """Returns the seconds that it waited for batches."""
        # Not among the arguments of `run`, all of which TPUStrategy turns into tensors.
        step, clock = partial(self._step, optimizer=optimizer), _clock()

        def body(index: Tensor, waited: Tensor) -> tuple[Tensor, Tensor]:
            with tf.control_dependencies([asked := clock()]):
                batch = next(stream)
            with tf.control_dependencies(tf.nest.flatten(batch, expand_composites=True)):
                waited += clock() - asked
            self._strategy.run(step, (batch, rows[index]))
            return index + 1, waited

        count, start = tf.shape(rows)[0], (0, tf.zeros((), tf.float64))
        return tf.while_loop(lambda index, _: index < count, body, start, parallel_iterations=1)[1]

    def _own_gradients(self, batch: Batch, smoothing: Tensor) -> list[Tensor]:
        """The loss and then the gradients, summed over the pieces one after another."""
        batch = transform_batch(batch, self._objective.features)
        if self._pieces == 1:
            return self._piece_gradients(batch, smoothing)

        def add(number: Any, sums: list[Tensor]) -> tuple[Any, list[Tensor]]:
            with tf.control_dependencies(sums):
                piece = keras.tree.map_structure(tf.identity, piece_of(batch, number, self._pieces))
            more = self._piece_gradients(piece, smoothing)
            return number + 1, [total + own for total, own in zip(sums, more, strict=True)]

        sums = [tf.zeros(()), *(tf.zeros(w.shape, w.dtype) for w in self._weights)]
        if not self._exchanges:
            pieces = self._pieces
            return list(
                tf.while_loop(lambda n, _: n < pieces, add, (0, sums), parallel_iterations=1)[1]
            )
        for number in range(self._pieces):
            _, sums = add(number, sums)
        return sums

    def _piece_gradients(self, batch: Batch, smoothing: Tensor) -> list[Tensor]:
        inputs, parts = self._objective.boundary(batch), self._hardware.replicas * self._pieces
        with tf.GradientTape() as tape:
            loss = self._objective.training_loss(batch, inputs, smoothing, parts)
            scaled = loss * self._loss_scale if self._hardware.precision == "float16" else loss
        gradients = tape.gradient(scaled, self._weights, unconnected_gradients="zero")
        return [loss, *map(tf.convert_to_tensor, gradients)]


def _clock() -> Callable[[], Tensor]:
    with tf.init_scope():
        try:
            tf.timestamp()
        except tf.errors.FailedPreconditionError:  # under TF_DETERMINISTIC_OPS
            return lambda: tf.zeros((), tf.float64)
    return lambda: tf.timestamp()
