"""Tries each piece of advice on data that triggers it, and scores both runs on held-out data.

    python benchmarks/advice.py ASSETS [--seeds N] [--only WORD]

Each seed has its own validation split and initial weights. A figure is the mean over the seeds on
which the advice was given, and a sweep has 6 trials.
"""

import argparse
import contextlib
import csv
import io
import json
import random
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tpuexp
from tpuexp.report.page.render import advice_for

Rows = list[list[str]]


@dataclass(frozen=True)
class Case:
    topic: str
    data: str
    arguments: Sequence[str]
    measures: Sequence[str]
    """Metrics, or `seconds` of training, or the `gap` between the validation and the test score."""
    test: Path | None = None
    """Without it, the metrics are those of the validation split."""


def read(file: Path) -> Rows:
    with file.open(newline="") as content:
        return list(csv.reader(content, skipinitialspace=True))


def write(file: Path, rows: Rows) -> Path:
    with file.open("w", newline="") as content:
        csv.writer(content).writerows(rows)
    return file


def thinned(source: Path, folder: Path, target: str, classes: Sequence[str], keep: float) -> Path:
    """Copy a table, with only some of the rows of these classes."""
    folder.mkdir()
    for name in ("train.csv", "test.csv"):
        header, *rows = read(source / name)
        column, draw = header.index(target), random.Random(0).random
        rows = [row for row in rows if row and (row[column] not in classes or draw() < keep)]
        write(folder / name, [header, *rows])
    return folder


def without_copies(source: Path, file: Path, target: str) -> Path:
    """Keep the test rows whose inputs are not among the training rows."""
    (header, *train), (_, *test) = read(source / "train.csv"), read(source / "test.csv")
    column = header.index(target)
    seen = {(*row[:column], *row[column + 1 :]) for row in train}
    return write(file, [header, *(r for r in test if (*r[:column], *r[column + 1 :]) not in seen)])


def cases(data: Path, work: Path) -> Iterator[Case]:
    def table(topic: str, folder: Path, target: str, keys: str, *measures: str) -> Case:
        arguments = ["problem=table", f"problem.path={folder}/train.csv", *keys.split()]
        arguments.append(f"problem.target={target}")
        return Case(topic, folder.name, arguments, measures, folder / "test.csv")

    tables = data / "tables"
    loose = "hparams.epochs=30 hparams.dropout=0 hparams.weight_decay=0"
    yield table("Overfitting", tables / "credit_g", "default", loose, "auc", "loss")
    slow = "hparams.epochs=10 hparams.learning_rate=1e-6"
    yield table("Underfitting", tables / "concrete", "strength", slow, "rmse")
    yield table("Still improving", tables / "letter", "letter", "hparams.epochs=3", "accuracy")
    rates = "hparams.epochs=10 hparams.learning_rate=1e-5,1e-4,1e-3 -m"
    yield table("At the edge", tables / "concrete", "strength", rates, "rmse")
    by_class = "macro_f1", "accuracy"
    adult = thinned(data / "adult", work / "adult_3_percent", "income", [">50K"], 0.1)
    yield table("Rare classes", adult, "income", "hparams.epochs=10", *by_class)
    letter = thinned(tables / "letter", work / "letter_thinned", "letter", "BDEGHKRS", 0.05)
    yield table("Rare classes", letter, "letter", "hparams.epochs=10", *by_class)
    grades = "problem.features.quality.type=category hparams.epochs=20"
    yield table("Rare classes", tables / "wine_quality", "quality", grades, *by_class)
    score = "problem.features.quality.type=number hparams.epochs=30"
    wine = table("Duplicates across splits", tables / "wine_quality", "quality", score)
    fresh = without_copies(tables / "wine_quality", work / "fresh.csv", "quality")
    yield Case(wine.topic, wine.data, wine.arguments, ["gap", "rmse"], fresh)
    photos = ["problem=images", f"problem.path={data}/flower_photos", "problem.image_size=64"]
    photos += ["model=linear", "hparams.epochs=8"]
    photos += ["hparams.augment.crop=0.5", "hparams.augment.rotation=15"]
    yield Case("Starved input", "flower_photos", photos, ["seconds", "accuracy"])


def train(arguments: Sequence[str], out: Path) -> tpuexp.Run | tpuexp.Sweep:
    keys = [*(word for word in arguments if word != "-m"), f"out={out}"]
    with contextlib.redirect_stdout(io.StringIO()):
        if "-m" not in arguments:
            return tpuexp.run(keys)
        is_grid = not any("interval" in word for word in keys)
        keys.append("search.ensemble=0")
        return tpuexp.sweep(keys if is_grid else [*keys, "search.trials=6"])


def measure(case: Case, run: tpuexp.Run | tpuexp.Sweep) -> list[float]:
    scores = run.evaluate(case.test)
    assert run.metric and run.value is not None
    scores["gap"] = abs(scores[run.metric] - run.value)
    scores["seconds"] = json.loads((run.folder / "result.json").read_text())["seconds"]
    return [scores[name] for name in case.measures]


def try_advice(case: Case, seeds: int, work: Path) -> None:
    pairs, words = [], tuple[str, ...]()
    for seed in range(seeds):
        folder = Path(tempfile.mkdtemp(dir=work))
        arguments = [*case.arguments, f"seed={seed}", f"problem.split_seed={seed}"]
        before = train(arguments, folder / "before")
        for advice in advice_for(before.folder):
            if advice.topic == case.topic:
                words = advice.overrides
                after = train([*arguments, *words], folder / "after")
                pairs.append((measure(case, before), measure(case, after)))
    print(f"{case.topic}, on {case.data}: given on {len(pairs)} of {seeds} seeds", *words)
    for place, name in enumerate(case.measures if pairs else ()):
        old, new = ([pair[side][place] for pair in pairs] for side in (0, 1))
        changes = " ".join(f"{b - a:+.3f}" for a, b in zip(old, new, strict=True))
        means = f"{statistics.mean(old):.3f} -> {statistics.mean(new):.3f}"
        print(f"  {name}: {means} (by seed: {changes})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--only", default="", help="a word in the topic or the name of the data")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for each in cases(options.assets.absolute() / "data", Path(scratch)):
            if options.only in f"{each.topic} {each.data}":
                try_advice(each, options.seeds, Path(scratch))
