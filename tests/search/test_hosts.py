"""trainer=jax as two hosts of two devices: processes with a folder and a cache each."""

import os
import queue
import shutil
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

from tpuexp.search.hosts.link import LOST, Link

from commands import (
    COMMAND,
    finish,
    history_of,
    in_a_process,
    losses_of,
    processes_of,
    result_of,
    start,
    states_of,
    tpuexp,
    trials_of,
    wait_until,
    write,
)
from forks import ON_JAX
from samples import class_folders, free_port, images

pytestmark = pytest.mark.forks

FAULTY = """
import os, signal
from pathlib import Path
import tpuexp

@tpuexp.register("faulty_on_host_1")
class FaultyOnHost1(tpuexp.Model):
    fault: str = "none"

    def build(self, graph):
        if Path.cwd().name == "1" and self.fault == "raise":
            raise RuntimeError("the plugin broke")
        if Path.cwd().name == "1" and self.fault == "kill_once" and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return graph.encoded()
"""


class TwoHosts:
    def __init__(self):
        self.processes = []
        for host in "01":
            Path(host).mkdir()

    def start(self, *arguments, on_host_1=(), shares_cache=False, forked=True):
        command, variables = (COMMAND, ON_JAX) if forked else ([sys.executable, "-mtpuexp"], {})
        group = f"trainer.coordinator=127.0.0.1:{free_port()}", "trainer.hosts=2"
        for host in range(2):
            cache = Path("cache" if shares_cache else f"cache{host}").absolute()
            own = "trainer=jax", "trainer.devices=4", *group, f"trainer.host={host}", *arguments
            environment = os.environ | variables | {"TPUEXP_CACHE": str(cache)}
            own += on_host_1 if host else ()
            self.processes.append(start(*own, command=command, cwd=str(host), env=environment))
        return self.processes[-2:]

    def run(self, *arguments, **options):
        return [finish(process) for process in self.start(*arguments, **options)]

    def run_alone(self, *arguments):
        in_a_process(*arguments, "trainer=jax", "out=alone", env=os.environ | ON_JAX).succeeded()


