"""Formats numbers, and makes the user's text safe to print."""

from collections import Counter
from collections.abc import Iterable, Mapping

from tpuexp.config.overrides import format_value
from tpuexp.core.errors import without_control_codes, without_passwords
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


def printable(text: str) -> str:
    """Hide passwords and escape control codes, so that a file name cannot move the cursor."""
    return without_control_codes(without_passwords(with_urls(text)))


def format_number(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if 1e3 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4f}" if not value or 1e-3 <= abs(value) < 1e3 else f"{value:.3g}"


def with_spread(mean: float, deviation: float | None) -> str:
    return format_number(mean) + ("" if deviation is None else f" ± {format_number(deviation)}")


def format_exact(value: object) -> str:
    """Format a config value exactly."""
    return value if isinstance(value, str) else format_value(value)


def format_param(value: object) -> str:
    """Format a config value, with floats rounded to three digits."""
    return f"{value:.3g}" if isinstance(value, float) else format_exact(value)


def format_params(params: Mapping[str, object], keys: Iterable[str] = ()) -> dict[str, str]:
    """Format a trial's values for `keys`, or all of them, by short key. A missing one is empty."""
    names = short_keys(keys or params)
    return {name: format_param(params.get(key, "")) for key, name in names.items()}


def short_keys(keys: Iterable[str]) -> dict[str, str]:
    """Map each key to its name without the section, unless that would be ambiguous."""
    tails = {key: key.partition(".")[2] or key for key in keys}
    counts = Counter(tails.values())
    return {key: tail if counts[tail] == 1 else key for key, tail in tails.items()}


def format_ms(milliseconds: float) -> str:
    return f"{milliseconds:,.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"
