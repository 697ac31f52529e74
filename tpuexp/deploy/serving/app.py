"""The FastAPI application and its routes."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from tpuexp.deploy.serving import protocol
from tpuexp.deploy.serving.api_page import ApiPage
from tpuexp.deploy.serving.batching import Batcher
from tpuexp.deploy.serving.metrics import Metrics
from tpuexp.deploy.serving.middleware import AuthMiddleware, json_response
from tpuexp.deploy.serving.protocol import RequestError, parse_body
from tpuexp.deploy.serving.service import InferenceService
from tpuexp.typing import JsonObject

_OPEN_PATHS = ("/healthz", "/docs", "/openapi.json")  # a probe or a browser sends no token
_SMALL_BODY = 8_000  # bytes; parsing this much is quicker than waking a thread
_T = TypeVar("_T")


@dataclass(frozen=True)
class ServerSettings:
    name: str
    token: str | None
    max_body: int  # in bytes
    max_queue: int  # in examples


def create_app(service: InferenceService, settings: ServerSettings) -> FastAPI:
    """Build the application, and warm up the model."""
    routes, features = _Routes(service, settings), service.features
    title, version = f"tpuexp: {settings.name}", metadata.version("tpuexp")
    # FastAPI's own pages load their scripts from the internet.
    app = FastAPI(title=title, version=version, docs_url=None, redoc_url=None)
    secured: JsonObject = {"security": [{"token": []}]} if settings.token else {}
    model = f"/v1/models/{settings.name}"
    for path in (model, f"{model}/versions/1"):
        shown: JsonObject = {"include_in_schema": path == model}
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
    app.get("/docs", include_in_schema=False)(ApiPage(app.openapi(), features).docs)

    @app.exception_handler(HTTPException)
    async def not_found(request: Request, error: HTTPException) -> Response:
        is_lost = error.status_code in (404, 405)
        hint = f" The model is at {model}:predict, and /docs lists the routes." if is_lost else ""
        return json_response({"error": f"{error.detail.rstrip('.')}.{hint}"}, error.status_code)

    @app.exception_handler(ClientDisconnect)
    async def disconnected(request: Request, error: ClientDisconnect) -> Response:
        return json_response({"error": "The request ended early."}, 400)

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        return json_response({"error": "The model failed. See the server's log."}, 500)

    names = {route.path: route.name for route in app.routes if isinstance(route, Route)}
    app.add_middleware(  # by name, since older versions of Starlette pass `app` by name too
        AuthMiddleware,
        token=settings.token,
        open_paths=_OPEN_PATHS,
        max_body=settings.max_body,
        metrics=routes.collectors,
        route_names=names,
    )
    return app


class _Routes:
    def __init__(self, service: InferenceService, settings: ServerSettings) -> None:
        self._service, self._settings = service, settings
        self._names = list(service.features.inputs)
        self._parsers = ThreadPoolExecutor(os.cpu_count(), "reading")
        self.collectors = Metrics()
        self._batcher = Batcher(service, settings.max_queue, self.collectors)
        self._batcher.warm_up()

    async def predict(self, request: Request) -> Response:
        """TensorFlow Serving's predict route. Send `null` for a missing value."""
        body = await request.body()
        is_small = len(body) < _SMALL_BODY and not self._service.file_inputs
        examples, is_columnar = await self._parse(is_small, parse_body, body, self._names)
        key = "inputs" if is_columnar else "instances"
        predictions = await self._predict(examples, lambda row: f"{key}[{row}]", is_small)
        content: object = predictions
        if is_columnar:
            content = {name: [row[name] for row in predictions] for name in predictions[0]}
        return json_response({"outputs" if is_columnar else "predictions": content})

    async def upload(self, request: Request) -> Response:
        """Predict for a form with one part per input. A file-only model accepts many files."""
        async with request.form(max_files=self._settings.max_queue, max_fields=100_000) as form:
            parts = [
                (key, part.filename, await part.read())
                if isinstance(part, UploadFile)
                else (key, None, part)
                for key, part in form.multi_items()
            ]
        files = [(name, content) for _, name, content in parts if name is not None]
        if files and self._service.file_inputs == self._names and len(self._names) == 1:
            names, contents = zip(*files, strict=True)
            predictions = await self._predict(contents, lambda row: f"The file {names[row]}")
            rows = [{"file": name} | own for name, own in zip(names, predictions, strict=True)]
            return json_response({"predictions": rows})
        fields = {key: content or None for key, _, content in parts}
        if len(fields) < len(parts):
            raise RequestError("The form repeats a field, but it may hold only one example.")
        if files and not fields.keys() & self._names:
            raise RequestError(
                f"The form lacks the field {self._names[0]}. It takes one example, with a part "
                "for each input; `tpuexp predict` reads whole tables."
            )
        return json_response({"predictions": await self._predict([fields], lambda _: "The form")})

    async def status(self) -> Response:
        """TensorFlow Serving's status route."""
        status = {"error_code": "OK", "error_message": ""}
        version = {"version": "1", "state": "AVAILABLE", "status": status}
        return json_response({"model_version_status": [version]})

    async def metadata(self) -> Response:
        """The inputs and outputs, and the order of the probabilities."""
        spec = {"name": self._settings.name, "signature_name": "", "version": "1"}
        described = protocol.model_metadata(self._service.features, self._service.labels)
        return json_response({"model_spec": spec, "metadata": described})

    async def metrics(self) -> Response:
        """Metrics in Prometheus's format."""
        return Response(generate_latest(self.collectors.registry), media_type=CONTENT_TYPE_LATEST)

    async def health(self) -> Response:
        """The server listens only after its warm-up, so any response means that it is ready."""
        return json_response({"status": "ready"})

    async def _predict(
        self, examples: Sequence[object], location_of: Callable[[int], str], is_small: bool = False
    ) -> list[JsonObject]:
        with self._batcher.reserve(len(examples)):
            locations = list(map(location_of, range(len(examples))))
            parsed = await self._parse(is_small, self._service.parse, examples, locations)
            return await self._batcher.predict(parsed)

    async def _parse(self, is_small: bool, function: Callable[..., _T], *arguments: object) -> _T:
        """Call a parsing function, in a thread unless the request is small."""
        if is_small:
            return function(*arguments)
        return await asyncio.wrap_future(self._parsers.submit(function, *arguments))
