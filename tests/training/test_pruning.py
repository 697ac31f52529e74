import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuexp.config.hparams import Pruning
from tpuexp.training.callbacks.weight_pruning import WeightPruning
from tpuexp.training.state import LoopState

from commands import history_of, model_of, result_of, tpuexp, trials_of
from fake_engine import FakeEngine

pytestmark = pytest.mark.forks

MLP = "model=mlp", "model.width=32", "hparams.epochs=4"


def zeros_of(folder):
    kernels = [w.numpy() for w in model_of(folder).weights if w.name == "kernel"]
    return np.mean(np.concatenate([kernel.ravel() for kernel in kernels]) == 0)


@pytest.fixture(scope="module")
def model():
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers.Conv2D(8, 3), keras.layers.Conv2D(6, 1), keras.layers.Dense(5)
    return keras.Sequential([keras.Input((4, 4, 3)), *layers])


def pruned(settings, model, steps):
    """Yield each step at which the callback is due, with the weights that it leaves."""
    engine, state = FakeEngine(model.get_weights()), LoopState()
    pruning = WeightPruning(settings, model, steps, engine, state)
    while due := pruning.steps_until_due(state.step):
        state.step += due
        pruning.on_steps(None, [])
        yield state.step, engine.weights


@given(st.floats(0.05, 0.95), st.floats(0, 0.5), st.floats(0.5, 1), st.integers(1, 300))
def test_the_smallest_of_each_layer_go_on_a_cubic_schedule(model, sparsity, start, end, steps):
    dense = model.get_weights()
    rounds = dict(pruned(Pruning(sparsity=sparsity, start=start, end=end), model, steps))
    last = max(round(end * steps), 1)
    first = min(round(start * steps), last - 1)
    assert max(rounds) == last
    for step, values in rounds.items():
        wanted = sparsity * (1 - (1 - (step - first) / (last - first)) ** 3)
        kernels = np.concatenate([kernel.ravel() for kernel in values[::2]])
        assert np.mean(kernels == 0) == pytest.approx(wanted, abs=1.01 / kernels.size)
    for before, after in zip(dense[::2], values[::2], strict=True):
        assert np.abs(before[after == 0]).max(initial=0) <= np.abs(before[after != 0]).min()


def test_two_of_every_four_inputs_go(model):
    *_, (_, values) = pruned(Pruning(pattern="two_of_four"), model, 10)
    few, eight, six = values[::2]
    assert few.all() and six[4:].all()
    assert ((eight.reshape(2, 4, 6) == 0).sum(axis=1) == 2).all()
    assert ((six[:4] == 0) == (np.abs(model.get_weights()[4][:4]).argsort(0).argsort(0) < 2)).all()


@pytest.mark.slow
def test_the_saved_model_has_exact_zeros_though_a_denser_epoch_scored_better():
    prune = "hparams.prune.sparsity=0.98", "hparams.prune.start=0.5", "hparams.prune.end=0.9"
    tpuexp(*MLP, *prune, "hparams.goal=0.1", "hparams.patience=1", "out=run").succeeded()
    assert zeros_of("run") == pytest.approx(0.98, abs=1e-3)
    scores = [row["validation"]["accuracy"] for row in history_of("run")]
    assert result_of("run")["value"] == scores[-1] < max(scores)
    assert f"{scores[-1]:.4f}" in tpuexp("evaluate", "run").succeeded().out


@pytest.mark.slow
def test_sparsity_is_swept():
    tpuexp(*MLP, "hparams.prune.sparsity=0,0.5,0.8", "-m", "out=sweep").succeeded()
    for trial in trials_of("sweep"):
        wanted = float(trial["hparams.prune.sparsity"])
        assert zeros_of(f"sweep/trials/{trial['number']}") == pytest.approx(wanted, abs=1e-3)


def test_a_kernel_that_starts_at_zero_still_learns(model):
    engine = FakeEngine([np.zeros_like(value) for value in model.get_weights()])
    WeightPruning(Pruning(sparsity=0.5), model, 10, engine, LoopState()).on_start(None)
    assert [bool(value.all()) for value in engine.weights] == [True, False] * 3


def test_mistakes_are_named():
    pattern = "hparams.prune.pattern=two_of_four"
    tpuexp(*MLP, pattern, "hparams.prune.sparsity=0.8").refused("0.5")
    tpuexp(*MLP, "hparams.prune.sparsity=80").refused("hparams.prune.sparsity")
    tpuexp(*MLP, "hparams.prune.start=0.9").refused("after its end")
    tpuexp(*MLP, "hparams.initial_weights=no (such).keras").refused("not a .keras file")
