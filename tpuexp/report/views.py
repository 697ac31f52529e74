"""Read-only views of run and study folders. They need no plugin, data or TensorFlow."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

from tpuexp.config.hparams import HParams
from tpuexp.config.validation import validate
from tpuexp.core.errors import UserError
from tpuexp.report.formatting import format_number
from tpuexp.runs.folder import kind_of
from tpuexp.runs.result import UNFINISHED, RunResult, TrialRecord
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import RERUN_TO_UPDATE, SweepFolder
from tpuexp.search.space import Choices, Interval
from tpuexp.typing import JsonObject

Scores = Mapping[str, Mapping[str, float]]
"""Each split's metrics."""


class RunView:
    """A run as its folder records it, whether or not it has finished."""

    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)
        self.result = self.folder.read_result() or RunResult("interrupted", "", reason=UNFINISHED)
        self.history = self.folder.read_history()

    @cached_property
    def config(self) -> JsonObject:
        return self.folder.read_config()

    @cached_property
    def hparams(self) -> HParams:
        hparams = validate(HParams, self.config["hparams"], "hparams")
        splits = ["train", "validation"] if self.trained_on_validation else ["train"]
        return hparams.sized(sum(self.result.examples.get(split, 0) for split in splits))

    @property
    def trained_on_validation(self) -> bool:
        """Whether its validation scores are too high to compare. It is known from the start."""
        return bool(self.config["problem"].get("train_on_validation"))

    @cached_property
    def data(self) -> JsonObject:
        return dict(self.folder.manifest["data"])

    @cached_property
    def error_analysis(self) -> JsonObject:
        """The error analysis of each output. It is empty unless the run saved a model."""
        return dict(self.folder.read("findings.json").get("outputs", {}))

    @cached_property
    def explanation(self) -> JsonObject:
        """What the model relies on. It is empty unless that has been measured."""
        return self.folder.read("explanation.json")

    @property
    def fold_count(self) -> int:
        return int(self.config["problem"].get("folds") or 0)

    @property
    def validation_name(self) -> str:
        return "out-of-fold" if self.fold_count else "validation"

    @cached_property
    def histories(self) -> list[list[JsonObject]]:
        """Each fold's rows, with its own epochs counted from 1. Without folds there is one list."""
        folds = groupby(self.history, lambda row: row.get("fold"))
        return [[row | {"epoch": n} for n, row in enumerate(rows, 1)] for _, rows in folds]

    @property
    def best_epochs(self) -> list[int | None]:
        """The best epoch of each of `histories`. A fold that is still training has none."""
        known = [fold["best_epoch"] for fold in self.result.folds] or [self.result.best_epoch]
        return [*known, *[None] * len(self.histories)][: len(self.histories)]

    @property
    def settings(self) -> JsonObject:
        """Its config to compare, without the hparams if it has ended without an epoch."""
        config = dict(self.config)
        if self.result.status == "complete" and not self.history:
            config["hparams"] = {"class_weights": config["hparams"].get("class_weights", "none")}
        if self.result.members:
            config["model"] = {"name": config["model"]["name"]}
        return config


def fold_spread(result: RunResult, metric: str) -> float | None:
    """Return the standard deviation of a metric over the folds, if there are several."""
    values = [fold["metrics"][metric] for fold in result.folds if metric in fold["metrics"]]
    return statistics.stdev(values) if len(values) > 1 else None


def scores_by_column(result: RunResult) -> dict[str, dict[str, float]]:
    """Return each split's scores, and then those of the baseline on each."""
    baselines = result.baseline.items()
    name = "naive" if is_forecast(result.metrics) else "baseline"
    titled = {f"{split} {name}" if len(baselines) > 1 else name: s for split, s in baselines}
    return result.metrics | titled


def is_forecast(metrics: Scores) -> bool:
    return any(name.rpartition("/")[2] == "mase" for own in metrics.values() for name in own)


def lost_to_naive(metrics: Scores, baseline: Scores, subject: str = "this model") -> Iterator[str]:
    """Yield a sentence for each split on which a forecast is worse by both MAE and RMSE."""
    for split, naive in baseline.items() if is_forecast(metrics) else ():
        own = metrics.get(split, {})
        for name in (name for name in naive if name.rpartition("/")[2] == "mae"):
            keys = name, name.removesuffix("mae") + "rmse"
            if all(own.get(key, -1) > naive[key] for key in keys):
                yield (
                    f"On the {split} split, {subject} loses to the seasonal naive forecast: its "
                    f"{name} is {format_number(own[name])}, against {format_number(naive[name])}."
                )


