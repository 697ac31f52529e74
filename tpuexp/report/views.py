"""A run or a study as its folder tells it. Reading one needs no plugin, data or TensorFlow."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tpuexp.config.hparams import HParams
from tpuexp.config.validation import validate
from tpuexp.core.errors import UserError
from tpuexp.runs.result import UNFINISHED, RunResult, TrialRecord
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import RERUN_TO_UPDATE, SweepFolder
from tpuexp.search.space import Choices, Interval


class RunFacts:
    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)
        self.result = self.folder.read_result() or RunResult("interrupted", "", reason=UNFINISHED)
        self.history = self.folder.read_history()

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.folder.read_config()

    @cached_property
    def hparams(self) -> HParams:
        return validate(HParams, self.config["hparams"], "hparams")

    @cached_property
    def data(self) -> dict[str, Any]:
        return dict(self.folder.manifest["data"])

    @cached_property
    def findings(self) -> dict[str, Any]:
        """By output. Only a run that saved a model has any."""
        return dict(self.folder.read("findings.json").get("outputs", {}))

    @property
    def last_stage(self) -> list[dict[str, Any]]:
        return [row for row in self.history if row.get("stage") == self.history[-1].get("stage")]


@dataclass(frozen=True)
class StudyFacts:
    name: str
    folder: SweepFolder
    goals: dict[str, str]
    budget: int | None
    space: dict[str, Interval | Choices]
    trials: list[TrialRecord]
    ranked: list[TrialRecord]
    front: list[TrialRecord]

    @classmethod
    def of(cls, name: str, folder: SweepFolder) -> "StudyFacts":
        has_trials, stored = (folder.path / "trials.csv").exists(), folder.read("standings.json")
        if has_trials and not stored:
            raise UserError(f"{folder.path} has no standings.json.", RERUN_TO_UPDATE)
        trials = {trial["number"]: TrialRecord(**trial) for trial in stored.get("trials", ())}
        space = {
            key: Interval(**domain) if "low" in domain else Choices(**domain)
            for key, domain in stored.get("space", {}).items()
        }
        ranked, front = ([trials[n] for n in stored.get(key, ())] for key in ("ranked", "front"))
        aims = stored.get("goals", {}), stored.get("budget"), space
        return cls(name, folder, *aims, list(trials.values()), ranked, front)

    @property
    def metric(self) -> str:
        return next(iter(self.goals), "")

    @property
    def sign(self) -> int:
        """Of an improvement."""
        return 1 if self.goals.get(self.metric) == "maximize" else -1

    @property
    def best_run(self) -> RunFacts | None:
        """From `best/`, which is all that a copy from a bucket has."""
        folders = [self.folder.best, *(self.folder.trial(t.number) for t in self.ranked[:1])]
        return next((RunFacts(folder.path) for folder in folders if folder.has_config), None)


def studies_in(path: Path) -> list[StudyFacts]:
    folder = SweepFolder(path)
    names = folder.manifest.get("studies")
    if names is None:
        return [StudyFacts.of("", folder)]
    return [StudyFacts.of(name, folder.study(name)) for name in names]


UNSEEN = "(not in training)"


@dataclass(frozen=True)
class ClassRow:
    name: str
    trained_on: int
    examples: int
    predicted: int
    right: int

    @property
    def precision(self) -> float:
        return self.right / max(self.predicted, 1)

    @property
    def recall(self) -> float:
        return self.right / max(self.examples, 1)

    @property
    def f1(self) -> float:
        return 2 * self.right / max(self.examples + self.predicted, 1)


def class_rows(found: dict[str, Any]) -> list[ClassRow]:
    """In the order of the matrix. The last stands for all that training never saw."""
    examples, predicted, right = Counter[int](), Counter[int](), Counter[int]()
    for truth, guess, count in found["confusion"]:
        examples[truth] += count
        predicted[guess] += count
        right[truth] += count * (truth == guess)
    classes = enumerate(zip([*found["names"], UNSEEN], [*found["trained_on"], 0], strict=True))
    return [ClassRow(name, n, examples[i], predicted[i], right[i]) for i, (name, n) in classes]


def confused_pairs(found: dict[str, Any]) -> list[tuple[ClassRow, ClassRow, int]]:
    """The truth, what it was taken for, and how often; the commonest first."""
    rows = class_rows(found)
    pairs = [(rows[t], rows[guess], count) for t, guess, count in found["confusion"] if t != guess]
    return sorted(pairs, key=lambda pair: (-pair[2], pair[0].examples))
