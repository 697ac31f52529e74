"""Sets up stdout and stderr, so that printing never ends a command."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TextIO, cast


class _Output:
    """A stream that discards what is written once its reader has gone, as after `| head`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_if_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_if_closed():
            self._stream.flush()

    @contextmanager
    def _discarding_if_closed(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            # Python flushes the stream itself as it exits, and would complain then.
            with io.FileIO(os.devnull, "w") as devnull:
                os.dup2(devnull.fileno(), self._stream.fileno())


@contextmanager
def standard_streams() -> Iterator[None]:
    """Within it, any character can be printed, and a closed pipe is no error."""
    out, err = (cast(TextIO, _Output(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            with suppress(OSError):  # a full disk, which has been reported
                out.flush()
