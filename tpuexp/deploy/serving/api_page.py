"""The page at /docs. It describes the API and sends requests, and loads nothing from elsewhere."""

import json
import secrets
from importlib import resources

import jinja2
from starlette.responses import HTMLResponse

from tpuexp.catalog.feature import Features
from tpuexp.deploy.serving.protocol import EXPECTED
from tpuexp.typing import JsonObject

_EXAMPLES = {"file": {"b64": "..."}, "text": "", "items": [], "number": 0, "numbers": None}


class ApiPage:
    def __init__(self, openapi: JsonObject, features: Features) -> None:
        source = resources.files(__package__).joinpath("api_page.html").read_text("utf-8")
        template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
        example = {name: _EXAMPLES[str(f.raw_type)] for name, f in features.inputs.items()}
        nonce = secrets.token_urlsafe()
        self._html = template.render(
            openapi=openapi,
            features=features,
            expected=EXPECTED,
            example=json.dumps({"instances": [example]}, indent=2, ensure_ascii=False),
            nonce=nonce,
        )
        self._policy = (
            f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
            "connect-src 'self'; img-src data:; frame-ancestors 'none'"
        )

    async def docs(self) -> HTMLResponse:
        return HTMLResponse(self._html, headers={"Content-Security-Policy": self._policy})
