"""Callbacks that let a user follow a run: the progress bar, and the answers to `tpuexp watch`."""

import numbers
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.catalog.lookup import entries, find
from tpuexp.catalog.probe import Snapshot
from tpuexp.config.stages import Stage
from tpuexp.core.errors import first_line
from tpuexp.core.events import EpochEnded, Task, emit
from tpuexp.runs.channel import answer_questions
from tpuexp.training.state import LoopState
from tpuexp.typing import JsonObject

_MAX_PROBE_ROWS = 400


@dataclass
class ShowProgress(Callback):
    task: Task
    stage: Stage
    loop_state: LoopState

    def on_steps(self, run: TrainingRun, losses: Sequence[float]) -> None:
        prefix = "" if self.stage.is_last else f"{self.stage.name}, "
        self.task.detail = (
            f"{prefix}epoch {self.loop_state.epochs + 1}/{self.stage.hparams.total_epochs}"
        )
        self.task.advance(len(losses))

    def on_epoch(self, run: TrainingRun, metrics: Mapping[str, float]) -> None:
        state = self.loop_state
        event = EpochEnded(
            epoch=state.epochs,
            epochs=self.stage.hparams.total_epochs,
            step=run.step,
            learning_rate=metrics["learning_rate"],
            train_loss=metrics["train/loss"],
            validation=state.latest_metrics,
            metric=run.metric,
            is_best=state.best_epoch == state.epochs,
            seconds=state.history[-1]["seconds"],
            stage=run.stage,
        )
        emit(event)


@dataclass
class AnswerWatchers(Callback):
    """Between steps, tells each waiting `tpuexp watch` the status, and runs the probe it names."""

    stage: Stage
    loop_state: LoopState
    total_steps: int
    snapshot: Callable[[], Snapshot]
    _started: float = 0.0

    def before_steps(self, run: TrainingRun) -> None:
        self._started = time.monotonic()

    def on_steps(self, run: TrainingRun, losses: Sequence[float]) -> None:
        seconds = max(time.monotonic() - self._started, 1e-6)
        status = {
            "stage": run.stage,
            "epoch": self.loop_state.epochs + 1,
            "epochs": self.stage.hparams.total_epochs,
            "step": self.loop_state.step,
            "steps": self.total_steps,
            "examples_a_second": len(losses) * self.stage.hparams.examples_per_step / seconds,
            "probes": list(entries("probe")),
        }
        answer_questions(run.folder, lambda probe: status | self._run_probe(probe))

    def _run_probe(self, name: str) -> JsonObject:
        if not name:
            return {}
        if name not in entries("probe"):
            return {"error": "This job has no such probe."}
        try:
            rows = list(find("probe", name)().measure(self.snapshot()))[:_MAX_PROBE_ROWS]
            return {"rows": [{str(k): _json_value(v) for k, v in row.items()} for row in rows]}
        except Exception as error:  # looking at a job must not end it
            return {"error": f"The probe failed: {type(error).__name__}: {first_line(error)}"}


def _json_value(value: object) -> str | float:
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else str(value)[:200]
