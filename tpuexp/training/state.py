"""What changes during training: the tensors on the devices, and the counters on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tpuexp.catalog.optimizer import Optimizer
from tpuexp.typing import JsonObject, Tensor

INITIAL_LOSS_SCALE = 2.0**12


class TrainState(NamedTuple):
    """Every tensor that a train step changes.

    The step's number is in `StepHParams` instead, because a counter that several workers update
    on a parameter server would lose some of their updates.
    """

    weights: list[Tensor]
    non_trainable: list[Tensor]
    """BatchNorm statistics and random-number state."""
    optimizer_state: list[Tensor]
    loss_scale: Tensor
    """In float16, the factor on the loss that keeps small gradients from rounding to zero."""
    diverged: Tensor
    """Whether an earlier step's loss was not finite. The host learns of that a few steps later."""


@dataclass(frozen=True)
class UpdateRule:
    optimizer: Optimizer
    averages: int = 0
    """How many weights have a moving average: all or none.

    The averages end the optimizer's state, so that they share its devices and its checkpoints.
    """

    def split(self, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the optimizer's own state, and the averages."""
        own = len(state) - self.averages
        return list(state[:own]), list(state[own:])


@dataclass
class LoopState:
    """How far a stage has come. Checkpoints store it, so its fields cannot be renamed."""

    step: int = 0
    """Steps and epochs are counted within the stage."""
    epoch_loss: float = 0.0
    """The sum of the losses so far in the current epoch."""
    epochs: int = 0
    """The number of epochs that have been validated."""
    best_epoch: int = 0
    best_metrics: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    """The time spent training, over all stages and restarts."""
    history: list[JsonObject] = field(default_factory=list)
    """One row for each epoch of every stage."""
    earlier_stages: list[JsonObject] = field(default_factory=list)
    """The `summary` of each finished stage."""

    @property
    def total_steps(self) -> int:
        return self.step + sum(int(stage["steps"]) for stage in self.earlier_stages)

    @property
    def earlier_epochs(self) -> int:
        return sum(int(stage["epochs"]) for stage in self.earlier_stages)

    @property
    def latest_metrics(self) -> dict[str, float]:
        """The validation metrics of the last finished epoch."""
        return dict(self.history[-1]["validation"])

    def summary(self, stage_name: str, metric: str) -> JsonObject:
        """Describe the stage so far, with its best epoch counted over all stages."""
        return {
            "name": stage_name,
            "steps": self.step,
            "epochs": self.epochs,
            "best_epoch": self.earlier_epochs + self.best_epoch if self.best_epoch else 0,
            "value": self.best_metrics.get(metric),
        }
