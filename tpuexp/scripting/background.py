"""A command that trains in a process of its own, while Python goes on."""

import atexit
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from tpuexp.core.errors import UserError


class Background:
    def __init__(self, arguments: Sequence[str]) -> None:
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as we do
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tpuexp", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._complaints,
            start_new_session=True,  # so that interrupting a cell does not stop it
        )
        atexit.register(self.stop)

    def is_alive(self) -> bool:
        """Raises the mistake that ended it, if one did."""
        code = self._process.poll()
        if code is None:
            return True
        self._complaints.seek(0)
        lines = self._complaints.read().decode(errors="replace").splitlines()
        if code == 2:
            raise UserError(*lines[-10:])
        if code == -signal.SIGTERM:  # before it had begun
            return False
        if code < 0 or (code == 1 and any(line.startswith("Traceback") for line in lines)):
            raise RuntimeError("\n".join([f"Training ended with code {code}.", *lines[-30:]]))
        return False

    def stop(self) -> None:
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGTERM)
            self._process.wait()
