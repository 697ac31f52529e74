"""The JAX engine: one compiled step over all devices, each with its share of the batch.

The step is written for the whole batch, so BatchNorm, clipping and dropout need no special care.
Neither this module nor any that it imports needs TensorFlow.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuexp.catalog.optimizer import StepHParams
from tpuexp.catalog.trainer import Hardware
from tpuexp.core.context import current_context, timed
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.network.step_inputs import transform_batch
from tpuexp.training.engines.base import PREFETCHED_BATCHES, BatchSource, Engine, Runner
from tpuexp.training.engines.factory import create_runner
from tpuexp.training.engines.hosts import Hosts
from tpuexp.training.engines.jax_convolutions import with_fast_convolutions
from tpuexp.training.engines.jax_stacked import JaxStackedSteps
from tpuexp.training.engines.stacked import StackedSteps, Stacking
from tpuexp.training.objective import Objective
from tpuexp.training.state import TrainState
from tpuexp.training.step import micro_batch
from tpuexp.typing import Array, Batch, Tensor


class JaxEngine(Engine):
    """Threads the `TrainState` through the steps, and then assigns it to Keras's variables."""

    def __init__(self, objective: Objective, hardware: Hardware, micro_batches: int) -> None:
        super().__init__(objective, hardware, micro_batches)
        self._scorer = create_runner(objective.score, hardware, objective.variables)
        self._replicated, self._by_example = _shardings(hardware.jax_devices)
        self._hosts = Hosts.of(hardware)
        changing = set(map(id, self._model.variables))
        # Frozen weights are arguments too, or they would be compiled into the program.
        self._constants = [v for v in objective.variables if id(v) not in changing]
        # On CPUs, queued steps can take all the threads that an all-reduce is waiting for.
        self._max_queued_steps = 1 if hardware.kind == "cpu" else 3
        self._step = self._jit_step(self._replicated)

    @property
    def state(self) -> TrainState:
        return TrainState(
            weights=_replicate(self._weight_variables, self._replicated),
            non_trainable=_replicate(self._other_variables, self._replicated),
            optimizer_state=self._optimizer_state,
            loss_scale=self._loss_scale,
            diverged=_to_devices(np.False_, self._replicated),
        )

    def stream(self, batches: BatchSource, seed: int, first_step: int) -> Iterator[Batch]:
        return _Prefetcher(batches.dataset(seed, first_step, self._hosts.share), self._by_example)

    def train(self, stream: Iterator[Batch], rows: Array) -> Array:
        assert isinstance(stream, _Prefetcher)
        state, constants = self.state, _replicate(self._constants, self._replicated)
        losses: list[jax.Array] = []
        for row in rows:
            with timed("input"):
                batch = next(stream)
            if len(losses) >= self._max_queued_steps:
                losses[-self._max_queued_steps].block_until_ready()
            tensors, structure = jax.tree.flatten(batch)
            with self._first_calls.timed(self._optimizer_key, tensors[0].shape, structure):
                state, loss = self._step(state, batch, row, constants, self._optimizer_key)
            losses.append(loss)
            asked = time.perf_counter()
            stream.fill()
            if loss.is_ready():  # otherwise the devices were busy, and the wait cost nothing
                current_context().timer.reassign(time.perf_counter() - asked, "input")
        variables = self._weight_variables + self._other_variables
        for variable, value in zip(variables, state.weights + state.non_trainable, strict=True):
            variable.assign(value)
        self._optimizer_state, self._loss_scale = state.optimizer_state, state.loss_scale
        return np.array(jax.device_get(losses))

    def score(self, batch: Batch) -> BatchScores:
        """The batch has this host's share of the inputs, but the labels of all hosts."""
        index, count = self._hosts.share
        labels = {group: batch.get(group) for group in ("targets", "known") if group in batch}
        own_labels = jax.tree.map(lambda values: np.split(np.asarray(values), count)[index], labels)
        return BatchScores(**self._scorer(batch | own_labels))

    def stacked_steps(self) -> Callable[[Stacking], StackedSteps]:
        step = partial(self._one_step, constants=[], optimizer=self._optimizer_key)
        devices = self._hardware.jax_devices
        return partial(JaxStackedSteps, step, self._score_with, self._is_seed, devices)

    def lower(self, devices: Sequence[jax.Device], batch: Batch) -> jax.stages.Lowered:
        """Lower the step for devices that need not be attached. Only the batch's shapes count."""
        replicated, by_example = _shardings(devices)
        row = np.zeros(len(StepHParams._fields), np.float32)
        constants = [variable.value for variable in self._constants]
        state, row, constants = _shapes((self.state, row, constants), replicated)
        batch = _shapes(batch, by_example)
        return self._jit_step(replicated).lower(state, batch, row, constants, self._optimizer_key)

    def _set_optimizer_state(self, arrays: Sequence[Array], loss_scale: float) -> None:
        self._optimizer_state = _to_devices(list(arrays), self._replicated)
        self._loss_scale = _to_devices(np.float32(loss_scale), self._replicated)

    def _jit_step(self, replicated: NamedSharding) -> jax.stages.Wrapped:
        step = with_fast_convolutions(self._one_step, list(replicated.device_set))
        return jax.jit(step, static_argnums=4, donate_argnums=0, out_shardings=replicated)

    def _one_step(
        self, state: TrainState, batch: Batch, row: Tensor, constants: list[Tensor], optimizer: str
    ) -> tuple[TrainState, Tensor]:
        gradients = partial(self._compute_gradients, constants)
        return self._train_step(state, batch, row, self._rules[optimizer], gradients)

    def _compute_gradients(
        self, constants: list[Tensor], state: TrainState, batch: Batch, hparams: StepHParams
    ) -> tuple[TrainState, Tensor, list[Tensor]]:
        objective, count = self._objective, self._micro_batches
        batch = transform_batch(batch, objective.features)
        variables = self._weight_variables + self._other_variables + self._constants

        def forward(weights: list[Tensor], non_trainable: list[Tensor], examples: Batch) -> Tensor:
            values = list(zip(variables, weights + non_trainable + constants, strict=True))
            with keras.StatelessScope(values, collect_losses=True) as scope:
                inputs = objective.apply_frozen(examples["inputs"])
                loss = objective.training_loss(examples, inputs, hparams.label_smoothing, count)
            updated = [scope.get_current_value(variable) for variable in self._other_variables]
            return loss * state.loss_scale if self._is_float16 else loss, (loss, updated)

        def accumulate(totals: Tensor, index: Tensor) -> tuple[Tensor, None]:
            total_loss, total_gradients, non_trainable = totals
            gradients, (loss, non_trainable) = jax.grad(forward, has_aux=True)(
                state.weights, non_trainable, micro_batch(batch, index, count)
            )
            total_gradients = jax.tree.map(jax.numpy.add, total_gradients, gradients)
            return (total_loss + loss, total_gradients, non_trainable), None

        start = (
            np.float32(0),
            jax.tree.map(jax.numpy.zeros_like, state.weights),
            state.non_trainable,
        )
        (loss, gradients, non_trainable), _ = jax.lax.scan(
            accumulate, start, np.arange(count), unroll=count == 1
        )
        return state._replace(non_trainable=non_trainable), loss, gradients


