import json
import os
import signal
import sqlite3
import sys
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest

from tpuexp.core.errors import UserError
from tpuexp.runs.folder import output_folder
from tpuexp.runs.remote.mirror import Mirror
from tpuexp.runs.remote.store import Store

from commands import (
    QUICK,
    finish,
    in_a_process,
    result_of,
    start,
    states_of,
    tpuexp,
    wait_until,
    write,
)
from servers import gcs_emulator, gcs_objects

pytestmark = pytest.mark.forks


@pytest.fixture
def url(tmp_path):
    return f"file://{tmp_path}/my store"


def files_in(folder):
    return sorted(str(f.relative_to(folder)) for f in Path(folder).rglob("*") if f.is_file())


class Recording(Store):
    def __init__(self, url):
        super().__init__(url)
        self.changes = []

    def upload(self, file, name):
        super().upload(file, name)
        self.changes.append(name)

    def remove(self, name):
        super().remove(name)
        self.changes.append(f"-{name}")


def add_trial(study, number):
    connection = sqlite3.connect(study)
    connection.execute("CREATE TABLE IF NOT EXISTS trials (number)")
    connection.execute("INSERT INTO trials VALUES (?)", [number])
    return connection


@pytest.mark.slow
def test_a_run_is_stored_at_a_url_and_used_from_there(url):
    write("my store/notes.txt", "mine")
    printed = tpuexp(*QUICK, f"out={url}").succeeded().out
    assert f"Saved in '{url}'" in printed
    assert result_of("my store")["status"] == "complete"
    assert {"model.keras", "notes.txt"} <= set(files_in("my store"))
    assert not [*Path("my store").glob("checkpoints"), *Path("my store").glob(".*")]
    assert f"{url} has ended already" in tpuexp(*QUICK, f"out={url}").succeeded().out
    tpuexp(*QUICK, "seed=1", f"out={url}").refused(f"{url} holds a different experiment")
    assert "accuracy" in tpuexp("evaluate", url).succeeded().out
    tpuexp("evaluate", f"{url}/none").refused(f"{url}/none is not a run")


def test_files_of_others_and_unusable_urls_are_refused(url):
    write("my store/checkpoints/theirs", "mine")
    tpuexp(*QUICK, f"out={url}").refused(f"{url} is not tpuexp's", "checkpoints")
    assert files_in("my store") == ["checkpoints/theirs"]
    tpuexp(*QUICK, f"out={url}/checkpoints/theirs/run").refused("Cannot", url)
    tpuexp(*QUICK, "out=nothing://a/b").refused("Cannot open nothing://a/b")
    with output_folder(url, ""):
        tpuexp(*QUICK, f"out={url}/").refused("Another tpuexp")


def test_an_error_still_stores_the_work_and_a_failed_store_keeps_it(url):
    with pytest.raises(KeyboardInterrupt), output_folder(url, "") as folder:
        write(folder / "manifest.json", "{}")
        raise KeyboardInterrupt
    assert files_in("my store") == ["manifest.json"]
    with pytest.raises(UserError, match="are kept in") as raised, output_folder(url, "") as folder:
        write(folder / "checkpoints/1", "weights")
        write("my store/checkpoints", "in the way")
    assert str(folder) in str(raised.value)
    assert (folder / "checkpoints/1").read_text() == "weights"
    folder.rename("kept")


def test_results_go_last_and_removals_after_them(url, tmp_path):
    store, folder = Recording(url), tmp_path / "local"
    mirror = Mirror(store, folder)
    for name in ("result.json", "checkpoints/1", "manifest.json", "best/result.json", ".lock"):
        write(folder / name, "old")
    mirror.push()
    assert store.changes == ["manifest.json", "checkpoints/1", "best/result.json", "result.json"]
    store.changes.clear()
    (folder / "checkpoints/1").unlink()
    for name in ("result.json", "best/result.json", "best/model.keras"):
        write(folder / name, "newer")
    mirror.push()
    mirror.push()
    assert store.changes == [
        *("-best/result.json", "best/model.keras", "best/result.json"),
        *("result.json", "-checkpoints/1"),
    ]
    write(folder / "best/report.html", "written after the result, before the last push")
    mirror.push()
    assert store.changes[-3:] == ["-best/result.json", "best/report.html", "best/result.json"]


def test_a_study_is_stored_between_transactions_and_trials_it_lacks_are_dropped(url):
    with output_folder(url, "") as folder:
        for name in ("manifest.json", "trials/0/train.log", "trials/1/train.log"):
            write(folder / name, "")
        with closing(add_trial(folder / "study.db", 0)) as connection:
            connection.commit()
        unfinished = add_trial(folder / "study.db", 1)
    unfinished.close()
    assert "trials/1/train.log" in files_in("my store")
    with output_folder(url, "") as folder:
        assert files_in(folder) == ["manifest.json", "study.db", "trials/0/train.log"]
    assert files_in("my store") == ["manifest.json", "study.db", "trials/0/train.log"]


@pytest.fixture
def emulator():
    with gcs_emulator() as (host, variables):
        yield host, os.environ | variables


@pytest.mark.extras
def test_a_killed_sweep_resumes_from_a_bucket_on_a_fresh_machine(emulator, tmp_path):
    host, environment = emulator

    def machine(name):
        (tmp_path / name).mkdir()
        return environment | dict.fromkeys(("TPUEXP_CACHE", "TMPDIR"), str(tmp_path / name))

    # Stored more often than by default, so that the sweep can be short.
    script = "import tpuexp.runs.remote.staging as s; s.PUSH_SECONDS = 0.1; import tpuexp.__main__"
    sweep = ["model=linear", "hparams.epochs=60", "hparams.learning_rate=0.01,0.02", "-m"]
    sweep += ["trainer.checkpoint_seconds=0.3", "search.pack=1", "out=gs://b/sweep"]
    first = start(*sweep, command=[sys.executable, "-P", "-c", script], env=machine("first"))
    try:
        wait_until(
            lambda: any("trials/1/checkpoints/" in name for name in gcs_objects(host)), first
        )
    finally:
        os.killpg(first.pid, signal.SIGKILL)
        finish(first)
    printed = in_a_process(*sweep, env=machine("second")).succeeded().out
    assert "Resuming gs://b/sweep" in printed
    assert "Saved in gs://b/sweep" in printed
    assert not [name for name in gcs_objects(host) if "checkpoints" in name or "/." in name]
    for name in filter(lambda name: not name.endswith("/"), gcs_objects(host)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        address = f"{host}/download/storage/v1/b/b/o/{name.replace('/', '%2F')}?alt=media"
        urllib.request.urlretrieve(address, name)
    assert states_of("sweep") == ["complete", "complete"]
    assert "Resuming from step" in Path("sweep/trials/1/train.log").read_text()
    scores = json.loads(tpuexp("evaluate", f"file://{tmp_path}/sweep", "--json").succeeded().out)
    assert scores["metrics"]["accuracy"] == pytest.approx(result_of("sweep")["value"])
