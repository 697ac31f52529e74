"""A pack: the runs that a worker has open at once, and the calls that serve them together."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar, cast

from tpuexp.config.experiment import Experiment
from tpuexp.core.events import notify
from tpuexp.data.shards import Prepared
from tpuexp.training.compiled_model import CompiledModel
from tpuexp.training.engines.base import is_device_full
from tpuexp.training.packs.batches import DeviceBatches
from tpuexp.training.packs.member import Member, Request, WantsScores, WantsSteps, WantsToEnd
from tpuexp.training.packs.stack import Stack
from tpuexp.training.packs.stacks import Stacks
from tpuexp.training.packs.turns import Paused, Turns

Kind = TypeVar("Kind")


class Pack:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks, self._turns = stacks, Turns[Request]()

    def __len__(self) -> int:
        return len(self._turns.paused)

    def start(self, run: Callable[[], None]) -> None:
        """Run a function until it waits for its first steps, or else to its end."""
        self._turns.start(run)

    def join(self, model: CompiledModel, experiment: Experiment, data: Prepared) -> Member | None:
        """Called by a run whose model is ready to train. None means that it trains alone."""
        if (stack := self._stacks.get(model, experiment, data)) is None:
            return None
        place = stack.steps.place_shared
        validation = self._batches.validation(model.loaders.evaluation("validation"), place)
        return Member(self._turns, stack, model.engine.copy_of_state(), validation)

    def train_epoch(self) -> None:
        """Take every member to the end of its epoch, and let those end that have finished."""
        ahead = self._members_ahead()
        while waiting := [p for p in self._waiting(WantsSteps) if p.request.member not in ahead]:
            for group in _grouped(waiting, _steps_key):
                self._serve(group, group[0].request.member.stack, self._train)
        for same in _grouped(self._waiting(WantsScores), _scores_key):
            self._serve(same, same[0].request.member.stack, _score)
        for paused in sorted(self._waiting(WantsToEnd), key=lambda paused: paused.request.rank):
            paused.resume()

    def _members_ahead(self) -> set[Member]:
        """Members that share their batches wait for any that resumed from an earlier epoch."""
        ahead: set[Member] = set()
        sharing = [p for p in self._waiting(WantsSteps) if p.request.member.stack.shares_batches]
        for same in _grouped(sharing, lambda request: request.member.stack):
            first = min(paused.request.stream.epoch for paused in same)
            ahead.update(p.request.member for p in same if p.request.stream.epoch > first)
        return ahead

    @property
    def _batches(self) -> DeviceBatches:
        return self._stacks.batches

    def _waiting(self, kind: type[Kind]) -> list[Paused[Kind]]:
        waiting = [paused for paused in self._turns.paused if isinstance(paused.request, kind)]
        return cast(list[Paused[Kind]], waiting)

    def _serve(
        self,
        waiting: Sequence[Paused[Kind]],
        stack: Stack,
        call: Callable[[Stack, list[Kind]], Sequence[object]],
    ) -> None:
        """Answer the requests, with as many in each call as the stack has places."""
        while waiting:
            some, began = waiting[: stack.stacking.width], time.perf_counter()
            try:
                answers = call(stack, [paused.request for paused in some])
            except Exception as error:
                if is_device_full(error) and stack.halve():
                    text = f"Out of memory. The pack now trains {stack.stacking.width} at a time."
                    notify(text, warning=True)
                    continue
                answers = [error] * len(some)
            seconds = (time.perf_counter() - began) / len(some)
            for paused, answer in zip(some, answers, strict=True):
                paused.resume(answer, seconds)
            waiting = waiting[len(some) :]

    def _train(self, stack: Stack, requests: list[WantsSteps]) -> Sequence[object]:
        read = partial(self._batches.training, length=stack.steps_per_call)
        batches = {}
        for request in requests:
            if (position := _position(request)) not in batches:
                count, place = len(request.rows), stack.steps.place_shared
                batches[position] = read(request.stream, count, place=place)
        return stack.train(
            [request.member.own for request in requests],
            [batches[_position(request)] for request in requests],
            [request.rows for request in requests],
        )


def _score(stack: Stack, requests: list[WantsScores]) -> Sequence[object]:
    members = [request.member for request in requests]
    return stack.score([member.own for member in members], members[0].validation)


def _position(request: WantsSteps) -> Hashable:
    return id(request.stream.source), request.stream.seed, request.stream.step


def _steps_key(request: WantsSteps) -> Hashable:
    stack = request.member.stack
    return stack, len(request.rows), stack.shares_batches and _position(request)


def _scores_key(request: WantsScores) -> Hashable:
    return request.member.stack, request.member.validation


def _grouped(
    waiting: Sequence[Paused[Kind]], key: Callable[[Kind], Hashable]
) -> list[list[Paused[Kind]]]:
    groups = defaultdict(list)
    for paused in waiting:
        groups[key(paused.request)].append(paused)
    return list(groups.values())
