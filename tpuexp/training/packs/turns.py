"""Lets runs take turns in one thread, so that each keeps the plain code of a run that is alone.

A run pauses where it needs the devices. It is a greenlet, which is a coroutine that can pause deep
inside ordinary calls. Threads would not do, since Keras names its layers anew in each.
"""

import contextvars
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from greenlet import getcurrent, greenlet

from tpuexp.core.context import current_context

Request = TypeVar("Request")


@dataclass(frozen=True, eq=False)
class Paused(Generic[Request]):
    request: Request
    _run: greenlet

    def resume(self, answer: object = None, seconds: float = 0.0) -> None:
        """Run it until it pauses again or ends. `seconds` is its share of the time of the answer.

        An exception as the answer is raised in the run.
        """
        self._run.switch((answer, seconds))


class Turns(Generic[Request]):
    def __init__(self) -> None:
        self.paused: list[Paused[Request]] = []
        """The runs that wait for an answer, in the order in which they asked."""

    def start(self, function: Callable[[], None]) -> None:
        """Run a function until it first pauses, or ends."""
        run = greenlet(function)
        run.gr_context = contextvars.copy_context()
        run.switch()

    def pause(self, request: Request) -> object:
        """Called by a run. Its clock stands still while the others have their turns."""
        run, began = getcurrent(), time.perf_counter()
        assert run.parent is not None
        self.paused.append(paused := Paused(request, run))
        answer, seconds = run.parent.switch()
        self.paused.remove(paused)
        current_context().timer.skip(time.perf_counter() - began - seconds)
        if isinstance(answer, Exception):
            raise answer
        return answer
