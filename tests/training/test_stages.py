import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from tpuexp.core import events

from commands import (
    composed,
    have_same_weights,
    history_of,
    model_of,
    planned,
    result_of,
    rows_of,
    tpuexp,
    write,
)
from samples import class_folders, images, photo, save

pytestmark = pytest.mark.forks

PROBE = "hparams.stages.probe"


def transfer(photos, backbone):
    """The default recipe, for a backbone of three blocks."""
    model = "model=resnet", f"model.weights={backbone}", "hparams.unfreeze=2"
    return *images(photos), *model, "hparams.epochs=2", f"{PROBE}.epochs=3"


def stages_in(folder):
    return [row["stage"] for row in history_of(folder)]


def test_a_stage_has_its_own_keys_and_takes_the_rest_from_the_last():
    write(
        "conf/hparams/mine.yaml",
        "defaults: [fine_tune]\nstages:\n- {unfreeze: 0, augment: null}\n"
        "- {name: small, image_size: 4, augment: {crop: 0.1}}\n",
    )
    arguments = "hparams=mine", "hparams.dropout=0.4", "hparams.stages.small.learning_rate=0.1"
    first, small, last = composed(*arguments).experiment.stages
    assert [stage.name for stage in (first, small, last)] == ["stage1", "small", "last"]
    assert [stage.hparams.unfreeze for stage in (first, small, last)] == [0, 4, 4]
    assert (small.hparams.learning_rate, last.hparams.learning_rate) == (0.1, 0.0005)
    assert {stage.hparams.dropout for stage in (first, small, last)} == {0.4}
    assert not first.hparams.augment.is_on and small.hparams.augment.flip == "horizontal"
    assert len(composed("hparams=mine", "hparams.stages.small=null").experiment.stages) == 2
    assert len(composed("hparams=mine", "hparams.stages=null").experiment.stages) == 1


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        (f"{PROBE}.epocs=1", f"Did you mean {PROBE}.epochs?"),
        (f"{PROBE}.epochs=0", f"{PROBE}.epochs cannot be 0"),
        (f"{PROBE}=3", "is not a stage"),
        ("hparams.stages.last.epochs=1", "the set's own keys"),
        (f"{PROBE}.goal.acuracy=0.9", "Did you mean accuracy?"),
        (f"{PROBE}.image_size=9", "images of 8 pixels"),
        (f"{PROBE}.image_size=4", "do not fit the next"),
        (f"{PROBE}.batch_size=3 trainer.accumulate=2", f"{PROBE}.batch_size=3 does not divide"),
    ],
)
def test_a_mistake_in_a_stage_is_named_before_training(argument, words):
    ended = tpuexp("model=mlp", *argument.split(), "out=run").refused(words)
    assert "Epoch" not in ended.out and not Path("run").exists()


@pytest.mark.slow
def test_weights_carry_over_from_the_best_epoch():
    first = "model=mlp", "hparams.learning_rate=0.01", "hparams.epochs=2"
    tpuexp(*first, "out=alone").succeeded()
    own = f"{PROBE}.learning_rate=0.01", f"{PROBE}.epochs=2"
    still = "hparams.learning_rate=1e-30", "hparams.epochs=1"
    tpuexp("model=mlp", *own, *still, "out=staged").succeeded()
    assert have_same_weights("alone", "staged")
    assert stages_in("staged") == ["probe", "probe", "last"]
    assert [(row["epoch"], row["step"]) for row in history_of("staged")] == [
        (1, 23),
        (2, 46),
        (3, 69),
    ]
    result = result_of("staged")
    assert (result["epochs"], result["best_epoch"]) == (3, 3)
    assert [stage["value"] for stage in result["stages"]] == [result_of("alone")["value"]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("goal", "is_reached"),
    [("goal=0.9", lambda v: v["accuracy"] >= 0.9), ("goal.loss=0.3", lambda v: v["loss"] <= 0.3)],
    ids=["metric", "named"],
)
def test_a_goal_ends_its_stage(goal, is_reached):
    arguments = "model=linear", "hparams.epochs=2", f"{PROBE}.epochs=40", f"{PROBE}.{goal}"
    assert "reached" in tpuexp(*arguments, "out=run").succeeded().out
    *before, final = (row["validation"] for row in history_of("run") if row["stage"] == "probe")
    assert before and is_reached(final) and not any(map(is_reached, before))
    assert stages_in("run").count("last") == 2


