"""Where this process's time goes. Each moment counts for one phase: the innermost."""

import time
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, get_args

Phase = Literal["start_up", "preparing", "tracing", "input", "computing", "evaluating", "saving"]

_open: list[Phase] = ["start_up"]
_seconds: dict[str, float] = dict.fromkeys(get_args(Phase), 0.0)
_counted_until = time.perf_counter()


def restart() -> None:
    _count()
    _seconds.update(dict.fromkeys(_seconds, 0.0))


@contextmanager
def spending(phase: Phase) -> Iterator[None]:
    _count()
    _open.append(phase)
    try:
        yield
    finally:
        _count()
        _open.pop()


def credit(phase: Phase, seconds: float) -> None:
    """Of the time that has just passed, so much belongs to another phase."""
    _seconds[_open[-1]] -= seconds
    _seconds[phase] += seconds


def spent() -> dict[str, float]:
    _count()
    return {phase: round(max(seconds, 0.0), 3) for phase, seconds in _seconds.items()}


class FirstCalls:
    """A function's first call with new shapes traces and compiles, which dwarfs its work."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def as_tracing(self, *signature: Hashable) -> AbstractContextManager[None]:
        is_new = signature not in self._seen
        self._seen.add(signature)
        return spending("tracing") if is_new else nullcontext()


def _count() -> None:
    global _counted_until
    now = time.perf_counter()
    _seconds[_open[-1]] += now - _counted_until
    _counted_until = now
