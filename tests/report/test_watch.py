import json
import os
import pty
import re
import select
import signal
import socket
import stat
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from tpuexp.core import events
from tpuexp.runs import channel

from commands import (
    COMMAND,
    finish,
    have_same_weights,
    history_of,
    model_of,
    start,
    tpuexp,
    wait_until,
    write,
)
from samples import images

pytestmark = pytest.mark.forks

PLUGIN = """
import tpuexp

@tpuexp.register("layers")
class Layers(tpuexp.Probe):
    def measure(self, snapshot):
        return [{"[bold]layer": f"[red]{layer.name}"} for layer in snapshot.weights()]

@tpuexp.register("broken")
class Broken(tpuexp.Probe):
    def measure(self, snapshot):
        raise KeyError("oops")
"""


def probed(name, *options):
    return json.loads(tpuexp("watch", "run", "--probe", name, "--json", *options).succeeded().out)


def ask_at_epoch(epoch, probes):
    """A listener that leaves its questions for the job's next step, and their list."""
    questions = []

    def ask(event):
        if isinstance(event, events.EpochEnded) and event.epoch == epoch:
            questions.extend(channel.Question(Path("run"), name) for name in probes)

    return events.listening(ask), questions


@pytest.mark.slow
def test_watch_attaches_to_a_live_run_and_gets_probes(photos):
    write("plugins/mine.py", PLUGIN)
    for colour in ("blue", "green", "red"):
        (photos / colour).rename(photos / f"[bold]{colour}")
    process = start(
        *images(photos), "model=cnn", "model.width=2", "hparams.epochs=1000000", "out=run"
    )
    try:
        wait_until(lambda: len(history_of("run")) > 10, process)
        before = {path for path in Path("run").rglob("*") if "checkpoints" not in path.parts}
        gradients = probed("gradients")
        assert gradients["step"] > 10 and gradients["rows"][-1]["layer"] == "dense"
        assert all(row["norm"] > 0 for row in gradients["rows"])
        assert [row["units"] for row in probed("dead")["rows"]] == [2, 4, 8]
        assert "\n[bold]" in tpuexp("watch", "run", "--probe", "worst").succeeded().out
        shown = tpuexp("watch", "run", "--probe", "layers").succeeded().out
        assert "[bold]layer" in shown and "[red]dense" in shown
        tpuexp("watch", "run", "--probe", "broken").refused("KeyError")
        tpuexp("watch", "run", "--probe", "wieghts").refused("Did you mean weights?")
        screen = tpuexp("watch", "run", "--once").succeeded().out
        assert "running" in screen and "examples/s" in screen and re.search("[⠁-⣿]", screen)
        assert {
            path for path in Path("run").rglob("*") if "checkpoints" not in path.parts
        } == before
        assert process.poll() is None
    finally:
        process.kill()
        process.communicate()
    tpuexp("watch", "run", "--probe", "weights").refused("No job of yours is training")
    assert "not running on this machine" in tpuexp("watch", "run", "--once").succeeded().out


@pytest.mark.slow
def test_probes_give_the_true_numbers_and_change_nothing():
    arguments = "model=mlp", "model.width=8", "model.depth=1", "hparams.epochs=3"
    arguments += ("hparams.batch_size=32", "hparams.learning_rate=1e-30", "hparams.dropout=0")
    listener, questions = ask_at_epoch(1, ["weights", "worst"])
    with listener:
        tpuexp(*arguments, "out=run").succeeded()
    weights, worst = (question.answer(1)["rows"] for question in questions)
    model = model_of("run")
    norms = [np.linalg.norm(np.append(*x.get_weights())) for x in model.layers if x.weights]
    assert [row["norm"] for row in weights] == pytest.approx(norms)

    from sklearn.datasets import load_digits

    digits, rows = load_digits(), [int(row["id"]) for row in worst]
    odds = model((digits.images[rows, ..., None] * 255 / 16).round()).numpy()
    losses = -np.log(odds[range(len(rows)), digits.target[rows]])
    assert [row["loss"] for row in worst] == pytest.approx(losses, rel=1e-4)

    Path("run").rename("still")
    lively = "hparams.epochs=2", "hparams.dropout=0.3", "hparams.augment.crop=0.2"
    listener, questions = ask_at_epoch(1, ["gradients", "dead", "worst"])
    with listener:
        tpuexp(*lively, "out=run").succeeded()
    assert all(question.answer(1)["rows"] for question in questions)
    tpuexp(*lively, "out=unwatched").succeeded()
    assert have_same_weights("run", "unwatched")


