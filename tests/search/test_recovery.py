"""Real processes and real signals. What follows them, such as a resume, trains in a thread."""

import os
import resource
import runpy
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from commands import (
    QUICK,
    ROOT,
    finish,
    have_same_weights,
    history_of,
    in_a_process,
    processes_of,
    result_of,
    start,
    states_of,
    tpuexp,
    trials_of,
    wait_until,
)
from samples import free_port, images, snapshot

pytestmark = pytest.mark.forks

FAULTY = ("model=faulty", "hparams.epochs=1", "out=sweep", "-m")
FOUR = ("model.width=4", "hparams.epochs=8", "search.trials=4", "search.pruner=none")
FOUR += ("search.keep=4", "-m")


def faults_built():
    return [line.split()[0] for line in Path("builds.txt").read_text().splitlines()]


@pytest.mark.slow
def test_a_trial_that_goes_wrong_keeps_its_evidence_and_the_next_one_runs(plugins):
    in_a_process(*FAULTY, "model.fault=raise,memory,invalid,kill,segfault_once").succeeded()
    assert states_of("sweep") == ["failed", "infeasible", "infeasible", "failed", "complete"]
    # Each is built twice: to size a pack and then to train, or again after its worker's death.
    assert (
        faults_built()[::2] == faults_built()[1::2] == ["raise", "memory", "kill", "segfault_once"]
    )
    logs = [Path(f"sweep/trials/{number}/train.log").read_text() for number in (0, 1, 3, 4)]
    assert "Traceback" in logs[0] and "the plugin broke" in logs[0] and "out of memory" in logs[1]
    assert "SIGKILL" in logs[2] and "SIGKILL" in result_of("sweep/trials/3")["reason"]
    assert result_of("sweep/trials/0")["reason"] == "RuntimeError: the plugin broke"
    assert "SIGSEGV" in logs[3] and "models.py" in logs[3]


@pytest.mark.slow
def test_a_portfolio_does_not_wait_for_a_fold_once_its_time_has_passed(plugins):
    recipes = "search.portfolio=['model=linear','model=faulty model.fault=hang']"
    budget = "search.timeout=5", "search.trials=2", "search.workers=2", "problem.folds=2"
    told = in_a_process(recipes, *budget, "hparams.epochs=1", "out=sweep").succeeded().out
    assert states_of("sweep") == ["complete", "pruned"] and "out of time" in told


@pytest.mark.slow
def test_a_worker_that_hangs_logs_its_stack_and_is_replaced(plugins):
    ended = in_a_process(*FAULTY, "model.fault=choice(hang)", "search.trial_timeout=4")
    assert ended.code == 1 and states_of("sweep") == ["failed"]
    assert len(set(Path("builds.txt").read_text().splitlines())) == 2  # by two processes
    log = Path("sweep/trials/0/train.log").read_text()
    assert "search.trial_timeout" in log and "in build" in log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "to_group", "code"),
    [
        pytest.param(signal.SIGKILL, False, -9, marks=pytest.mark.forks(False)),
        (signal.SIGINT, True, 130),
        (signal.SIGTERM, False, 143),
        (signal.SIGTERM, True, 143),
    ],
)
def test_a_sweep_stopped_after_two_of_four_trials_resumes(
    number, to_group, code, tmp_path_factory, worker_thread
):
    undisturbed = tmp_path_factory.getbasetemp() / "undisturbed_sweep"  # all cases share it
    process = start(*FOUR, "out=sweep")
    wait_until(lambda: history_of("sweep/trials/2"), process)
    (os.killpg if to_group else os.kill)(process.pid, number)
    ended = finish(process)
    wait_until(lambda: not processes_of(process), timeout=20)
    assert (ended.code, ended.err, result_of("sweep")["status"]) == (code, "", "interrupted")
    command = [*FOUR, "out=sweep"]
    if number != signal.SIGKILL:
        assert "Leaderboard" in ended.out and list(Path("sweep/trials").glob("*/checkpoints/step*"))
        command = shlex.split(ended.out.splitlines()[-1])[1:]
    finished = [snapshot(f"sweep/trials/{n}") for n in range(2)]
    cut_off = Path("sweep/trials/2/config.yaml").read_text()

    tpuexp(*command).succeeded()
    assert states_of("sweep") == ["complete"] * 4
    assert len({trial["hparams.learning_rate"] for trial in trials_of("sweep")}) == 4
    assert [snapshot(f"sweep/trials/{n}") for n in range(2)] == finished
    assert Path("sweep/trials/2/config.yaml").read_text() == cut_off
    if not undisturbed.exists():
        tpuexp(*FOUR, f"out={undisturbed}").succeeded()
    assert have_same_weights(undisturbed / "trials/2", "sweep/trials/2")


