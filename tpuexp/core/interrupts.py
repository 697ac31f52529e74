"""Ctrl-C and SIGTERM: raised at once by default, or held back until work has been saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from tpuexp.core.context import current_context

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int = signal.SIGINT) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.folder: Path | None = None
        """Where the interrupted work was saved, once that is known."""


@contextmanager
def _handled_by(
    handler: Callable[[int, FrameType | None], None] | signal.Handlers,
) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Python delivers signals to the main thread alone
        return
    previous = {number: signal.signal(number, handler) for number in SIGNALS}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def raising() -> Iterator[None]:
    """Turn Ctrl-C and SIGTERM into `Interrupted`."""

    def handler(number: int, frame: FrameType | None) -> None:
        raise Interrupted(number)

    with _handled_by(handler):
        yield


@contextmanager
def ending_at_once() -> Iterator[None]:
    """Let a signal kill the process, since a wait in native code would never run a handler."""
    with _handled_by(signal.SIG_DFL):
        yield


@contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Hold a signal back until the block ends, so that the block can save its work first.

    The signal sets the run's `stop_requested`, and the yielded function tells whether it has.
    A second Ctrl-C is raised at once. A second SIGTERM is not, since a scheduler that signals a
    whole job and a worker pool that signals its worker send one each.
    """
    context = current_context()
    received: list[int] = []

    def handler(number: int, frame: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise Interrupted(number)
        received.append(number)
        context.stop_requested = True

    try:
        with _handled_by(handler):
            yield lambda: context.stop_requested
    finally:
        if received:  # from here on, the exception carries the request
            context.stop_requested = False
    if received:
        raise Interrupted(received[0])
