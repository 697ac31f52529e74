import json
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from commands import (
    QUICK,
    finish,
    have_same_weights,
    history_of,
    in_a_process,
    result_of,
    start,
    tpuexp,
    wait_until,
    write,
)
from samples import class_folders, images, photo, save, snapshot

pytestmark = pytest.mark.forks


@pytest.mark.forks(False)
def test_a_run_leaves_its_folder_and_prints_plain_lines_with_no_noise():
    ended = in_a_process("hparams.epochs=3").succeeded()
    assert ended.err == "" and "\x1b" not in ended.out and "model=cnn" in ended.out
    (run,) = Path("outputs").iterdir()
    result, history = result_of(run), history_of(run)
    assert (result["format"], result["status"], result["metric"]) == (1, "complete", "accuracy")
    assert result["examples"] == {"train": 1438, "validation": 359, "test": 0}
    assert result["value"] == max(epoch["validation"]["accuracy"] for epoch in history) > 0.9
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["name"] == "cnn"
    assert "handwritten digits" in (run / "train.log").read_text()
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    losses = [event.value for event in board.Scalars("validation/loss")]
    assert losses == pytest.approx([epoch["validation"]["loss"] for epoch in history])


@pytest.fixture
def overfitting():
    """Validation's labels are partly wrong, so its loss falls and then rises."""
    class_folders("photos/train")
    class_folders("photos/val", 4, seed=50)
    for number in range(2):
        save(f"photos/val/red/wrong{number}.jpg", photo("blue", number))
    steady = ("hparams.schedule=constant", "hparams.warmup=0", "hparams.learning_rate=0.002")
    return (*images("photos"), "model=linear", "problem.metric=loss", *steady)


def test_the_best_epoch_is_what_is_saved_and_reported(overfitting):
    tpuexp(*overfitting, "hparams.epochs=12", "out=run").succeeded()
    losses, result = [e["validation"]["loss"] for e in history_of("run")], result_of("run")
    assert 1 < result["best_epoch"] == np.argmin(losses) + 1 < 12
    assert result["value"] == min(losses) < losses[-1] - 0.05
    evaluated = json.loads(tpuexp("evaluate", "run", "--json").succeeded().out)
    assert evaluated == {"examples": 14, "metrics": pytest.approx(result["metrics"]["validation"])}


@pytest.mark.slow
def test_patience_stops_early(overfitting):
    ended = tpuexp(*overfitting, "hparams.epochs=50", "hparams.patience=3", "out=run").succeeded()
    assert len(history_of("run")) == result_of("run")["best_epoch"] + 3
    assert "Stopped early" in ended.out


@pytest.mark.slow
def test_every_validation_row_is_scored_once_whatever_the_batch_size():
    class_folders("photos/train", 2)
    class_folders("photos/val", 12, seed=50)
    save("photos/val/red/odd.jpg", photo("blue"))
    untrained = (*images("photos"), "model=mlp", "hparams.learning_rate=1e-30", "hparams.epochs=1")
    scores = []
    for size in (1, 16, 37, 64):
        tpuexp(*untrained, f"hparams.batch_size={size}", f"out={size}").succeeded()
        assert result_of(str(size))["examples"]["validation"] == 37
        scores.append(result_of(str(size))["metrics"]["validation"])
    assert scores[1:] == [pytest.approx(scores[0])] * 3


@pytest.mark.slow
def test_xla_gives_the_same_training():
    arguments = ("model=mlp", "hparams.epochs=1", "hparams.dropout=0")
    tpuexp(*arguments, "out=plain").succeeded()
    assert "with XLA" in tpuexp(*arguments, "trainer.xla=true", "out=xla").succeeded().out
    assert history_of("xla")[0]["train"] == pytest.approx(history_of("plain")[0]["train"], rel=1e-3)


def test_a_run_that_diverges_stops_within_its_epoch_and_exits_1():
    ended = tpuexp("model=mlp", "hparams.learning_rate=1e30", "out=run")
    assert ended.code == 1 and "in epoch 1" in ended.err and "hparams.learning_rate" in ended.err
    assert "the first that was not finite: the output of dense" in ended.err
    assert (result_of("run")["status"], result_of("run")["value"]) == ("diverged", None)
    tpuexp("evaluate", "run").refused("diverged")


