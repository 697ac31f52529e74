"""What a supervisor and its workers say to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpuexp.catalog.feature import Direction, Settings
from tpuexp.catalog.trainer import HostGroup
from tpuexp.runs.result import RunResult


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run: a trial, one seed of it, or a run by itself on several hosts."""

    label: str
    trial: int = 0
    seed: int = 0
    config: dict[str, Any]
    params: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    """What turns the study's config into `config`: the params, the seed and the metric."""
    data_key: str
    data_digest: str
    feature_settings: Settings
    goal: tuple[str, Direction]
    folder: Path
    shared_stages: Path | None = None
    earlier_notices: Sequence[str] = ()
    hosts: HostGroup | None = None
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
