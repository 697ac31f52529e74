"""The commands of the tutorials, taken from their pages and run in an empty folder."""

import contextlib
import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
from sklearn.datasets import load_breast_cancer

from commands import finish, result_of, rows_of, start, states_of, tpuexp, write
from pages import code_blocks
from samples import TEST_IDS, free_port, petals

pytestmark = pytest.mark.slow

END_OF_BLOCK = "=== end of block ==="


def run_in_a_shell(blocks):
    """Runs the blocks in one bash, which stops at the first failure. Returns what each printed."""
    script = "".join(f"{block}\nprintf '\\n{END_OF_BLOCK}\\n'\n" for block in blocks)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = start("-c", script, command=["bash", "-e"], env=os.environ | {"PATH": path})
    try:
        return finish(shell).succeeded().out.split(f"\n{END_OF_BLOCK}\n")[:-1]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


def without_numbers(line):
    return " ".join(re.sub(r"\d[\d.]*(e-\d+|m\s?\d+)?", "#", line).split())


def test_the_tutorial_goes_from_a_csv_file_to_a_served_model():
    commands, shown = [], []
    for language, text in code_blocks("docs/tutorial.md"):
        if language == "bash":
            commands.append(text)
            shown.append([])
        else:
            shown[-1] = [line for line in text.splitlines() if line.strip() not in ("", "...")]

    # The page's own port may be in use on this machine. And the server must not outlive a failed
    # command, since it would hold the shell's output open.
    port = str(free_port())
    commands = [command.replace("8501", port) for command in commands]
    commands[0] = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n" + commands[0]
    printed = run_in_a_shell(commands)

    for lines, output in zip(shown, printed, strict=True):
        real = {without_numbers(line) for line in output.splitlines()}
        assert [line for line in lines if without_numbers(line) not in real] == [], output

    first, tuned = result_of("first"), result_of("tuned")
    assert first["examples"] == {"train": 337, "validation": 112, "test": 112}
    assert tuned["value"] >= first["value"] > 0.95 and tuned["metrics"]["test"]["auc"] > 0.95
    assert len(states_of("tuned")) == 6
    data = load_breast_cancer()
    predictions = {int(row["id"]): row["diagnosis"] for row in rows_of("predictions.csv")}
    assert list(predictions) == list(range(561, 569))
    assert sum(data.target_names[data.target[n]] == label for n, label in predictions.items()) >= 7
    [answer] = json.loads(printed[-2])["predictions"]
    assert answer["diagnosis"] == "malignant" and answer["probabilities"][1] > 0.9


@pytest.mark.forks
def test_the_flowers_guide_gives_a_submission(backbone):
    # Small files stand in for the competition's data and for the ImageNet weights.
    petals("tpu-getting-started")
    write("conf/config.yaml", f"model: {{weights: {backbone}}}\nsearch: {{trials: 1}}\n")
    blocks = [text for _, text in code_blocks("docs/flowers.md")][2:]  # those download photos
    for line in "".join(blocks).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "tpuexp"
        tpuexp(*arguments).succeeded()
    assert [row["id"] for row in rows_of("submission.csv")] == list(TEST_IDS)


@pytest.mark.forks
def test_the_python_examples_run(capsys):
    names = {}
    for _, code in code_blocks("docs/python.md"):
        exec(code, names)
    assert names["run"].value > 0.9
    assert states_of("tuned") == ["complete"] * 3
    assert "2 complete 0." in capsys.readouterr().out
