"""Lets another process of the same user, such as `tpuexp watch`, query a running job.

The channel is a Unix socket in a folder that only that user can enter. A question is one line of
JSON, and so is its answer. No thread listens: the job polls for questions between its steps.
"""

import hashlib
import json
import os
import socket
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_MAX_QUESTION_BYTES = 1024
_TIMEOUT_SECONDS = 0.2

_listeners: dict[Path, socket.socket] = {}


@contextmanager
def serving(folder: Path) -> Iterator[None]:
    """Accept questions about `folder`. This does nothing if no socket can be made."""
    if folder in _listeners or is_running(folder):
        yield
        return
    with suppress(OSError):
        address = _address(folder)
        address.unlink(missing_ok=True)  # left by a job that was killed
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(address))
        listener.listen(64)
        listener.setblocking(False)
        _listeners[folder] = listener
    try:
        yield
    finally:
        if folder in _listeners:
            address.unlink(missing_ok=True)
            _listeners.pop(folder).close()


def answer_questions(folder: Path, answer: Callable[[str], object]) -> None:
    """Answer the questions that are waiting, without blocking for new ones."""
    while folder in _listeners:
        try:
            connection, _ = _listeners[folder].accept()
        except OSError:  # none is waiting
            return
        with connection, suppress(OSError, ValueError, RecursionError):
            connection.settimeout(_TIMEOUT_SECONDS)
            question = json.loads(connection.recv(_MAX_QUESTION_BYTES))
            if isinstance(question, str) and _is_connected(connection):
                reply = json.dumps(answer(question)).encode() + b"\n"
                connection.settimeout(_TIMEOUT_SECONDS)
                connection.sendall(reply)


def is_running(folder: Path) -> bool:
    """Return whether a job of this user, on this machine, is working in `folder`."""
    try:
        _connect(folder).close()
    except BlockingIOError:  # it is too busy to accept
        return True
    except OSError:
        return False
    return True


class Question:
    """A question sent to the job in `folder`. Its methods raise OSError if that job is gone."""

    def __init__(self, folder: Path, question: str) -> None:
        self._connection, self._received = _connect(folder), b""
        try:
            self._connection.sendall(json.dumps(question).encode() + b"\n")
        except OSError:
            self.close()
            raise

    def answer(self, seconds: float) -> Any:
        """Wait up to `seconds` for the answer, and return it, or None if it has not come."""
        self._connection.settimeout(seconds)
        with suppress(TimeoutError, BlockingIOError):
            while not self._received.endswith(b"\n"):
                if not (more := self._connection.recv(1 << 16)):
                    raise ConnectionResetError
                self._received += more
            return json.loads(self._received)
        return None

    def close(self) -> None:
        self._connection.close()


def _connect(folder: Path) -> socket.socket:
    address, connection = _address(folder), socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    try:
        connection.connect(str(address))
    except OSError:
        connection.close()
        raise
    return connection


def _is_connected(connection: socket.socket) -> bool:
    """Return whether the asker still waits, so that no probe is run in vain."""
    connection.setblocking(False)
    with suppress(BlockingIOError):
        return bool(connection.recv(1))
    return True


def _address(folder: Path) -> Path:
    if not hasattr(socket, "AF_UNIX"):
        raise OSError("this system has no Unix sockets")
    # Not in the run's folder, whose path may be too long, or shared. Nor under TMPDIR, which
    # a scheduler sets for its job and not for the user's other terminal.
    home = Path(f"/tmp/tpuexp-{os.getuid()}")
    home.mkdir(mode=0o700, exist_ok=True)
    status = home.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077 or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"{home} is not private to this user")
    return home / hashlib.sha256(bytes(folder.resolve())).hexdigest()[:24]
