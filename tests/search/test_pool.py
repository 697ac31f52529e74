"""How a sweep answers workers that hang, die, fail or refuse. `model.width` names the fault."""

import time
from pathlib import Path

import pytest

from tpuexp import ConfigError, UserError
from tpuexp.runs.result import RunResult
from tpuexp.runs.run_folder import RunFolder
from tpuexp.search.workers.jobs import Died, Outcome, Started

from commands import result_of, states_of, tpuexp

WORKS, HANGS, DIES, DIES_ONCE, FAILS, DIVERGES, BAD_VALUE, BAD_SET_UP, IS_SLOW = range(1, 10)


@pytest.fixture(autouse=True)
def attempts(worker_thread):
    """The fault of each job that a worker was sent. No job trains."""
    faults = []

    def end(job, result):
        RunFolder(job.folder).write_result(result)
        return Outcome(result.status, result)

    def script(job):
        faults.append(fault := job.params["model.width"])
        job.folder.mkdir(parents=True, exist_ok=True)
        if fault == HANGS:
            return [Started()]
        if fault == DIES or (fault == DIES_ONCE and faults.count(fault) == 1):
            return [Died("it crashed", "its last words")]
        if fault == BAD_VALUE:
            return [ConfigError("Too wide.", key="model.width")]
        if fault == BAD_SET_UP:
            return [UserError("No such driver.")]
        if fault in (FAILS, DIVERGES):
            status = "failed" if fault == FAILS else "diverged"
            return [end(job, RunResult(status, "accuracy", reason="it broke"))]
        if fault == IS_SLOW:
            time.sleep(1)
        metrics = {"validation": {"accuracy": 0.9, "loss": 0.1}}
        return [end(job, RunResult("complete", "accuracy", 0.9, metrics))]

    worker_thread(script)
    return faults


def sweep(faults, *arguments):
    widths = f"model.width=choice({','.join(map(str, faults))})"
    return tpuexp("model=mlp", widths, *arguments, "out=sweep", "-m")


def test_a_job_whose_worker_is_lost_is_tried_twice_and_the_next_job_still_runs(attempts):
    ended = sweep([HANGS, DIES, DIES_ONCE, BAD_VALUE], "search.trial_timeout=0.1").succeeded()
    assert attempts == [HANGS, HANGS, DIES, DIES, DIES_ONCE, DIES_ONCE, BAD_VALUE]
    assert states_of("sweep") == ["failed", "failed", "complete", "infeasible"]
    assert "Trial 2: it crashed. Trying it once more." in ended.out + ended.err
    reasons = [result_of(f"sweep/trials/{number}")["reason"] for number in (0, 1, 3)]
    assert reasons == ["it timed out", "it crashed", "Too wide."]
    assert Path("sweep/trials/1/train.log").read_text().count("its last words") == 2


@pytest.mark.slow
def test_failures_have_a_budget_for_each_command():
    arguments = [FAILS, DIES, WORKS], "search.max_failures=2"
    ended = sweep(*arguments)
    assert ended.code == 1 and states_of("sweep") == ["failed"] * 2
    assert "search.max_failures" in ended.out and "it crashed" in result_of("sweep")["stopped"]
    sweep(*arguments).succeeded()
    assert states_of("sweep") == ["failed", "failed", "complete"]


@pytest.mark.slow
def test_when_no_trial_completes_the_causes_are_counted():
    ended = sweep([DIVERGES, FAILS], "model.depth=1,2")
    assert ended.code == 1 and "Traceback" not in ended.err and len(ended.err.splitlines()) <= 10
    assert "2 diverged, 2 failed" in ended.err and "2 × failed: it broke" in ended.err
    assert "lower hparams.learning_rate" in ended.err
    assert result_of("sweep")["status"] == "failed" and not Path("sweep/best").exists()


def test_a_mistake_that_a_worker_would_meet_in_every_trial_ends_the_sweep(attempts):
    sweep([BAD_SET_UP, WORKS]).refused("No such driver.")
    assert attempts == [BAD_SET_UP]


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["search.target=0.5", "search.timeout=1"])
def test_a_target_or_a_timeout_ends_the_sweep_for_good(budget):
    for _ in range(2):
        ended = sweep([IS_SLOW, WORKS], budget).succeeded()
        assert states_of("sweep") == ["complete"] and budget in ended.out
