"""The routes."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tpuexp.deploy.serving import protocol
from tpuexp.deploy.serving.batching import Batcher
from tpuexp.deploy.serving.middleware import AuthMiddleware, Metrics, reply
from tpuexp.deploy.serving.protocol import Fields, Refusal, examples_in
from tpuexp.deploy.serving.service import InferenceService

_OPEN_PATHS = ("/healthz", "/docs", "/openapi.json")  # a probe or a browser sends no token
_SMALL_BODY = 8_000  # is read sooner than a thread is woken


@dataclass(frozen=True)
class Settings:
    name: str = "default"
    token: str | None = None
    max_body: int = 32_000_000
    max_queue: int = 2048


def application(answerer: InferenceService, settings: Settings) -> FastAPI:
    """It is warm when it is returned."""
    routes, features = _Routes(answerer, settings), answerer.features
    app = FastAPI(
        title=f"tpuexp: {settings.name}", version=metadata.version("tpuexp"), redoc_url=None
    )
    secured: dict[str, Any] = {"security": [{"token": []}]} if settings.token else {}
    model = f"/v1/models/{settings.name}"
    for path in (model, f"{model}/versions/1"):
        shown: dict[str, Any] = {"include_in_schema": path == model}
        body = protocol.predict_body(features)
        app.post(f"{path}:predict", openapi_extra=secured | body, **shown)(routes.predict)
        app.get(path, openapi_extra=secured, **shown)(routes.status)
        app.get(f"{path}/metadata", openapi_extra=secured, **shown)(routes.metadata)
    app.post("/upload", openapi_extra=secured | protocol.upload_body(features))(routes.upload)
    app.get("/metrics", openapi_extra=secured)(routes.metrics)
    app.get("/healthz")(routes.health)
    if secured:
        scheme = {"token": {"type": "http", "scheme": "bearer"}}
        app.openapi().setdefault("components", {})["securitySchemes"] = scheme

    async def not_found(request: Request, error: Any) -> Response:
        hint = f" The model is at {model}:predict." * (error.status_code in (404, 405))
        return reply({"error": f"{error.detail.rstrip('.')}.{hint}"}, error.status_code)

    async def gone(request: Request, error: Exception) -> Response:
        return reply({"error": "The request ended early."}, 400)

    async def failed(request: Request, error: Exception) -> Response:
        return reply({"error": "The model failed on this request; see the server's log."}, 500)

    app.add_exception_handler(HTTPException, not_found)
    app.add_exception_handler(ClientDisconnect, gone)
    app.add_exception_handler(Exception, failed)
    app.add_middleware(
        AuthMiddleware, settings.token, _OPEN_PATHS, settings.max_body, routes.counts
    )
    return app


class _Routes:
    def __init__(self, answerer: InferenceService, settings: Settings) -> None:
        self._answerer, self._settings = answerer, settings
        self._names = list(answerer.features.inputs)
        self._readers = ThreadPoolExecutor(os.cpu_count(), "reading")
        self.counts = Metrics()
        self._batcher = Batcher(answerer, settings.max_queue, self.counts)
        self._batcher.warm_up()

    async def predict(self, request: Request) -> Response:
        """TensorFlow Serving's predict route. `null` is a blank."""
        body = await request.body()
        is_small = len(body) < _SMALL_BODY and not self._answerer.files
        examples, is_by_column = await self._read(is_small, examples_in, body, self._names)
        key = "inputs" if is_by_column else "instances"
        answers = await self._answered(examples, lambda row: f"{key}[{row}]", is_small)
        content: Any = answers
        if is_by_column:
            content = {name: [answer[name] for answer in answers] for name in answers[0]}
        return reply({"outputs" if is_by_column else "predictions": content})

    async def upload(self, request: Request) -> Response:
        """A form with a part for each input. If the one input is a file, each is an example."""
        async with request.form(max_files=self._settings.max_queue, max_fields=100_000) as form:
            parts = [
                (key, part.filename, await part.read())
                if isinstance(part, UploadFile)
                else (key, None, part)
                for key, part in form.multi_items()
            ]
        files = [(name, content) for _, name, content in parts if name is not None]
        if files and self._answerer.files == self._names and len(self._names) == 1:
            names, contents = zip(*files, strict=True)
            answers = await self._answered(contents, lambda row: f"The file {names[row]}", False)
            rows = [{"file": name} | own for name, own in zip(names, answers, strict=True)]
            return reply({"predictions": rows})
        fields = {key: content or None for key, _, content in parts}
        if len(fields) < len(parts):
            raise Refusal("The form has a field twice, and this model takes one example in a form.")
        if files and not fields.keys() & self._names:
            raise Refusal(
                f"The form lacks the field {self._names[0]}. It takes one example, with a part "
                "for each input; `tpuexp predict` reads whole tables."
            )
        return reply({"predictions": await self._answered([fields], lambda _: "The form", False)})

    async def status(self) -> Response:
        """TensorFlow Serving's status route."""
        status = {"error_code": "OK", "error_message": ""}
        version = {"version": "1", "state": "AVAILABLE", "status": status}
        return reply({"model_version_status": [version]})

    async def metadata(self) -> Response:
        """The inputs and outputs, and the order of the probabilities."""
        spec = {"name": self._settings.name, "signature_name": "", "version": "1"}
        described = protocol.described(self._answerer.features, self._answerer.labels)
        return reply({"model_spec": spec, "metadata": described})

    async def metrics(self) -> Response:
        """For Prometheus."""
        return Response(generate_latest(self.counts.registry), media_type=CONTENT_TYPE_LATEST)

    async def health(self) -> Response:
        """The server listens only once it is warm, so any answer means that it is ready."""
        return reply({"status": "ready"})

    async def _answered(
        self, examples: Sequence[Any], where: Callable[[int], str], is_small: bool
    ) -> list[Fields]:
        with self._batcher.room_for(len(examples)):
            places = list(map(where, range(len(examples))))
            read = await self._read(is_small, self._answerer.read, examples, places)
            return await self._batcher.answer(read)

    async def _read(self, is_small: bool, function: Callable[..., Any], *arguments: Any) -> Any:
        if is_small:
            return function(*arguments)
        return await asyncio.wrap_future(self._readers.submit(function, *arguments))
