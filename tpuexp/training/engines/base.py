"""What the training loop needs from an engine, and the part that all engines share."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Protocol

import keras
import numpy as np

from tpuexp.catalog.optimizer import Optimizer, StepHParams
from tpuexp.catalog.trainer import Hardware
from tpuexp.core.context import timed
from tpuexp.core.errors import UserError
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.training.engines.stacked import StackedSteps, Stacking
from tpuexp.training.state import INITIAL_LOSS_SCALE, TrainState, UpdateRule
from tpuexp.training.step import GradientFunction, train_step
from tpuexp.typing import Array, Batch, Tensor

if TYPE_CHECKING:
    from tpuexp.training.objective import Objective

PREFETCHED_BATCHES = 2  # on the device, before a step asks for them

Runner = Callable[[Tensor], Tensor]
"""A compiled function from a batch to NumPy arrays. Both may be nested in dicts and lists."""


class BatchSource(Protocol):
    """Where training batches come from. In a user's run, that is always `tf.data`."""

    batch_size: int
    examples: int
    steps_per_epoch: int

    def dataset(
        self, seed: int, first_step: int = 0, share: tuple[int, int] = (0, 1)
    ) -> Iterable[Batch]:
        """Return endless batches from `first_step` on. The share (i, n) is the i-th n-th of each.

        JAX takes any iterable of arrays. TensorFlow needs a `tf.data.Dataset`.
        """


class RunSteps(Protocol):
    """What the loop and its callbacks use: an engine, or a run's place in a pack."""

    min_steps: int
    max_steps: int

    @property
    def state(self) -> TrainState: ...

    def stream(self, batches: BatchSource, seed: int, first_step: int) -> Iterator[Batch]: ...

    def train(self, stream: Iterator[Batch], rows: Array) -> Array: ...

    def using_averages(self) -> AbstractContextManager[None]: ...

    def get_weights(self) -> list[Array]: ...

    def averaged_weights(self) -> list[Array]: ...


