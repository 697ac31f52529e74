"""Dynamic batching: requests that arrive while the model is busy are run together."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from tpuexp.deploy.serving.metrics import Metrics
from tpuexp.deploy.serving.protocol import RequestError
from tpuexp.deploy.serving.service import InferenceService, ParsedExample
from tpuexp.typing import JsonObject


class _Pending(NamedTuple):
    examples: Sequence[ParsedExample]
    future: asyncio.Future[list[JsonObject]]


class Batcher:
    """Queues requests for the model. It never waits to fill a batch, so it adds no latency."""

    def __init__(self, service: InferenceService, max_queue: int, metrics: Metrics) -> None:
        self._service, self._max_queue, self._metrics = service, max_queue, metrics
        self._queue: deque[_Pending] = deque()
        self._admitted = 0
        self._thread = ThreadPoolExecutor(1, "model")
        self._worker: asyncio.Task[None] | None = None
        metrics.waiting.set_function(lambda: self._admitted)

    def warm_up(self) -> None:
        self._thread.submit(self._service.warm_up).result()  # kernels are cached by thread

    @contextmanager
    def reserve(self, examples: int) -> Iterator[None]:
        """Hold places in the queue for the block, or reject the request."""
        if examples > self._max_queue:
            message = f"A request may have at most {self._max_queue:,} examples, not {examples:,}."
            raise RequestError(message, 413)
        if self._admitted + examples > self._max_queue:
            raise RequestError("The queue is full. Try again shortly.", 503)
        self._admitted += examples
        try:
            yield
        finally:
            self._admitted -= examples

    async def predict(self, examples: Sequence[ParsedExample]) -> list[JsonObject]:
        self._queue.append(pending := _Pending(examples, asyncio.Future()))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await pending.future

    async def _work(self) -> None:
        while self._queue:
            batch = [self._queue.popleft()]
            count = len(batch[0].examples)
            limit = self._service.max_batch_size
            while self._queue and count + len(self._queue[0].examples) <= limit:
                batch.append(self._queue.popleft())
                count += len(batch[-1].examples)
            for start in range(0, count, limit):  # one large request makes several batches
                self._metrics.batch_examples.observe(min(limit, count - start))
            with self._metrics.model_seconds.time():
                await self._run_batch(batch)

    async def _run_batch(self, batch: Sequence[_Pending]) -> None:
        examples = [example for pending in batch for example in pending.examples]
        try:
            job = self._thread.submit(self._service.predict, examples)
            predictions = await asyncio.wrap_future(job)
        except Exception as error:
            if len(batch) > 1:  # one by one, so that only the request at fault fails
                for pending in batch:
                    await self._run_batch([pending])
            elif not batch[0].future.done():
                batch[0].future.set_exception(error)
            return
        for own, future in batch:
            if not future.done():
                future.set_result(predictions[: len(own)])
            del predictions[: len(own)]
