"""What every request passes first: the token and the limits on bodies. It is counted here too."""

import json
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tpuexp.deploy.serving.protocol import Refusal

_BODIES_AT_ONCE = 64  # of the largest size
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "tpuexp_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "tpuexp_request_seconds",
            "From a request's headers to its answer",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.batch_examples = Histogram(
            "tpuexp_batch_examples",
            "Examples that were answered together",
            registry=registry,
            buckets=[2**power for power in range(11)],
        )
        self.waiting = Gauge(
            "tpuexp_waiting_examples", "Examples taken and not yet answered", registry=registry
        )


def reply(content: Any, status: int = 200) -> Response:
    """As in TensorFlow Serving, a number that is not finite is written as NaN or Infinity."""
    body = json.dumps(content, separators=(",", ":"), default=lambda value: value.tolist())
    return Response(body, status, _HEADERS.get(status), "application/json")


@dataclass
class AuthMiddleware:
    app: ASGIApp
    token: str | None
    open_paths: Collection[str]
    max_body: int
    metrics: Metrics
    _held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, status, size = time.perf_counter(), 500, 0

        async def limited() -> Message:
            nonlocal size
            message = await receive()
            size += (more := len(message.get("body", b"")))
            self._held += more
            self._check_size(size)
            if self._held > _BODIES_AT_ONCE * self.max_body:
                raise Refusal("Too much is being sent at once. Try again shortly.", 503)
            return message

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_headers(scope)
            await self.app(scope, limited, noted)
        except Refusal as refusal:
            await reply({"error": str(refusal)}, refusal.status)(scope, receive, noted)
        finally:
            self._held -= size
            # By route and not by path, or each wrong path would stay in memory as a label.
            route = getattr(scope.get("route"), "name", "other")
            self.metrics.requests.labels(route, status).inc()
            self.metrics.seconds.labels(route).observe(time.perf_counter() - started)

    def _check_headers(self, scope: Scope) -> None:
        headers = dict(scope["headers"])
        if self.token and scope["path"] not in self.open_paths:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            is_right = secrets.compare_digest(given.strip(), self.token.encode())
            if not (is_right and scheme.lower() == b"bearer"):
                raise Refusal("This needs the header Authorization: Bearer TOKEN.", 401)
        self._check_size(int(headers.get(b"content-length", 0)))

    def _check_size(self, size: int) -> None:
        if size > self.max_body:
            raise Refusal(f"The body is larger than {self.max_body:,} bytes.", 413)
