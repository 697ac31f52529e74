"""Numbers and users' text, made fit to print."""

import re
from typing import Any

from tpuexp.config.overrides import format_value
from tpuexp.core.errors import without_passwords
from tpuexp.runs.remote.staging import with_urls

PHASES = {
    "start_up": "start-up",
    "preparing": "preparing",
    "tracing": "tracing",
    "input": "waiting for input",
    "computing": "computing",
    "evaluating": "evaluating",
    "saving": "saving",
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """A file or class name must not be able to move the cursor or set the title."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], without_passwords(with_urls(text)))


def score(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if 1e3 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4f}" if not value or 1e-3 <= abs(value) < 1e3 else f"{value:.3g}"


def setting(value: Any) -> str:
    return (
        f"{value:.3g}"
        if isinstance(value, float)
        else value
        if isinstance(value, str)
        else format_value(value)
    )


def short_keys(keys: list[str]) -> dict[str, str]:
    """Each key without its section, where that leaves no doubt."""
    tails = [key.partition(".")[2] or key for key in keys]
    return {
        key: tail if tails.count(tail) == 1 else key for key, tail in zip(keys, tails, strict=True)
    }


def size(count: float) -> str:
    """Of so many bytes."""
    unit, scale = next(p for p in (("GB", 1e9), ("MB", 1e6), ("kB", 0)) if count >= p[1])
    return f"{count / (scale or 1e3):,.1f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"
