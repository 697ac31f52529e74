"""A damaged file of a run is called damaged, and an intact one is never thrown away."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from commands import QUICK, result_of, tpuexp


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged") / "run"
    tpuexp(*QUICK, f"out={folder}").succeeded()
    return folder


@pytest.fixture
def run(shared):
    return shutil.copytree(shared, "run")


def cut_short(file):
    content = Path(file).read_bytes()
    Path(file).write_bytes(content[: len(content) // 2])


def flip_a_weight(file):
    content = bytearray(Path(file).read_bytes())
    content[-1000] ^= 0xFF
    Path(file).write_bytes(content)


@pytest.mark.parametrize("damage", [cut_short, flip_a_weight])
def test_a_damaged_model_is_called_damaged_with_what_to_do(run, damage):
    damage("run/model.keras")
    for command in (
        ("evaluate", "run"),
        ("predict", "run", "validation", "-o", "p.csv"),
        ("export", "run", "--format", "savedmodel", "-o", "model"),
        ("compress", "run", "--method", "prune", "-o", "small"),
        (*QUICK, "hparams.initial_weights=run/model.keras", "out=next"),
    ):
        tpuexp(*command).refused("model.keras", "damaged", "train it again")


@pytest.mark.parametrize("damage", [cut_short, pytest.param(Path.unlink, marks=pytest.mark.slow)])
def test_training_again_replaces_a_damaged_or_lost_model(run, damage):
    value = result_of("run")["value"]
    damage(Path("run/model.keras"))
    ended = tpuexp(*QUICK, "out=run").succeeded()
    evaluated = json.loads(tpuexp("evaluate", "run", "--json").succeeded().out)
    assert evaluated["metrics"]["accuracy"] == pytest.approx(value)
    assert "trained again" in ended.out


@pytest.mark.parametrize("name", ["config.yaml", "manifest.json", "result.json"])
def test_another_file_that_is_cut_short_is_called_damaged(run, name):
    cut_short(f"run/{name}")
    for command in (("evaluate", "run"), (*QUICK, "out=run")):
        tpuexp(*command).refused(name, "damaged", "Restore")


@pytest.mark.slow
def test_a_damaged_export_is_not_served(run):
    tpuexp("export", "run", "--format", "savedmodel", "-o", "model").succeeded()
    cut_short("model/saved_model.pb")
    tpuexp("serve", "model", "--port", "0").refused("damaged", "export the run again")


@pytest.mark.slow
def test_a_sweep_copies_its_damaged_best_model_again_or_says_that_it_cannot(worker_thread):
    sweep = *QUICK, "hparams.learning_rate=0.001,0.01", "-m", "out=sweep"
    tpuexp(*sweep).succeeded()
    whole = Path("sweep/best/model.keras").read_bytes()
    cut_short("sweep/best/model.keras")
    tpuexp(*sweep).succeeded()
    assert Path("sweep/best/model.keras").read_bytes() == whole
    for folder in ("best", f"trials/{result_of('sweep')['best_trial']}"):
        cut_short(f"sweep/{folder}/model.keras")
    tpuexp(*sweep).refused("damaged", "train it again")


@pytest.fixture
def checkpoint(run):
    """The path for a checkpoint of a run that has not ended."""
    result = result_of("run") | {"status": "interrupted"}
    Path("run/result.json").write_text(json.dumps(result))
    Path("run/checkpoints").mkdir()
    return Path("run/checkpoints/step-000000000010.npz")


def test_a_checkpoint_of_a_newer_format_is_refused_by_name_and_kept(checkpoint):
    np.savez(checkpoint, facts=np.frombuffer(b'{"format": 2}', np.uint8))
    content = checkpoint.read_bytes()
    tpuexp(*QUICK, "out=run").refused(checkpoint.name, "format 2", "newer")
    assert checkpoint.read_bytes() == content
