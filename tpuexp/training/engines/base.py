"""What the loop asks of whatever runs the network."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from numpy.typing import NDArray

from tpuexp.config.hparams import HParams
from tpuexp.core.context import timed
from tpuexp.data.batches import TrainingBatches
from tpuexp.evaluation.scoring import BatchScores

Arrays = list[NDArray[Any]]
BATCHES_AHEAD = 2  # on the device, before a step asks for them


class Engine(Protocol):
    fewest_steps: int
    """How many steps one call of `train` needs to keep all the hardware busy."""

    def stream(self, batches: TrainingBatches, seed: int, first_step: int) -> Any:
        """The batches from that step on, in the form that `train` draws from."""

    def train(
        self, stream: Any, hparams: HParams, first_step: int, learning_rates: NDArray[Any]
    ) -> NDArray[Any]:
        """Take one step for each learning rate, and return each step's loss.

        After one that is not finite, the weights stay as they are.
        """

    def score(self, batch: Any) -> BatchScores: ...

    def get_weights(self) -> Arrays:
        """All that training changes in the network: weights, statistics and random state."""

    def set_weights(self, weights: Arrays) -> None: ...

    def change_weights(self, weights: Arrays) -> None:
        """As `set_weights`, with values that only this process of a job knows."""

    def get_slots(self) -> Arrays:
        """The optimizer's state."""

    def set_slots(self, slots: Arrays | None) -> None:
        """None gives a fresh optimizer."""


class FirstCalls:
    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def as_tracing(self, *signature: Hashable) -> AbstractContextManager[None]:
        is_new = signature not in self._seen
        self._seen.add(signature)
        return timed("tracing") if is_new else nullcontext()
