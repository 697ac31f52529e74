"""MorphNet (Gordon and others, 2018): shrink under a cost-weighted penalty, then expand."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import keras
import numpy as np
from keras import ops

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.config.experiment import Experiment
from tpuexp.config.stages import Stage
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task, notify
from tpuexp.data.shards import Prepared
from tpuexp.deploy.compression.channels import Channels, Cost, Group, Widths
from tpuexp.network.blocks import weights_in_order
from tpuexp.network.narrowing import convolutions
from tpuexp.network.network import Network
from tpuexp.training.engines.base import BatchSource, Engine
from tpuexp.training.engines.factory import create_engine
from tpuexp.training.loop import Loop, Stopped
from tpuexp.training.session import Session
from tpuexp.training.state import LoopState
from tpuexp.typing import Array, Tensor

_FIRST_STRENGTH, _LAST_STRENGTH = 0.03, 3.0
_ROOM_TO_EXPAND = 0.85  # shrinking ends at this share of the budget
_PENALTY_UPDATES = 150
_DEAD_SHARE = 0.1  # of the largest scale in its group
_DEAD_SCALE = 0.02  # of the mean at the start, for a residual branch that dies as a whole
_MIN_RATE, _MAX_RATE = 0.003, 0.03


@dataclass(frozen=True)
class Goal:
    cost: Cost
    budget: float
    """The allowed cost, as a share of what the network costs now."""
    strength: float | None = None
    """The weight of the penalty. By default it rises until enough channels have died."""


def reshape(
    session: Session, experiment: Experiment, prepared: Prepared, goal: Goal, file: Path
) -> list[int]:
    """Return the new `conv_widths`, and save that network with the weights that it keeps."""
    session.build(experiment, prepared)
    model = session.start_stage(experiment, prepared)
    network = model.network
    channels = Channels(network.full_model)
    whole = {group: group.width for group in channels.groups}
    full = channels.cost(whole, goal.cost)
    if (least := channels.cost(dict.fromkeys(whole, 1), goal.cost)) > goal.budget * full:
        raise UserError(
            f"Even with one filter in each convolution, {least / full:.1%} of the cost is left.",
            "Raise --budget.",
        )
    before = [(weight, np.array(weight.numpy())) for weight in weights_in_order(network.full_model)]
    with session.hardware.scope():
        penalty = _Penalty(channels.groups)
    if goal.strength != 0:
        objective = replace(model.objective, penalty=penalty)
        engine = create_engine(objective, session.hardware, experiment.trainer.accumulate)
        batches = model.loaders.training()
        with Task(
            "Shrinking", experiment.hparams.total_epochs * batches.steps_per_epoch, "steps"
        ) as task:
            _train(engine, batches, experiment, _Shrinking(channels, penalty, goal, task))
    alive = penalty.alive()
    widths = expanded(channels, alive, goal.cost, goal.budget * full)
    layers = convolutions(network.full_model)
    for title, own in (("Filters", whole), ("Alive", alive), ("At the budget", widths)):
        notify(f"{title + ':':<14} {' '.join(f'{channels.width_of(c, own):>4}' for c in layers)}")

    conv_widths = [channels.width_of(layer, widths) for layer in layers]
    narrow = Network(replace(network.spec, conv_widths=tuple(conv_widths)), experiment.seed)
    kept = {g: _strongest(sizes, widths[g]) for g, sizes in penalty.sizes().items()}
    for (weight, old), new in zip(before, weights_in_order(narrow.full_model), strict=True):
        new.assign(channels.resized(weight, old, np.array(new.numpy()), kept))
    narrow.save(file)
    return conv_widths


def expanded(channels: Channels, alive: Widths, cost: Cost, budget: float) -> Widths:
    """Return all widths times the one largest factor that the budget allows."""

    def times(factor: float) -> Widths:
        return {group: max(round(width * factor), 1) for group, width in alive.items()}

    low, high = 0.0, 1.0
    while channels.cost(times(high), cost) <= budget:
        high *= 2
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if channels.cost(times(middle), cost) <= budget else (low, middle)
        )
    return times(low)


class _Penalty:
    """Each channel's largest scale, times what a channel of its group costs."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        # In a pretrained network they differ a hundredfold from layer to layer.
        self.units = {
            id(scale): float(np.abs(scale.numpy()).mean()) or 1.0
            for group in groups
            for scale in group.scales
        }
        self.prices = keras.Variable(np.zeros(len(groups), np.float32), trainable=False)
        self.variables = [self.prices]

    def __call__(self) -> Tensor:
        return ops.sum(self.prices * ops.stack([ops.sum(self._sizes(g)) for g in self._groups]))

    def sizes(self) -> dict[Group, Array]:
        return {group: ops.convert_to_numpy(self._sizes(group)) for group in self._groups}

    def alive(self) -> dict[Group, int]:
        return {
            group: max(int(np.sum(sizes > max(_DEAD_SHARE * sizes.max(), _DEAD_SCALE))), 1)
            for group, sizes in self.sizes().items()
        }

    def _sizes(self, group: Group) -> Tensor:
        return ops.max(ops.stack([ops.abs(s) / self.units[id(s)] for s in group.scales]), axis=0)


