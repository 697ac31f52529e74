"""A plugin's optimizer, callback and learner, through the commands that a user types."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from commands import (
    QUICK,
    have_same_weights,
    history_of,
    in_a_process,
    prepared,
    result_of,
    tpuexp,
    trials_of,
)

pytestmark = [pytest.mark.forks, pytest.mark.usefixtures("plugins")]

PLAIN_SGD = (*QUICK, "hparams.momentum=0", "hparams.learning_rate=0.5", "hparams.weight_decay=0")
SCALED = "hparams.optimizer=scaled_sgd"


def journal_of(folder, file="journal.jsonl"):
    return [json.loads(line) for line in Path(folder, file).read_text().splitlines()]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("hparams.optimizer=adamv", "Did you mean adam"),
        ("hparams.optimizer_options.beta2=0.9", "Did you mean hparams.optimizer_options.beta_2?"),
        ("hparams.optimizer_options.beta_2=2", "below 1"),
        ("hparams.optimizer=sgd hparams.optimizer_options.beta_2=0.9", "The optimizer is sgd."),
        ("trainer.callbacks=[missing]", "Unknown callback 'missing'"),
        ("trainer.callbacks=[{file:a}]", "takes the name of a callback"),
    ],
)
def test_a_mistake_is_named(arguments, words):
    shutil.rmtree("plugins")  # this process must not register them
    tpuexp(*arguments.split()).refused(words)


@pytest.mark.slow
def test_a_sweep_searches_an_optimizers_options_and_runs_the_callback_in_each_trial():
    options = "hparams.optimizer_options.scale=1.0,0.5", "trainer.callbacks=[journal]"
    in_a_process(*PLAIN_SGD, SCALED, *options, "-m", "out=sweep").succeeded()
    folders = {
        trial["hparams.optimizer_options.scale"]: f"sweep/trials/{trial['number']}"
        for trial in trials_of("sweep")
    }
    for folder in folders.values():
        epochs = [["epoch", row["validation"]["loss"]] for row in history_of(folder)]
        assert journal_of(folder) == [["start", 0], *epochs, ["end", "complete"]]
    shutil.rmtree("plugins")
    tpuexp(*PLAIN_SGD, "hparams.optimizer=sgd", "out=built_in").succeeded()
    assert have_same_weights(folders["1.0"], "built_in")
    assert not have_same_weights(folders["0.5"], "built_in")
    tpuexp("evaluate", folders["1.0"]).refused("needs the optimizer scaled_sgd")


@pytest.mark.extras
@pytest.mark.forks(False)
def test_on_jax_a_stage_has_its_own_optimizer_and_a_callback_stops_the_run():
    first = "hparams.stages.first={epochs:1,optimizer:adam}"
    scaled = SCALED, "hparams.optimizer_options.scale=0.5", "hparams.epochs=5"
    callbacks = "trainer.callbacks=[{name:journal,file:j.txt,stop_after:3}]"
    ended = in_a_process("model=linear", first, *scaled, callbacks, "trainer=jax", "out=run")
    assert "Stopped early: the journal is full." in ended.succeeded().out
    assert [line[0] for line in journal_of("run", "j.txt")] == ["start", *["epoch"] * 3, "end"]


@pytest.mark.slow
def test_an_update_of_other_shapes_is_refused():
    broken = SCALED, "hparams.optimizer_options.is_broken=true"
    in_a_process(*QUICK, *broken).refused("update() of optimizer scaled_sgd")


@pytest.mark.slow
def test_a_learners_run_is_swept_evaluated_and_scores_as_its_own_arithmetic_does():
    from tpuexp.data.batches import EvaluationBatches

    in_a_process("model=least_squares", "model.alpha=1.0,3000.0", "-m", "out=sweep").succeeded()
    assert len({trial["value"] for trial in trials_of("sweep")}) == 2
    evaluated = json.loads(in_a_process("evaluate", "sweep", "--json").succeeded().out)
    assert Path("sweep/best/report.html").is_file()
    in_a_process("model=least_squares", "model.columns=1").refused("(None, 10)", "(None, 1)")

    shutil.rmtree("plugins")

    def arrays(split):
        (batch,) = EvaluationBatches(split, split.examples)
        images, labels = batch.tensors["inputs"]["image"], batch.tensors["targets"]["label"]
        return np.reshape(images, (split.examples, -1)) / 255, np.asarray(labels)

    (x, y), (held_out, labels) = map(arrays, map(prepared().splits.get, ("train", "validation")))
    scores = held_out @ np.linalg.solve(x.T @ x + np.eye(64), x.T @ y)
    accuracy = np.mean(scores.argmax(1) == labels.argmax(1))
    assert (
        result_of("sweep")["value"] == evaluated["metrics"]["accuracy"] == pytest.approx(accuracy)
    )
