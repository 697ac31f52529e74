"""Features are named by users' columns, which may hold anything that a config key may not."""

import re
from collections.abc import Sequence


def escaped(name: str) -> str:
    """Return the name in a form that can be one part of a dotted key."""
    return re.sub(r"[^\w-]", lambda match: f"-u{ord(match[0]):x}-", name, flags=re.ASCII)


def unescaped(part: str) -> str:
    return re.sub(r"-u([0-9a-f]{2,5})-", lambda match: chr(int(match[1], 16)), part)


def same_name(name: str, known: Sequence[str]) -> str | None:
    """Return the one of `known` that equals `name`, ignoring case if there is no exact match."""
    if name in known:
        return name
    alike = [other for other in known if other.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None
