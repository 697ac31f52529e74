"""The loop and the built-in callbacks, on an engine in NumPy."""

import math
import signal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuexp import Callback, UserError
from tpuexp.core.context import new_context
from tpuexp.training.callbacks.checkpointing import Checkpointing
from tpuexp.training.callbacks.configured import ConfiguredCallbacks
from tpuexp.training.callbacks.stopping import BestEpoch, EarlyStopping, TrialPruning
from tpuexp.training.checkpoints import Checkpoint, load_checkpoint
from tpuexp.training.loop import Stopped

from fake_engine import fake_loop


class Recording(Callback):
    name = "recording"

    def __init__(self, due_every=None):
        self.due_every, self.steps, self.epochs = due_every, [], []

    def steps_until_due(self, step):
        return self.due_every and self.due_every - step % self.due_every

    def on_steps(self, run, losses):
        self.steps.append((run.step, list(losses)))

    def on_epoch(self, run, metrics):
        self.epochs.append(dict(metrics))

    def state(self):
        return {"epochs": self.epochs}

    def restore(self, state):
        self.epochs = state["epochs"]


def with_early_stopping(loop):
    best = BestEpoch(loop.engine, loop.state, "minimize", [])
    loop.callbacks = [best, EarlyStopping(loop.state, loop.stage.hparams, {"loss": "minimize"})]
    return best


@given(due_every=st.integers(1, 25))
def test_a_callback_sees_every_step_once_and_is_called_when_it_is_due(due_every):
    loop, recording = fake_loop(), Recording(due_every)
    loop.callbacks = [recording]
    loop.train()
    assert {*range(due_every, 21, due_every), 5, 10, 15, 20} <= {s for s, _ in recording.steps}
    losses = [loss for _, group in recording.steps for loss in group]
    means = [sum(losses[start : start + 5]) / 5 for start in range(0, 20, 5)]
    assert [metrics["train/loss"] for metrics in recording.epochs] == pytest.approx(means)
    assert [row["step"] for row in loop.state.history] == [5, 10, 15, 20]


@pytest.mark.parametrize(
    ("hparams", "epochs", "best_epoch", "reason"),
    [
        ({}, 5, 5, ""),
        ({"patience": 2}, 4, 2, "no better loss since epoch 2"),
        ({"goal": 2.0}, 2, 2, "loss reached 2"),
    ],
)
def test_early_stopping_keeps_the_best_epoch(hparams, epochs, best_epoch, reason):
    loop = fake_loop(scores=[3.0, 2.0, 2.5, 2.0, 1.0], epochs=5, **hparams)
    best = with_early_stopping(loop)
    loop.train()
    assert (loop.state.epochs, loop.state.best_epoch) == (epochs, best_epoch)
    assert loop.run.stop_reason == reason
    assert (best.weights[0] == loop.engine.weights[0]).all() == (best_epoch == epochs)


def test_a_trial_is_pruned_between_epochs_but_never_after_its_last():
    for prune_at, asked_at in ((2, [1, 2]), (4, [1, 2, 3])):
        loop, asked = fake_loop(), []

        def should_prune(epoch, value, asked=asked, prune_at=prune_at):
            asked.append(epoch)
            return epoch == prune_at

        loop.callbacks = [TrialPruning(should_prune, loop.stage, loop.hosts)]
        if prune_at == 2:
            with pytest.raises(Stopped, match="pruned after epoch 2"):
                loop.train()
        else:
            loop.train()
        assert asked == asked_at


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"learning_rate": 1e38, "warmup": 0.0}, "the loss became inf at step 6, in epoch 2"),
        ({"scores": [1.0, math.nan]}, "the validation loss became nan at step 10, after epoch 2"),
    ],
)
def test_a_loss_that_is_not_finite_ends_the_run(settings, words):
    with pytest.raises(Stopped, match=words):
        fake_loop(**{"scores": [1.0] * 4} | settings).train()


@given(stop_at=st.integers(1, 19))
def test_a_run_that_is_interrupted_at_any_step_resumes_to_the_same_end(stop_at, tmp_path_factory):
    def train(folder, stop_at=None):
        start, recording = load_checkpoint(folder) or Checkpoint(), Recording(1)
        loop, configured = fake_loop(start.loop_state), ConfiguredCallbacks([recording], print)
        if start.weights:
            loop.engine.restore(start.weights, start.optimizer_state, start.loss_scale)
            configured.restore(start.callbacks)
        best = BestEpoch(loop.engine, loop.state, "minimize", start.best_weights)
        checkpointing = Checkpointing(folder, math.inf, start, loop.engine, best, configured)

        class Signal(Callback):
            def on_steps(self, run, losses):
                context.stop_signal = signal.SIGINT if run.step == stop_at else None

        loop.callbacks = [best, configured, checkpointing, Signal()]
        with new_context() as context:
            try:
                loop.train()
            except Stopped:
                checkpointing.save()
        return loop.state.step, loop.engine.weights, best.weights, recording.epochs

    whole, folder = train(Path("whole")), tmp_path_factory.mktemp("checkpoints")
    assert train(folder, stop_at)[0] == stop_at
    assert train(folder) == whole


def test_a_configured_callback_that_raises_is_turned_off_and_the_others_go_on(notices):
    class Broken(Callback):
        name = "broken"

        def on_epoch(self, run, metrics):
            raise OSError("the tracker is down")

    loop, recording, logged = fake_loop(), Recording(), []
    loop.callbacks = [ConfiguredCallbacks([Broken(), recording], logged.append)]
    loop.train()
    assert len(recording.epochs) == 4 and "Traceback" in logged[0]
    (notice,) = notices
    assert "broken failed" in notice and "OSError: the tracker is down" in notice


def test_a_users_mistake_in_a_callback_ends_the_run_before_its_first_step():
    class Unconfigured(Callback):
        name = "unconfigured"

        def on_start(self, run):
            raise UserError("Set the tracker's URL.")

    loop = fake_loop()
    loop.callbacks = [ConfiguredCallbacks([Unconfigured()], print)]
    with pytest.raises(UserError, match="URL"):
        loop.train()
    assert not loop.engine.calls
