"""What a supervisor and its workers say to each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpuexp.catalog.feature import Direction, Settings
from tpuexp.runs.result import RunResult


@dataclass(frozen=True)
class Job:
    """One run: a trial, or one seed of it."""

    label: str
    trial: int
    seed: int
    config: dict[str, Any]
    params: dict[str, Any]
    data_key: str
    feature_settings: Settings
    goal: tuple[str, Direction]
    folder: Path
    shared_stages: Path
    reports_epochs: bool = False
    can_be_pruned: bool = False
    saves_model: bool = True
    value_to_save: float | None = None
    """A model that does not reach it cannot be among the best few, and is not saved."""
    measures_latency: bool = False


@dataclass(frozen=True)
class Started:
    """TensorFlow is loaded, and the job's own time begins."""


@dataclass(frozen=True)
class EpochScored:
    """If the job can be pruned, the worker waits for a bool: whether to stop."""

    epoch: int
    value: float


@dataclass(frozen=True)
class Outcome:
    state: str
    result: RunResult