@pytest.mark.slow
def test_blocks_trained_on_smaller_images_reach_a_stage_that_freezes_them(photos, backbone):
    import keras

    first = f"{PROBE}.unfreeze=all", f"{PROBE}.image_size=8"
    tpuexp(*transfer(photos, backbone), *first, "hparams.unfreeze=0", "out=run").succeeded()
    before = keras.saving.load_model(backbone).get_layer("block0_conv").kernel
    after = model_of("run").get_layer("one_view").get_layer("block0_conv").kernel
    assert not np.allclose(before, after)
    # The saved model computes what was cached with the changed weights.
    evaluated = json.loads(tpuexp("evaluate", "run", "--json").succeeded().out)
    assert evaluated["metrics"] == pytest.approx(result_of("run")["metrics"]["validation"], 1e-4)


@pytest.mark.slow
def test_the_saved_model_averages_its_flips(photos, backbone):
    tpuexp(*transfer(photos, backbone), "out=run").succeeded()
    image = np.array(photo((128, 128, 128), size=(16, 16)), "float32")[None]
    image[:, :, :5] = 255
    model, mirrored = model_of("run"), image[:, :, ::-1]
    np.testing.assert_allclose(model(image), model(mirrored), atol=1e-6)
    once = model.get_layer("one_view")
    assert not np.allclose(once([image])["label"], once([mirrored])["label"], atol=1e-4)
    save("new/a.png", photo("red"), "PNG")
    tpuexp("predict", "run", "new", "-o", "p.csv").succeeded()
    assert [row["id"] for row in rows_of("p.csv")] == ["a.png"]


@pytest.fixture(scope="module")
def uninterrupted(backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    arguments = *transfer(class_folders(folder / "photos"), backbone), f"{PROBE}.unfreeze=3"
    tpuexp(*arguments, f"out={folder}/run").succeeded()
    return arguments, folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "epoch"), [("last", 1), ("probe", 1), ("probe", 3)])
def test_an_interrupted_run_resumes_in_its_stage(uninterrupted, stage, epoch):
    def interrupt(event):
        if isinstance(event, events.EpochEnded) and (event.stage, event.epoch) == (stage, epoch):
            os.kill(os.getpid(), signal.SIGINT)

    arguments, whole = uninterrupted
    with events.listening(interrupt):
        assert tpuexp(*arguments, "out=run").code == 130
    resumed = tpuexp(*arguments, "out=run").succeeded().out
    assert resumed.count("Epoch") == 5 - epoch - 3 * (stage == "last")
    assert have_same_weights("run", whole) and stages_in("run") == stages_in(whole)


@pytest.mark.slow
def test_trials_train_the_stages_that_they_share_once(photos, backbone):
    space = "hparams.dropout=0.1,0.3", f"{PROBE}.learning_rate=0.01,0.02"
    tpuexp(*transfer(photos, backbone), *space, "search.workers=2", "-m", "out=sweep").succeeded()
    trials = [f"sweep/trials/{number}" for number in range(4)]
    assert len({history_of(trial)[0]["time"] for trial in trials}) == 2
    assert all(stages_in(trial) == ["probe"] * 3 + ["last"] * 2 for trial in trials)
    assert not Path("sweep/.stages").exists()
    # The second of each pair has taken the stage over.
    for trial in sorted(trials, key=lambda trial: history_of(trial)[-1]["time"])[-1:]:
        tpuexp(f"experiment={trial}/config.yaml", "out=alone").succeeded()
        assert result_of("alone")["metrics"]["validation"] == pytest.approx(
            result_of(trial)["metrics"]["validation"], rel=1e-4
        )


def test_the_default_sweep_shares_its_probe_and_on_an_accelerator_tries_every_block():
    (on_cpu,) = planned("problem=flowers", "trainer=cpu")
    (on_tpu,) = planned("problem=flowers", "trainer=tpu")
    assert "hparams.unfreeze" not in on_cpu.space.keys
    assert on_tpu.space_config()["hparams.unfreeze"] == "choice(top, all)"
    assert all("probe is trained once" in plan.describe() for plan in (on_cpu, on_tpu))
    (plan,) = planned("problem=flowers", "hparams.batch_size=16,32")
    assert "probe is trained anew for each hparams.batch_size" in plan.describe()
