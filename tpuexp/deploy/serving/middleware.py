"""What every request passes through: authentication, limits and Prometheus metrics."""

import asyncio
import json
import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tpuexp.deploy.serving.metrics import Metrics
from tpuexp.deploy.serving.protocol import RequestError

_MAX_BUFFERED_BODIES = 64  # all bodies in memory may add up to this many of the largest size
_ALWAYS_ADMITTED_BYTES = 64_000  # so that large uploads cannot shut out small requests
_STALL_SECONDS = 10.0
_MIN_BYTES_A_SECOND = 10_000
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}


def json_response(content: object, status: int = 200) -> Response:
    """As in TensorFlow Serving, a number that is not finite is written as NaN or Infinity."""
    body = json.dumps(content, separators=(",", ":"), default=lambda value: value.tolist())
    return Response(body, status, _HEADERS.get(status), "application/json")


def _with_deadline(receive: Receive) -> Receive:
    """Give up on a body that stalls or trickles, since it holds memory that others need.

    Waiting uses up its time, and data earns some back, but never more than it began with.
    """
    seconds_left = _STALL_SECONDS

    async def receive_in_time() -> Message:
        nonlocal seconds_left
        asked = time.monotonic()
        try:
            async with asyncio.timeout(seconds_left):
                message = await receive()
        except TimeoutError:
            raise RequestError("The body stopped arriving, or came too slowly.", 408) from None
        earned = len(message.get("body", b"")) / _MIN_BYTES_A_SECOND
        seconds_left = min(seconds_left - (time.monotonic() - asked) + earned, _STALL_SECONDS)
        return message

    return receive_in_time


@dataclass
class AuthMiddleware:
    """Checks each request's token, size and pace, and records its status and latency."""

    app: ASGIApp
    token: str | None
    open_paths: Collection[str]
    max_body: int
    metrics: Metrics
    route_names: Mapping[str, str]
    """By path. A request that is refused here never reaches the router, which would name it."""
    _buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, status, size = time.perf_counter(), 500, 0
        receive = _with_deadline(receive)

        async def receive_limited() -> Message:
            nonlocal size
            message = await receive()
            more = len(message.get("body", b""))
            size += more
            self._buffered_bytes += more
            self._check_size(size)
            is_full = self._buffered_bytes > _MAX_BUFFERED_BODIES * self.max_body
            if is_full and size > _ALWAYS_ADMITTED_BYTES:
                raise RequestError("The server is receiving too much data. Try again shortly.", 503)
            return message

        async def send_recorded(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_headers(scope)
            await self.app(scope, receive_limited, send_recorded)
        except RequestError as error:
            await json_response({"error": str(error)}, error.status)(scope, receive, send_recorded)
        finally:
            self._buffered_bytes -= size
            # By route and not by path, or each wrong path would stay in memory as a label.
            route = self.route_names.get(scope["path"], "other")
            self.metrics.record_request(route, status, time.perf_counter() - started)

    def _check_headers(self, scope: Scope) -> None:
        headers = dict(scope["headers"])
        if self.token and scope["path"] not in self.open_paths:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            is_valid = secrets.compare_digest(given.strip(), self.token.encode())
            if not (is_valid and scheme.lower() == b"bearer"):
                raise RequestError("This needs the header Authorization: Bearer TOKEN.", 401)
        self._check_size(int(headers.get(b"content-length", 0)))

    def _check_size(self, size: int) -> None:
        if size > self.max_body:
            raise RequestError(f"The body is larger than {self.max_body:,} bytes.", 413)
