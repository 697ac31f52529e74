"""The training loop: steps, validation, the best epoch, checkpoints and reasons to stop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from tpuexp.catalog.feature import Direction
from tpuexp.config.experiment import Experiment
from tpuexp.core.context import timed
from tpuexp.core.errors import UserError
from tpuexp.core.events import EpochEnded, Notice, Task, emit
from tpuexp.evaluation.scoring import compute_metrics, predict_batches
from tpuexp.training.callbacks.inspection import answer, where_it_broke
from tpuexp.training.callbacks.profiling import Profile
from tpuexp.training.callbacks.pruning import Pruner
from tpuexp.training.callbacks.snapshot import Snapshot
from tpuexp.training.checkpoints import Checkpoint, LoopState, save_checkpoint
from tpuexp.training.compiled_model import CompiledModel
from tpuexp.training.engines.hosts import Hosts
from tpuexp.training.schedules import learning_rates

_SECONDS_A_CALL = 0.25  # between looks at progress, signals and divergence


class Stopped(Exception):
    def __init__(self, state: Literal["diverged", "pruned", "interrupted"], reason: str) -> None:
        super().__init__(reason)
        self.state = state


@dataclass(frozen=True)
class Hooks:
    is_interrupted: Callable[[], bool]
    should_prune: Callable[[int, float], bool]
    profile: Profile
    answer_questions: Callable[[Callable[[str], Any]], None]


class Loop:
    """One stage."""

    def __init__(
        self,
        bench: CompiledModel,
        experiment: Experiment,
        goal: tuple[str, Direction],
        checkpoints: Path,
        start: Checkpoint,
        hosts: Hosts,
    ) -> None:
        self._hosts = hosts
        self._bench, self._engine = bench, bench.engine
        self._stage = experiment.stages[start.stage]
        self._experiment, self._hparams = experiment, self._stage.hparams
        self._metric, self._direction = goal
        self._checkpoints = checkpoints
        self._batches = bench.feed.training()
        self._validation = bench.feed.evaluation("validation")
        self._steps_a_call = self._engine.fewest_steps
        self.standing, self._carried = start.standing, start.carried
        self._best_weights = start.best_weights
        prune, steps = self._hparams.prune, self._hparams.epochs * self._batches.steps_per_epoch
        self._pruner = Pruner(prune, bench.network.train_model, steps) if prune.is_on else None
        if start.weights:
            self._engine.set_weights(start.weights)
            self._engine.set_slots(start.slots)
        elif self._pruner:
            self._engine.change_weights(self._pruner.released(self._engine.get_weights()))
        self._pace = 0.0
        self._saved_at = self._timed_at = time.monotonic()

    def run(self, hooks: Hooks) -> None:
        """Train to the end, and leave the network with the weights of its best epoch."""
        standing, epochs = self.standing, self._hparams.epochs
        with timed("tracing"):
            stream = self._engine.stream(self._batches, self._experiment.seed, standing.step)
        total, why = epochs * self._batches.steps_per_epoch, ""
        name = "" if self._stage.is_last else f"{self._stage.name}, "
        with Task("Training", total, "steps", done=standing.step) as task:
            while standing.epochs < epochs and not why:
                task.detail = f"{name}epoch {standing.epochs + 1}/{epochs}"
                started = time.monotonic()
                with timed("computing"):
                    self._train_epoch(stream, task, hooks)
                with timed("evaluating"):
                    metrics = self._validate(started)
                why, value = self._reason_to_end(metrics), metrics[self._metric]
                may_prune = self._stage.is_last and standing.epochs < epochs and not why
                if may_prune and self._is_pruned(hooks, value):
                    raise Stopped("pruned", f"pruned after epoch {standing.epochs}")
        if standing.epochs < epochs:
            emit(Notice(f"Stopped early: {why}.", is_for_all_trials=False))
        self._engine.set_weights(self._best_weights)

    def summary(self) -> dict[str, Any]:
        """Of the stage so far. Its best epoch is counted over all stages."""
        standing = self.standing
        return {
            "name": self._stage.name,
            "steps": standing.step,
            "epochs": standing.epochs,
            "best_epoch": standing.best_epoch and standing.earlier_epochs + standing.best_epoch,
            "value": standing.best_metrics.get(self._metric),
        }

    def handed_on(self) -> Checkpoint:
        """Once it has run: the start of the next stage."""
        standing = LoopState(seconds=self.seconds(), history=self.standing.history)
        standing.earlier_stages = [*self.standing.earlier_stages, self.summary()]
        return Checkpoint(standing, carried=self._bench.network.full_model.get_weights())

    def seconds(self) -> float:
        """The time spent training, over every start of this run."""
        now = time.monotonic()
        self.standing.seconds += now - self._timed_at
        self._timed_at = now
        return self.standing.seconds

    def _train_epoch(self, stream: Any, task: Task, hooks: Hooks) -> None:
        standing, per_epoch = self.standing, self._batches.steps_per_epoch
        while (left := (standing.epochs + 1) * per_epoch - standing.step) > 0:
            steps = min(1 if hooks.profile.is_due else self._steps_a_call, left)
            steps, is_interrupted = self._hosts.decided(steps, hooks.is_interrupted())
            self._save_if_due(bool(is_interrupted))
            if self._pruner:
                steps = min(steps, self._pruner.steps_to_next(standing.step) or steps)
            rates = learning_rates(self._hparams, per_epoch, standing.step, steps)
            started = time.monotonic()
            with hooks.profile.around(standing.step):
                losses = self._engine.train(stream, self._hparams, standing.step, rates)
            for loss in losses.tolist():
                standing.step += 1
                standing.epoch_loss += loss
                if not math.isfinite(loss):
                    where = f"step {standing.step}, in {self._current_epoch()}"
                    where += where_it_broke(self._snapshot)
                    raise Stopped("diverged", f"the loss became {loss} at {where}")
            self._pace = pace = steps / max(time.monotonic() - started, 1e-6)
            self._steps_a_call = max(int(pace * _SECONDS_A_CALL), self._engine.fewest_steps)
            if self._pruner and self._pruner.is_due(standing.step):
                weights = self._pruner.pruned(self._engine.get_weights(), standing.step)
                self._engine.change_weights(weights)
            task.advance(steps)
            hooks.answer_questions(lambda asked: answer(asked, self._status(), self._snapshot))

    def _status(self) -> dict[str, Any]:
        hparams, standing = self._hparams, self.standing
        return {
            "stage": self._stage.name,
            "epoch": standing.epochs + 1,
            "epochs": hparams.epochs,
            "step": standing.step,
            "steps": hparams.epochs * self._batches.steps_per_epoch,
            "examples_a_second": self._pace * hparams.batch_size,
        }

    def _snapshot(self) -> Snapshot:
        last = partial(self._batches.batch_at, self._experiment.seed, self.standing.step - 1)
        return Snapshot(self._bench.objective, last, self._hparams.label_smoothing)

    def _validate(self, started: float) -> dict[str, float]:
        standing, per_epoch = self.standing, self._batches.steps_per_epoch
        scored = predict_batches(self._engine.score, self._validation)
        metrics = compute_metrics(scored, self._bench.network.features)
        if not math.isfinite(metrics["loss"]):
            where = f"at step {standing.step}, after {self._current_epoch()}"
            where += where_it_broke(self._snapshot)
            raise Stopped("diverged", f"the validation loss became {metrics['loss']} {where}")
        if self._metric not in metrics:
            raise UserError(
                f"{self._metric} is undefined on the validation split, whose labels are all alike.",
                "Raise problem.validation_fraction, or choose another problem.metric.",
            )
        standing.epochs += 1
        if is_best := self._is_best(metrics):
            standing.best_epoch, standing.best_metrics = standing.epochs, metrics
            self._best_weights = self._engine.get_weights()
        examples = self._batches.examples
        train_loss = standing.epoch_loss * min(self._hparams.batch_size, examples) / examples
        standing.epoch_loss = 0.0
        ended = EpochEnded(
            epoch=standing.epochs,
            epochs=self._hparams.epochs,
            step=standing.earlier_steps + standing.step,
            learning_rate=float(learning_rates(self._hparams, per_epoch, standing.step - 1, 1)[0]),
            train_loss=train_loss,
            validation=metrics,
            metric=self._metric,
            is_best=is_best,
            seconds=time.monotonic() - started,
            stage=self._stage.name,
        )
        emit(ended)
        return metrics

    def _current_epoch(self) -> str:
        of_stage = "" if self._stage.is_last else f" of the stage {self._stage.name}"
        return f"epoch {self.standing.epochs + 1}{of_stage}"

    def _is_best(self, metrics: dict[str, float]) -> bool:
        def rank(scores: dict[str, float]) -> tuple[float, float]:
            sign = -1 if self._direction == "maximize" else 1
            return sign * scores[self._metric], scores["loss"]

        # Scores on data that was trained on say nothing, so the last epoch is kept.
        if self._experiment.problem.train_on_validation or not self.standing.best_metrics:
            return True
        return self._lacks_zeros or rank(metrics) < rank(self.standing.best_metrics)

    @property
    def _lacks_zeros(self) -> bool:
        """Whether the best epoch so far came before pruning was done, and so may not be kept."""
        step = self.standing.best_epoch * self._batches.steps_per_epoch
        return self._pruner is not None and step < self._pruner.last_step

    def _reason_to_end(self, metrics: dict[str, float]) -> str:
        standing, goal, patience = self.standing, self._hparams.goal, self._hparams.patience
        goals = {self._metric: goal} if isinstance(goal, int | float) else goal or {}
        directions = self._bench.network.features.directions()

        def is_reached(name: str, wanted: float) -> bool:
            found = metrics.get(name, math.nan)
            return found >= wanted if directions[name] == "maximize" else found <= wanted

        if goals and not self._lacks_zeros and all(is_reached(*pair) for pair in goals.items()):
            return " and ".join(f"{name} reached {wanted:g}" for name, wanted in goals.items())
        if patience is not None and standing.epochs - standing.best_epoch >= patience:
            return f"no better {self._metric} since epoch {standing.best_epoch}"
        return ""

    def _is_pruned(self, hooks: Hooks, value: float) -> bool:
        return bool(self._hosts.decided(hooks.should_prune(self.standing.epochs, value))[0])

    def _save_if_due(self, is_interrupted: bool) -> None:
        """Every host holds all the weights, so the first saves them without the others."""
        is_due = time.monotonic() - self._saved_at >= self._experiment.trainer.checkpoint_seconds
        if self._hosts.is_first and self.standing.step and (is_interrupted or is_due):
            self.seconds()
            with timed("saving"):
                state = self._engine.get_weights(), self._engine.get_slots(), self._best_weights
                save_checkpoint(self._checkpoints, Checkpoint(self.standing, *state, self._carried))
            self._saved_at = time.monotonic()
        if is_interrupted:
            raise Stopped("interrupted", f"interrupted at step {self.standing.step}")
