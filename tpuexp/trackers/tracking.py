"""Starts a process for each tracker of a job or of `tpuexp sync`, and shows what they report."""

import os
import shlex
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from contextvars import copy_context
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Self

from tpuexp.core.errors import UserError
from tpuexp.core.events import Notice, Progress, emit, notify
from tpuexp.core.extras import install_command
from tpuexp.core.processes import spawn
from tpuexp.core.redaction import without_secrets
from tpuexp.runs.remote.staging import with_urls
from tpuexp.trackers.sender import TITLES, Outcome, Request

WAIT_SECONDS = 60.0
"""How long a job that has ended waits for its trackers."""

_WAIT_SECONDS_IF_STOPPED = 10.0
_QUIET_SECONDS = 10.0
# The user's own values win.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a retry could create a run twice
    "WANDB_ERROR_REPORTING": "false",
}


def check_installed(trackers: Iterable[str]) -> None:
    for name in trackers:
        spec = find_spec(name)
        if not (spec and spec.origin):  # W&B's own ./wandb folder would pass for a package
            raise UserError(
                f"trackers=[{name}] needs the {name} extra.",
                f"To install it: {install_command(name)}",
            )


class Tracking:
    """Sends a job's folder to its trackers, from `start` until the `with` block has ended."""

    def __init__(self, folder: Path, trackers: Iterable[str]) -> None:
        self._folder, self._trackers = folder, list(dict.fromkeys(trackers))
        self._senders: list[_SenderProcess] = []
        check_installed(self._trackers)

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        """Call this once the folder is known to be the job's own."""
        for name in self._trackers:
            self._senders.append(_SenderProcess(name, self._folder, follows_job=True))

    def __exit__(self, error_type: object, *details: object) -> None:
        self.finish(is_stopped=error_type is not None)

    def finish(self, *, is_stopped: bool) -> None:
        """Send the rest, in a limited time. What is left over then costs only a warning."""
        senders, self._senders = self._senders, []
        began = time.monotonic()
        deadline = began + (_WAIT_SECONDS_IF_STOPPED if is_stopped else WAIT_SECONDS)
        with ExitStack() as stack:
            for sender in senders:
                stack.enter_context(closing(sender)).tell_job_has_ended()
                stack.callback(self._show, sender, began)  # also if Ctrl-C ends the wait
            for sender in senders:
                outcome = sender.wait(min(_QUIET_SECONDS, deadline - time.monotonic()))
                if outcome is None and (left := deadline - time.monotonic()) > 1:
                    notify(f"Waiting up to {left:.0f} seconds for {sender.title}.")
                    sender.wait(left)

    def _show(self, sender: "_SenderProcess", began: float) -> None:
        busy = f"It was still busy after {time.monotonic() - began:.0f} seconds."
        outcome = sender.wait(0) or Outcome(failure=busy)
        if outcome.failure:
            command = ["tpuexp", "sync", with_urls(str(self._folder)), f"trackers=[{sender.name}]"]
            lines = [f"Not everything was sent to {sender.title}. {outcome.failure}"]
            notify("\n".join([*lines, f"To send the rest: {shlex.join(command)}"]), warning=True)
        elif outcome.runs:
            _confirm(sender.title, outcome)


def sync(folder: Path, trackers: Iterable[str]) -> None:
    """Send each tracker what it lacks of the folder. One that fails does not stop the others."""
    check_installed(trackers)
    failures = []
    for name in trackers:
        with closing(_SenderProcess(name, folder, follows_job=False)) as sender:
            outcome = sender.wait(None)
        assert outcome
        if outcome.failure:
            failures.append(f"Cannot send {folder} to {sender.title}. {outcome.failure}")
        else:
            _confirm(sender.title, outcome)
    if failures:
        raise UserError(*failures, "Run this again once that is mended. Nothing is sent twice.")


def _confirm(title: str, outcome: Outcome) -> None:
    runs = "the run" if outcome.runs == 1 else f"all {outcome.runs:,} runs"
    notify(f"{title} has {runs}: {outcome.location}")


class _SenderProcess:
    def __init__(self, name: str, folder: Path, *, follows_job: bool) -> None:
        self.name, self.title = name, TITLES[name]
        run_name = PurePosixPath(with_urls(os.path.normpath(folder))).name
        request = Request(name, folder, run_name, follows_job)
        variables = {key: value for key, value in _ENVIRONMENT.items() if key not in os.environ}
        # In the background, so that it outlives Ctrl-C and reports the run as interrupted.
        self._child = spawn("tpuexp.trackers.sender", request, variables, background=True)
        self._outcome: Outcome | None = None
        self._reader = threading.Thread(target=copy_context().run, args=[self._read], daemon=True)
        self._reader.start()

    def tell_job_has_ended(self) -> None:
        self._child.send(None)

    def wait(self, seconds: float | None) -> Outcome | None:
        """Return how the sending ended, or None if it is still going on after `seconds`."""
        self._reader.join(seconds)
        if self._outcome or self._reader.is_alive():
            return self._outcome
        last_line = without_secrets(self._child.log_tail().strip().rpartition("\n")[2])
        return Outcome(failure=f"The process that sends it died. {last_line[:300]}".strip())

    def close(self) -> None:
        self._child.close()

    def _read(self) -> None:
        for message in self._child.messages():
            if isinstance(message, Notice | Progress):
                emit(message)
            elif isinstance(message, Outcome):
                self._outcome = message
                return
