"""The TensorFlow engine. It does not use `Model.fit`, which goes wrong under `tf.distribute`.

Every hparam that does not change the graph enters the step as a tensor, so one trace serves all
the trials that share a network, an optimizer and a batch size.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from tpuexp.catalog.optimizer import StepHParams
from tpuexp.catalog.trainer import Hardware
from tpuexp.core.context import current_context
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.network.step_inputs import transform_batch
from tpuexp.training.engines.base import BatchSource, Engine, Runner
from tpuexp.training.engines.factory import create_runner
from tpuexp.training.engines.stacked import StackedSteps, Stacking
from tpuexp.training.engines.tf_convolutions import convolution_kernels, doubled
from tpuexp.training.engines.tf_replicas import run_on_replicas, stream_for, synchronize_layers
from tpuexp.training.engines.tf_stacked import TensorFlowStackedSteps, pure_gradients
from tpuexp.training.objective import Objective
from tpuexp.training.state import INITIAL_LOSS_SCALE, TrainState
from tpuexp.training.step import micro_batch
from tpuexp.typing import Array, Batch, Tensor

_LOSSES_KEPT = 512  # on the device, which makes it the most steps between two reads


class TensorFlowEngine(Engine):
    """Keeps the `TrainState` in variables, and assigns each step's result to them."""

    def __init__(self, objective: Objective, hardware: Hardware, micro_batches: int) -> None:
        super().__init__(objective, hardware, micro_batches)
        self._strategy = hardware.strategy
        self._scorer = create_runner(objective.score, hardware, objective.variables)
        self._weights = [variable.value for variable in self._model.trainable_variables]
        self._optimizer_variables: dict[str, list[tf.Variable]] = {}
        self._variable_pool: dict[tuple[object, ...], tf.Variable] = {}
        with self._strategy.scope():
            self._loss_scale = tf.Variable(INITIAL_LOSS_SCALE, trainable=False)
            self._losses = tf.Variable(tf.zeros(_LOSSES_KEPT), trainable=False)
        # Off a TPU, neither XLA nor a loop in the step can hold an exchange between replicas.
        self._unrolls_micro_batches = hardware.replicas > 1 and hardware.kind != "tpu"
        layers_exchange = hardware.replicas > 1 and synchronize_layers(self._model)
        models = self._model, *objective.parts.frozen.values()
        self._convolves_on_cpu = hardware.kind == "cpu" and any(map(convolution_kernels, models))
        self._step, self._gradients = self._step_and_record_loss, self._replica_gradients
        if hardware.replicas == 1 and _needs_jit(hardware):
            self._step = _traced(self._step_and_record_loss, xla=True)
        elif _needs_jit(hardware) and not layers_exchange:
            self._gradients = _traced(self._replica_gradients, xla=True)
        self._steps = tf.function(self._many_steps, autograph=False)

    @property
    def state(self) -> TrainState:
        return _read(self._state_variables(self._optimizer_key, diverged=False))

    def stream(self, batches: BatchSource, seed: int, first_step: int) -> Iterator[Batch]:
        return stream_for(self._hardware, batches, seed, first_step)

    def train(self, stream: tf.data.Iterator, rows: Array) -> Array:
        optimizer = self._optimizer_key
        rows_spec = tf.TensorSpec([None, len(StepHParams._fields)])
        with self._first_calls.timed(optimizer, str(stream.element_spec)):
            steps = self._steps.get_concrete_function(stream, rows_spec, optimizer)
            steps = partial(steps, stream, optimizer=optimizer)
            groups = np.split(rows, range(_LOSSES_KEPT, len(rows), _LOSSES_KEPT))
            return np.concatenate([self._run_steps(steps, group) for group in groups])

    def score(self, batch: Batch) -> BatchScores:
        return BatchScores(**self._scorer(batch))

    def stacked_steps(self) -> Callable[[Stacking], StackedSteps]:
        variables = self._weight_variables, self._other_variables
        gradients = partial(pure_gradients, self._objective, *variables, self._is_float16)
        step = partial(self._train_step, rule=self.rule, own=gradients)
        functions = step, self._score_with, self._is_seed
        return partial(TensorFlowStackedSteps, *functions, self._model, self._hardware)

    def one_step(
        self, batch: Batch, row: Tensor, optimizer: str, diverged: Tensor = False
    ) -> Tensor:
        """Take one replica's step, and return the loss of all. `row` holds the `StepHParams`."""
        variables = self._state_variables(optimizer, diverged)
        before = variables

        def compute_gradients(
            state: TrainState, batch: Batch, hparams: StepHParams
        ) -> tuple[TrainState, Tensor, list[Tensor]]:
            nonlocal before
            sums = self._gradients(batch, hparams.label_smoothing)
            if self._hardware.replicas > 1:
                sums = tf.distribute.get_replica_context().all_reduce("SUM", sums)
            loss, *gradients = sums
            # Read as late as possible, since on a parameter server other workers change them.
            with tf.control_dependencies(gradients):
                before = _read(state)
            return before, loss, gradients

        rule = self._rules[optimizer]
        after, loss = self._train_step(variables, batch, row, rule, compute_gradients)
        self._assign_weights(before.weights, after.weights)
        for variable, value in zip(variables.optimizer_state, after.optimizer_state, strict=True):
            variable.assign(value)
        if self._is_float16:
            self._loss_scale.assign(after.loss_scale)
        return loss

    def _state_variables(self, optimizer: str, diverged: Tensor) -> TrainState:
        return TrainState(
            weights=self._weights,
            non_trainable=[],  # Keras's layers assign these themselves
            optimizer_state=self._optimizer_variables[optimizer],
            loss_scale=self._loss_scale,
            diverged=diverged,
        )

    def _assign_weights(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        for variable, value in zip(self._weights, new, strict=True):
            variable.assign(value)

    def _set_optimizer_state(self, arrays: Sequence[Array], loss_scale: float) -> None:
        variables = []
        for index, array in enumerate(arrays):
            # Optimizers share variables, or a sweep over four would hold four states in memory.
            key = index, array.shape, array.dtype
            if key not in self._variable_pool:
                with self._strategy.scope():
                    zeros = tf.zeros(array.shape, array.dtype)
                    self._variable_pool[key] = tf.Variable(zeros, trainable=False)
            variables.append(self._variable_pool[key])
            variables[-1].assign(array)
        self._optimizer_variables[self._optimizer_key] = variables
        self._loss_scale.assign(loss_scale)
        self._losses.assign(tf.zeros(_LOSSES_KEPT))

    def _run_steps(self, steps: Callable[[Tensor], Tensor], rows: Array) -> Array:
        began = time.perf_counter()
        waited = float(steps(tf.constant(rows)))
        sent = time.perf_counter()
        losses = np.asarray(self._losses.numpy()[-len(rows) :])
        ended = time.perf_counter()
        # Waiting for a batch costs nothing while the device has steps queued. It works off the
        # queue after the last step is sent, so a long wait at the end means that it was never idle.
        idle = ended - began - len(rows) * (ended - sent)
        current_context().timer.reassign(max(min(waited, idle), 0.0), "input")
        return losses

    def _many_steps(self, stream: Iterator[Batch], rows: Tensor, optimizer: str) -> Tensor:
        """Take one step for each row, and return the seconds spent waiting for batches."""
        # TPUStrategy turns every argument of `run` into a tensor, so the key cannot be one.
        step, clock = partial(self._step, optimizer=optimizer), _clock()

        def body(index: Tensor, waited: Tensor) -> tuple[Tensor, Tensor]:
            asked = clock()
            with tf.control_dependencies([asked]):
                batch = next(stream)
            with tf.control_dependencies(tf.nest.flatten(batch, expand_composites=True)):
                waited += clock() - asked
            # One thread might otherwise take the step first, and read the clock only then.
            with tf.control_dependencies([waited] if self._hardware.kind == "cpu" else []):
                self._strategy.run(step, (batch, rows[index]))
            return index + 1, waited

        count, start = tf.shape(rows)[0], (0, tf.zeros((), tf.float64))
        return tf.while_loop(lambda index, _: index < count, body, start, parallel_iterations=1)[1]

    def _step_and_record_loss(self, batch: Batch, row: Tensor, optimizer: str) -> Tensor:
        """The loss stays on the device, so that no step waits for the one before it to be read."""
        losses = tf.convert_to_tensor(self._losses)
        loss = self.one_step(batch, row, optimizer, ~tf.math.is_finite(losses[-1]))
        self._losses.assign(tf.concat([losses[1:], loss[None]], axis=0))
        return loss

    def _replica_gradients(self, batch: Batch, smoothing: Tensor) -> list[Tensor]:
        """Return the loss followed by the gradients, each summed over the micro-batches."""
        batch, count = transform_batch(batch, self._objective.features), self._micro_batches
        if count == 1:
            return self._micro_batch_gradients(batch, smoothing)

        def add(index: Tensor, sums: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            with tf.control_dependencies(sums):  # one at a time, which is what saves memory
                examples = keras.tree.map_structure(tf.identity, micro_batch(batch, index, count))
            terms = self._micro_batch_gradients(examples, smoothing)
            return index + 1, [total + term for total, term in zip(sums, terms, strict=True)]

        sums = [tf.zeros(()), *(tf.zeros(w.shape, w.dtype) for w in self._weights)]
        if self._unrolls_micro_batches:
            for index in range(count):
                _, sums = add(index, sums)
        else:
            _, sums = tf.while_loop(lambda i, _: i < count, add, (0, sums), parallel_iterations=1)
        return list(sums)

    def _micro_batch_gradients(self, batch: Batch, smoothing: Tensor) -> list[Tensor]:
        if self._convolves_on_cpu and next(iter(batch["weights"].values())).shape[0] == 1:
            batch = doubled(batch)
        inputs = self._objective.apply_frozen(batch["inputs"])
        shares = self._hardware.replicas * self._micro_batches
        with tf.GradientTape() as tape:
            loss = self._objective.training_loss(batch, inputs, smoothing, shares)
            scaled = loss * self._loss_scale if self._is_float16 else loss
        gradients = tape.gradient(scaled, self._weights, unconnected_gradients="zero")
        return [loss, *map(tf.convert_to_tensor, gradients)]


def tensorflow_runner(
    function: Runner, hardware: Hardware, input_signature: Sequence[object] | None
) -> Runner:
    traced = _traced(function, xla=_needs_jit(hardware), input_signature=input_signature)
    if hardware.kind == "tpu" or (hardware.replicas > 1 and not spans_processes(hardware)):
        traced = _traced(partial(run_on_replicas, traced, hardware.strategy), xla=False)
    return lambda batch: tf.nest.map_structure(lambda result: result.numpy(), traced(batch))


def spans_processes(hardware: Hardware) -> bool:
    """If so, only the train steps are distributed, and the chief does the rest by itself."""
    kinds = tf.distribute.MultiWorkerMirroredStrategy, tf.distribute.ParameterServerStrategy
    return isinstance(hardware.strategy, kinds)


def _needs_jit(hardware: Hardware) -> bool:
    return hardware.xla and hardware.kind != "tpu"  # TPUStrategy compiles whatever it runs


def _traced(
    function: Callable[..., Tensor], *, xla: bool, input_signature: Sequence[object] | None = None
) -> tf.types.experimental.PolymorphicFunction:
    # Not False, since a TPU refuses to call a function that is marked as never to be compiled.
    return tf.function(function, input_signature, jit_compile=xla or None, autograph=False)


def _read(variables: TrainState) -> TrainState:
    values: TrainState = tf.nest.map_structure(tf.convert_to_tensor, variables)
    return values


def _clock() -> Callable[[], Tensor]:
    with tf.init_scope():
        try:
            tf.timestamp()
        except tf.errors.FailedPreconditionError:  # TF_DETERMINISTIC_OPS forbids it
            return lambda: tf.zeros((), tf.float64)
    return lambda: tf.timestamp()
