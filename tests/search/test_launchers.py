import os
import pickle
import signal
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from hydra.core.config_store import ConfigStore

from tpuexp import install_command
from tpuexp.core.errors import UserError
from tpuexp.search.cluster.jobs import JobSpec, run_job
from tpuexp.search.cluster.pool import JobPool

from commands import (
    QUICK,
    composed,
    finish,
    history_of,
    in_a_process,
    processes_of,
    result_of,
    start,
    states_of,
    tpuexp,
    wait_until,
    write,
)
from databases import files_with, new_database

pytestmark = pytest.mark.forks

LOCAL, SLURM = "hydra/launcher=submitit_local", "hydra/launcher=submitit_slurm"


@pytest.mark.parametrize(("name", "extra"), [("ray", "ray"), ("submitit_slurm", "slurm")])
def test_a_missing_extra_is_named(name, extra, monkeypatch):
    composed()
    stored = ConfigStore.instance().repo["hydra"]["launcher"]
    monkeypatch.delitem(stored, f"{name}.yaml", raising=False)
    tpuexp(f"hydra/launcher={name}", "-m").refused(install_command(extra))


def test_an_unknown_launcher_gets_the_nearest_name():
    tpuexp("hydra/launcher=submitit_slrum", "-m").refused("Did you mean submitit_slurm?")


def test_a_detached_config_needs_no_variables_and_holds_no_password(monkeypatch):
    monkeypatch.setenv("EPOCHS", "7")
    sent = pickle.dumps(
        composed(
            "hparams.epochs='${oc.decode:${oc.env:EPOCHS}}'",
            "hparams.weight_decay=${hparams.learning_rate}",
            "search.storage=postgresql://me:s3cret@db/sweeps",
        ).detached()
    )
    monkeypatch.delenv("EPOCHS")
    hparams = pickle.loads(sent).variant({"hparams.learning_rate": 0.25}).hparams
    assert (hparams.epochs, hparams.weight_decay) == (7, 0.25) and b"s3cret" not in sent


def test_a_job_says_that_it_cannot_see_the_cache(tmp_path):
    result = run_job(JobSpec.of(os.getpid, [tmp_path / "shards"]), {})
    assert result.state == "refused"
    assert f"cannot see {tmp_path}/shards" in result.lines[0] and "TPUEXP_CACHE" in result.lines[1]


class InThisProcess:
    def __init__(self, spec):
        self.result = partial(run_job, spec, {})

    def cancel(self):
        pass


@pytest.mark.slow
def test_a_job_that_keeps_dying_is_given_up(notices):
    spec = JobSpec.of(partial(sys.exit, "no such driver"), [])
    cluster = SimpleNamespace(start=lambda specs, secrets: [InThisProcess(s) for s in specs])
    pool = JobPool(cluster, [spec], {})
    pool.launch([0])
    with pytest.raises(UserError, match=r"(?s)3 jobs in a row.*code 1.*no such driver"):
        for _ in range(3):
            pool.poll()
    assert len(notices) == 2


@pytest.mark.extras
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((LOCAL,), "Add -m"),
        ((SLURM, "out=sweep", "-m"), "needs search.storage"),
        ((SLURM, "search.storage=postgresql:///db", "-m"), "an out= that every machine shares"),
        ((SLURM, "search.storage=postgresql:///db", "out=sweep", "-m"), "sbatch"),
        ((LOCAL, "out=gs://bucket/sweep", "-m"), "shared folder"),
        ((LOCAL, "hydra.launcher.nodes=2", "-m"), "search.workers"),
        ((LOCAL, "hydra.launcher.partitio=a", "-m"), "partitio"),
    ],
)
def test_mistakes_are_refused_before_any_job(arguments, words, monkeypatch):
    monkeypatch.setenv("PATH", "")
    tpuexp(*arguments).refused(words)
    assert not list(Path().iterdir())


@pytest.mark.extras
def test_slurm_is_sent_the_launchers_keys_and_the_password_only_as_a_variable(monkeypatch):
    url = new_database()
    password = urlsplit(url).password
    sbatch = f"""#!/bin/sh
        cp "$1" sent.sh
        cp -r sweep as_submitted
        [ ${{#PGPASSWORD}} = {len(password)} ] && echo 'invalid partition' >&2
        exit 1"""
    for name in ("sbatch", "srun"):
        write(f"bin/{name}", sbatch).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    write("conf/hydra/launcher/ours.yaml", "defaults: [submitit_slurm]\npartition: big")
    arguments = ("hydra/launcher=ours", "hydra.launcher.gpus_per_node=1", "search.workers=3")
    ended = tpuexp(*QUICK, *arguments, "trainer=gpu", f"search.storage={url}", "out=sweep", "-m")
    ended.refused("could not submit", "invalid partition")
    script = Path("sent.sh").read_text()
    assert all(flag in script for flag in ("--partition=big", "--gpus-per-node=1", "--array=0-2"))
    assert list(Path("as_submitted").rglob("*.pkl")) and not files_with(password, ".")


@pytest.mark.extras
def test_local_jobs_save_on_ctrl_c_and_the_sweep_resumes(plugins):
    write(
        "conf/experiment/ours.yaml",
        "model: gated\nhparams: {epochs: 3}\ntrainer: {callbacks: [held]}",
    )
    gate = write("held", "")
    sweep = ("experiment=ours", "hparams.dropout=0,0.1", LOCAL, "out=sweep", "-m")
    process = start(*sweep, "search.workers=2")
    wait_until(lambda: history_of("sweep/trials/0") and history_of("sweep/trials/1"), process)
    os.killpg(process.pid, signal.SIGINT)
    ended = finish(process)
    assert ended.code == 130 and not processes_of(process), ended
    assert "Traceback" not in ended.err
    assert [result_of(path.parent)["status"] for path in saved_trials()] == ["interrupted"] * 2

    gate.unlink()
    ended = in_a_process(*sweep).succeeded()
    assert states_of("sweep") == ["complete"] * 2 and result_of("sweep")["status"] == "complete"
    assert "Device: CPU" in ended.out and LOCAL not in ended.out.partition("To repeat")[2]
    assert sorted(path.name for path in Path().iterdir()) == [
        "builders",
        "conf",
        "plugins",
        "sweep",
    ]
    assert not Path("sweep/workers").exists()


def saved_trials():
    return Path("sweep/trials").glob("*/result.json")
