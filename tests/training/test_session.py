from pathlib import Path

import numpy as np
import pytest

from tpuexp.data.prepare import prepare
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training import runtime, session
from tpuexp.training.run import RunRequest, train

from commands import composed, have_same_weights, model_of, tpuexp
from samples import on_backbone

pytestmark = pytest.mark.slow

BASE = ("model=mlp", "model.width=16", "hparams.epochs=1", "hparams.optimizer=sgd")


class Trials:
    """Runs one after another in one session, as a sweep's worker does."""

    def __init__(self, *base):
        self.composition = composed(*base)
        self.session = session.Session(runtime.connect(self.composition.experiment.trainer))

    def run(self, folder, **changes):
        experiment = self.composition.variant({k.replace("__", "."): v for k, v in changes.items()})
        data = prepare(experiment)
        run = RunRequest(experiment, data, "accuracy", RunFolder(Path(folder)))
        assert train(self.session, run)[0] == "complete", run.folder.log_file.read_text()
        return self.session._models[-1]


@pytest.fixture(scope="module")
def after_a_trial(tmp_path_factory):
    """A session that the cases share, with its first trial's model and folder."""
    trials, first = Trials(*BASE), tmp_path_factory.mktemp("session") / "first"
    return trials, trials.run(first), first


@pytest.mark.parametrize(
    "change",
    [
        {"hparams__learning_rate": 0.05},
        {"hparams__schedule": "constant"},
        {"hparams__warmup": 0.5},
        {"hparams__weight_decay": 0.1},
        {"hparams__momentum": 0.5},
        {"hparams__clip_norm": 0.01},
        {"hparams__dropout": 0.5},
        {"hparams__label_smoothing": 0.3},
        {"hparams__class_weights": {"3": 9.0}},
        {"hparams__augment__rotation": 20.0},
        {"seed": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_value_reaches_the_reused_step_and_gives_what_it_gives_alone(change, after_a_trial):
    trials, model, first = after_a_trial
    assert trials.run("changed", **change) is model
    assert len(model.engine._steps._list_all_concrete_functions()) == 1
    assert not have_same_weights(first, "changed")
    tpuexp("experiment=changed/config.yaml", "out=alone").succeeded()
    assert have_same_weights("changed", "alone")


def test_nothing_of_one_trial_reaches_the_next():
    trials = Trials("hparams.epochs=1", "hparams.dropout=0.3")
    trials.run("first")
    trials.run("other", hparams__learning_rate=0.1, seed=3, hparams__optimizer="rmsprop")
    trials.run("third")
    assert have_same_weights("first", "third")


def test_a_few_earlier_networks_stay_compiled_and_give_what_they_gave(monkeypatch):
    monkeypatch.setattr(session, "_MAX_IDLE_MODELS", 1)
    trials = Trials(*BASE)
    first = trials.run("first")
    trials.run("wide", model__width=24)
    assert trials.run("again") is first and have_same_weights("first", "again")
    trials.run("wider", model__width=32)
    assert [model.network.spec.model.width for model in trials.session._models] == [16, 32]


def test_a_trial_is_not_refused_for_the_memory_that_earlier_networks_hold(monkeypatch):
    import tensorflow as tf

    from tpuexp.training.engines.tf_engine import TensorFlowEngine

    trials, train = Trials(*BASE), TensorFlowEngine.train

    def with_room_for_one(*arguments):
        if len(trials.session._models) > 1:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")
        return train(*arguments)

    monkeypatch.setattr(TensorFlowEngine, "train", with_room_for_one)
    trials.run("first")
    trials.run("wide", model__width=24)
    assert "Out of memory. Trying again" in Path("wide/train.log").read_text()


def test_width_and_dropout_are_in_the_saved_model_as_stock_layers():
    trials = Trials(*BASE)
    assert trials.run("first") is not trials.run("wide", model__width=24, hparams__dropout=0.35)
    layers = model_of("wide").layers
    assert [layer.units for layer in layers if hasattr(layer, "units")] == [24, 24, 10]
    assert [layer.rate for layer in layers if hasattr(layer, "rate")] == [0.35, 0.35]
    assert all(type(layer).__module__.startswith("keras.") for layer in layers)


def test_the_learning_rate_is_the_size_of_the_step():
    one_step = ("model=linear", "hparams.batch_size=2000", "hparams.warmup=0", "hparams.epochs=1")
    trials = Trials(*one_step, "hparams.optimizer=sgd")
    initial = trials.run("slow", hparams__learning_rate=0.1)._initial
    start = next(weight for weight in initial if weight.ndim == 2)
    trials.run("fast", hparams__learning_rate=0.3)
    slow, fast = (model_of(folder).get_weights()[0] - start for folder in ("slow", "fast"))
    assert np.abs(slow).max() > 1e-3
    np.testing.assert_allclose(fast, 3 * slow, atol=1e-6)


def test_dropout_drops_its_share_and_keeps_the_mean():
    model = Trials(*BASE).run("run", hparams__dropout=0.3)
    layer = next(x for x in model.network.train_model.layers if hasattr(x, "rate"))
    ones = np.ones((200, 100), "float32")
    first, second = (layer(ones, training=True).numpy() for _ in range(2))
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.02)
    assert first.mean() == pytest.approx(1, abs=0.03)
    assert (first != second).any() and (layer(ones).numpy() == 1).all()


@pytest.mark.parametrize(
    ("arguments", "changed"),
    [
        ("hparams.unfreeze=0", set()),
        ("hparams.unfreeze=2", {"block1_conv", "block2_conv"}),
        ("hparams.unfreeze=1 hparams.train_batch_norm=true", {"block2_conv", "block2_norm"}),
        ("hparams.unfreeze=all", {"block0_conv", "block1_conv", "block2_conv"}),
    ],
)
def test_only_the_unfrozen_blocks_change(photos, backbone, arguments, changed):
    import keras

    tpuexp(*on_backbone(photos, backbone), *arguments.split(), "out=run").succeeded()
    trained = model_of("run")
    blocks = [x for x in keras.saving.load_model(backbone).layers if x.name.startswith("block")]
    assert changed == {
        layer.name
        for layer in blocks
        for old, new in zip(layer.weights, trained.get_layer(layer.name).weights, strict=True)
        if not np.array_equal(old, new)
    }


def test_more_blocks_than_there_are_is_refused(photos, backbone):
    tpuexp(*on_backbone(photos, backbone), "hparams.unfreeze=4").refused("has 3 blocks")
