"""How another process of the same user asks a running job something.

It is a Unix socket in a folder that only that user can enter. A question is one line of JSON, and
so is its answer. No thread listens: the job looks for questions between its steps.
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

_LONGEST_QUESTION = 1024
_PATIENCE_SECONDS = 0.2

_listeners: dict[Path, socket.socket] = {}


@contextmanager
def serving(folder: Path) -> Iterator[None]:
    """While it lasts, `is_running(folder)`. Where there can be no socket, it does nothing."""
    if folder in _listeners or is_running(folder):
        yield
        return
    with suppress(OSError):
        address = _address(folder)
        address.unlink(missing_ok=True)  # a killed job's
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


def answer_questions(folder: Path, answer: Callable[[str], Any]) -> None:
    while folder in _listeners:
        try:
            connection, _ = _listeners[folder].accept()
        except OSError:  # nobody asks
            return
        with connection, suppress(OSError, ValueError, RecursionError):
            connection.settimeout(_PATIENCE_SECONDS)
            question = json.loads(connection.recv(_LONGEST_QUESTION))
            if isinstance(question, str) and _is_still_there(connection):
                reply = json.dumps(answer(question)).encode() + b"\n"
                connection.settimeout(_PATIENCE_SECONDS)
                connection.sendall(reply)


def is_running(folder: Path) -> bool:
    """On this machine, and as this user."""
    try:
        _connected(folder).close()
    except BlockingIOError:  # it is too busy to accept
        return True
    except OSError:
        return False
    return True


class Question:
    def __init__(self, folder: Path, question: str) -> None:
        """Raises OSError if no job listens."""
        self._connection, self._received = _connected(folder), b""
        try:
            self._connection.sendall(json.dumps(question).encode() + b"\n")
        except OSError:
            self.close()
            raise

    def answer(self, seconds: float) -> Any:
        """None if there is none yet. Raises OSError if the job has ended meanwhile."""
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


def _connected(folder: Path) -> socket.socket:
    address, connection = _address(folder), socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    try:
        connection.connect(str(address))
    except OSError:
        connection.close()
        raise
    return connection


def _is_still_there(connection: socket.socket) -> bool:
    """A watcher that gave up waiting gets no probe run for it."""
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
        raise PermissionError(f"{home} is not this user's alone")
    return home / hashlib.sha256(bytes(folder.resolve())).hexdigest()[:24]