@pytest.mark.slow
def test_a_sweep_with_no_room_says_so_and_loses_nothing(worker_thread):
    arguments = ("model=mlp", "hparams.epochs=1", "model.width=4,1024", "out=sweep", "-m")
    tpuexp("check").succeeded()
    limit = (1_000_000, 1_000_000)  # room for the study and the small model
    ended = in_a_process(
        *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    ended.refused("disk is full")
    tpuexp("evaluate", "sweep").succeeded()
    tpuexp(*arguments).succeeded()
    assert states_of("sweep") == ["complete"] * 2


@pytest.mark.extras
def test_eight_workers_in_two_sweeps_and_a_dashboard_share_a_study(plugins):
    import requests

    arguments = (
        "model=faulty",
        "hparams.epochs=3",
        "search.trials=24",
        "search.workers=4",
        "out=sweep",
        "-m",
    )
    sweeps = [start(*arguments) for _ in range(2)]
    wait_until(Path("sweep/trials.csv").exists, sweeps[0])
    port = free_port()
    program = Path(sys.executable).with_name("optuna-dashboard")
    dashboard = subprocess.Popen([program, "sqlite:///sweep/study.db", f"--port={port}", "--quiet"])

    def shown_trials():
        time.sleep(0.5)  # or the dashboard would take a core from the workers
        try:
            answer = requests.get(f"http://127.0.0.1:{port}/api/studies/1", timeout=60)
        except requests.ConnectionError:
            return []
        answer.raise_for_status()
        return [trial for trial in answer.json()["trials"] if trial["state"] != "Running"]

    try:
        wait_until(lambda: len(shown_trials()) == 24, dashboard, timeout=800)
    finally:
        dashboard.kill()
        dashboard.wait()
        ended = [finish(sweep) for sweep in sweeps]
    assert [(sweep.code, sweep.err) for sweep in ended] == [(0, "")] * 2
    assert [int(trial["number"]) for trial in trials_of("sweep")] == list(range(24))
    assert set(states_of("sweep")) <= {"complete", "pruned"}
    assert len(set(Path("builds.txt").read_text().splitlines())) == 8


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.forks(False)
def test_memory_stays_flat_over_sixty_trials(photos, default_allocator):
    arguments = (*images(photos), *QUICK)
    process = start(*arguments, "search.trials=63", "search.pruner=none", "out=sweep", "-m")

    def memory_after(trials):
        wait_until(lambda: len(trials_of("sweep")) >= trials, process, timeout=800)
        statuses = (Path(f"/proc/{pid}/statm").read_text() for pid in processes_of(process))
        return sum(int(status.split()[1]) for status in statuses)

    early, late = memory_after(10), memory_after(60)
    finish(process).succeeded()
    assert late < 1.025 * early
    assert len(list(Path("sweep").glob("trials/*/model.keras"))) == 3


@pytest.mark.slow
def test_a_short_chaos_run(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["chaos.py", "--kills=2"])
    chaos = runpy.run_path(str(ROOT / "benchmarks/chaos.py"))
    chaos["main"].__globals__["TRIALS"] = 4
    chaos["SWEEP"] += ["model=mlp", "search.trials=4"]
    code = chaos["main"]()
    assert "2 of 2" in capsys.readouterr().out and code == 0
