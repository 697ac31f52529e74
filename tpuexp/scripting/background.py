"""Runs the `tpuexp` command in a child process while the calling script goes on."""

import atexit
import os
import runpy
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from tpuexp.core.errors import UserError
from tpuexp.core.processes import spawn


class Background:
    """A command that is running in the background. It is stopped when Python exits."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._child = spawn(__name__, list(arguments), background=True)
        atexit.register(self.stop)

    def is_alive(self) -> bool:
        """Return whether the command is still running, or raise the error that ended it."""
        code = self._child.process.poll()
        if code is None:
            return True
        lines = self._child.log_tail().splitlines()
        if code == 2:
            raise UserError(*lines[-10:])
        if code == -signal.SIGTERM:  # it was stopped before it had installed its signal handlers
            return False
        # A run that merely failed or diverged also exits with 1, but prints no traceback.
        has_traceback = any(line.startswith(("Traceback", '  File "')) for line in lines)
        if code < 0 or (code == 1 and has_traceback):
            raise RuntimeError("\n".join([f"Training ended with code {code}.", *lines[-30:]]))
        return False

    def stop(self) -> None:
        """Ask the command to save its work, and wait for it to end."""
        self._child.process.terminate()
        self._child.process.wait()


def main(arguments: list[str]) -> None:
    """Run the command, keeping only its stderr."""
    with Path(os.devnull).open("wb") as devnull:
        os.dup2(devnull.fileno(), 1)
    sys.argv[1:] = arguments
    runpy.run_module("tpuexp", run_name="__main__")
