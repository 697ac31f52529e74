"""The JAX engine: one compiled step over all devices, each with its share of the batch.

The step is written for the whole batch, so BatchNorm, clipping and dropout need no care.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.hparams import HParams
from tpuexp.core.context import current_context, timed
from tpuexp.data.batches import TrainingBatches
from tpuexp.data.shards import rows_of
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.network.step_inputs import transform_batch
from tpuexp.training import optimizers
from tpuexp.training.engines.base import BATCHES_AHEAD, Arrays, FirstCalls
from tpuexp.training.engines.hosts import Hosts
from tpuexp.training.engines.jax_convolutions import suited_to
from tpuexp.training.engines.runners import runner
from tpuexp.training.objective import Objective, piece_of
from tpuexp.training.optimizers import Slots, StepHParams
from tpuexp.typing import Batch, Tensor

State = tuple[list[Tensor], list[Tensor], list[Tensor]]
"""The weights that train, the model's other variables, and the optimizer's slots."""


def shardings(devices: Sequence[Any]) -> tuple[Any, Any]:
    """For a value that every device holds, and for a batch."""
    mesh = Mesh(np.array(devices), ("batch",))
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))


class JaxRunner:
    def __init__(
        self, function: Callable[[Any], Any], hardware: Hardware, variables: Sequence[Any]
    ):
        def pure(values: list[Tensor], batch: Any) -> Any:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return function(batch)

        self._everywhere, self._by_example = shardings(hardware.jax_devices)
        self._variables = variables
        self._compiled = jax.jit(
            suited_to(hardware.jax_devices, pure), out_shardings=self._everywhere
        )

    def __call__(self, batch: Any) -> Any:
        batch = _placed(batch, self._by_example)
        return jax.device_get(self._compiled(_spread(self._variables, self._everywhere), batch))

    def lowered(self, batch: Any) -> Any:
        """To compile for devices that need not be here. Of `batch`, shapes count."""
        values = _outline([variable.value for variable in self._variables], self._everywhere)
        return self._compiled.lower(values, _outline(batch, self._by_example))


class _Stream:
    """Keeps a few batches on their way to the devices."""

    def __init__(self, dataset: Any, by_example: Any) -> None:
        self._batches, self._by_example = iter(dataset), by_example
        self._ahead: deque[Batch] = deque()

    def fill(self) -> None:
        while len(self._ahead) < BATCHES_AHEAD:
            self._ahead.append(_placed(next(self._batches), self._by_example))

    def __next__(self) -> Batch:
        if not self._ahead:
            self.fill()
        return self._ahead.popleft()


class JaxEngine:
    fewest_steps = 1

    def __init__(self, objective: Objective, hardware: Hardware, pieces: int) -> None:
        self._objective, self._pieces, self._model = objective, pieces, objective.parts.train_model
        self._is_scaled = hardware.precision == "float16"
        self._first_calls = FirstCalls()
        self._scorer = runner(objective.score, hardware, objective.variables)
        self._everywhere, self._by_example = shardings(hardware.jax_devices)
        self._weights = self._model.trainable_variables
        trained = set(map(id, self._weights))
        self._others = [variable for variable in objective.variables if id(variable) not in trained]
        self._slots: list[Tensor] = []
        self._hosts = Hosts.of(hardware)
        # On CPUs, queued steps can take all the threads that an all-reduce is waiting for.
        self._steps_queued = 1 if hardware.kind == "cpu" else 3
        self._step = self._jitted(self._everywhere)

    def stream(self, batches: TrainingBatches, seed: int, first_step: int) -> Any:
        return _Stream(batches.dataset(seed, first_step, self._hosts.share), self._by_example)

    def train(
        self, stream: Any, hparams: HParams, first_step: int, learning_rates: NDArray[Any]
    ) -> NDArray[Any]:
        weights, others = (_spread(own, self._everywhere) for own in (self._weights, self._others))
        state, losses = (weights, others, self._slots), list[Tensor]()
        loss = _placed(np.float32(0), self._everywhere)
        for row in optimizers.settings_table(hparams, first_step, learning_rates):
            with timed("input"):
                batch = next(stream)
            if len(losses) >= self._steps_queued:
                losses[-self._steps_queued].block_until_ready()
            with self._first_calls.as_tracing(
                hparams.optimizer, hparams.batch_size, jax.tree.structure(batch)
            ):
                state, loss = self._step(state, batch, row, loss, hparams.optimizer)
            losses.append(loss)
            asked = time.perf_counter()
            stream.fill()
            if loss.is_ready():  # or the devices were busy all along
                current_context().timer.reassign(time.perf_counter() - asked, "input")
        for variable, value in zip(
            [*self._weights, *self._others], state[0] + state[1], strict=True
        ):
            variable.assign(value)
        self._slots = state[2]
        return np.array(jax.device_get(losses))

    def score(self, batch: Batch) -> BatchScores:
        """Of the labels too, this host gives only its share."""
        labels = {group: batch[group] for group in ("targets", "known") if group in batch}
        own = jax.tree.map(lambda v: np.asarray(v)[rows_of(self._hosts.share, len(v))], labels)
        return BatchScores(**self._scorer(batch | own))

    def get_weights(self) -> Arrays:
        return [np.array(variable.value) for variable in self._model.variables]

    def set_weights(self, weights: Arrays) -> None:
        for variable, value in zip(self._model.variables, weights, strict=True):
            variable.assign(value.astype(variable.dtype))

    def change_weights(self, weights: Arrays) -> None:
        self.set_weights(weights)

    def get_slots(self) -> Arrays:
        return list(map(np.array, self._slots))

    def set_slots(self, slots: Arrays | None) -> None:
        self._slots = _placed(slots or self._fresh_slots(), self._everywhere)

    def lowered(self, devices: Sequence[Any], batch: Any, optimizer: str) -> Any:
        """The step, to compile for devices that need not be here. Of `batch`, shapes count."""
        everywhere, by_example = shardings(devices)
        weights, others = ([v.value for v in own] for own in (self._weights, self._others))
        row = np.zeros(len(StepHParams._fields), np.float32)
        state = weights, others, self._fresh_slots()
        state, row, loss = _outline((state, row, np.float32(0)), everywhere)
        batch = _outline(batch, by_example)
        return self._jitted(everywhere).lower(state, batch, row, loss, optimizer)

    def _fresh_slots(self) -> Arrays:
        zeros = [np.zeros(weight.shape, weight.dtype) for weight in self._weights * 2]
        return [*zeros, np.array(optimizers.FIRST_LOSS_SCALE, np.float32)]

    def _jitted(self, everywhere: Any) -> Any:
        step = suited_to(list(everywhere.device_set), self._one_step)
        return jax.jit(step, static_argnums=4, donate_argnums=0, out_shardings=everywhere)

    def _one_step(
        self, state: State, batch: Batch, row: Tensor, last_loss: Tensor, optimizer: str
    ) -> tuple[State, Tensor]:
        (weights, others, (*slots, scale)), settings = state, StepHParams(*row)
        batch = transform_batch(batch, self._objective.features)
        was_finite = jax.numpy.isfinite(last_loss)

        def add(sums: Any, number: Tensor) -> tuple[Any, None]:
            piece, factor = piece_of(batch, number, self._pieces), scale if self._is_scaled else 1
            differentiated = jax.grad(self._loss, has_aux=True)
            gradients, (loss, changed) = differentiated(weights, sums[2], piece, settings, factor)
            return (sums[0] + loss, jax.tree.map(jax.numpy.add, sums[1], gradients), changed), None

        sums = np.float32(0), jax.tree.map(jax.numpy.zeros_like, weights), others
        (loss, gradients, others), _ = jax.lax.scan(
            add, sums, np.arange(self._pieces), unroll=self._pieces == 1
        )
        count = len(weights)
        states = list(map(Slots, weights, slots[:count], slots[count:]))
        if self._is_scaled:
            updated, scale = optimizers.scaled_update(
                optimizer, states, gradients, settings, scale, was_finite
            )
            is_finite = was_finite
        else:
            updated, is_finite = optimizers.update(
                optimizer, states, gradients, settings, was_finite
            )
        loss = optimizers.reported_loss(loss, is_finite)
        updated = self._objective.with_zeros_kept(states, updated)
        weights, first, second = map(list, zip(*updated, strict=True))
        return (weights, others, [*first, *second, scale]), loss

    def _loss(
        self, weights: Any, others: Any, batch: Batch, settings: StepHParams, factor: Any
    ) -> tuple[Tensor, Any]:
        values = list(zip([*self._weights, *self._others], [*weights, *others], strict=True))
        with keras.StatelessScope(values, collect_losses=True) as scope:
            inputs, smoothing = self._objective.boundary(batch), settings.label_smoothing
            loss = self._objective.training_loss(batch, inputs, smoothing, self._pieces)
        return loss * factor, (loss, list(map(scope.get_current_value, self._others)))


def _outline(values: Any, sharding: Any) -> Any:
    return jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding), values)


def _placed(values: Any, sharding: Any) -> Any:
    """On the devices of all hosts, each of which gives the part that its own devices hold."""
    return jax.make_array_from_process_local_data(sharding, jax.tree.map(np.asarray, values))


def _spread(variables: Sequence[Any], everywhere: Any) -> list[Tensor]:
    """Their values, which are left on every device so that they are copied only once."""
    for variable in variables:
        if variable.value.sharding != everywhere:
            variable.assign(_placed(variable.value, everywhere))
    return [variable.value for variable in variables]
