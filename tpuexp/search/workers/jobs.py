"""The messages between a `WorkerPool` and its workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tpuexp.catalog.feature import Direction, Settings
from tpuexp.catalog.trainer import HostGroup
from tpuexp.runs.history import log
from tpuexp.runs.result import RunResult
from tpuexp.runs.run_folder import RunFolder
from tpuexp.typing import JsonObject


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """One run to train: a trial, one seed of a trial, or a single run on several hosts."""

    label: str
    trial: int = 0
    seed: int = 0
    config: JsonObject
    params: JsonObject = field(default_factory=dict)
    overrides: JsonObject = field(default_factory=dict)
    """The changes from the study's config to `config`: the params, the seed and the metric."""
    data_key: str = ""
    data_digest: str = ""
    feature_settings: Settings = field(default_factory=dict)
    goal: tuple[str, Direction]
    folder: Path
    shared_stages: Path | None = None
    earlier_notices: Sequence[str] = ()
    hosts: HostGroup | None = None
    is_quiet: bool = False
    """Whether to show only its warnings, since its other notices differ from trial to trial."""
    reports_epochs: bool = False
    can_be_pruned: bool = False
    saves_model: bool = True
    value_to_save: float | None = None
    """A model that scores worse than this is not among the best few, so it is not saved."""
    explains: bool = True
    """Whether its report is to have the columns' importance, if it reaches `best_value`."""
    best_value: float | None = None
    measures_latency: bool = False
    keeps_scores: bool = False
    candidates: Mapping[str, Path] = field(default_factory=dict)
    """With these runs, by their labels, the job is to make their ensemble and to train nothing."""


@dataclass(frozen=True)
class Started:
    """TensorFlow has loaded, so the job's timeout starts now."""


@dataclass(frozen=True)
class EpochScored:
    """An epoch's score, or the mean of the folds so far. The worker may then wait to be pruned."""

    epoch: int
    value: float


@dataclass(frozen=True)
class Outcome:
    state: str
    """The run's status, or `pruned` or `infeasible`."""
    result: RunResult


@dataclass(frozen=True)
class Died:
    """The worker's process has ended, or has closed its pipe."""

    cause: str
    log_tail: str = ""

    def log_to(self, run: Path) -> None:
        log(RunFolder(run), f"{self.cause}. The end of the worker's log:\n{self.log_tail}")
