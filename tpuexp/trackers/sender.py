"""The process that sends a folder to a tracker: what changes during training, and then the rest.

Only this process loads the tracker's library, so that no fault or wait in it can reach a trial.
"""

import os
import secrets
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Protocol

from filelock import FileLock, Timeout

from tpuexp.core import atomic
from tpuexp.core.errors import UserError, first_line
from tpuexp.core.events import Task, listening, notify
from tpuexp.core.processes import parent
from tpuexp.core.redaction import without_secrets
from tpuexp.runs.channel import is_running
from tpuexp.runs.folder import Folder
from tpuexp.runs.result import FORMAT
from tpuexp.trackers.tracked_runs import TrackedRun, read_runs

TITLES = {"mlflow": "MLflow", "wandb": "W&B"}

_CLASSES = {"mlflow": "mlflow_tracker:MlflowTracker", "wandb": "wandb_tracker:WandbTracker"}
_POLL_SECONDS = 3.0
_RETRY_SECONDS = 15.0
_LOCK_SECONDS = 5.0
_ATTEMPTS = 2  # a server closes idle connections, so one failure means nothing


class Tracker(Protocol):
    """It is made from the folder's id, and a folder in which it may keep files of its own."""

    @property
    def location(self) -> str:
        """Where the user finds the outermost run, once that has been sent."""

    def send(self, runs: Iterable[TrackedRun]) -> None:
        """Send what the tracker lacks of these runs. A parent comes before its children."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Request:
    tracker: str
    folder: Path
    name: str
    follows_job: bool
    """Whether to go on until the parent says that its job has ended."""


@dataclass(frozen=True)
class Outcome:
    location: str = ""
    runs: int = 0
    failure: str = ""


def main(request: Request) -> Outcome:
    sender = _Sender(request)
    with listening(parent().send):
        if request.follows_job:
            _follow(sender, TITLES[request.tracker])
        is_live = not request.follows_job and is_running(request.folder)
        outcome = sender.send(is_live=is_live)
    sender.close()
    return outcome


def _follow(sender: "_Sender", title: str) -> None:
    has_ended = threading.Event()

    def wait_for_the_end() -> None:
        parent().receive()
        has_ended.set()

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    last = Outcome()
    while not has_ended.wait(_RETRY_SECONDS if last.failure else _POLL_SECONDS):
        outcome = sender.send(is_live=True, may_leave_to_another=True)
        if outcome.failure and not last.failure:
            text = f"Cannot send to {title}. Training goes on, and it is tried again."
            notify(f"{text}\n{outcome.failure}", warning=True)
        elif outcome.location and not last.location:
            notify(f"{title}: {outcome.location}")
        last = outcome


class _Sender:
    def __init__(self, request: Request) -> None:
        self._request, self._state_folder = request, request.folder / "trackers"
        self._lock = FileLock(self._state_folder / f".{request.tracker}.lock")
        self._tracker: Tracker | None = None
        self._sent: dict[str, object] = {}
        """The version of each run that was last sent."""

    def send(self, *, is_live: bool, may_leave_to_another: bool = False) -> Outcome:
        for _ in range(_ATTEMPTS):
            try:
                return self._send_changes(is_live=is_live)
            except Timeout:  # as when several machines share a sweep
                return Outcome(
                    failure="" if may_leave_to_another else "Another tpuexp is sending it."
                )
            except Exception as error:
                failure = _cause(error)
                self.close()  # since a request that timed out may have arrived
        return Outcome(failure=failure)

    def close(self) -> None:
        if self._tracker:
            with suppress(Exception):  # whatever it fails to send is sent by the next one
                self._tracker.close()
        self._tracker = None
        self._sent.clear()

    def _send_changes(self, *, is_live: bool) -> Outcome:
        request = self._request
        runs = read_runs(request.folder, request.name, is_live=is_live)
        if not runs:
            return Outcome()
        if not self._lock.is_locked:
            self._lock.acquire(timeout=_LOCK_SECONDS)
        if self._tracker is None:
            create = resolve_name(f"{__package__}.{_CLASSES[request.tracker]}")
            self._tracker = create(self._folder_id(), self._state_folder)
        changed = [run for run in runs if self._sent.get(run.key) != run.version]
        self._tracker.send(changed if request.follows_job else self._with_progress(changed))
        self._sent |= {run.key: run.version for run in changed}
        return Outcome(self._tracker.location, len(runs))

    def _with_progress(self, runs: list[TrackedRun]) -> Iterator[TrackedRun]:
        with Task(f"Sending to {TITLES[self._request.tracker]}", len(runs), "runs") as task:
            for run in runs:
                yield run
                task.advance(1)

    def _folder_id(self) -> str:
        """Return the id by which trackers know the folder, wherever it is moved to."""
        folder = Folder(self._state_folder)
        with FileLock(folder.path / ".id.lock"):
            if not (content := folder.read("id.json")):
                content = {"format": FORMAT, "id": secrets.token_hex(16)}
                atomic.write_json(folder.path / "id.json", content)
        return str(content["id"])


def _cause(error: Exception) -> str:
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        return "\n".join(map(without_secrets, traceback.format_exc().splitlines()))
    line = without_secrets(first_line(error, limit=2000))[:300]
    return line if isinstance(error, UserError) else f"{type(error).__name__}: {line}"
