"""The learner for neural networks, which trains one stage after another by gradient descent."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.config.experiment import Experiment, with_capped_batches
from tpuexp.config.stages import Stage
from tpuexp.core import interrupts
from tpuexp.core.context import current_context, timed
from tpuexp.core.events import Notice, Task, emit
from tpuexp.data.batches import TrainingBatches
from tpuexp.data.in_memory import InMemoryBatches
from tpuexp.data.shards import Prepared
from tpuexp.runs.result import RunResult, rank_of
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training.callbacks.checkpointing import Checkpointing
from tpuexp.training.callbacks.profiling import Profiling
from tpuexp.training.callbacks.stopping import BestEpoch, EarlyStopping
from tpuexp.training.callbacks.watching import AnswerWatchers, ShowProgress
from tpuexp.training.callbacks.weight_pruning import WeightPruning
from tpuexp.training.checkpoints import Checkpoint, broadcast_checkpoint, load_checkpoint
from tpuexp.training.compiled_model import CompiledModel
from tpuexp.training.engines.base import RunSteps
from tpuexp.training.learners import validate
from tpuexp.training.loop import Loop, Stopped
from tpuexp.training.packs.member import Member
from tpuexp.training.predictors import Predictor, TrainedNetwork
from tpuexp.training.session import Session
from tpuexp.training.shared_stages import SharedStages
from tpuexp.training.snapshot import NetworkSnapshot
from tpuexp.training.state import LoopState
from tpuexp.typing import Array


class GradientLearner:
    def __init__(
        self,
        session: Session,
        experiment: Experiment,
        callbacks: Sequence[Callback],
        configured: Callback,
        checkpoints: Path,
        shared_stages: Path | None,
    ) -> None:
        """`configured` is the one of the `callbacks` whose state goes into checkpoints."""
        self._session, self._experiment = session, experiment
        self._callbacks, self._configured = callbacks, configured
        self._checkpoints, self._shared_folder = checkpoints, shared_stages
        self._earlier_seconds = 0.0
        self._progress: tuple[Stage, LoopState, int] | None = None

    def fit(self, data: Prepared, run: TrainingRun) -> Predictor:
        """Train from the start, or go on from the run's last checkpoint."""
        session, replicas = self._session, self._session.hardware.replicas
        experiment = with_capped_batches(self._experiment, data.examples, replicas)
        self._experiment = experiment
        shared = SharedStages(self._shared_folder, experiment, data, session.hardware)
        start = self._find_start(shared)
        session.build(experiment, data, start.stage)
        for stage in experiment.stages[start.stage : -1]:
            with shared.lock(stage):
                ended = broadcast_checkpoint(session.hosts, shared.load(stage))
                if ended is None:
                    network, checkpointing = self._train_stage(stage, start, data, run)
                    summary = start.loop_state.summary(stage.name, run.metric)
                    weights = network.model.network.full_model.get_weights()
                    with interrupts.held(), timed("saving"):
                        ended = checkpointing.save_stage_end(summary, weights)
                        if current_context().is_primary:
                            shared.save(stage, ended)
            interrupts.raise_if_held()
            start = ended
        return self._train_stage(experiment.stages[-1], start, data, run)[0]

    def add_progress(self, result: RunResult) -> RunResult:
        result = replace(result, seconds=round(result.seconds + self._earlier_seconds, 3))
        if self._progress is None:
            return result
        stage, state, parameters = self._progress
        summary = state.summary(stage.name, result.metric)
        result = replace(result, parameters=parameters, epochs=state.earlier_epochs + state.epochs)
        if stage.name:
            result = replace(result, stages=[*state.earlier_stages, summary])
        if state.best_epoch and result.status in ("complete", "interrupted"):
            result = replace(
                result,
                value=summary["value"],
                best_epoch=summary["best_epoch"],
                metrics={"validation": state.best_metrics},
            )
        return result

    def _find_start(self, shared: SharedStages) -> Checkpoint:
        hosts = self._session.hosts
        if start := broadcast_checkpoint(hosts, load_checkpoint(self._checkpoints)):
            self._earlier_seconds = start.loop_state.seconds
            _tell(f"Resuming from step {start.loop_state.total_steps}.")
            self._configured.restore(start.callbacks)
        elif start := broadcast_checkpoint(hosts, shared.load_furthest()):
            name = start.loop_state.earlier_stages[-1]["name"]
            _tell(f"Another trial has trained the stage {name}.")
        return start or Checkpoint()

    def _train_stage(
        self, stage: Stage, start: Checkpoint, data: Prepared, run: TrainingRun
    ) -> tuple[TrainedNetwork, Checkpointing]:
        """Train a stage to its end, and return the network with the weights of its best epoch."""
        experiment, hparams, state = self._experiment, stage.hparams, start.loop_state
        if stage.name:
            _tell(f"Stage {stage.number + 1} of {len(experiment.stages)}: {_describe(stage)}")
        model = self._session.start_stage(experiment, data, stage, start.initial_weights)
        engine, batches = model.engine, model.loaders.training()
        model.loaders.evaluation("validation")  # so that its cache is filled before training
        if start.weights:
            engine.restore(start.weights, start.optimizer_state, start.loss_scale)
        pack = self._session.pack
        member = pack.join(model, experiment, data) if pack is not None else None
        own: RunSteps = member or engine
        self._progress = stage, state, model.network.parameters
        steps = hparams.total_epochs * batches.steps_per_epoch
        snapshot = partial(self._snapshot, model, member, batches, stage, state)

        pruning, first_pruned_epoch = [], 1
        if hparams.prune.is_on:
            pruning = [
                WeightPruning(hparams.prune, model.network.train_model, steps, engine, state)
            ]
            first_pruned_epoch = math.ceil(pruning[0].last_step / batches.steps_per_epoch)
        directions = data.features.directions()
        best = BestEpoch(own, state, directions[run.metric], start.best_weights)
        best.first_eligible = first_pruned_epoch
        if experiment.problem.train_on_validation:  # scores on trained data say nothing
            best.first_eligible = hparams.total_epochs
        checkpointing = Checkpointing(
            folder=self._checkpoints,
            every_seconds=experiment.trainer.checkpoint_seconds,
            start=start,
            engine=own,
            best=best,
            configured=self._configured,
        )
        network = TrainedNetwork(lambda: model, data, hparams.test_flips)

        with interrupts.held(), timed("saving"), ExitStack() as stack:
            task = stack.enter_context(Task("Training", steps, "steps", done=state.step))
            loop = Loop(
                engine=own,
                batches=batches,
                stage=stage,
                state=state,
                run=run,
                validate=partial(validate, (member or network).score, data, run.metric),
                callbacks=[
                    *pruning,
                    best,
                    ShowProgress(task, stage, state),
                    EarlyStopping(state, hparams, directions, first_pruned_epoch),
                    *self._callbacks,
                    checkpointing,
                    AnswerWatchers(stage, state, steps, snapshot),
                    *self._profiling(stage, run, stack),
                ],
                hosts=self._session.hosts,
            )
            try:
                loop.train()
            except Stopped as stop:
                if stop.state == "interrupted":
                    checkpointing.save()
                elif stop.state == "diverged":
                    # The run has diverged, whether or not there is memory to find out where.
                    with suppress(Exception), np.errstate(all="ignore"):
                        if place := snapshot().first_not_finite():
                            stop.args = (f"{stop}; the first that was not finite: {place}",)
                raise
            if member:
                member.leave(rank_of(run.metric, best.direction, state.best_metrics))
                network = replace(network, get_model=partial(self._holding, best.weights, data))
            else:
                engine.set_weights(best.weights)
        if state.epochs < hparams.total_epochs:
            _tell(f"Stopped early: {run.stop_reason}.")
        return network, checkpointing

    def _holding(self, weights: list[Array], data: Prepared) -> CompiledModel:
        """Return the model as this run's, after the other members of its pack have used it."""
        model = self._session.start_stage(self._experiment, data)
        model.engine.set_weights(weights)
        return model

    def _snapshot(
        self,
        model: CompiledModel,
        member: Member | None,
        batches: TrainingBatches | InMemoryBatches,
        stage: Stage,
        state: LoopState,
    ) -> NetworkSnapshot:
        if member:
            model.engine.set_weights(member.get_weights())
        last_batch = partial(batches.batch_at, self._experiment.seed, state.step - 1)
        return NetworkSnapshot(model.objective, last_batch, stage.hparams.label_smoothing)

    def _profiling(self, stage: Stage, run: TrainingRun, stack: ExitStack) -> list[Callback]:
        if not (
            self._experiment.trainer.profile and stage.is_last and current_context().is_primary
        ):
            return []
        on_jax = bool(self._session.hardware.jax_devices)
        profiling = Profiling(RunFolder(run.folder).tensorboard, on_jax=on_jax)
        stack.callback(profiling.close)
        return [profiling]


def _tell(text: str) -> None:
    """Tell the user of a single run. In a sweep, it goes only to the trial's log."""
    emit(Notice(text, is_for_all_trials=False))


def _describe(stage: Stage) -> str:
    keys = f"unfreeze={stage.hparams.unfreeze} learning_rate={stage.hparams.learning_rate:g}"
    if stage.image_size:
        keys += f" image_size={stage.image_size}"
    return f"{stage.name} ({keys})"
