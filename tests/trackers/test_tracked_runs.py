"""What a tracker is told of a folder, and the mistakes that come before any tracker is loaded."""

import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markupsafe import escape

from tpuexp import ConfigError
from tpuexp.core.redaction import argument_without_secrets
from tpuexp.runs.result import RunResult
from tpuexp.runs.run_folder import RunFolder
from tpuexp.search.workers.jobs import Outcome
from tpuexp.trackers.redaction import public_config, public_text
from tpuexp.trackers.tracked_runs import read_runs

from commands import QUICK, composed, tpuexp, write

STATES = {1: "complete", 2: "pruned", 3: "diverged", 4: "failed"}


@pytest.fixture
def scripted_trials(worker_thread):
    """`model.width` says how a trial ends. It leaves only a config, a result and a curve."""

    def script(job):
        width = job.config["model"].get("width", 1)
        if width not in STATES:
            return [ConfigError("Too wide.", key="model.width")]
        value, state = 0.5 + job.seed / 10, STATES[width]
        scores = {"validation": {"accuracy": value, "loss": 0.1}}
        row = {"epoch": 1, "time": 9.0, "seconds": 1.0, "learning_rate": 0.1, "train": {}}
        write(job.folder / "config.yaml", json.dumps(job.config))
        write(job.folder / "metrics.jsonl", json.dumps(row | scores) + "\n")
        status = "interrupted" if state == "pruned" else state
        reason = "" if state == "complete" else f"it {state}"
        result = RunResult(status, "accuracy", value, scores, reason=reason)
        RunFolder(job.folder).write_result(result)
        return [Outcome(state, result)]

    worker_thread(script)


def runs_of(folder, is_live=False):
    return {run.name: run for run in read_runs(Path(folder).absolute(), folder, is_live=is_live)}


def test_each_trial_is_a_child_with_its_own_state_and_settings(scripted_trials):
    tpuexp("model=mlp", "model.width=1,2,3,4,5", "tags=[first]", "out=sweep", "-m").succeeded()
    sweep, *trials = runs_of("sweep").values()
    assert [trial.state for trial in trials] == [*STATES.values(), "infeasible"]
    assert [trial.config["model"]["width"] for trial in trials] == [1, 2, 3, 4, 5]
    assert all(trial.parent is sweep and trial.tags == ["first"] for trial in trials)
    assert trials[4].facts["reason"] == "Too wide."
    assert "result/accuracy" in trials[1].scores and not trials[0].file_digests
    assert "width" not in sweep.config["model"] and sweep.facts["best.model.width"] == "1"
    assert sweep.scores["result/trials/pruned"] == 1 and "model.width=1,2" in sweep.facts["command"]
    live = runs_of("sweep", is_live=True)
    assert (live["sweep"].state, live["trial 0"].state) == ("running", "complete")


def test_studies_and_further_seeds_are_nested(scripted_trials):
    arguments = "hparams=default,tabular", "model=mlp", "model.width=1", "seed=1,2"
    tpuexp(*arguments, "hparams.learning_rate=choice(0.1)", "out=sweep", "-m").succeeded()
    runs = runs_of("sweep")
    assert {run.key: run.parent.key for run in runs.values() if "tabular" in run.key} == {
        "studies/tabular": ".",
        "studies/tabular/trials/0": "studies/tabular",
        "studies/tabular/trials/0/seeds/2": "studies/tabular/trials/0",
    }
    assert runs["tabular trial 0"].scores["result/accuracy"] == pytest.approx(0.65)
    assert runs["tabular trial 0 seed 2"].scores["result/accuracy"] == pytest.approx(0.7)
    assert runs["sweep"].config["model"]["name"] == "mlp"
    assert "learning_rate" not in runs["sweep"].config["hparams"]


@given(st.text("abXY019&<>%+=-_", min_size=4, max_size=12).map("Zq{}".format))
def test_no_secret_is_left_in_a_config_or_a_page(secret):
    settings = {
        "path": f"https://ann:{secret}@data.example/a.csv",
        "test_path": f"https://data.example/b.csv?X-Amz-Signature={secret}&part=1",
        "storage": f"postgresql://ann:{secret}@db.example/studies",
        "api_key": secret,
        "credentials": {"key": secret},
        "webhook": f"https://chat.example/hooks/{secret}",
    }
    kept = {"tokens": "subwords", "features": {"password": "text"}}
    config = {"problem": kept, "trainer": {"callbacks": [settings]}}
    public = public_config(config)
    assert "Zq" not in json.dumps(public) and public["problem"] == kept
    assert public["trainer"]["callbacks"][0]["path"] == "https://data.example/a.csv"
    page = "".join(f"<td>{escape(value)}</td>" for value in settings.values())
    assert "Zq" not in public_text(page, config) and public_text(page, config).count("<td>") == 6


def test_a_command_is_sent_without_any_part_of_its_credentials():
    argument = "trainer.callbacks=[{name:chat,credentials:{user:ann,key:hunter22},room:a}]"
    assert argument_without_secrets(argument).endswith("{name:chat,credentials:***,room:a}]")


def test_the_model_is_sent_without_secrets_or_examples(quick_run):
    config = quick_run / "config.yaml"
    callbacks = "callbacks: [{name: chat, token: hunter22}]"
    config.write_text(config.read_text().replace("callbacks: []", callbacks))
    write(quick_run / "report.html", "<td>hunter22</td>")
    write(quick_run / "frames" / "train.parquet", "rows")
    run = runs_of("run")["run"]
    assert run.report() == "<td>***</td>" and "hunter22" not in str(run.config)
    with run.model_folder() as copy:
        files = {file.name: file.read_bytes() for file in copy.iterdir()}
    assert sorted(files) == ["config.yaml", "manifest.json", "model.keras", "result.json"]
    assert b"hunter22" not in files["config.yaml"] and b"command" not in files["manifest.json"]


def test_a_tracker_may_be_added_to_a_run(quick_run):
    folder = RunFolder(quick_run)
    tracked = composed(*QUICK, "trackers=[wandb,mlflow,wandb]").experiment
    assert tracked.trackers == ["wandb", "mlflow"]
    folder.check_same(tracked, folder.manifest["data"]["digest"])


def test_mistakes_are_refused_before_anything_is_trained_or_sent(quick_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    tpuexp(*QUICK, "trackers=[wandb]", "out=new").refused("needs the wandb extra", "[wandb]")
    assert not Path("new").exists()
    tpuexp("sync", "run", "trackers=[wandb]").refused("needs the wandb extra")
    tpuexp("sync", "run", "trackers=[mlfow]").refused("mlflow")
    tpuexp("sync", "run", "mlflow").refused("trackers=[mlflow,wandb]")
    tpuexp("sync", "run").refused("without trackers", "trackers=[mlflow]")
    tpuexp("sync", "absent").refused("does not exist")


def test_a_library_gets_its_telemetry_turned_off_and_may_crash(
    scripted_trials, monkeypatch, tmp_path
):
    names = "MLFLOW_DISABLE_TELEMETRY", "WANDB_ERROR_REPORTING"
    write("site/wandb.py", f"import os, sys; sys.exit(str([os.getenv(name) for name in {names}]))")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    for name in names:
        monkeypatch.delenv(name, raising=False)
    ended = tpuexp("model=mlp", "model.width=1,2", "trackers=[wandb]", "out=sweep", "-m")
    printed = ended.succeeded().out + ended.err
    assert "died. ['true', 'false']" in printed and "To send the rest: tpuexp sync" in printed
