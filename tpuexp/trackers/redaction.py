"""Finds the secrets in a config, and keeps them out of what a tracker gets."""

import re
from collections.abc import Iterator

from markupsafe import escape

from tpuexp.core.errors import split_password
from tpuexp.typing import JsonObject

HIDDEN = "hidden"

_URL = re.compile(r"\b[A-Za-z][\w+.-]{0,30}://[^\s'\"]+")
_SECRET_KEY = re.compile(
    r"(^|[_.-])(password|passwd|secret|token|credentials?|authorization|webhook(_url)?"
    r"|(api|access|private|secret)[_-]?key)$",
    re.IGNORECASE,
)
_SHORTEST_IN_TEXT = 6  # a shorter one also occurs in a page by chance


def public_urls(text: str) -> str:
    """Return the text without the user, password and query of each URL in it."""

    def public(url: re.Match[str]) -> str:
        without_query = split_password(url[0])[0].partition("?")[0]
        return re.sub(r"://[^/]*@", "://", without_query)

    return _URL.sub(public, text)


def public_config(config: JsonObject) -> JsonObject:
    """Return the config with its URLs cut down, and without the values of keys like `api_key`."""
    return {key: _public(key, value) for key, value in config.items()}


def public_text(text: str, config: JsonObject) -> str:
    """Return a message or a page without the secrets of this config."""
    replacements = dict(_differences(config, public_config(config)))
    for secret in sorted(replacements, key=len, reverse=True):
        if len(secret) >= _SHORTEST_IN_TEXT:
            public = replacements[secret]
            text = text.replace(secret, public).replace(escape(secret), escape(public))
    return text


def _public(key: str, value: object) -> object:
    if key == "features":  # its keys are columns' names
        return value
    if isinstance(value, dict):
        return public_config(value)
    if isinstance(value, list):
        return [_public(key, item) for item in value]
    if isinstance(value, str):
        return HIDDEN if _SECRET_KEY.search(str(key)) else public_urls(value)
    return value


def _differences(value: object, public: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and isinstance(public, dict):
        value, public = list(value.values()), list(public.values())
    if isinstance(value, list) and isinstance(public, list):
        for pair in zip(value, public, strict=True):
            yield from _differences(*pair)
    elif value != public:
        yield str(value), str(public)
