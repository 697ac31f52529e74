"""Requests that come while the model is busy go through it together."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from tpuexp.deploy.serving.middleware import Metrics
from tpuexp.deploy.serving.protocol import Fields, Refusal
from tpuexp.deploy.serving.service import Example, InferenceService


class _Waiting(NamedTuple):
    examples: Sequence[Example]
    future: asyncio.Future[list[Fields]]


class Batcher:
    """It never waits for more, so a lone request is not held up."""

    def __init__(self, answerer: InferenceService, most_waiting: int, metrics: Metrics) -> None:
        self._answerer, self._most_waiting, self._metrics = answerer, most_waiting, metrics
        self._queue: deque[_Waiting] = deque()
        self._admitted = 0
        self._thread = ThreadPoolExecutor(1, "model")
        self._working: asyncio.Task[None] | None = None
        metrics.waiting.set_function(lambda: self._admitted)

    def warm_up(self) -> None:
        self._thread.submit(self._answerer.warm_up).result()  # kernels are cached by thread

    @contextmanager
    def room_for(self, examples: int) -> Iterator[None]:
        if examples > self._most_waiting:
            raise Refusal(
                f"A request takes {self._most_waiting:,} examples, not {examples:,}.", 413
            )
        if self._admitted + examples > self._most_waiting:
            raise Refusal("The queue is full. Try again shortly.", 503)
        self._admitted += examples
        try:
            yield
        finally:
            self._admitted -= examples

    async def answer(self, examples: Sequence[Example]) -> list[Fields]:
        self._queue.append(waiting := _Waiting(examples, asyncio.Future()))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        return await waiting.future

    async def _work(self) -> None:
        while self._queue:
            batch = [self._queue.popleft()]
            count = len(batch[0].examples)
            while (
                self._queue and count + len(self._queue[0].examples) <= self._answerer.most_at_once
            ):
                batch.append(self._queue.popleft())
                count += len(batch[-1].examples)
            self._metrics.batch_examples.observe(count)
            await self._settle(batch)

    async def _settle(self, batch: Sequence[_Waiting]) -> None:
        examples = [example for waiting in batch for example in waiting.examples]
        try:
            job = self._thread.submit(self._answerer.answer, examples)
            answers = await asyncio.wrap_future(job)
        except Exception as error:
            if len(batch) > 1:  # one by one, so that only the request at fault fails
                for waiting in batch:
                    await self._settle([waiting])
            elif not batch[0].future.done():
                batch[0].future.set_exception(error)
            return
        for own, future in batch:
            if not future.done():
                future.set_result(answers[: len(own)])
            del answers[: len(own)]