@pytest.fixture
def hosts(working_directory, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling takes most of the time
    pytest.importorskip("jax")
    yield (two := TwoHosts())
    for process in two.processes:
        for pid in processes_of(process):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.extras
def test_two_hosts_have_the_loss_curve_of_one_device(hosts, backbone):
    """Through cached frozen blocks, and then with dropout and every augmentation."""
    data = images(class_folders(Path("photos").absolute(), 15), 56)  # large enough to be indexed
    model = "model=resnet", f"model.weights={backbone}", "hparams=transfer", "hparams.unfreeze=all"
    varied = "hparams.augment={flip:both,crop:0.3,rotation:15,color:0.2,mixup:0.4,cutmix:1}"
    short = "hparams.epochs=2", "hparams.stages.probe.epochs=2", "hparams.batch_size=16"
    run = *data, *model, varied, *short, "hparams.train_batch_norm=true", "hparams.optimizer=sgd"
    # In interpreters of their own, which have to choose the backend.
    first, second = (ended.succeeded() for ended in hosts.run(*run, "out=run", forked=False))
    hosts.run_alone(*run)

    assert len(losses_of("alone")) == 4
    np.testing.assert_allclose(losses_of("0/run"), losses_of("alone"), rtol=1e-4)
    assert result_of("0/run")["device"] == "JAX on 4 × cpu, on 2 hosts"
    assert "epoch" in first.out.lower() and "Host 0 reports the results" in second.out
    assert first.err == second.err == "" and not list(Path("1").iterdir())
    assert "127.0.0.1" not in Path("0/run/config.yaml").read_text()


@pytest.mark.extras
def test_a_lost_host_or_a_signal_ends_both_and_the_same_command_resumes(hosts):
    run = "model=linear", "hparams.epochs=20", "trainer.checkpoint_seconds=0"

    def after_more_epochs():
        epochs, processes = len(history_of("0/run")), hosts.start(*run, "out=run")
        wait_until(lambda: len(history_of("0/run")) > epochs + 1, processes[0])
        return processes

    for lost in (1, 0):
        processes = after_more_epochs()
        os.killpg(processes[lost].pid, signal.SIGKILL)
        ended = finish(processes[1 - lost], timeout=120)
        assert ended.code == 1 and f"Host {lost} is lost" in ended.err, ended.err
        assert "it resumes" in ended.err and len(ended.err.splitlines()) == 2
        assert not processes_of(processes[1 - lost])

    processes = after_more_epochs()
    processes[1].send_signal(signal.SIGTERM)
    assert [finish(process).code for process in processes] == [128 + signal.SIGTERM] * 2
    assert result_of("0/run")["reason"].startswith("interrupted at step")

    first, _ = (ended.succeeded() for ended in hosts.run(*run, "out=run"))
    assert "Resuming from step" in first.out
    # All four starts have shared one compiled step.
    assert len(list(Path("cache0").glob("compiled-*/*/*one_step*-cache"))) == 1
    hosts.run_alone(*run)
    np.testing.assert_allclose(losses_of("0/run"), losses_of("alone"), rtol=1e-4)


@pytest.mark.extras
def test_a_sweep_that_loses_a_host_resumes_to_the_trials_of_one_device(hosts, photos, backbone):
    model = "model=resnet", f"model.weights={backbone}", "hparams=transfer", "hparams.unfreeze=1"
    space = "hparams.learning_rate=0.0001,0.001,0.01,0.1", "search.metric=loss"
    sweep = *images(photos), *model, *space, "hparams.batch_size=8", "hparams.epochs=8", "-m"
    first, second = hosts.start(*sweep, "out=sweep", shares_cache=True)
    wait_until(lambda: "complete" in states_of("0/sweep"), first)
    os.killpg(second.pid, signal.SIGKILL)
    ended = finish(first, timeout=120)
    assert ended.code == 1 and "Host 1 is lost" in ended.err, ended.err
    assert set(states_of("0/sweep")) <= {"complete", "interrupted"}

    for ended in hosts.run(*sweep, "out=sweep", shares_cache=True):
        ended.succeeded()
    hosts.run_alone(*sweep)
    assert states_of("0/sweep") == ["complete"] * 4 and not list(Path("1").iterdir())
    ours, theirs = (
        {trial["hparams.learning_rate"]: float(trial["value"]) for trial in trials_of(folder)}
        for folder in ("0/sweep", "alone")
    )
    assert ours == pytest.approx(theirs, rel=0.01, abs=1e-4)
    tpuexp("predict", "0/sweep", photos, "-o", "p.csv").succeeded()


@pytest.mark.extras
def test_host_0_prunes_for_all(hosts):
    # The pruner compares with four earlier trials. The last shows that the hosts are still in step.
    space = "hparams.learning_rate=0.01,0.02,0.03,0.04,1e-6,0.025", "search.pruner=median"
    for ended in hosts.run("model=linear", *space, "hparams.epochs=3", "out=s", "-m"):
        ended.succeeded()
    *first, poor, last = states_of("0/s")
    assert first == ["complete"] * 4 and poor == "pruned" and last in ("complete", "pruned")


@pytest.mark.extras
def test_a_trial_that_goes_wrong_on_one_host_does_not_end_the_sweep(hosts):
    write("0/plugins/faulty.py", FAULTY)
    shutil.copytree("0/plugins", "1/plugins")
    faults = "model=faulty_on_host_1", "model.fault=kill_once,raise", "hparams.epochs=1"
    first, _ = (ended.succeeded() for ended in hosts.run(*faults, "out=sweep", "-m"))
    states = {trial["model.fault"]: trial["state"] for trial in trials_of("0/sweep")}
    assert states == {"kill_once": "complete", "raise": "failed"}
    printed = " ".join((first.out + first.err).split())
    assert "on host 1, its worker was killed by SIGKILL" in printed
    assert "on host 1, RuntimeError: the plugin broke" in printed


@pytest.mark.extras
def test_hosts_that_differ_are_refused_before_anything_is_written(hosts):
    for ended in hosts.run("model=linear", "out=run", on_host_1=("seed=7",)):
        ended.refused("seed: 0 on host 0, 7 on host 1")
    assert not Path("0/run/result.json").exists()


@pytest.mark.extras
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("hosts=2 host=0", "also need trainer.coordinator"),
        ("coordinator=localhost hosts=2 host=0", "is not HOST:PORT"),
        ("coordinator=localhost:1 hosts=2 host=2", "counts from 0 to 1"),
        ("coordinator=localhost:1 hosts=2 host=1 devices=3", "does not divide"),
    ],
)
def test_mistaken_keys_are_refused_at_once(arguments, words):
    tpuexp("trainer=jax", *(f"trainer.{key}" for key in arguments.split())).refused(words)


def test_a_host_that_falls_silent_is_lost_and_one_that_is_only_idle_is_not():
    heard = queue.SimpleQueue()
    with socket.create_server(("127.0.0.1", 0)) as server:
        idle = Link(socket.create_connection(server.getsockname()), lambda *_: None, silence=1)
        of_idle = Link(server.accept()[0], lambda *sent: heard.put(sent), silence=1)
        with socket.create_connection(server.getsockname()):
            of_silent = Link(server.accept()[0], lambda *sent: heard.put(sent), silence=1.5)
            lost = {"kind": LOST, "reason": "it has been silent for 1.5 seconds"}
            assert heard.get(timeout=60) == (of_silent, lost)
    idle.send("still here")
    assert heard.get(timeout=60) == (of_idle, {"kind": "still here"})
    for link in (idle, of_idle, of_silent):
        link.close()
