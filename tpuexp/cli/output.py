"""How commands report: results and progress on stdout, errors on stderr."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TextIO

from tpuexp.core.events import listening
from tpuexp.report.formatting import printable
from tpuexp.report.terminal import Terminal

_MAX_LINES = 10


@contextmanager
def open_terminal(file: TextIO | None = None) -> Iterator[Terminal]:
    with closing(Terminal(file)) as terminal, listening(terminal):
        yield terminal


def print_error(lines: Sequence[str], *, details: str = "") -> None:
    print(printable(details + "\n".join(lines[:_MAX_LINES])), file=sys.stderr)


def interrupted_exit_code(interruption: KeyboardInterrupt) -> int:
    """Return 128 plus the signal's number, as a shell does."""
    return 128 + int(getattr(interruption, "signal_number", signal.SIGINT))
