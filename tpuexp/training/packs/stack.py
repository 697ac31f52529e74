"""A stack: the compiled steps of one network, with a place for each of several members."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import keras
import numpy as np

from tpuexp.catalog.optimizer import StepHParams
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.training.engines.base import Engine
from tpuexp.training.engines.stacked import StackedSteps, Stacking
from tpuexp.training.packs.batches import Validation
from tpuexp.training.state import TrainState
from tpuexp.typing import Array, Batch, Tensor


class StackedState:
    """The states of several members. It never changes, and a tensor is fetched at most once."""

    def __init__(self, tensors: TrainState) -> None:
        self.tensors = tensors
        self._fetched: dict[int, Array] = {}

    def row(self, tensor: Tensor, place: int) -> Array:
        if id(tensor) not in self._fetched:
            self._fetched[id(tensor)] = np.asarray(tensor)
        return np.array(self._fetched[id(tensor)][place])  # a view would keep all members alive


class MemberState(NamedTuple):
    """Where one member's state is."""

    stacked: StackedState
    place: int

    @classmethod
    def of(cls, state: TrainState) -> "MemberState":
        return cls(StackedState(keras.tree.map_structure(lambda a: np.array(a)[None], state)), 0)

    def fetch(self, tensors: Tensor) -> Tensor:
        """Return this member's part of some tensors of its `stacked` state."""
        return keras.tree.map_structure(lambda t: self.stacked.row(t, self.place), tensors)

    @property
    def arrays(self) -> TrainState:
        state: TrainState = self.fetch(self.stacked.tensors)
        return state


@dataclass(frozen=True)
class Layout:
    """How a `TrainState` maps to the network's variables."""

    is_trainable: Sequence[bool]
    averages: int

    def variables(self, state: TrainState, *, averaged: bool) -> list[Tensor]:
        """Return the values in the order of `Engine.get_weights`."""
        has_averages = averaged and self.averages
        weights = iter(state.optimizer_state[-self.averages :] if has_averages else state.weights)
        others = iter(state.non_trainable)
        return [next(weights if is_trainable else others) for is_trainable in self.is_trainable]


class Stack:
    """An empty place computes on a copy of some member's state, and its results are dropped."""

    refills = False
    """Whether a new member may take a free place while the others are in the midst of training."""

    def __init__(
        self,
        compile_steps: Callable[[Stacking], StackedSteps],
        layout: Layout,
        stacking: Stacking,
        steps_per_call: int,
        replicas: int,
    ) -> None:
        self._compile, self._replicas = compile_steps, replicas
        self.layout, self.stacking, self.steps_per_call = layout, stacking, steps_per_call
        self.steps = compile_steps(stacking)

    @classmethod
    def of(cls, engine: Engine, stacking: Stacking, steps_per_call: int, replicas: int) -> "Stack":
        """Return the stack for the optimizer that the engine has started."""
        layout = Layout(engine.is_trainable, engine.rule.averages)
        return cls(engine.stacked_steps(), layout, stacking, steps_per_call, replicas)

    @property
    def shares_batches(self) -> bool:
        return self.stacking.shares_batches

    def halve(self) -> bool:
        """Take half as many members at once, and return whether that is possible."""
        if per_device := self.stacking.width // self._replicas // 2:
            self.stacking = replace(self.stacking, width=per_device * self._replicas)
            self.steps = self._compile(self.stacking)
        return bool(per_device)

    def train(
        self, members: Sequence[MemberState], batches: Sequence[Batch], rows: Sequence[Array]
    ) -> list[tuple[MemberState, Array]]:
        """Take as many steps for each member as it has rows. Return its state and its losses."""
        state, places = self._stacked(members)
        width, count = self.stacking.width, len(rows[0])
        all_rows = np.zeros((width, self.steps_per_call, len(StepHParams._fields)), np.float32)
        all_rows[:, :count] = rows[0]
        all_rows[:, :count, StepHParams._fields.index("learning_rate")] = 0  # in empty places
        all_rows[places, :count] = rows
        by_place = dict(zip(places, batches, strict=True))
        all_batches = [by_place.get(place, batches[0]) for place in range(width)]
        after, losses = self.steps.train(state, all_batches, all_rows, count)
        stacked, losses = StackedState(after), np.asarray(losses)
        return [(MemberState(stacked, place), losses[place, :count]) for place in places]

    def score(
        self, members: Sequence[MemberState], validation: Validation
    ) -> list[list[BatchScores]]:
        """Return each member's scores for each batch."""
        state, places = self._stacked(members)
        variables = self.layout.variables(state, averaged=True)
        scored = [
            keras.tree.map_structure(np.asarray, self.steps.score(variables, batch))
            for batch in validation.on_devices
        ]
        return [[_scores_at(place, batch) for batch in scored] for place in places]

    def _stacked(self, members: Sequence[MemberState]) -> tuple[TrainState, list[int]]:
        """Return a state with all the members, and their places. Mostly they share one already."""
        first, width = members[0].stacked, self.stacking.width
        is_on_devices = not isinstance(first.tensors.diverged, np.ndarray)
        is_shared = all(member.stacked is first for member in members)
        if is_on_devices and is_shared and first.tensors.diverged.shape[0] == width:
            return first.tensors, [member.place for member in members]
        states = [member.arrays for member in members]
        states += [states[0]] * (width - len(states))
        arrays = keras.tree.map_structure(lambda *each: np.stack(each), *states)
        return self.steps.place_members(arrays), list(range(len(members)))


def _scores_at(place: int, scored: dict[str, dict[str, Array]]) -> BatchScores:
    own = {kind: {name: a[place] for name, a in each.items()} for kind, each in scored.items()}
    return BatchScores(**own)
