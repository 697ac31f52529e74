"""A member of a pack, which stands in for the engine in one run's training loop."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import cast

from tpuexp.data.shards import Split
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.training.engines.base import BatchSource
from tpuexp.training.packs.batches import Stream, Validation
from tpuexp.training.packs.stack import MemberState, Stack
from tpuexp.training.packs.turns import Turns
from tpuexp.training.predictors import ScoredBatches
from tpuexp.training.state import TrainState
from tpuexp.typing import Array, Batch


@dataclass(frozen=True)
class WantsSteps:
    member: "Member"
    stream: Stream
    rows: Array


@dataclass(frozen=True)
class WantsScores:
    member: "Member"


@dataclass(frozen=True)
class WantsToEnd:
    rank: tuple[float, ...]
    """Lower is better."""


Request = WantsSteps | WantsScores | WantsToEnd


class Member:
    """Holds the run's own state. The network's variables belong to whichever run used them last."""

    def __init__(
        self, turns: Turns[Request], stack: Stack, state: TrainState, validation: Validation
    ) -> None:
        self._turns, self.stack, self.validation = turns, stack, validation
        self.own = MemberState.of(state)
        self.min_steps = self.max_steps = stack.steps_per_call

    @property
    def state(self) -> TrainState:
        return self.own.arrays

    def stream(self, batches: BatchSource, seed: int, first_step: int) -> Stream:
        return Stream(batches, seed, first_step)

    def train(self, stream: Iterator[Batch], rows: Array) -> Array:
        assert isinstance(stream, Stream)
        answer = self._turns.pause(WantsSteps(self, stream, rows))
        self.own, losses = cast(tuple[MemberState, Array], answer)
        stream.step += len(rows)
        return losses

    def score(self, split: Split) -> ScoredBatches:
        """Score the validation split, with the moving averages of the weights if there are any."""
        scores = cast(Sequence[BatchScores], self._turns.pause(WantsScores(self)))
        return zip(self.validation.batches, scores, strict=True)

    def using_averages(self) -> AbstractContextManager[None]:
        return nullcontext()

    def get_weights(self) -> list[Array]:
        return self._weights(averaged=False)

    def averaged_weights(self) -> list[Array]:
        return self._weights(averaged=True)

    def leave(self, rank: tuple[float, ...]) -> None:
        """Let the better members end first, so that this one knows whether it is worth saving."""
        self._turns.pause(WantsToEnd(rank))

    def _weights(self, *, averaged: bool) -> list[Array]:
        tensors = self.stack.layout.variables(self.own.stacked.tensors, averaged=averaged)
        return [self.own.stacked.row(tensor, self.own.place) for tensor in tensors]
