"""Kills a sweep's parent or a worker at random moments, and checks that nothing is lost.

    python benchmarks/chaos.py [--kills 100] [--seed 0] [--pack 4]

Each sweep takes up to five kills. The moments follow the seed, as fractions of the time that an
undisturbed sweep takes; two in three fall after training has begun or resumed. Needs Linux.
"""

import argparse
import csv
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

TRIALS, EPOCHS, KILLS_OF_A_SWEEP = 16, 10, 5
TPUEXP = [sys.executable, "-P", "-m", "tpuexp"]
SWEEP = [
    *(f"hparams.epochs={EPOCHS}", f"search.trials={TRIALS}", "search.workers=2"),
    *("trainer.checkpoint_seconds=0.3", "-m"),
]


class Lost(Exception):
    pass


def start(out: Path, pack: int) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [*TPUEXP, *SWEEP, f"search.pack={pack}", f"out={out}"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(sweep: "subprocess.Popen[str]") -> None:
    complaint = sweep.communicate(timeout=600)[1]
    if sweep.returncode or complaint:
        raise Lost(f"exit {sweep.returncode}: {complaint}")


def workers_of(sweep: "subprocess.Popen[str]") -> list[int]:
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,pgid=,stat="], text=True)
    rows = (line.split() for line in listing.splitlines())
    alive = [int(pid) for pid, group, state in rows if int(group) == sweep.pid and state[0] != "Z"]
    return [pid for pid in alive if pid != sweep.pid]


def wait_for_an_epoch(out: Path, sweep: "subprocess.Popen[str]") -> None:
    def logged() -> int:
        return sum(log.read_text().count(" epoch ") for log in out.glob("trials/*/train.log"))

    before = logged()
    while logged() == before and sweep.poll() is None:
        time.sleep(0.05)


def time_undisturbed(out: Path, pack: int) -> tuple[float, float]:
    """The seconds until the first epoch has ended, and from then until the sweep has."""
    began, sweep = time.monotonic(), start(out, pack)
    wait_for_an_epoch(out, sweep)
    start_up = time.monotonic() - began
    finish(sweep)
    return start_up, time.monotonic() - began - start_up


def disturb(
    out: Path, pack: int, most: int, chance: random.Random, start_up: float, training: float
) -> Iterator[str]:
    """Take a sweep to its end, and yield each of up to `most` kills on the way."""
    sweep, has_lost_a_worker = start(out, pack), False
    for _ in range(most):
        wants_worker, is_late = chance.random() < 0.6, chance.random() < 2 / 3
        delay = chance.random() * (training / 2 if is_late else start_up)
        if is_late:
            wait_for_an_epoch(out, sweep)
        time.sleep(delay)
        if sweep.poll() is not None:
            break
        moment = f"{delay:.1f} s into {'training' if is_late else 'start-up'}"
        # A trial whose worker dies twice under one parent is meant to fail.
        if wants_worker and not has_lost_a_worker and (workers := workers_of(sweep)):
            os.kill(chance.choice(workers), signal.SIGKILL)
            has_lost_a_worker = True
            yield f"a worker, {moment}"
            continue
        sweep.kill()
        sweep.communicate()
        yield f"the parent, {moment}"
        deadline = time.monotonic() + 2
        while workers_of(sweep):
            if time.monotonic() > deadline:
                raise Lost("a worker outlived its parent")
        sweep, has_lost_a_worker = start(out, pack), False
    finish(sweep)


def verify(out: Path) -> float:
    with (out / "trials.csv").open(newline="") as file:
        trials = list(csv.DictReader(file))
    states = [trial["state"] for trial in trials]
    if len(trials) != TRIALS or not set(states) <= {"complete", "pruned"}:
        raise Lost(f"the trials are {states}")
    if len({trial["hparams.learning_rate"] for trial in trials}) != TRIALS:
        raise Lost("a point was repeated")
    for trial in trials:
        lines = (out / "trials" / trial["number"] / "metrics.jsonl").read_text().splitlines()
        epochs = [json.loads(line)["epoch"] for line in lines]
        expected = EPOCHS if trial["state"] == "complete" else len(epochs)
        if epochs != list(range(1, expected + 1)):
            raise Lost(f"trial {trial['number']} has the epochs {epochs}")
    reported: float = json.loads((out / "result.json").read_text())["value"]
    best = max(float(trial["value"]) for trial in trials if trial["state"] == "complete")
    evaluated = subprocess.run([*TPUEXP, "evaluate", str(out), "--json"], capture_output=True)
    scored = (
        evaluated.stderr
        if evaluated.returncode
        else json.loads(evaluated.stdout)["metrics"]["accuracy"]
    )
    if not reported == best == scored:
        raise Lost(
            f"it reports {reported}, its best trial has {best}, and its model scores {scored!r}"
        )
    return reported


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--pack", type=int, default=4, help="search.pack")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, kills, survived = random.Random(options.seed), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        times = time_undisturbed(Path(scratch, "undisturbed"), options.pack)
        while kills < options.kills:
            out, before = Path(tempfile.mkdtemp(dir=scratch)), kills
            most = min(KILLS_OF_A_SWEEP, options.kills - kills)
            try:
                for victim in disturb(out, options.pack, most, chance, *times):
                    kills += 1
                    print(f"killed {victim}", flush=True)
                logs = (log.read_text() for log in out.glob("trials/*/train.log"))
                packs = sum(log.count("Pack: up to") for log in logs)
                print(f"{TRIALS} trials, best {verify(out):.4f}, {packs} packs built", flush=True)
                survived += kills - before
            except Lost as loss:
                print(f"LOST: {loss}", flush=True)
                kills = max(kills, before + 1)
    print(f"{survived} of {kills} kills lost nothing")
    return int(survived < kills)


if __name__ == "__main__":
    raise SystemExit(main())
