"""Times `tpuexp runs` on a thousand folders, against `tpuexp list`.

python benchmarks/many_runs.py

The folders are copies of one run and one sweep on a table of 80 columns, from the file that `init`
prints. Each has its own hparams and score.
"""

import json
import os
import random
import shutil
from pathlib import Path

from processes import python, scratch_folder

FOLDERS, COLUMNS, REPEATS = 1000, 80, 3
TRAIN = ["experiment=my.yaml", "hparams.epochs=1"]
SWEEP = ["hparams.dropout=0,0.1", "search.ensemble=0", "search.workers=1", "-m"]


def make_folders(folder: Path) -> None:
    draw = random.Random(0)
    rows = [[f"c{n}" for n in range(COLUMNS)]]
    rows += [[f"{draw.random():.3f}" for _ in range(COLUMNS)] for _ in range(200)]
    (folder / "t.csv").write_text("\n".join(map(",".join, rows)))
    inferred = python(folder, "-m", "tpuexp", "init", "t.csv", "--target", "c0")
    (folder / "my.yaml").write_text(inferred.output)
    python(folder, "-m", "tpuexp", *TRAIN, "out=run")
    python(folder, "-m", "tpuexp", *TRAIN, *SWEEP, "out=sweep")
    unread = shutil.ignore_patterns("*.html", "*.keras", "*.db", "tensorboard", "trials")
    for number in range(FOLDERS):
        original = folder / ("run" if number % 10 else "sweep")
        copy = shutil.copytree(original, folder / "all" / str(number), ignore=unread)
        for file in copy.rglob("config.yaml"):
            file.write_text(
                file.read_text().replace("warmup: 0.05", f"warmup: {draw.random():.5f}")
            )
        result = json.loads((copy / "result.json").read_text())
        (copy / "result.json").write_text(json.dumps(result | {"value": draw.random()}))


def cpu_seconds(folder: Path, *arguments: str) -> float:
    before = os.times()
    python(folder, "-m", "tpuexp", *arguments)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def main() -> None:
    with scratch_folder() as folder:
        make_folders(folder)
        commands = ("list", "runs all", "runs all --json")
        rounds = [[cpu_seconds(folder, *own.split()) for own in commands] for _ in range(REPEATS)]
    least = list(map(min, zip(*rounds, strict=True)))
    for command, seconds in zip(commands, least, strict=True):
        print(f"tpuexp {command}: {seconds:.2f} CPU seconds, {seconds / least[0]:.1f} times list")


if __name__ == "__main__":
    main()