def test_the_channel_is_the_users_alone_and_takes_nothing_but_a_name(tmp_path):
    asked = []
    with channel.serving(tmp_path):
        address = channel._address(tmp_path)
        assert stat.S_IMODE(address.parent.stat().st_mode) == 0o700
        for junk in (b"\x80\x04K\x01.", b'{"probe": 1}\n', b"[" * 5000, b""):
            with socket.socket(socket.AF_UNIX) as client:
                client.connect(str(address))
                client.sendall(junk)
                channel.answer_questions(tmp_path, asked.append)
        channel.Question(tmp_path, "given up").close()
        question = channel.Question(tmp_path, "name")
        channel.answer_questions(tmp_path, lambda name: asked.append(name) or {"to": name})
        assert (asked, question.answer(1)) == (["name"], {"to": "name"})
    assert not address.exists() and not channel.is_running(tmp_path)


BREAKS = """
import tpuexp

@tpuexp.register("breaks")
class Breaks(tpuexp.Model):
    how: str = "output"

    def build(self, graph):
        from keras import layers, ops

        hidden = layers.Dense(8, "relu", name="before")(graph.encoded())
        broken = ops.log(hidden - 100) if self.how == "output" else ops.sqrt(hidden * 0)
        return layers.Dense(8, name="after")(broken)
"""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        pytest.param("model=breaks", r"at step 1, .* the output of log", marks=pytest.mark.slow),
        pytest.param(
            "model=breaks model.how=gradient", "the gradient of before", marks=pytest.mark.slow
        ),
        pytest.param(
            "model=breaks trainer=jax",
            "the output of log",
            marks=[pytest.mark.extras, pytest.mark.forks(False)],
        ),
    ],
)
def test_a_divergence_names_its_step_and_first_layer(arguments, words):
    write("plugins/breaks.py", BREAKS)
    ended = finish(start(*arguments.split(), "out=run"))
    assert ended.code == 1 and re.search(words, ended.err), ended.err


@pytest.mark.slow
def test_the_live_screen_follows_a_sweep_and_takes_keys():
    def read_until(pattern):
        text = ""
        while not re.search(pattern, re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", text)):
            assert select.select([ours], [], [], 240)[0] and sweep.poll() is None, text[-3000:]
            text += os.read(ours, 65536).decode(errors="replace")

    sweep = start("model=mlp", "hparams.epochs=10", "search.trials=1000", "-m", "out=sweep")
    ours, theirs = pty.openpty()
    try:
        wait_until(Path("sweep/manifest.json").exists, sweep)
        screen = {"TERM": "xterm", "COLUMNS": "80", "LINES": "30"}
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        watch = subprocess.Popen([*COMMAND, "watch", "sweep"], env=os.environ | screen, **ends)
        read_until(r"(?s)of 1000 trials.*examples/s.*best +0\.9.*2 weights")
        os.write(ours, b"2")
        read_until(r"(?s)weights, at step.*dense +16,640")
        os.write(ours, b"q")
        threading.Thread(target=lambda: os.read(ours, 1 << 20), daemon=True).start()
        assert watch.wait(60) == 0
        piped = start("watch", "sweep")
        assert "running" in piped.stdout.readline()
        sweep.send_signal(signal.SIGINT)
        assert "interrupted" in finish(piped, 120).succeeded().out
    finally:
        sweep.kill()
        sweep.communicate()