class Engine(ABC):
    """Compiles `train_step` for some devices, supplies its gradients, and holds its state."""

    min_steps = 1
    """How many steps one call of `train` needs to keep all the hardware busy."""
    max_steps = sys.maxsize

    def __init__(self, objective: Objective, hardware: Hardware, micro_batches: int) -> None:
        self._objective, self._hardware, self._micro_batches = objective, hardware, micro_batches
        self._model = objective.parts.train_model
        self._weight_variables = self._model.trainable_variables
        trainable = set(map(id, self._weight_variables))
        self._other_variables = [v for v in self._model.variables if id(v) not in trainable]
        self._is_float16 = hardware.precision == "float16"
        self._is_pruned = [id(w) in objective.pruned for w in self._model.trainable_variables]
        self._depths = [objective.parts.depths.get(id(w)) for w in self._model.trainable_variables]
        self._first_calls = FirstCalls()
        # A step is compiled once for each optimizer, and finds it here by its key.
        self._rules: dict[str, UpdateRule] = {}
        self._optimizer_key = ""

    @property
    @abstractmethod
    def state(self) -> TrainState:
        """The current state, on the devices."""

    @abstractmethod
    def stream(self, batches: BatchSource, seed: int, first_step: int) -> Iterator[Batch]:
        """Return the batches from `first_step` on, in the form that `train` reads."""

    @abstractmethod
    def train(self, stream: Iterator[Batch], rows: Array) -> Array:
        """Take one step for each row of `StepHParams`, and return each step's loss."""

    @abstractmethod
    def score(self, batch: Batch) -> BatchScores: ...

    @abstractmethod
    def stacked_steps(self) -> Callable[[Stacking], StackedSteps]:
        """Return what compiles the steps of a pack, for the optimizer that has been started."""

    @abstractmethod
    def _set_optimizer_state(self, arrays: Sequence[Array], loss_scale: float) -> None: ...

    @property
    def rule(self) -> UpdateRule:
        return self._rules[self._optimizer_key]

    @property
    def is_trainable(self) -> list[bool]:
        """Which of the values of `get_weights` are the `weights` of a `TrainState`."""
        trainable = set(map(id, self._weight_variables))
        return [id(variable) in trainable for variable in self._model.variables]

    @property
    def _is_seed(self) -> list[bool]:
        """Which of a `TrainState`'s `non_trainable` values hold the state of random numbers."""
        layers = self._model._flatten_layers()
        seeds = {id(seeds.state) for layer in layers for seeds in layer._seed_generators}
        return [id(variable) in seeds for variable in self._other_variables]

    def copy_of_state(self) -> TrainState:
        """Return the whole state as NumPy arrays."""
        state = self.state
        return TrainState(
            weights=[np.array(variable.numpy()) for variable in self._weight_variables],
            non_trainable=[np.array(variable.numpy()) for variable in self._other_variables],
            optimizer_state=[np.array(tensor) for tensor in state.optimizer_state],
            loss_scale=np.array(state.loss_scale),
            diverged=np.False_,
        )

    def _train_step(
        self, state: TrainState, batch: Batch, row: Tensor, rule: UpdateRule, own: GradientFunction
    ) -> tuple[TrainState, Tensor]:
        return train_step(
            state,
            batch,
            StepHParams(*keras.ops.unstack(row)),
            compute_gradients=own,
            rule=rule,
            is_float16=self._is_float16,
            is_pruned=self._is_pruned,
            depths=self._depths,
        )

    def _score_with(self, values: Sequence[Tensor], batch: Batch) -> Tensor:
        with keras.StatelessScope(list(zip(self._model.variables, values, strict=True))):
            return self._objective.score(batch)

    def start(self, optimizer: Optimizer, *, averages: bool = False) -> None:
        """Begin training from the current weights, with a fresh state of this optimizer."""
        weights = [np.asarray(weight.numpy()) for weight in self._model.trainable_variables]
        averaged = weights if averages else []
        self._optimizer_key = repr((optimizer.to_config(), averages))
        self._rules[self._optimizer_key] = UpdateRule(optimizer, len(averaged))
        arrays = [np.asarray(array) for array in (*optimizer.init(weights), *averaged)]
        # The step computes in float32, and NumPy's default is float64.
        arrays = [a.astype(np.float32) if a.dtype == np.float64 else a for a in arrays]
        self._set_optimizer_state(arrays, INITIAL_LOSS_SCALE)

    def restore(
        self, weights: Sequence[Array], optimizer_state: Sequence[Array], loss_scale: float
    ) -> None:
        """Go on from a checkpoint. Call `start` first."""
        shapes = [tuple(tensor.shape) for tensor in self.state.optimizer_state]
        # SGD checkpoints of version 0.1 end with one unused array for each weight.
        optimizer_state = optimizer_state[: len(shapes)]
        if [array.shape for array in optimizer_state] != shapes:
            name = self.rule.optimizer.name
            raise UserError(
                f"The optimizer {name} now keeps another state than the checkpoint holds.",
                "Resume with the version of it that began this run, or choose another out=.",
            )
        self.set_weights(weights)
        self._set_optimizer_state(optimizer_state, loss_scale)

    def get_weights(self) -> list[Array]:
        """Return all that training changes in the network: weights, statistics and random state."""
        return [np.array(variable.numpy()) for variable in self._model.variables]

    def averaged_weights(self) -> list[Array]:
        """Return `get_weights`, with the moving averages in their place if there are any."""
        averages = self._averages()
        pairs = zip(self._model.variables, self.get_weights(), strict=True)
        return [np.array(averages[id(v)]) if id(v) in averages else own for v, own in pairs]

    @contextmanager
    def using_averages(self) -> Iterator[None]:
        """Meanwhile, the network has the moving averages of its weights, if there are any."""
        averages = self._averages()
        swapped = [(v, v.numpy()) for v in self._model.trainable_variables if id(v) in averages]
        try:
            for variable, _ in swapped:
                variable.assign(np.array(averages[id(variable)]))
            yield
        finally:
            for variable, latest in swapped:
                variable.assign(latest)

    def _averages(self) -> dict[int, Tensor]:
        """Return each average by the id of its variable."""
        rule = self.rule
        averages = rule.split(self.state.optimizer_state)[1] if rule.averages else []
        return dict(zip(map(id, self._model.trainable_variables), averages, strict=False))

    def set_weights(self, weights: Sequence[Array]) -> None:
        for variable, value in zip(self._model.variables, weights, strict=True):
            variable.assign(value.astype(variable.dtype))

    def broadcast_weights(self, weights: Sequence[Array]) -> None:
        """Set weights that the other processes of a job cannot work out by themselves."""
        self.set_weights(weights)


class FirstCalls:
    """Counts a function's first call with new shapes as tracing, which dwarfs its real work."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def timed(self, *signature: Hashable) -> AbstractContextManager[None]:
        if signature in self._seen:
            return nullcontext()
        self._seen.add(signature)
        return timed("tracing")


def transforms_in_step(hardware: Hardware) -> bool:
    """Whether images are converted and augmented in the step. On a CPU, `tf.data` is faster."""
    return hardware.xla or hardware.kind != "cpu"


def is_device_full(error: Exception) -> bool:
    """JAX has no class for it, and this module does not import TensorFlow."""
    is_from_jax = str(error).startswith("RESOURCE_EXHAUSTED")
    return is_from_jax or type(error).__name__ == "ResourceExhaustedError"
