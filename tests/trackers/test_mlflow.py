"""Runs and sweeps against a real MLflow server on loopback, which is also stopped and stalled."""

import os
import shlex
import signal
import time
from pathlib import Path

import pytest

from tpuexp.trackers.tracked_runs import read_runs

from commands import (
    QUICK,
    finish,
    history_of,
    result_of,
    rows_of,
    start,
    states_of,
    tpuexp,
    wait_until,
    write,
)
from made_tables import save_table, shop_rows, table
from tracker_stores import MlflowServer

pytestmark = pytest.mark.extras

HALTING = '''
import pathlib, time, tpuexp

@tpuexp.register("halting")
class Halting(tpuexp.Callback):
    """Stays in the third epoch for as long as ./halt exists."""

    api_key: str = ""

    def on_epoch(self, run, metrics):
        while run.epoch == 3 and pathlib.Path("halt").exists():
            time.sleep(0.1)
'''


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    if not (program := os.environ.get("TPUEXP_TEST_MLFLOW")):
        pytest.skip("TPUEXP_TEST_MLFLOW does not name an `mlflow` program that has the server")
    server = MlflowServer(program, tmp_path_factory.mktemp("mlflow"))
    yield server
    server.kill()


@pytest.fixture
def server(shared_server, monkeypatch, request):
    shared_server.start()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_server.url.replace("//", "//ann:hunter22@"))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    return shared_server


@pytest.fixture
def client(server):
    import mlflow

    return mlflow.MlflowClient()


def runs_in(client):
    experiment = client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
    runs = client.search_runs([experiment.experiment_id]) if experiment else []
    by_name = {run.info.run_name: run for run in runs}
    assert len(by_name) == len(runs)
    return by_name


def wait_for(client, name, metric, value, process=None):
    def has_arrived():
        time.sleep(0.3)
        run = runs_in(client).get(name)
        return run and run.data.metrics.get(metric) == value

    wait_until(has_arrived, process)


def curve(client, run, name):
    points = client.get_metric_history(run.info.run_id, name)
    return sorted((point.step, point.value) for point in points)


def stored_curve(folder):
    return [(row["epoch"], row["train"]["loss"]) for row in history_of(folder)]


def files_with(secret, *folders):
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return [file for file in files if secret.encode() in file.read_bytes()]


@pytest.mark.reports
def test_a_sweep_outlives_its_server_and_sync_sends_the_rest(
    server, client, worker_thread, notices
):
    import mlflow
    import pandas as pd

    def stop_the_server(job):
        if job.trial == 1:
            wait_for(client, "trial 0", "epoch", 2)
            assert runs_in(client)["sweep"].info.status == "RUNNING"
            server.kill()
        elif job.trial == 2:
            wait_until(lambda: any("Cannot send to MLflow" in text for text in notices))

    worker_thread(stop_the_server)
    save_table("shop.csv", shop_rows(120, seed=0))
    save_table("new.csv", shop_rows(30, seed=1))
    data = *table("shop.csv", "bought"), "problem.inputs=[x,z,city]"
    rates = "hparams.learning_rate=0.001,0.1,1e30"
    ended = tpuexp(*data, *QUICK, rates, "trackers=[mlflow]", "tags=[a b]", "out=sweep", "-m")
    printed = ended.succeeded().out + ended.err
    assert states_of("sweep") == ["complete", "complete", "diverged"]
    assert f"{server.url} does not answer" in printed and "hunter22" not in printed

    server.start()
    tpuexp(
        *shlex.split(printed.partition("To send the rest: tpuexp")[2].splitlines()[0])
    ).succeeded()
    runs, result = runs_in(client), result_of("sweep")
    sweep, trials = runs["sweep"], [runs[f"trial {number}"] for number in range(3)]
    assert len(runs) == 4 and all(run.data.tags["a b"] == "true" for run in runs.values())
    assert [run.info.status for run in (sweep, *trials)] == [*["FINISHED"] * 3, "FAILED"]
    assert sweep.data.metrics[f"result/{result['metric']}"] == result["value"]
    assert trials[1].data.params["hparams.learning_rate"] == "0.1"
    assert trials[2].data.tags["tpuexp.state"] == "diverged"
    for number, trial in enumerate(trials):
        assert trial.data.tags["mlflow.parentRunId"] == sweep.info.run_id
        assert curve(client, trial, "train/loss") == stored_curve(f"sweep/trials/{number}")
    report = mlflow.artifacts.load_text(f"{sweep.info.artifact_uri}/report.html")
    assert report == Path("sweep/report.html").read_text()

    assert "all 4 runs" in tpuexp("sync", Path("sweep").rename("moved")).succeeded().out
    again = runs_in(client)
    assert [run.to_dictionary() for run in again.values()] == [
        run.to_dictionary() for run in runs.values()
    ]
    assert len(client.search_logged_models([sweep.info.experiment_id])) == 1
    assert not files_with("hunter22", ".", server.folder)

    tpuexp("predict", "moved", "new.csv", "-o", "own.csv", "--probabilities").succeeded()
    Path("shop.csv").unlink()
    model = mlflow.pyfunc.load_model(f"runs:/{sweep.info.run_id}/model")
    predicted = model.predict(pd.read_csv("new.csv"), params={"probabilities": True})
    assert list(predicted["bought"]) == [row["bought"] for row in rows_of("own.csv")]
    own = [float(row["probability_yes"]) for row in rows_of("own.csv")]
    assert list(predicted["probability_yes"]) == pytest.approx(own, abs=1e-5)


