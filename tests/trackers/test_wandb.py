"""A sweep with W&B offline, read back from the files that `wandb sync` would upload."""

import os
import signal
from pathlib import Path

import pytest

from commands import QUICK, history_of, result_of, tpuexp
from tracker_stores import offline_runs

pytestmark = pytest.mark.extras


@pytest.fixture(autouse=True)
def offline_wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))


def steps_of(run):
    return [(row["_step"], row["train/loss"]) for row in run.history]


def stored_steps(folder):
    return [(row["epoch"], row["train"]["loss"]) for row in history_of(folder)]


@pytest.mark.reports
def test_a_sweep_is_a_group_that_a_larger_budget_adds_to(worker_thread):
    command = *QUICK, "hparams.learning_rate=interval(0.01,0.1)", "tags=[first]", "out=sweep", "-m"
    tpuexp(*command, "search.trials=1", "trackers=[wandb]").succeeded()
    tpuexp(*command, "search.trials=2", "trackers=[wandb]").succeeded()
    runs = offline_runs()
    assert sorted(runs) == ["sweep", "trial 0", "trial 1"]
    assert {(run.group, *run.tags) for run in runs.values()} == {(runs["sweep"].group, "first")}
    for number in (0, 1):
        trial, folder = runs[f"trial {number}"], f"sweep/trials/{number}"
        assert steps_of(trial) == stored_steps(folder) and trial.exit_codes == [0]
        assert trial.summary["result/accuracy"] == result_of(folder)["value"]
        assert trial.config["hparams"]["epochs"] == 2
    sweep = runs["sweep"]
    assert (sweep.summary["state"], sweep.summary["result/trials/complete"]) == ("complete", 2)
    assert sweep.summary["report"]["_type"] == "html-file" and "model.keras" in sweep.models[-1]

    folders = sorted(Path("wandb").glob("offline-run-*"))
    assert "all 3 runs" in tpuexp("sync", "sweep").succeeded().out
    assert sorted(Path("wandb").glob("offline-run-*")) == folders


def test_an_interrupted_run_goes_on_with_no_epoch_twice(scratch_registry):
    from tpuexp import Callback, register

    @register("interrupting")
    class Interrupting(Callback):
        def on_epoch(self, run, metrics):
            if run.epoch == 2:
                os.kill(os.getpid(), signal.SIGINT)

    command = "model=linear", "hparams.epochs=4", "trackers=[wandb]", "out=run"
    assert tpuexp(*command, "trainer.callbacks=[interrupting]").code == 130
    assert offline_runs()["run"].summary["state"] == "interrupted"
    tpuexp(*command).succeeded()
    (run,) = offline_runs().values()
    assert steps_of(run) == stored_steps("run") and len(run.history) == 4
    assert run.exit_codes == [255, 0] and run.summary["reason"] == ""
