"""What a running job answers `tpuexp watch`, and says of itself when it diverges."""

import numbers
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tpuexp.catalog.lookup import entries
from tpuexp.core.errors import first_line
from tpuexp.training.callbacks.snapshot import Snapshot

_MOST_ROWS = 400


def answer(question: str, status: dict[str, Any], snapshot: Callable[[], Snapshot]) -> Any:
    """The question is the name of a probe, or empty for the status alone."""
    menu = entries("probe")
    reply = status | {"probes": list(menu)}
    if not question:
        return reply
    if question not in menu:
        return reply | {"error": "This job has no such probe."}
    try:
        probe: Any = menu[question]()
        rows = list(probe.measure(snapshot()))[:_MOST_ROWS]
        return reply | {"rows": [{str(k): _plain(v) for k, v in row.items()} for row in rows]}
    except Exception as error:  # a look at a job must not end it
        return reply | {"error": f"The probe failed: {type(error).__name__}: {first_line(error)}"}


def where_it_broke(snapshot: Callable[[], Snapshot]) -> str:
    # The run has diverged, whether or not there is memory to look into it.
    with suppress(Exception), np.errstate(all="ignore"):
        if place := snapshot().first_not_finite():
            return f"; the first that was not finite: {place}"
    return ""


def _plain(value: Any) -> str | float:
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else str(value)[:200]
