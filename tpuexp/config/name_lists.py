"""Reads lists of the data's own names from the command line, where they need no quotes."""

import re
from collections.abc import Callable, Iterator

from tpuexp.core.errors import ConfigError

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# A quotation mark counts only around a whole name, since a column may be called `owner's age`.
_TOKEN = re.compile(rf"(?<![^\[,])\s*(?:{_QUOTED})(?=\s*(?:[\],]|$))|.", re.DOTALL)


def with_quoted_names(key: str, text: str, quote: Callable[[str], str]) -> str:
    """Return a name, a list of names or a sweep over lists in Hydra's grammar.

    `a,b` is one value, since a name may hold a comma. `[a],[a,b]` and `a,[a,b]` are two.
    """
    if not _brackets_pair(text):
        if re.search(r"\]\s*,\s*\[", text):
            raise ConfigError(f"Cannot read {key}={text}: its brackets do not pair up.", key=key)
        if text.startswith("[") and text.endswith("]"):  # a name may be an interval, like (0-9]
            return _list(text[1:-1].split(","), quote)
        return quote(text)
    values = _split(text)
    if not any(map(_is_list, values)):
        return quote(text)
    return ",".join(value if value == "null" else _item(value, quote) for value in values)


def _item(text: str, quote: Callable[[str], str]) -> str:
    if _is_list(text):
        return _list(_split(text[1:-1]), quote)
    return text if re.fullmatch(_QUOTED, text, re.DOTALL) else quote(text)


def _list(items: list[str], quote: Callable[[str], str]) -> str:
    return f"[{','.join(_item(item.strip(), quote) for item in items if item.strip())}]"


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    """Yield each character or quoted name, with the number of brackets that are open after it."""
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token == "[") - (token == "]")
        yield token, depth


def _brackets_pair(text: str) -> bool:
    depths = [0, *(depth for _, depth in _tokens(text))]
    return min(depths) == depths[-1] == 0


def _is_list(text: str) -> bool:
    """Whether it is in one pair of brackets, unlike the name `[kg] or [lb]`."""
    depths = [depth for _, depth in _tokens(text)]
    return text.startswith("[") and all(depths[:-1]) and depths[-1] == 0


def _split(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    parts = [""]
    for token, depth in _tokens(text):
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]
