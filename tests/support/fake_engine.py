"""An engine in NumPy, on which the loop and its callbacks run in milliseconds."""

from contextlib import nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tpuexp.catalog.callback import TrainingRun
from tpuexp.catalog.optimizer import StepHParams
from tpuexp.config.hparams import HParams
from tpuexp.config.stages import Stage
from tpuexp.training.loop import Loop
from tpuexp.training.state import LoopState, TrainState

BATCHES = SimpleNamespace(batch_size=8, examples=40, steps_per_epoch=5)


class FakeEngine:
    """Moves one weight toward a noisy 1 by SGD with momentum. The noise depends on the step."""

    min_steps, max_steps = 1, 10**9
    using_averages = nullcontext

    def __init__(self, weights=None):
        self.weights, self.velocity = weights or [np.zeros(1)], np.zeros(1)
        self.calls = []

    @property
    def state(self):
        return TrainState(self.weights, [], [self.velocity], 1.0, False)

    def stream(self, batches, seed, first_step):
        return (1 + 0.1 * np.sin(seed + step) for step in count(first_step))

    def train(self, stream, rows):
        self.calls.append(len(rows))
        losses = []
        for row in rows:
            hparams, error = StepHParams(*row), self.weights[0] - next(stream)
            self.velocity = hparams.momentum * self.velocity + hparams.learning_rate * error
            self.weights = [self.weights[0] - self.velocity]
            losses.append(float(error[0] ** 2))
        return np.array(losses)

    def restore(self, weights, optimizer_state, loss_scale):
        self.weights, (self.velocity,) = list(weights), optimizer_state

    def get_weights(self):
        return [weight.copy() for weight in self.weights]

    averaged_weights = get_weights

    def broadcast_weights(self, weights):
        self.weights = weights


def fake_loop(state=None, scores=None, **hparams):
    """`scores` are the epochs' validation losses. By default they are the weight's error."""
    engine, state = FakeEngine(), state or LoopState()

    def validate():
        return {"loss": scores[state.epochs] if scores else float((engine.weights[0][0] - 1) ** 2)}

    return Loop(
        engine=engine,
        batches=BATCHES,
        stage=Stage(
            "", 0, HParams(**{"epochs": 4, "batch_size": 8, "learning_rate": 0.05} | hparams)
        ),
        state=state,
        run=TrainingRun(folder=Path("run"), config={"seed": 0}, metric="loss"),
        validate=validate,
        callbacks=[],
    )