@pytest.mark.slow
def test_a_last_fit_trains_on_validation_and_says_so():
    ended = tpuexp(*QUICK, "problem.train_on_validation=true", "out=run").succeeded()
    result = result_of("run")
    assert result["trained_on_validation"] and "validation split was trained on" in ended.out
    assert (result["examples"]["train"], history_of("run")[0]["step"]) == (1797, 29)


@pytest.mark.slow
def test_a_labelled_test_split_is_scored_at_the_end():
    tpuexp(*QUICK, "problem.test_fraction=0.1", "out=run").succeeded()
    evaluated = json.loads(tpuexp("evaluate", "run", "--split", "test", "--json").out)
    assert evaluated["metrics"] == pytest.approx(result_of("run")["metrics"]["test"])


def test_check_builds_the_model_and_writes_no_run():
    assert "10,074 parameters" in tpuexp("check").succeeded().out
    assert "a grid of 2 points" in tpuexp("check", "model.width=4,8").succeeded().out
    assert not list(Path().iterdir())


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_an_out_that_cannot_be_written_is_refused_at_once(sweep):
    Path("file").touch()
    assert "Data" not in tpuexp("out=file/run", *sweep).refused("Cannot write", "file/run").out


def test_a_finished_run_is_never_overwritten(photos):
    arguments = (*images(photos), *QUICK, "out=run")
    tpuexp(*arguments).succeeded()
    before = snapshot("run/tensorboard"), Path("run/model.keras").stat().st_mtime_ns
    assert "nothing is trained" in tpuexp(*arguments, "trainer=cpu").succeeded().out
    tpuexp(*arguments, "hparams.epochs=3").refused("hparams.epochs: 2 there, 3 now")
    tpuexp(*arguments, "-m").refused("holds a run")
    save(photos / "red/0.jpg", photo("red", seed=77))
    tpuexp(*arguments).refused("the data")
    assert (snapshot("run/tensorboard"), Path("run/model.keras").stat().st_mtime_ns) == before


def test_someone_elses_files_are_never_overwritten():
    write("project/config.yaml", "mine: true\n")
    tpuexp(*QUICK, "out=project").refused("config.yaml would be overwritten")
    assert [path.name for path in Path("project").iterdir()] == ["config.yaml"]


LONG = (
    "model.width=4",
    "hparams.epochs=16",
    "hparams.dropout=0.3",
    "hparams.weight_averaging=0.2",
    "hparams.augment.crop=0.3",
    "hparams.augment.mixup=1",
)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "run"
    tpuexp(*LONG, f"out={folder}").succeeded()
    return folder


def stopped_run(number, *arguments):
    process = start(*LONG, *arguments, "out=run")
    wait_until(lambda: len(history_of("run")) >= 3, process)
    os.kill(process.pid, number)
    return finish(process)


@pytest.mark.parametrize(
    ("number", "code"),
    [
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.forks(False)),
        pytest.param(signal.SIGTERM, 143, marks=pytest.mark.slow),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_weights(number, code, whole):
    ended = stopped_run(number)
    assert (ended.code, ended.err, result_of("run")["status"]) == (code, "", "interrupted")
    assert "Best so far" in ended.out
    command = ended.out.splitlines()[-1].split()
    assert "Resuming from step" in tpuexp(*command[1:]).succeeded().out
    assert have_same_weights("run", whole)
    assert [e["train"] for e in history_of("run")] == [e["train"] for e in history_of(whole)]
    assert not Path("run/checkpoints").exists()


@pytest.mark.slow
def test_a_killed_run_with_a_damaged_checkpoint_resumes_from_the_one_before(whole):
    stopped_run(signal.SIGKILL, "trainer.checkpoint_seconds=0")
    newest = max(Path("run/checkpoints").glob("step-*"))
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 0xFF
    newest.write_bytes(content)
    resumed = tpuexp(*LONG, "out=run").succeeded().out
    assert "is damaged" in resumed and "Resuming from step" in resumed
    assert have_same_weights("run", whole)


@pytest.mark.slow
def test_with_no_room_for_the_model_it_says_so_and_can_go_on():
    """A limit on file size stands in for a full disk: both make a write fail halfway."""
    arguments = ("model=mlp", "hparams.epochs=1", "out=run")
    tpuexp("check", *arguments).succeeded()
    limit = (100_000, 100_000)
    ended = in_a_process(
        *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    ended.refused("disk is full", "model.keras")
    assert not [path for path in Path("run").iterdir() if path.suffix == ".keras"]
    tpuexp(*arguments).succeeded()
