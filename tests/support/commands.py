"""Runs tpuexp as a user does, and reads what it leaves."""

import contextlib
import csv
import io
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tpuexp.cli.main import main
from tpuexp.config.composition import compose
from tpuexp.config.hydra_app import create_hydra
from tpuexp.config.overrides import Overrides
from tpuexp.data.prepare import prepare
from tpuexp.data.sources import resolve_auto
from tpuexp.search.plan import plan_studies

import compositions

ROOT = Path(__file__).parents[2]
PLUGINS = Path(__file__).with_name("plugins")
COMMAND = [sys.executable, "-P", "-m", "tpuexp"]
QUICK = ("model=linear", "hparams.epochs=2")

compositions.remember()


@dataclass
class Ended:
    code: int
    out: str
    err: str

    def succeeded(self):
        assert self.code == 0, self.out + self.err
        return self

    def refused(self, *words):
        assert self.code == 2, self.out + self.err
        assert "Traceback" not in self.err
        assert 0 < len(self.err.splitlines()) <= 10
        for word in words:
            assert str(word) in self.err, self.err
        return self


def tpuexp(*arguments):
    """In this process, which has TensorFlow loaded after the first test that needs it."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([str(argument) for argument in arguments])
    return Ended(code, out.getvalue(), err.getvalue())


def start(*arguments, command=COMMAND, **options):
    return subprocess.Popen(
        [*command, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def finish(process, timeout=900):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return Ended(process.returncode, out, err)


def in_a_process(*arguments, **options):
    return finish(start(*arguments, **options))


def wait_until(condition, process=None, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.02)


def processes_of(process):
    """The living processes in the session that `start` opened."""
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,pgid=,stat="], text=True)
    rows = (line.split() for line in listing.splitlines())
    return [int(pid) for pid, group, state in rows if int(group) == process.pid and state[0] != "Z"]


def composed(*arguments):
    return resolve_auto(
        compose(create_hydra().config_loader, Overrides.parse([str(a) for a in arguments]))
    )


def planned(*arguments):
    return plan_studies(create_hydra().config_loader, Overrides.parse([str(a) for a in arguments]))


def prepared(*arguments):
    return prepare(composed(*arguments).experiment)


def result_of(folder):
    return json.loads(Path(folder, "result.json").read_text())


def history_of(folder):
    file = Path(folder, "metrics.jsonl")
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def losses_of(folder):
    return [(row["train"]["loss"], row["validation"]["loss"]) for row in history_of(folder)]


def rows_of(file):
    with Path(file).open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def trials_of(folder):
    file = Path(folder, "trials.csv")
    return rows_of(file) if file.exists() else []


def states_of(folder):
    return [trial["state"] for trial in trials_of(folder)]


def model_of(folder):
    import keras

    from tpuexp.registry.models import scaling  # noqa: F401 (these register layers with Keras)
    from tpuexp.registry.models.trees import layers  # noqa: F401

    return keras.saving.load_model(Path(folder, "model.keras"))


def have_same_weights(folder, other):
    pairs = zip(model_of(folder).get_weights(), model_of(other).get_weights(), strict=True)
    return all((first == second).all() for first, second in pairs)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return Path(path)
