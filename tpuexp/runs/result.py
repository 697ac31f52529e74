"""What `result.json` holds."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

FORMAT = 1
UNFINISHED = "it has not finished"

Status = Literal["complete", "diverged", "failed", "interrupted"]


@dataclass(frozen=True)
class RunResult:
    status: Status
    metric: str
    value: float | None = None
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    """By split, for the weights of the best epoch."""
    examples: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    best_epoch: int | None = None
    epochs: int = 0
    """How many ran to their end."""
    stages: list[dict[str, Any]] = field(default_factory=list)
    """If there are several: the name, steps, epochs, best epoch and value of each."""
    time: dict[str, float] = field(default_factory=dict)
    """Seconds by phase, since the run was last started."""
    parameters: int | None = None
    latency_ms: float | None = None
    device: str = ""
    trained_on_validation: bool = False
    reason: str = ""
    """Why it is not complete."""

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "RunResult":
        return cls(**{f.name: content[f.name] for f in fields(cls) if f.name in content})


@dataclass(frozen=True)
class TrialRecord:
    number: int
    state: str
    """A run's status, or `pruned` or `infeasible`."""
    params: dict[str, Any]
    measures: dict[str, float] = field(default_factory=dict)
    """Validation metrics and costs; with several seeds, their means."""
    deviations: dict[str, float] = field(default_factory=dict)
    """Over the seeds, if there are several."""
    seconds: float = 0.0
    reason: str = ""
    ended: float = 0.0
    """How long the sweep had run by then."""
