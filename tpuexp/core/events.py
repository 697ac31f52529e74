"""What the working parts tell whoever listens. They know nothing of terminals or pages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Notice:
    text: str
    warning: bool = False
    is_for_all_trials: bool = True
    """If not, a sweep leaves it to the trial's own log."""


@dataclass(frozen=True)
class Progress:
    """How far a task has come. Tasks are told apart by their label."""

    label: str
    done: float
    total: float | None
    unit: str
    detail: str = ""
    ended: bool = False


@dataclass(frozen=True)
class EpochEnded:
    epoch: int  # counted from 1, within the stage
    epochs: int
    step: int  # counted over all stages
    learning_rate: float
    train_loss: float
    validation: dict[str, float]
    metric: str
    is_best: bool
    seconds: float
    stage: str = ""  # empty if there is only one


@dataclass(frozen=True)
class TrialEnded:
    number: int
    state: str
    values: dict[str, float]
    params: dict[str, Any]
    seconds: float
    reason: str
    is_best: bool


@dataclass(frozen=True)
class FolderClosing:
    """A run or sweep has ended or is interrupted, and its folder can still be written to."""

    path: Path


Event = Notice | Progress | EpochEnded | TrialEnded | FolderClosing
Listener = Callable[[Event], None]

_listeners: list[Listener] = []


def emit(event: Event) -> None:
    for listener in tuple(_listeners):
        listener(event)


def notify(text: str, *, warning: bool = False) -> None:
    """Tell the user something: on the terminal, and in the run's log."""
    emit(Notice(text, warning))


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


class Task:
    """Reports the progress of a piece of work, for as long as its `with` block lasts."""

    def __init__(self, label: str, total: float | None = None, unit: str = "", done: float = 0):
        self.label, self.total, self.unit, self.done = label, total, unit, done
        self.detail = ""

    def __enter__(self) -> "Task":
        self.advance(0)
        return self

    def __exit__(self, *exception: object) -> None:
        emit(Progress(self.label, self.done, self.total, self.unit, self.detail, ended=True))

    def advance(self, amount: float) -> None:
        self.done += amount
        emit(Progress(self.label, self.done, self.total, self.unit, self.detail))
