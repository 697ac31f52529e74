"""What a pack needs from an engine: the steps of one member, compiled for many at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import keras

from tpuexp.training.state import TrainState
from tpuexp.typing import Batch, Tensor

PureStep = Callable[[TrainState, Batch, Tensor], tuple[TrainState, Tensor]]
"""Takes a state, a batch and a row of `StepHParams`. Returns the next state and the loss."""


@dataclass(frozen=True)
class Stacking:
    """How the steps are compiled."""

    width: int
    """The number of members, on all devices together."""
    shares_batches: bool
    """Whether all members are at one step of one seed. If not, each brings its own batches."""
    xla: bool


class StackedSteps(Protocol):
    """States, rows and results have the members along their first axis, which the devices divide.

    No device reads another's members, so nothing is exchanged between them.
    """

    def place_members(self, arrays: Tensor) -> Tensor:
        """Return stacked arrays on the devices. Like all values here, they may be nested."""

    def place_shared(self, arrays: Tensor) -> Tensor:
        """Return arrays that every device holds whole."""

    def train(
        self, state: TrainState, batches: Sequence[Batch], rows: Tensor, count: int
    ) -> tuple[TrainState, Tensor]:
        """Take the first `count` of the steps in `rows`, and return the state and the losses.

        `batches` has one item for each member, or one for all. Its first axis is the step.
        """

    def score(self, variables: Sequence[Tensor], batch: Batch) -> Tensor:
        """Return `Objective.score` for each member's values of the network's variables."""


def over_members(
    function: Callable[..., Tensor],
    stacked: Tensor,
    vectorized_map: Callable[[Callable[..., Tensor], Tensor], Tensor],
) -> Tensor:
    """Apply a function to each member. A single one needs no vectorizing, which is slower."""
    if keras.tree.flatten(stacked)[0].shape[0] > 1:
        return vectorized_map(function, stacked)
    result = function(keras.tree.map_structure(lambda values: values[0], stacked))
    return keras.tree.map_structure(lambda values: values[None], result)


def with_shared_seeds(own: TrainState, stacked: TrainState, is_seed: Sequence[bool]) -> TrainState:
    """Members at one step of one seed draw the same random numbers, so one draw serves them all."""
    pairs = zip(own.non_trainable, stacked.non_trainable, is_seed, strict=True)
    return own._replace(non_trainable=[every[0] if shared else a for a, every, shared in pairs])