class _SmallEnough(Exception):
    """Ends the shrinking in the middle of an epoch."""


@dataclass
class _Shrinking(Callback):
    """Keeps the penalty's prices in step with the channels that are still alive."""

    channels: Channels
    penalty: _Penalty
    goal: Goal
    task: Task

    @property
    def steps(self) -> int:
        return int(self.task.total or 0)

    def steps_until_due(self, step: int) -> int:
        interval = math.ceil(self.steps / _PENALTY_UPDATES)
        return interval - step % interval

    def before_steps(self, run: TrainingRun) -> None:
        if run.step % math.ceil(self.steps / _PENALTY_UPDATES):
            return
        channels, goal, alive = self.channels, self.goal, self.penalty.alive()
        full = channels.cost({group: group.width for group in channels.groups}, goal.cost)
        share = channels.cost(alive, goal.cost) / full
        if goal.strength is None and share <= _ROOM_TO_EXPAND * min(goal.budget, 1):
            raise _SmallEnough
        rising = _FIRST_STRENGTH * (_LAST_STRENGTH / _FIRST_STRENGTH) ** (run.step / self.steps)
        strength = goal.strength or rising
        prices = np.array(channels.marginal_costs(alive, goal.cost)) * strength / full
        self.penalty.prices.assign(prices.astype(np.float32))
        self.task.detail = f"strength {strength:.2g}, {share:.0%} alive"

    def on_steps(self, run: TrainingRun, losses: Sequence[float]) -> None:
        self.task.advance(len(losses))


def _train(
    engine: Engine, batches: BatchSource, experiment: Experiment, shrinking: _Shrinking
) -> None:
    """Only the scales that it ends with are used, so its rate can be too high for fine-tuning."""
    # Adam moves a scale by about the rate in a step, and it must have time to reach zero.
    rate = 10 * float(np.mean(list(shrinking.penalty.units.values()))) / shrinking.steps
    hparams = replace(
        experiment.hparams,
        optimizer="adamw",
        optimizer_options=None,
        learning_rate=min(max(rate, _MIN_RATE), _MAX_RATE),
        reference_batch_size=None,
        schedule="constant",
        warmup=0.0,
    )
    engine.start(hparams.create_optimizer())
    loop = Loop(
        engine=engine,
        batches=batches,
        stage=Stage("", 0, hparams),
        state=LoopState(),
        run=TrainingRun(folder=Path(), config=experiment.to_config(), metric="loss"),
        validate=dict,  # nothing is validated
        callbacks=[shrinking],
    )
    try:
        with suppress(_SmallEnough):
            loop.train()
    except Stopped as stop:
        raise UserError("The loss did not stay finite.", "Lower --strength.") from stop


def _strongest(sizes: Array, count: int) -> list[int]:
    best = sorted(np.argsort(-sizes, kind="stable")[:count].tolist())
    return best + [-1] * (count - len(best))
