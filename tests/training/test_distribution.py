"""Several replicas, in real processes, against one device."""

import json
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from commands import finish, history_of, in_a_process, result_of, start, tpuexp, wait_until
from samples import free_port

pytestmark = pytest.mark.forks

# BatchNorm and clipping on, and a batch that divides neither the 1,760 nor the 37 examples.
# The first stage, on flipped views, hands its averaged weights on, and the last prunes them.
CNN = (
    *("model=cnn", "model.width=4", "problem.validation_fraction=0.0206"),
    *("hparams.epochs=2", "hparams.batch_size=48", "hparams.dropout=0", "hparams.clip_norm=0.5"),
    *("hparams.optimizer=sgd", "hparams.learning_rate=0.02", "hparams.weight_decay=0"),
    *("hparams.stages.first={epochs:1,augment:{flip:vertical,views:2}}", "hparams.test_flips=both"),
    *("hparams.prune.sparsity=0.3", "hparams.prune.end=0.7", "hparams.weight_averaging=0.3"),
)
MLP = ("model=mlp", "model.width=32", "hparams.dropout=0", "hparams.optimizer=sgd")

MASKS = """
import sys, numpy as np
from commands import composed, prepared
from tpuexp.training import runtime
arguments = ["model=linear", "hparams.dropout=0.5", "hparams.batch_size=2", "trainer.devices=2"]
arguments += sys.argv[1:]
experiment = composed(*arguments).experiment
hardware = runtime.connect(experiment.trainer)
import tensorflow as tf
from tpuexp.training.schedules import step_hparams
from tpuexp.training.session import Session
engine = Session(hardware).start_stage(experiment, prepared(*arguments)).engine
# Each replica gets the same image with another label. A dropped pixel moves no weight.
batch = {
    "inputs": {"image": tf.fill([2, 8, 8, 1], 255.0)},
    "targets": {"label": tf.one_hot([0, 1], 10)},
    "weights": {"label": tf.ones(2)},
}
class Batches:
    batch_size = 2
    dataset = staticmethod(lambda *_: tf.data.Dataset.from_tensors(batch).repeat())
weights = engine.get_weights()
kernel = next(n for n, w in enumerate(weights) if w.shape == (64, 10))
weights[kernel] *= 0
engine.set_weights(weights)
engine.train(engine.stream(Batches, 0, 0), step_hparams(experiment.hparams, 1, 0, 1))
kept = engine.get_weights()[kernel][:, :2] > 0
print(*kept.sum(axis=0), (kept[:, 0] != kept[:, 1]).sum())
"""


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference") / "run"
    tpuexp(*CNN, f"out={folder}").succeeded()
    assert result_of(folder)["examples"]["validation"] == 37
    return folder


def assert_same_curves(folder, reference, rel=2e-3):
    for ours, theirs in zip(history_of(folder), history_of(reference), strict=True):
        assert ours["step"] == theirs["step"]
        assert ours["train"] == pytest.approx(theirs["train"], rel=rel)
        assert ours["validation"]["loss"] == pytest.approx(
            theirs["validation"]["loss"], rel=5 * rel
        )


def assert_scores_here_as_reported(folder):
    """On one device under TensorFlow, and at another batch size."""
    evaluated = json.loads(tpuexp("evaluate", folder, "--json").succeeded().out)
    assert evaluated["examples"] == 37
    assert evaluated["metrics"] == pytest.approx(
        result_of(folder)["metrics"]["validation"], rel=1e-4
    )


@contextmanager
def job(counts, *arguments):
    """Each task in a folder of its own, as on a machine of its own."""
    cluster = {name: [f"127.0.0.1:{free_port()}" for _ in range(n)] for name, n in counts.items()}
    tasks = []
    try:
        for name, count in counts.items():
            for index in range(count):
                config = json.dumps({"cluster": cluster, "task": {"type": name, "index": index}})
                Path(f"{name}{index}").mkdir(exist_ok=True)
                environment = os.environ | {"TF_CONFIG": config}
                tasks.append(start(*arguments, "out=run", cwd=f"{name}{index}", env=environment))
        yield tasks
    finally:
        for task in tasks:
            task.kill()
            task.wait()


@pytest.mark.slow
def test_two_mirrored_devices_train_and_score_as_one_does(one_device):
    in_a_process(*CNN, "trainer=mirrored", "trainer.devices=2", "out=run").succeeded()
    assert result_of("run")["device"] == "2 logical CPUs"
    assert_same_curves("run", one_device)
    assert_scores_here_as_reported("run")


