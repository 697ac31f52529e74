"""The callback that saves checkpoints."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.core.context import current_context, run_clock, timed
from tpuexp.training.callbacks.stopping import BestEpoch
from tpuexp.training.checkpoints import Checkpoint, save_checkpoint
from tpuexp.training.engines.base import RunSteps
from tpuexp.training.state import LoopState
from tpuexp.typing import Array, JsonObject


@dataclass
class Checkpointing(Callback):
    """Every host holds all the weights, so the primary host saves them without the others."""

    folder: Path
    every_seconds: float
    start: Checkpoint
    """Where the stage began or was resumed. The loop keeps its `loop_state` up to date."""
    engine: RunSteps
    best: BestEpoch
    configured: Callback
    """The callbacks of `trainer.callbacks`, whose state is saved too."""
    _saved_at: float = field(default_factory=time.monotonic)
    _counted_until: float = field(default_factory=run_clock)

    def before_steps(self, run: TrainingRun) -> None:
        if time.monotonic() - self._saved_at >= self.every_seconds:
            self.save()

    def save(self) -> None:
        if not (current_context().is_primary and self.start.loop_state.step):
            return
        self._count_time()
        with timed("saving"):
            state = self.engine.state
            checkpoint = replace(
                self.start,
                weights=self.engine.get_weights(),
                optimizer_state=[np.array(tensor) for tensor in state.optimizer_state],
                loss_scale=float(state.loss_scale),
                best_weights=self.best.weights,
                callbacks=self.configured.state(),
            )
            save_checkpoint(self.folder, checkpoint)
        self._saved_at = time.monotonic()

    def save_stage_end(self, summary: JsonObject, all_weights: list[Array]) -> Checkpoint:
        """Save and return the start of the next stage."""
        self._count_time()
        ended = self.start.loop_state
        following = Checkpoint(
            LoopState(
                seconds=ended.seconds,
                history=ended.history,
                earlier_stages=[*ended.earlier_stages, summary],
            ),
            initial_weights=all_weights,
            callbacks=self.configured.state(),
        )
        if current_context().is_primary:
            save_checkpoint(self.folder, following)
        return following

    def _count_time(self) -> None:
        now = run_clock()
        self.start.loop_state.seconds += now - self._counted_until
        self._counted_until = now
