"""Kills a sweep's parent or a worker at random moments, and checks that nothing is lost.

    python benchmarks/chaos.py [--kills 30] [--seed 0]

Each kill gets a sweep of its own. The moments follow the seed, as fractions of the time that an
undisturbed sweep takes; two in three fall after its first trial has begun. Needs Linux.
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
from pathlib import Path

TRIALS = 8
TPUEXP = [sys.executable, "-P", "-m", "tpuexp"]
SWEEP = [
    *("hparams.epochs=6", f"search.trials={TRIALS}", "search.workers=2"),
    *("trainer.checkpoint_seconds=0.3", "-m"),
]


class Lost(Exception):
    pass


def start(out: Path) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [*TPUEXP, *SWEEP, f"out={out}"],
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


def time_undisturbed(out: Path) -> tuple[float, float]:
    """The seconds until the first trial begins, and from then until the last has ended."""
    began, sweep = time.monotonic(), start(out)
    while not (out / "trials").exists() and sweep.poll() is None:
        time.sleep(0.02)
    start_up = time.monotonic() - began
    finish(sweep)
    return start_up, time.monotonic() - began - start_up


def disturb(out: Path, chance: random.Random, start_up: float, training: float) -> str:
    wants_worker, is_late, fraction = (
        chance.random() < 0.5,
        chance.random() < 2 / 3,
        chance.random(),
    )
    which = chance.randrange(2)
    sweep = start(out)
    while is_late and not (out / "trials").exists() and sweep.poll() is None:
        time.sleep(0.02)
    delay = fraction * (0.9 * training if is_late else start_up)
    time.sleep(delay)
    moment = f"{delay:.1f} s into {'the trials' if is_late else 'start-up'}"
    if sweep.poll() is not None:
        finish(sweep)
        return ""
    if wants_worker and (workers := workers_of(sweep)):
        os.kill(workers[which % len(workers)], signal.SIGKILL)
        finish(sweep)
        return f"a worker, {moment}"
    sweep.kill()
    sweep.communicate()
    time.sleep(2)
    if workers_of(sweep):
        raise Lost("a worker outlived its parent")
    finish(start(out))
    return f"the parent, {moment}"


def verify(out: Path) -> float:
    with (out / "trials.csv").open(newline="") as file:
        trials = list(csv.DictReader(file))
    states = [trial["state"] for trial in trials]
    if len(trials) != TRIALS or not set(states) <= {"complete", "pruned"}:
        raise Lost(f"the trials are {states}")
    if len({trial["hparams.learning_rate"] for trial in trials}) != TRIALS:
        raise Lost("a point was repeated")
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
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, kills, survived = random.Random(options.seed), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        times = time_undisturbed(Path(scratch, "undisturbed"))
        while kills < options.kills:
            out = Path(tempfile.mkdtemp(dir=scratch))
            try:
                if not (victim := disturb(out, chance, *times)):
                    continue  # it had ended before its moment came
                print(f"killed {victim}: {TRIALS} trials, best {verify(out):.4f}", flush=True)
                survived += 1
            except Lost as loss:
                print(f"LOST: {loss}", flush=True)
            kills += 1
    print(f"{survived} of {kills} kills lost nothing")
    return int(survived < kills)


if __name__ == "__main__":
    raise SystemExit(main())