@pytest.mark.extras
@pytest.mark.forks(False)
def test_four_jax_devices_train_as_one_does_and_tensorflow_takes_the_run(one_device):
    in_a_process(*CNN, "trainer=jax", "trainer.devices=4", "out=run").succeeded()
    assert result_of("run")["device"] == "JAX on 4 × cpu"
    assert_same_curves("run", one_device)
    assert_scores_here_as_reported("run")


@pytest.mark.slow
def test_two_workers_train_as_one_does_though_one_is_killed_and_only_the_chief_writes(one_device):
    arguments = (*CNN, "trainer=multi_worker", "trainer.checkpoint_seconds=0.3")
    with job({"worker": 2}, *arguments) as (chief, worker):
        wait_until(lambda: any(Path("worker0/run/checkpoints").glob("step*")), chief)
        worker.send_signal(signal.SIGKILL)
        assert finish(chief, timeout=200).code == 1
    with job({"worker": 2}, *arguments) as tasks:
        chief, _ = (finish(task).succeeded() for task in tasks)
    assert "Resuming from step" in chief.out
    assert_same_curves("worker0/run", one_device)
    assert not list(Path("worker1").iterdir())


@pytest.mark.slow
def test_parameter_servers_reach_the_accuracy_of_one_device_and_count_every_step():
    arguments = (*MLP, "hparams.learning_rate=0.05", "hparams.momentum=0.5", "hparams.epochs=15")
    with job({"chief": 1, "worker": 2, "ps": 1}, *arguments, "trainer=parameter_server") as tasks:
        tpuexp(*arguments, "out=one").succeeded()
        for task in tasks:
            finish(task).succeeded()
    ours, theirs = result_of("chief0/run"), result_of("one")
    assert ours["value"] == pytest.approx(theirs["value"], abs=0.02) and ours["value"] > 0.9
    assert [row["step"] for row in history_of("chief0/run")] == list(range(23, 346, 23))
    # The loss of an epoch sums over its examples, so one left out or repeated would show.
    assert history_of("chief0/run")[-1]["train"] == pytest.approx(
        history_of("one")[-1]["train"], rel=0.03
    )


@pytest.mark.parametrize(
    "trainer",
    [
        pytest.param("mirrored", marks=pytest.mark.slow),
        pytest.param("jax", marks=pytest.mark.extras),
    ],
)
def test_replicas_draw_different_dropout_masks(trainer):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "support")}
    ended = in_a_process(
        f"trainer={trainer}", command=[sys.executable, "-c", MASKS], env=environment
    )
    assert all(16 < int(count) < 48 for count in ended.succeeded().out.split())


@pytest.mark.slow
def test_accumulation_and_a_scaled_rate_give_the_same_training_and_half_precision_nearly():
    arguments = (*MLP, "hparams.epochs=1", "hparams.clip_norm=1")
    tpuexp(*arguments, "hparams.learning_rate=0.1", "out=plain").succeeded()
    scaled = ("hparams.learning_rate=0.025", "hparams.reference_batch_size=16")
    tpuexp(*arguments, *scaled, "trainer.accumulate=4", "out=pieces").succeeded()
    assert_same_curves("pieces", "plain", rel=1e-5)
    for precision in ("bfloat16", "float16"):
        tpuexp(
            *arguments, *scaled, f"trainer.precision={precision}", f"out={precision}"
        ).succeeded()
        assert_same_curves(precision, "plain", rel=0.02)
        assert history_of(precision)[0]["train"] != history_of("plain")[0]["train"]
    tpuexp(*arguments, "trainer.accumulate=3").refused("does not divide", "Try 63")


@pytest.mark.parametrize(
    ("trainer", "config", "words"),
    [
        ("multi_worker", None, "needs TF_CONFIG"),
        ("multi_worker", "{", "Cannot read TF_CONFIG"),
        ("multi_worker", {"worker": ["a"]}, "HOST:PORT"),
        ("multi_worker", {"chief": ["127.0.0.1:1"]}, "no worker 0"),
        (
            "multi_worker",
            {"worker": ["127.0.0.1:1"], "ps": ["127.0.0.1:2"]},
            "trainer=parameter_server",
        ),
        ("parameter_server", {"worker": ["127.0.0.1:1"], "ps": ["127.0.0.1:2"]}, "takes no steps"),
        ("multi_worker -m", {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}, "cannot sweep"),
    ],
)
def test_a_job_that_cannot_work_is_refused_at_once(trainer, config, words, monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    if isinstance(config, dict):
        config = json.dumps({"cluster": config, "task": {"type": "worker", "index": 0}})
    if config:
        monkeypatch.setenv("TF_CONFIG", config)
    tpuexp(*f"trainer={trainer}".split()).refused(words)