@pytest.mark.forks
def test_a_killed_run_goes_on_in_the_same_run_with_no_epoch_twice(server, client):
    write("plugins/halting.py", HALTING)
    command = "model=linear", "hparams.epochs=5", "trackers=[mlflow]", "out=run"
    command += ("trainer.callbacks=[{name:halting,api_key:swordfish}]",)
    halt, process = write("halt", ""), start(*command)
    try:
        wait_for(client, "run", "epoch", 3, process)
    finally:
        process.kill()
    finish(process)
    killed = runs_in(client)["run"]
    halt.unlink()
    finish(start(*command, "trainer.checkpoint_seconds=99")).succeeded()
    (run,) = runs_in(client).values()
    assert (run.info.run_id, run.info.status) == (killed.info.run_id, "FINISHED")
    assert curve(client, run, "train/loss") == stored_curve("run") and len(history_of("run")) == 5
    assert run.data.tags["tpuexp.now.trainer.checkpoint_seconds"] == "99.0"
    assert files_with("swordfish", "run") and not files_with("swordfish", server.folder)


def test_a_score_that_falls_replaces_the_earlier_one(client, quick_run):
    """A trial's mean does so when it gets further seeds, while its own files stay as they are."""
    from tpuexp.trackers.mlflow_tracker import MlflowTracker

    for mean in (0.9, 0.8):
        (run,) = read_runs(quick_run, "run", is_live=True)
        vars(run)["scores"] = {"result/accuracy": mean}
        MlflowTracker("folder", quick_run).send([run])
    assert runs_in(client)["run"].data.metrics["result/accuracy"] == 0.8


def test_a_server_that_hangs_costs_a_limited_time(server, quick_run, monkeypatch):
    monkeypatch.setattr("tpuexp.trackers.tracking.WAIT_SECONDS", 4)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "600")
    server.signal(signal.SIGSTOP)
    try:
        began = time.monotonic()
        ended = tpuexp(*QUICK, "trackers=[mlflow]", "out=run").succeeded()
    finally:
        server.signal(signal.SIGCONT)
    assert time.monotonic() - began < 60
    assert "still busy after" in ended.out + ended.err


def test_any_column_gives_a_name_that_mlflow_takes_and_that_no_other_has(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow.utils.validation import _validate_metric_name

    from tpuexp.trackers.mlflow_tracker import valid_key

    columns = "price ($)", "price (€)", "a//b", "..", "", "価格", "x" * 300, "x" * 301
    keys = {valid_key(f"validation/{column}/mae") for column in columns}
    assert len(keys) == len(columns) and "validation/価格/mae" in keys
    for key in keys:
        _validate_metric_name(key)
        assert len(key) <= 250