@dataclass(frozen=True)
class StudyView:
    """One study of a sweep, as its `standings.json` records it."""

    name: str
    folder: SweepFolder
    goals: dict[str, str]
    budget: int | None
    space: dict[str, Interval | Choices]
    trials: list[TrialRecord]
    ranked: list[TrialRecord]
    """The complete trials, best first."""
    pareto_front: list[TrialRecord]
    near_best: Sequence[int] = ()
    """The numbers of the trials that the folds cannot tell from the best."""

    @classmethod
    def load(cls, name: str, folder: SweepFolder) -> "StudyView":
        has_trials, stored = (folder.path / "trials.csv").exists(), folder.read("standings.json")
        if has_trials and not stored:
            raise UserError(f"{folder.path} has no standings.json.", RERUN_TO_UPDATE)
        trials = {trial["number"]: TrialRecord(**trial) for trial in stored.get("trials", ())}
        space = {
            key: Interval(**domain) if "low" in domain else Choices(**domain)
            for key, domain in stored.get("space", {}).items()
        }
        return cls(
            name,
            folder,
            goals=stored.get("goals", {}),
            budget=stored.get("budget"),
            space=space,
            trials=list(trials.values()),
            ranked=[trials[number] for number in stored.get("ranked", ())],
            pareto_front=[trials[number] for number in stored.get("front", ())],
            near_best=stored.get("near_best", ()),
        )

    @property
    def metric(self) -> str:
        return next(iter(self.goals), "")

    @property
    def is_portfolio(self) -> bool:
        """Whether its trials are recipes, each with its own model and keys, and not in a space."""
        return any("model" in trial.params for trial in self.trials)

    @property
    def keys(self) -> list[str]:
        """The keys that get a column each in a table of trials."""
        return ["model"] if self.is_portfolio else list(self.space)

    @property
    def sign(self) -> int:
        """1 if a higher metric is better, and otherwise -1."""
        return 1 if self.goals.get(self.metric) == "maximize" else -1

    @property
    def best_run(self) -> RunView | None:
        """The best trial. `best/` comes first, since a copy from a bucket has no other."""
        folders = [self.folder.best, *(self.folder.trial(t.number) for t in self.ranked[:1])]
        return next((RunView(folder.path) for folder in folders if folder.has_config), None)


def load_ensemble(sweep: SweepFolder) -> RunView | None:
    return RunView(sweep.ensemble.path) if sweep.ensemble.read_result() else None


def load_studies(path: Path) -> list[StudyView]:
    """Return the studies of a sweep. A run has none, nor has a sweep that is still preparing."""
    folder = SweepFolder(path)
    if not folder.has_config or kind_of(path) != "sweep":
        return []
    names = folder.manifest.get("studies")
    if names is None:
        return [StudyView.load("", folder)]
    return [StudyView.load(name, folder.study(name)) for name in names]


@dataclass(frozen=True)
class ClassScores:
    """One class's counts: in the training split, and in the validation confusion matrix."""

    name: str
    trained_on: int
    examples: int
    predicted: int
    correct: int

    @property
    def precision(self) -> float:
        return self.correct / max(self.predicted, 1)

    @property
    def recall(self) -> float:
        return self.correct / max(self.examples, 1)

    @property
    def f1(self) -> float:
        return 2 * self.correct / max(self.examples + self.predicted, 1)


def class_scores(analysis: JsonObject) -> list[ClassScores]:
    """Return a row for each class. The last row stands for all classes not seen in training."""
    examples, predicted, correct = Counter[int](), Counter[int](), Counter[int]()
    for truth, guess, count in analysis["confusion"]:
        examples[truth] += count
        predicted[guess] += count
        if truth == guess:
            correct[truth] += count
    names, counts = [*analysis["names"], "(not in training)"], [*analysis["trained_on"], 0]
    classes = enumerate(zip(names, counts, strict=True))
    return [ClassScores(name, n, examples[i], predicted[i], correct[i]) for i, (name, n) in classes]


def confused_pairs(analysis: JsonObject) -> list[tuple[ClassScores, ClassScores, int]]:
    """Return the true class, predicted class and count of each confusion, most common first."""
    rows = class_scores(analysis)
    pairs = [(rows[t], rows[p], count) for t, p, count in analysis["confusion"] if t != p]
    return sorted(pairs, key=lambda pair: (-pair[2], pair[0].examples))
