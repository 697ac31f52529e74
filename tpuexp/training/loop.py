"""The training loop: train some steps, validate, and call the callbacks."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.config.stages import Stage
from tpuexp.core.context import current_context, run_clock, timed
from tpuexp.runs.history import scalars
from tpuexp.training.engines.base import BatchSource, RunSteps
from tpuexp.training.engines.hosts import Hosts
from tpuexp.training.schedules import learning_rates, step_hparams
from tpuexp.training.state import LoopState
from tpuexp.typing import Batch, JsonObject

_SECONDS_PER_CALL = 0.25  # how often progress, signals and divergence are looked at


class Stopped(Exception):
    """Ends a run that will not complete."""

    def __init__(self, state: Literal["diverged", "pruned", "interrupted"], reason: str) -> None:
        super().__init__(reason)
        self.state = state


@dataclass(kw_only=True)
class Loop:
    """Trains one stage, from wherever `state` says that it stands."""

    engine: RunSteps
    batches: BatchSource
    stage: Stage
    state: LoopState
    run: TrainingRun
    validate: Callable[[], dict[str, float]]
    callbacks: Sequence[Callback]
    hosts: Hosts = field(default_factory=Hosts)
    _steps_per_call: int = 1

    def train(self) -> None:
        run, state = self.run, self.state
        run.stage, run.stop_reason = self.stage.name, ""
        run.step, run.history = state.total_steps, state.history
        with timed("start_up"):
            for callback in self.callbacks:
                callback.on_start(run)
        with timed("tracing"):
            stream = self.engine.stream(self.batches, run.config["seed"], state.step)
        while state.epochs < self.stage.hparams.total_epochs:
            started = run_clock()
            with timed("computing"):
                while state.step < (state.epochs + 1) * self.batches.steps_per_epoch:
                    self._train_steps(stream)
            with timed("evaluating"), self.engine.using_averages():
                validation = self.validate()
            if not math.isfinite(validation.get("loss", 0.0)):
                where = f"at step {state.step}, after {self._describe_epoch()}"
                raise Stopped(
                    "diverged", f"the validation loss became {validation['loss']} {where}"
                )
            state.history.append(self._history_row(validation, run_clock() - started))
            state.epochs, state.epoch_loss = state.epochs + 1, 0.0
            for callback in self.callbacks:
                callback.on_epoch(run, scalars(state.history[-1]))
            if self.hosts.broadcast(bool(run.stop_reason))[0]:
                return

    def _train_steps(self, stream: Iterator[Batch]) -> None:
        """Make one call of the engine, which ends at the end of the epoch or before."""
        run, state, per_epoch = self.run, self.state, self.batches.steps_per_epoch
        limits = [callback.steps_until_due(run.step) for callback in self.callbacks]
        steps = min(
            max(self._steps_per_call, self.engine.min_steps),
            self.engine.max_steps,
            (state.epochs + 1) * per_epoch - state.step,
            *(limit for limit in limits if limit is not None and limit > 0),
        )
        # A clock and a signal decide these. Hosts that disagreed would wait for each other forever.
        steps, is_interrupted = self.hosts.broadcast(steps, bool(current_context().stop_signal))
        if is_interrupted:
            raise Stopped("interrupted", f"interrupted at step {state.step}")
        for callback in self.callbacks:
            callback.before_steps(run)
        started = time.monotonic()
        rows = step_hparams(self.stage.hparams, per_epoch, state.step, steps)
        losses = self.engine.train(stream, rows).tolist()
        self._steps_per_call = int(
            steps * _SECONDS_PER_CALL / max(time.monotonic() - started, 1e-6)
        )
        for loss in losses:
            state.step += 1
            state.epoch_loss += loss
            if not math.isfinite(loss):
                where = f"step {state.step}, in {self._describe_epoch()}"
                raise Stopped("diverged", f"the loss became {loss} at {where}")
        run.step = state.total_steps
        for callback in self.callbacks:
            callback.on_steps(run, losses)

    def _history_row(self, validation: dict[str, float], seconds: float) -> JsonObject:
        hparams, state, examples = self.stage.hparams, self.state, self.batches.examples
        rate = learning_rates(hparams, self.batches.steps_per_epoch, state.step - 1, 1)[0]
        row: JsonObject = {"epoch": len(state.history) + 1}
        if self.stage.name:
            row["stage"] = self.stage.name
        return row | {
            "step": state.total_steps,
            "time": time.time(),
            "seconds": seconds,
            "learning_rate": float(rate),
            # Each step's loss is a sum over its real examples, divided by the full batch's size.
            "train": {
                "loss": state.epoch_loss * min(hparams.examples_per_step, examples) / examples
            },
            "validation": validation,
        }

    def _describe_epoch(self) -> str:
        of_stage = "" if self.stage.is_last else f" of the stage {self.stage.name}"
        return f"epoch {self.state.epochs + 1}{of_stage}"
