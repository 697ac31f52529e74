"""Starts child processes, and carries requests, results and errors between them and their parent.

Messages are pickled over the child's stdin and stdout, which only its parent holds. So a request
may contain a password: it is never on a command line or in a file.
"""

import ctypes
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import IO, Any, Self

from tpuexp.core.errors import ConfigError, UserError, disk_full, without_passwords

# -P keeps the working directory off the import path, as it is for the `tpuexp` command.
_COMMAND = [sys.executable, "-P", "-c", f"from {__name__} import _run_child; _run_child()"]
_LOG_READ_BYTES = 100_000
_LOG_TAIL_BYTES = 8000
_PR_SET_PDEATHSIG = 1


def spawn(
    module: str,
    request: object = None,
    env: Mapping[str, str] | None = None,
    *,
    cwd: Path | None = None,
    log: Path | None = None,
    background: bool = False,
) -> "Child":
    """Call `main(request)` of `module` in a new Python process, which ends when this one does.

    Use it for a library that must not be loaded in this process:

        with spawn("my_package.reader", path) as child:
            rows = child.result("The reader")

    Args:
        module: The name of a module that defines `main`.
        request: Any value that can be pickled.
        env: Environment variables to add to those of this process.
        cwd: The child's working directory.
        log: A file to append the child's output to. By default a temporary file is used.
        background: Whether the child ignores the terminal's Ctrl-C, and may outlive the thread
            that starts it. When this process ends, it gets SIGTERM and time to save its work.
    """
    output = log.open("a+b") if log else tempfile.TemporaryFile()  # noqa: SIM115
    process = subprocess.Popen(
        [*_COMMAND, module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=output,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        start_new_session=background,
    )
    child = Child(process, output)
    child.send((os.getpid(), background, request))
    return child


class Child:
    """The parent's handle on a process that `spawn` started. Closing it kills the process."""

    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self.process = process
        self._stdin, self._stdout, self._log = process.stdin, process.stdout, log

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def send(self, message: object) -> None:
        """Send a message, which the child reads with `parent().receive()`."""
        with suppress(OSError):  # the child has died, which `messages` will show
            self._stdin.write(pickle.dumps(message))
            self._stdin.flush()

    def messages(self) -> Iterator[object]:
        """Yield what the child sends, until it ends. The last message is the result of `main`."""
        with self._stdout, suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(self._stdout)

    def result(self, name: str, *advice: str) -> Any:
        """Wait for the child to end, and return what its `main` returned.

        Raises:
            UserError: If `main` raised one, or if the child crashed. The message for a crash
                calls the child `name`, quotes the end of its output, and adds `advice`.
        """
        messages = list(self.messages())
        code = self.process.wait()
        if not messages:
            quoted = [f"  {line[:200]}" for line in self.log_tail().strip().splitlines()[-3:]]
            raise UserError(f"{name} ended with code {code}:", *quoted, *advice)
        if isinstance(messages[-1], UserError):
            raise messages[-1]
        return messages[-1]

    def log_tail(self) -> str:
        """Return the end of the child's output, without any database passwords."""
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(size - _LOG_READ_BYTES, 0))
        # After a crash, faulthandler's long list of modules would push out the frame that crashed.
        tail = re.sub(rb"\nExtension modules: .*", b"", self._log.read())[-_LOG_TAIL_BYTES:]
        return without_passwords(tail.decode(errors="replace"))

    def close(self) -> None:
        """Kill the child if it is still running, and wait for it."""
        self.process.kill()
        self.process.wait()
        self._log.close()
        with suppress(OSError):
            self._stdin.close()


class Parent:
    """The child's connection to its parent. Get it with `parent()`."""

    def __init__(self) -> None:
        # Libraries print and look at stdin as they load, so move both pipes out of their reach.
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        with Path(os.devnull).open("rb") as devnull:
            os.dup2(devnull.fileno(), 0)

    def send(self, message: object) -> None:
        self._output.write(pickle.dumps(message))
        self._output.flush()

    def receive(self) -> Any:
        """Return the parent's next message, or end this process if the parent is gone."""
        try:
            return pickle.load(self._input)
        except (EOFError, pickle.UnpicklingError):
            os._exit(0)

    def send_result(self, function: Callable[[], object]) -> None:
        """Send what `function` returns, or the `UserError` that it raises."""
        self.send(result_of(function))


def result_of(function: Callable[[], object]) -> object:
    """Return what `function` returns, or the `UserError` that it raises, to send to the parent."""
    try:
        return function()
    except Exception as error:
        user_error = error if isinstance(error, UserError) else disk_full(error)
        if user_error is None:
            raise
        # Any other subclass may be from a module that the parent must not import.
        if not isinstance(user_error, ConfigError):
            user_error = UserError(*user_error.args)
        user_error.add_note(traceback.format_exc())  # shown with HYDRA_FULL_ERROR=1
        return user_error


@cache
def parent() -> Parent:
    """In a process that `spawn` started, return the connection to its parent."""
    return Parent()


def _run_child() -> None:
    # The parent says who it is, because it may have died while this interpreter was starting.
    parent_id, background, request = parent().receive()
    if sys.platform == "linux" and not background:
        # Unlike a watching thread, this works while native code hangs with the GIL. But Linux
        # sends the signal as soon as the thread that started this process ends.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    elif os.name == "posix":
        threading.Thread(target=_terminate_after, args=(parent_id,), daemon=True).start()
    if os.name == "posix" and os.getppid() != parent_id:
        return
    module = sys.argv.pop()
    parent().send_result(lambda: import_module(module).main(request))


def _terminate_after(parent_id: int) -> None:
    while os.getppid() == parent_id:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)