class JaxRunner:
    """JAX's side of `create_runner`."""

    def __init__(
        self, function: Runner, hardware: Hardware, variables: Sequence[keras.Variable]
    ) -> None:
        def pure(values: list[Tensor], batch: Tensor) -> Tensor:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return function(batch)

        self._replicated, self._by_example = _shardings(hardware.jax_devices)
        self._variables = variables
        self._compiled = jax.jit(
            with_fast_convolutions(pure, hardware.jax_devices), out_shardings=self._replicated
        )

    def __call__(self, batch: Tensor) -> Tensor:
        values = _replicate(self._variables, self._replicated)
        return jax.device_get(self._compiled(values, _to_devices(batch, self._by_example)))

    def lower(self, batch: Tensor) -> jax.stages.Lowered:
        """Lower it for devices that need not be attached. Only the batch's shapes count."""
        values = _shapes([variable.value for variable in self._variables], self._replicated)
        return self._compiled.lower(values, _shapes(batch, self._by_example))


class _Prefetcher(Iterator[Batch]):
    """Keeps a few batches on their way to the devices."""

    def __init__(self, batches: Iterable[Batch], sharding: NamedSharding) -> None:
        self._batches, self._sharding = iter(batches), sharding
        self._ready: deque[Batch] = deque()

    def fill(self) -> None:
        while len(self._ready) < PREFETCHED_BATCHES:
            self._ready.append(_to_devices(next(self._batches), self._sharding))

    def __next__(self) -> Batch:
        if not self._ready:
            self.fill()
        return self._ready.popleft()


def _shardings(devices: Sequence[jax.Device]) -> tuple[NamedSharding, NamedSharding]:
    """Return the sharding of a value that every device holds, and that of a batch."""
    mesh = Mesh(np.array(devices), ("batch",))
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))


def _shapes(tree: Tensor, sharding: NamedSharding) -> Tensor:
    return jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding), tree)


def _to_devices(tree: Tensor, sharding: NamedSharding) -> Tensor:
    """Place arrays on the devices of all hosts. Each host gives the part that its devices hold."""
    return jax.make_array_from_process_local_data(sharding, jax.tree.map(np.asarray, tree))


def _replicate(variables: Sequence[keras.Variable], replicated: NamedSharding) -> list[Tensor]:
    """Return the variables' values, and leave them on every device so that they are copied once."""
    for variable in variables:
        if variable.value.sharding != replicated:
            variable.assign(_to_devices(variable.value, replicated))
    return [variable.value for variable in variables]
