"""Hides secrets in commands and config values, before they are stored or shown to others."""

import re

from tpuexp.core.errors import is_database_url, split_password

HIDDEN = "***"

# `token` is a secret, while `max_tokens` and `tokenizer` are not.
_SECRET_NAME = (
    r"secret|passw|passphrase|credential|authorization|(?:api|access|private)[_-]?key"
    r"|webhook|(?:token|_pass|_pwd)(?![a-z])"
)
_SECRET_SETTING = re.compile(
    rf"""((?:{_SECRET_NAME})[\w-]{{0,40}}["']?\s*[:=]\s*)"""
    r"""("(?:\\.|[^"\\])*"|'[^']*'|\{[^{}]*\}|[^,}\]]+)""",
    re.IGNORECASE,
)
_URL = re.compile(r"""\b[a-z][a-z0-9+.-]{0,30}://[^\s"']*""", re.IGNORECASE)


def is_secret_key(key: str) -> bool:
    """Tell whether the last part of a dotted key is named like a secret."""
    return bool(re.search(_SECRET_NAME, key.rpartition(".")[2], re.IGNORECASE))


def without_secrets(text: str) -> str:
    """Return a value without the credentials of its URLs, and with its secret settings hidden."""
    if is_database_url(text):  # its password may hold spaces and quotes
        text = split_password(text)[0]
    text = _URL.sub(lambda url: _without_credentials(url[0]), text)
    return _SECRET_SETTING.sub(rf"\1{HIDDEN}", text)


def argument_without_secrets(argument: str) -> str:
    key, equals, value = argument.partition("=")
    if not (equals and re.fullmatch(r"[\w+~./@-]+", key)):
        return without_secrets(argument)
    return f"{key}={HIDDEN if is_secret_key(key) else without_secrets(value)}"


def _without_credentials(url: str) -> str:
    url = split_password(url)[0]
    if not url.lower().startswith("http"):
        return url
    # On the web, a token may stand in place of the user's name, and a query may be a signature.
    address, has_query, _ = re.sub(r"://[^/]*@", "://", url, count=1).partition("?")
    return f"{address}?{HIDDEN}" if has_query else address
