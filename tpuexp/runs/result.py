"""The results of a run and of a sweep's trial."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Literal

from tpuexp.typing import JsonObject

FORMAT = 1
UNFINISHED = "it has not finished"

Status = Literal["complete", "diverged", "failed", "interrupted"]
Rank = tuple[float, float]


def rank_of(metric: str, direction: str, scores: Mapping[str, float]) -> Rank:
    """Return a key that sorts the best scores first. A tie goes to the lower loss."""
    return (-1 if direction == "maximize" else 1) * scores[metric], scores["loss"]


@dataclass(frozen=True)
class RunResult:
    """What a run's `result.json` holds."""

    status: Status
    metric: str
    value: float | None = None
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    """The scores of the best epoch's weights, by split."""
    baseline: dict[str, dict[str, float]] = field(default_factory=dict, kw_only=True)
    """The scores of a constant prediction, by split."""
    examples: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    best_epoch: int | None = None
    epochs: int = 0
    """How many epochs ran to their end."""
    stages: list[JsonObject] = field(default_factory=list)
    """The name, steps, epochs, best epoch and value of each stage, if there are several."""
    folds: list[JsonObject] = field(default_factory=list)
    """With `problem.folds`, the value, metrics, examples and epochs of each finished fold."""
    members: list[JsonObject] = field(default_factory=list)
    """Of an ensemble, the run, model, weight and own value of each member."""
    chosen_on_validation: bool = False
    """Whether it is an ensemble, whose weights were chosen on the split that scores it."""
    fitted_on_validation: dict[str, JsonObject] = field(default_factory=dict)
    """By output, the `calibration` and the `threshold` that were fitted to that split's scores."""
    time: dict[str, float] = field(default_factory=dict)
    """Seconds by phase, since the run was last started."""
    parameters: int | None = None
    latency_ms: float | None = None
    device: str = ""
    trained_on_validation: bool = False
    reason: str = ""
    """Why it is not complete."""

    def to_json(self) -> JsonObject:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_json(cls, content: JsonObject) -> "RunResult":
        return cls(**{f.name: content[f.name] for f in fields(cls) if f.name in content})


@dataclass(frozen=True)
class TrialRecord:
    number: int
    state: str
    """A run's status, or `pruned` or `infeasible`."""
    params: JsonObject
    measures: dict[str, float] = field(default_factory=dict)
    """Validation metrics and costs; with several seeds, their means."""
    deviations: dict[str, float] = field(default_factory=dict)
    """The standard deviations over the seeds if there are several, or else over any folds."""
    seconds: float = 0.0
    reason: str = ""
    ended: float = 0.0
    """How many seconds the sweep had run when this trial ended."""
    folds: list[float] = field(default_factory=list)
    """With `problem.folds`, the first goal's value in each fold."""
