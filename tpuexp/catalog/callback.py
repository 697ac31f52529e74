"""The contract of a callback: code that the training loop calls as it goes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tpuexp.catalog.entry import Entry
from tpuexp.typing import JsonObject


@dataclass(kw_only=True)
class TrainingRun:
    """A run in progress, as callbacks and learners see it. They should only read its fields."""

    folder: Path
    """The run's folder, in which a callback may write files of its own."""
    config: JsonObject
    """The run's whole config, as in its `config.yaml`."""
    metric: str
    """The validation metric that chooses the best epoch."""
    stage: str = ""
    """The name of the current stage. It is empty if the run has only one."""
    step: int = 0
    """The number of steps taken so far, over all stages."""
    history: Sequence[JsonObject] = field(default_factory=list)
    """One row for each finished epoch, as in `metrics.jsonl`."""
    stop_reason: str = ""
    """Why the current stage will stop early, if it will."""

    @property
    def epoch(self) -> int:
        """The number of finished epochs, over all stages."""
        return len(self.history)

    def stop(self, reason: str) -> None:
        """End the current stage after this epoch. As with early stopping, its best one is kept."""
        self.stop_reason = self.stop_reason or reason or "a callback asked for it"


@dataclass(kw_only=True)
class Callback(Entry):
    """Code that runs during training, such as a logger. `trainer.callbacks=[NAME]` turns it on.

    Every method is optional. On several hosts, only the first runs the configured callbacks.
    """

    kind = "callback"

    def on_start(self, run: TrainingRun) -> None:
        """Called before the first step, and again whenever the run is resumed."""

    def before_steps(self, run: TrainingRun) -> None:
        """Called before each group of steps. A group takes about a quarter of a second."""

    def on_steps(self, run: TrainingRun, losses: Sequence[float]) -> None:
        """Called after each group of steps, with the loss of each step."""

    def on_epoch(self, run: TrainingRun, metrics: Mapping[str, float]) -> None:
        """Called after each epoch, with `learning_rate`, `train/loss` and `validation/METRIC`.

        A run that was killed goes back to its last checkpoint, so an epoch can come twice.
        """

    def on_end(self, run: TrainingRun, result: JsonObject) -> None:
        """Called when the run has ended or is interrupted, with the content of `result.json`."""

    def steps_until_due(self, step: int) -> int | None:
        """Return the most steps that may follow `run.step` before `on_steps` is called."""
        return None

    def state(self) -> JsonObject:
        """Return what a checkpoint should keep of this callback. It is stored as JSON."""
        return {}

    def restore(self, state: JsonObject) -> None:
        """Take back what `state` returned. A resumed run calls this before `on_start`."""
