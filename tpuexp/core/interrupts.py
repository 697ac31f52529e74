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
    # Python delivers signals to the main thread alone, and a pack passes them on to its members.
    if threading.current_thread() is not threading.main_thread() or current_context().is_member:
        yield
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
    received: list[int] = []

    def handler(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise Interrupted(number)

    try:
        with _handled_by(handler):
            yield
    except Exception as error:
        if received:  # a library that is interrupted as it loads raises an error of its own
            raise Interrupted(received[0]) from error
        raise


@contextmanager
def ending_at_once() -> Iterator[None]:
    """Let a signal kill the process, since a wait in native code would never run a handler."""
    with _handled_by(signal.SIG_DFL):
        yield


@contextmanager
def held() -> Iterator[None]:
    """Note a signal as the run's `stop_signal`, so that the run can save its work and then stop.

    A second Ctrl-C is raised at once. A second SIGTERM is not, since a scheduler that signals a
    whole job and a worker pool that signals its worker send one each.
    """
    context = current_context()

    def handler(number: int, frame: FrameType | None) -> None:
        if context.stop_signal and number == signal.SIGINT:
            raise Interrupted(number)
        for each in (context, *context.members):
            each.stop_signal = each.stop_signal or number

    with _handled_by(handler):
        yield


def raise_if_held() -> None:
    context = current_context()
    number, context.stop_signal = context.stop_signal, None
    if number:
        raise Interrupted(number)


@contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Hold a signal back until the block ends. The yielded function tells whether one has come."""
    context = current_context()
    earlier = context.stop_signal  # which an outer block will raise
    try:
        with held():
            yield lambda: context.stop_signal is not None
    finally:
        number, context.stop_signal = context.stop_signal, earlier
    if number and not earlier:
        raise Interrupted(number)
