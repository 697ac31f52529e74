"""Callbacks that choose the best epoch, and that decide when to stop."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.catalog.feature import Direction
from tpuexp.config.hparams import HParams
from tpuexp.config.stages import Stage
from tpuexp.runs.result import rank_of
from tpuexp.training.engines.base import RunSteps
from tpuexp.training.engines.hosts import Hosts
from tpuexp.training.loop import Stopped
from tpuexp.training.state import LoopState
from tpuexp.typing import Array


@dataclass
class BestEpoch(Callback):
    """Keeps the metrics and the weights of the best epoch. A tie goes to the lower loss."""

    engine: RunSteps
    loop_state: LoopState
    direction: Direction
    weights: list[Array]
    first_eligible: int = 1
    """An epoch before this one is kept only until the next epoch has ended."""

    def on_epoch(self, run: TrainingRun, metrics: Mapping[str, float]) -> None:
        rank = partial(rank_of, run.metric, self.direction)
        state, latest = self.loop_state, self.loop_state.latest_metrics
        if state.best_epoch < self.first_eligible or rank(latest) < rank(state.best_metrics):
            state.best_epoch, state.best_metrics = state.epochs, latest
            self.weights = self.engine.averaged_weights()


@dataclass
class EarlyStopping(Callback):
    """Ends a stage when it reaches `hparams.goal`, or when `hparams.patience` runs out."""

    loop_state: LoopState
    hparams: HParams
    directions: Mapping[str, Direction]
    first_eligible: int = 1
    """The first epoch at which reaching the goal counts."""

    def on_epoch(self, run: TrainingRun, metrics: Mapping[str, float]) -> None:
        state, goal, patience = self.loop_state, self.hparams.goal, self._patience()
        goals = {run.metric: goal} if isinstance(goal, int | float) else goal or {}
        is_reached = all(self._has_reached(name, wanted) for name, wanted in goals.items())
        if goals and is_reached and state.epochs >= self.first_eligible:
            run.stop(" and ".join(f"{name} reached {wanted:g}" for name, wanted in goals.items()))
        elif patience is not None and state.epochs - state.best_epoch >= patience:
            run.stop(f"no better {run.metric} since epoch {state.best_epoch}")

    def _patience(self) -> float | None:
        """`auto` waits long enough for the next low point of `schedule=cycles`."""
        if self.hparams.patience != "auto":
            return self.hparams.patience
        best = self.loop_state.best_epoch
        return max(3 * best, self.hparams.total_epochs / 4) - best

    def _has_reached(self, metric: str, wanted: float) -> bool:
        value = self.loop_state.latest_metrics.get(metric, math.nan)
        return value >= wanted if self.directions[metric] == "maximize" else value <= wanted


@dataclass
class TrialPruning(Callback):
    """After each epoch of the last stage, asks the sweep whether to give this trial up."""

    should_prune: Callable[[int, float], bool]
    """Takes the epoch within the stage, and its validation score."""
    last_stage: Stage
    hosts: Hosts

    def on_epoch(self, run: TrainingRun, metrics: Mapping[str, float]) -> None:
        epoch = sum(1 for row in run.history if row.get("stage", "") == run.stage)
        if run.stage != self.last_stage.name or epoch == self.last_stage.hparams.total_epochs:
            return
        value = metrics[f"validation/{run.metric}"]
        # A trial that stops early is complete, so there is nothing to prune.
        if self.hosts.broadcast(not run.stop_reason and self.should_prune(epoch, value))[0]:
            raise Stopped("pruned", f"pruned after epoch {epoch}")
