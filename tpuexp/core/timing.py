"""Measures where a run's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Phase = Literal["start_up", "preparing", "tracing", "input", "computing", "evaluating", "saving"]


class Timer:
    """Adds up seconds by phase. Phases nest, and each moment counts for the innermost one."""

    def __init__(self) -> None:
        self._open_phases: list[Phase] = ["start_up"]
        self._seconds: dict[str, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._skipped = 0.0
        self._counted_until = self.now()

    def now(self) -> float:
        """Read the run's own clock, which leaves out the time of other members of its pack."""
        return time.perf_counter() - self._skipped

    def skip(self, seconds: float) -> None:
        self._skipped += seconds

    @contextmanager
    def measure(self, phase: Phase) -> Iterator[None]:
        self._count()
        self._open_phases.append(phase)
        try:
            yield
        finally:
            self._count()
            self._open_phases.pop()

    def reassign(self, seconds: float, phase: Phase) -> None:
        """Count some of the time that has just passed for `phase` instead of the open one."""
        self._seconds[self._open_phases[-1]] -= seconds
        self._seconds[phase] += seconds

    def totals(self) -> dict[str, float]:
        self._count()
        return {phase: round(max(seconds, 0.0), 3) for phase, seconds in self._seconds.items()}

    def _count(self) -> None:
        now = self.now()
        self._seconds[self._open_phases[-1]] += now - self._counted_until
        self._counted_until = now
