"""Keeps the secrets of a config out of the parameters, pages and models that a tracker gets."""

from collections.abc import Iterator

from markupsafe import escape

from tpuexp.core.redaction import HIDDEN, is_secret_key, without_secrets
from tpuexp.typing import JsonObject

_SHORTEST_IN_TEXT = 6  # a shorter one also occurs in a page by chance


def public_config(config: JsonObject) -> JsonObject:
    """Return the config without the credentials in its URLs, or the values of keys like `token`."""
    return {key: _public(str(key), value) for key, value in config.items()}


def public_text(text: str, config: JsonObject) -> str:
    """Return a message or a page without the secrets of this config."""
    replacements = dict(_differences(config, public_config(config)))
    for secret in sorted(replacements, key=len, reverse=True):
        if len(secret) >= _SHORTEST_IN_TEXT:
            public = replacements[secret]
            text = text.replace(secret, public).replace(escape(secret), escape(public))
    return text


def _public(key: str, value: object) -> object:
    if key == "features":  # its keys are the names of columns, and a model needs its values
        return value
    if isinstance(value, dict):  # all of `credentials: {...}` is secret
        return {own: _public(key if is_secret_key(key) else str(own), value[own]) for own in value}
    if isinstance(value, list):
        return [_public(key, item) for item in value]
    if isinstance(value, str):
        return HIDDEN if is_secret_key(key) else without_secrets(value)
    return value


def _differences(value: object, public: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and isinstance(public, dict):
        value, public = list(value.values()), list(public.values())
    if isinstance(value, list) and isinstance(public, list):
        for pair in zip(value, public, strict=True):
            yield from _differences(*pair)
    elif value != public:
        yield str(value), str(public)
