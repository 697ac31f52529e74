"""The messages between a `WorkerPool` and its workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tpuexp.catalog.feature import Direction, Settings
from tpuexp.catalog.trainer import HostGroup
from tpuexp.runs.history import log
from tpuexp.runs.result import Rank, RunResult
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training.packs.request import PackRequest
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
    leaders: Mapping[int, Rank] = field(default_factory=dict)
    """The best trials so far, by their numbers."""
    models_kept: int | None = None
    """If so many trials are known to rank above this one, its model is not saved."""
    has_constraints: bool = False
    """If so, the worker cannot tell whether a trial that it has completed will be ranked."""
    explains: bool = True
    """Whether its report is to have the columns' importance, if no leader ranks above it."""
    measures_latency: bool = False
    keeps_scores: bool = False
    pack: PackRequest | None = None
    """With this, the worker may ask for further jobs, to train them together with this one."""
    candidates: Mapping[str, Path] = field(default_factory=dict)
    """With these runs, by their labels, the job is to make their ensemble and to train nothing."""


@dataclass(frozen=True)
class Started:
    """TensorFlow has loaded, so the job's timeout starts now."""


@dataclass(frozen=True)
class HasRoom:
    """The worker's pack has free places. It waits for up to so many jobs, and then for None."""

    places: int


@dataclass(frozen=True)
class FromMember:
    """A message about the job with this folder, from a worker that has several."""

    folder: Path
    message: object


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
