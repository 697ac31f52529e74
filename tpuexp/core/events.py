"""Events that a run sends to its listeners, so that training knows nothing of terminals."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tpuexp.core.context import current_context
from tpuexp.typing import JsonObject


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
class FoldEnded:
    fold: int  # counted from 1
    folds: int
    metric: str
    value: float
    seconds: float


@dataclass(frozen=True)
class TrialEnded:
    number: int
    state: str
    values: dict[str, float]
    params: JsonObject
    seconds: float
    reason: str
    is_best: bool
    deviations: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class FolderClosing:
    """A run or sweep has ended or is interrupted, and its folder can still be written to."""

    path: Path


Event = Notice | Progress | EpochEnded | FoldEnded | TrialEnded | FolderClosing
Listener = Callable[[Event], None]


def emit(event: Event) -> None:
    for listener in tuple(current_context().listeners):
        listener(event)


def notify(text: str, *, warning: bool = False) -> None:
    """Show the user a message on the terminal, and write it to the run's log.

    To call it from a thread of your own, run that thread in `contextvars.copy_context()`.
    """
    emit(Notice(text, warning))


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the current run's events to `listener` for as long as the block lasts."""
    listeners = current_context().listeners
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


class Task:
    """Shows a progress bar for as long as its `with` block lasts.

    `total` is the amount of work, if it is known, and `unit` names it, as in "examples".
    Set `detail` to show a few words beside the bar.
    """

    def __init__(self, label: str, total: float | None = None, unit: str = "", done: float = 0):
        self.label, self.total, self.unit, self.done = label, total, unit, done
        self.detail = ""

    def __enter__(self) -> "Task":
        self.advance(0)
        return self

    def __exit__(self, *exception: object) -> None:
        emit(Progress(self.label, self.done, self.total, self.unit, self.detail, ended=True))

    def advance(self, amount: float) -> None:
        """Add `amount` to the work that is done."""
        self.done += amount
        emit(Progress(self.label, self.done, self.total, self.unit, self.detail))
