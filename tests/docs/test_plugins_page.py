"""The examples of docs/plugins.md, taken from the page and run with the page's own commands.

Plugins register themselves for good, so each command runs in a forked process.
"""

import json
import math
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from commands import (
    ROOT,
    history_of,
    in_a_process,
    result_of,
    rows_of,
    start,
    tpuexp,
    trials_of,
    wait_until,
    write,
)
from made_tables import save_table, table
from pages import code_blocks

pytestmark = [pytest.mark.slow, pytest.mark.forks]

BLOCKS = code_blocks("docs/plugins.md")
FILES = {
    text.partition("\n")[0].removeprefix("# "): position
    for position, (language, text) in enumerate(BLOCKS)
    if language == "python"
}
SHORT = "hparams.epochs=2"


def save(name):
    write(name, BLOCKS[FILES[name]][1])


def run_example(name, *overrides):
    """Saves a plugin and runs the commands below it. Those that train also get `overrides`."""
    file = f"plugins/{name}.py"
    save(file)
    language, text = BLOCKS[FILES[file] + 1]
    assert language == "bash"
    printed = []
    for line in text.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        assert program == "tpuexp"
        if "=" in arguments[0]:
            arguments += overrides
        printed.append(in_a_process(*arguments).succeeded().out)
    return printed


def test_every_example_has_a_test():
    names = {Path(file).stem.removeprefix("test_") for file in FILES}
    assert {name for name in names if f"test_{name}" not in globals()} == set()
    assert sum(language == "bash" for language, _ in BLOCKS) == len(FILES) - 1
    (entry_point,) = (tomllib.loads(text) for language, text in BLOCKS if language == "toml")
    package = tomllib.loads((ROOT / "examples/plugin/pyproject.toml").read_text())
    assert entry_point["project"]["entry-points"] == package["project"]["entry-points"]


def test_one_layer():
    listed, _ = run_example("one_layer", SHORT)
    assert "from plugins/one_layer.py" in listed and "One hidden layer." in listed
    sizes = {result_of(trial)["parameters"] for trial in Path("widths/trials").iterdir()}
    assert sizes == {65 * units + 10 * (units + 1) for units in (32, 128)}
    save("test_one_layer.py")
    in_a_process("-q", command=[sys.executable, "-m", "pytest"]).succeeded()


def test_focal(quick_run):
    run_example("focal", "model=linear", SHORT)
    focal, plain = (result_of(run)["metrics"]["validation"] for run in ("focal", quick_run))
    assert focal["loss"] < 0.8 * plain["loss"] and focal["accuracy"] > 0.5
    features = json.loads(Path("focal/manifest.json").read_text())["data"]["features"]
    assert features["outputs"]["label"]["loss_config"] == {"name": "focal", "gamma": 3}


def test_kappa():
    _, evaluated = run_example("kappa", "model=linear", SHORT)
    result = result_of("kappa")
    accuracy = result["metrics"]["validation"]["accuracy"]
    # Among ten classes of one size, chance agrees one time in ten.
    assert result["value"] == pytest.approx((accuracy - 0.1) / 0.9, abs=0.003)
    assert result["metric"] == "kappa" and "kappa" in evaluated


def test_lion():
    run_example("lion", "model=mlp", SHORT)
    assert result_of("lion")["value"] > 0.8


def test_csv_logger():
    run_example("csv_logger", "model=linear", SHORT)
    logged = [(int(row["epoch"]), float(row["train/loss"])) for row in rows_of("logged/log.csv")]
    assert logged == [(row["epoch"], row["train"]["loss"]) for row in history_of("logged")]
    assert len(logged) == 2


def test_ridge():
    run_example("ridge")
    assert [trial["state"] for trial in trials_of("ridge")] == ["complete"] * 2
    assert result_of("ridge")["value"] > 0.9 and Path("ridge/report.html").is_file()


def test_log_number():
    _, make_tables = code_blocks("docs/tutorial.md")[0]
    script = make_tables.partition("\n")[2].partition("EOF")[0]
    subprocess.run([sys.executable, "-c", script], check=True)
    settings = "model=linear", "problem.inputs=[concavity]", SHORT
    run_example("log_number", *settings)

    # The built-in type must give the same predictions on files that hold the logarithms.
    for name in ("tumors", "new"):
        rows = rows_of(f"{name}.csv")
        for row in rows:
            row["concavity"] = math.log(float(row["concavity"]) + 0.01)
        save_table(f"log_{name}.csv", rows)
    tpuexp(*table("log_tumors.csv", "diagnosis"), *settings, "out=plain").succeeded()
    tpuexp("predict", "plain", "log_new.csv", "--probabilities", "-o", "plain.csv").succeeded()
    found, expected = (
        [float(row["probability_malignant"]) for row in rows_of(file)]
        for file in ("predictions.csv", "plain.csv")
    )
    assert found == pytest.approx(expected, abs=1e-4) and len(set(found)) > 4
    tpuexp("predict", "tumors", "new.csv", "-o", "p.csv").refused("from plugins/log_number.py")


def test_saturated():
    save("plugins/saturated.py")
    job = start("model=linear", "hparams.epochs=1000000", "out=running")
    try:
        wait_until(lambda: history_of("running"), job)
        (printed,) = run_example("saturated")
    finally:
        job.kill()
        job.communicate()
    assert "share" in printed and "dense" in printed
