"""Where the commands' words go: results and progress to stdout, complaints to stderr."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TextIO

from tpuexp.core.events import listening
from tpuexp.report.terminal import Terminal
from tpuexp.report.text import printable

_MOST_LINES = 10


@contextmanager
def open_terminal(file: TextIO | None = None) -> Iterator[Terminal]:
    with closing(Terminal(file)) as terminal, listening(terminal):
        yield terminal


def complain(lines: Sequence[str], *, details: str = "") -> None:
    print(printable(details + "\n".join(lines[:_MOST_LINES])), file=sys.stderr)
