"""The state that belongs to one run, so that two runs in one process never mix."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tpuexp.core.timing import Phase, Timer

if TYPE_CHECKING:
    from tpuexp.core.events import Listener
    from tpuexp.core.invocation import Invocation


@dataclass(eq=False)
class RunContext:
    listeners: list[Listener] = field(default_factory=list)
    timer: Timer = field(default_factory=Timer)
    stop_signal: int | None = None
    """The number of a signal, such as Ctrl-C, that waits for the run to save its work."""
    is_primary: bool = True
    """Whether this process writes the results. Of several hosts, only the first does."""
    invocation: Invocation | None = None
    """The user's command. A sweep's workers have none, so only the sweep's folder records it."""
    is_member: bool = False
    """Whether the run is one of a pack, whose own context takes the signals for it."""
    members: list[RunContext] = field(default_factory=list)


# A command is one run, so it uses the default. Threads that a plugin starts reach that one too.
_current = ContextVar("tpuexp_run", default=RunContext())  # noqa: B039


def current_context() -> RunContext:
    return _current.get()


@contextmanager
def new_context() -> Iterator[RunContext]:
    """Give a run its own context. Whoever listens to the caller hears this run as well."""
    context = RunContext(listeners=list(current_context().listeners))
    token = _current.set(context)
    try:
        yield context
    finally:
        _current.reset(token)


@contextmanager
def member_context(timer: Timer) -> Iterator[RunContext]:
    """Give one of a pack's runs its own context. Nobody listens to it yet."""
    pack = current_context()
    member = RunContext(timer=timer, stop_signal=pack.stop_signal, is_member=True)
    pack.members.append(member)
    token = _current.set(member)
    try:
        yield member
    finally:
        _current.reset(token)
        pack.members.remove(member)


def run_clock() -> float:
    """Return seconds on a clock that counts only the current run's own time."""
    return current_context().timer.now()


def timed(phase: Phase) -> AbstractContextManager[None]:
    """Count the time of a `with` block for one phase of the current run."""
    return current_context().timer.measure(phase)


def thread_pool(threads: int | None) -> ThreadPoolExecutor:
    """A pool whose threads belong to the current run. A new thread inherits no context."""
    return ThreadPoolExecutor(threads, initializer=_current.set, initargs=(current_context(),))
