"""tpuexp beside LightGBM on tables: each side's error on the test rows, and its wall time.

python benchmarks/tables.py ASSETS [--tables NAME ...] [--sides NAME ...] [--results FOLDER]

ASSETS has data/tables/index.csv, with the columns name, target and task (binary, multiclass or
regression), and beside it NAME/train.csv and NAME/test.csv. The errors are 1 - AUC, log loss and
RMSE. Each result is kept as it is measured, so the same command goes on where it stopped.
"""

import argparse
import csv
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from processes import python, scratch_folder
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

PEER = Path(__file__).absolute().parent / "peers/tuned_lightgbm.py"
PREDICTIONS = "predictions.csv"
REFERENCE = "tuned"


@dataclass(frozen=True)
class Table:
    name: str
    target: str
    task: str
    folder: Path


@dataclass(frozen=True)
class Result:
    error: float
    seconds: float


def lightgbm(table: Table, folder: Path, configs: int) -> float:
    files = table.folder / "train.csv", table.folder / "test.csv"
    return python(folder, PEER, *files, table.target, table.task, configs, PREDICTIONS).seconds


def tpuexp(table: Table, folder: Path, overrides: Sequence[str] = (), run: str = "out") -> float:
    """Train without the test rows, predict them, and return the seconds of training."""
    problem = ["problem=table", f"problem.path={table.folder / 'train.csv'}"]
    problem.append(f"problem.target={table.target}")
    if table.task != "binary":  # whole numbers could be classes or quantities
        kind = "number" if table.task == "regression" else "category"
        problem.append(f"problem.features.{table.target}.type={kind}")
    trained = python(folder, "-m", "tpuexp", *problem, *overrides, "out=out")
    flags = [] if table.task == "regression" else ["--probabilities"]
    test = table.folder / "test.csv"
    python(folder, "-m", "tpuexp", "predict", run, test, "-o", PREDICTIONS, *flags)
    return trained.seconds


SIDES: dict[str, Callable[[Table, Path], float]] = {
    "defaults": partial(lightgbm, configs=0),
    "tuned": partial(lightgbm, configs=12),
    "run": tpuexp,
    "portfolio": partial(
        tpuexp, overrides=["search=portfolio", "search.timeout=300", "-m"], run="out/ensemble"
    ),
}
TITLES = {
    "defaults": "LightGBM's defaults, 5 folds",
    "tuned": "tuned LightGBM",
    "run": "tpuexp, one run",
    "portfolio": "tpuexp, portfolio",
}


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def error_of(table: Table, predictions: Path) -> float:
    truth = np.array([row[table.target] for row in read_rows(table.folder / "test.csv")])
    rows = read_rows(predictions)
    if table.task == "regression":
        predicted = [float(row[table.target]) for row in rows]
        return float(root_mean_squared_error(truth.astype(float), predicted))
    prefix = "probability_"
    classes = sorted(key.removeprefix(prefix) for key in rows[0] if key.startswith(prefix))
    shares = np.array([[float(row[prefix + name]) for name in classes] for row in rows])
    if table.task == "binary":
        return float(1 - roc_auc_score(truth == classes[1], shares[:, 1]))
    return float(log_loss(truth, shares / shares.sum(axis=1, keepdims=True), labels=classes))


def result_file(results: Path, table: Table, side: str) -> Path:
    return results / f"{table.name}.{side}.json"


def measure(table: Table, side: str, file: Path) -> None:
    with scratch_folder() as folder:
        seconds = SIDES[side](table, folder)
        result = Result(error_of(table, folder / PREDICTIONS), seconds)
    (partial_file := file.with_suffix(".partial")).write_text(json.dumps(asdict(result)))
    partial_file.replace(file)
    print(f"{table.name}, {side}: {result.error:.4g} in {seconds:.0f} s", flush=True)


def print_table(names: Sequence[str], results: Mapping[tuple[str, str], Result]) -> None:
    """Each cell has the error, its ratio to tuned LightGBM's, and the seconds."""
    ratios = {
        (name, side): result.error / results[name, REFERENCE].error
        for (name, side), result in results.items()
        if (name, REFERENCE) in results
    }

    def cell(name: str, side: str) -> str:
        if (result := results.get((name, side))) is None:
            return "not measured"
        ratio = f" ({ratios[name, side]:.3f})" if (name, side) in ratios else ""
        return f"{result.error:#.4g}{ratio}, {result.seconds:.0f} s"

    def summary(side: str, summarize: Callable[[list[float]], float]) -> str:
        own = [ratios[name, side] for name in names if (name, side) in ratios]
        partly = f" (of {len(own)})" if len(own) < len(names) else ""
        return f"{summarize(own):.3f}{partly}" if own else ""

    rows = [["table", *TITLES.values()], ["---"] * (1 + len(SIDES))]
    rows += [[name, *(cell(name, side) for side in SIDES)] for name in names]
    rows.append(["ratio, geometric mean", *(summary(s, statistics.geometric_mean) for s in SIDES)])
    rows.append(["worst ratio", *(summary(side, max) for side in SIDES)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("assets", type=Path)
    parser.add_argument("--tables", nargs="+", metavar="NAME", help="by default, all")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=SIDES, help="those to measure")
    parser.add_argument("--results", type=Path, default=Path("outputs/tables-benchmark"))
    arguments = parser.parse_args()
    root = arguments.assets.absolute() / "data/tables"
    if not (index := root / "index.csv").is_file():
        parser.error(f"there is no {index}")
    known = {
        row["name"]: Table(row["name"], row["target"], row["task"], root / row["name"])
        for row in read_rows(index)
    }
    if unknown := set(arguments.tables or ()) - set(known):
        parser.error(f"{index} has {', '.join(known)}, but not {', '.join(sorted(unknown))}")
    tables = [known[name] for name in arguments.tables or known]
    arguments.results.mkdir(parents=True, exist_ok=True)
    results = {}
    for side in SIDES:
        for table in tables:
            file = result_file(arguments.results, table, side)
            if side in arguments.sides and not file.exists():
                measure(table, side, file)
            if file.exists():
                results[table.name, side] = Result(**json.loads(file.read_text()))
    print_table([table.name for table in tables], results)


if __name__ == "__main__":
    main()
