"""Reads a folder as a tracker shows it: one run, or a sweep with a child for each trial.

Everything here is free of secrets, and is read from the files only when it is asked for.
"""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

from tpuexp.config.keys import assign, flatten
from tpuexp.config.yaml_files import to_yaml
from tpuexp.core import atomic
from tpuexp.core.redaction import without_secrets
from tpuexp.runs.folder import Folder
from tpuexp.runs.history import scalars
from tpuexp.runs.result import TrialRecord
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.trackers.redaction import public_config, public_text
from tpuexp.typing import JsonObject

RUNNING = "running"

_RESULT_NUMBERS = ("seconds", "best_epoch", "parameters", "latency_ms")
_RESULT_FACTS = ("metric", "reason", "stopped", "best_study", "best_trial", "device")
_RESULT_CAVEATS = ("trained_on_validation", "chosen_on_validation")
_SPACE = "search.space."
_WATCHED_FILES = ("config.yaml", "result.json", "metrics.jsonl")


@dataclass(frozen=True)
class Epoch:
    number: int
    time: float
    values: dict[str, float]


@dataclass(frozen=True)
class TrackedRun:
    folder: RunFolder
    """A sweep's folder is read as a run's, since its config, result and report have those names."""
    kind: Literal["run", "sweep", "study", "trial", "seed", "ensemble"]
    name: str
    is_live: bool
    """Whether a job is working in the outermost folder."""
    parent: "TrackedRun | None" = None
    trial: TrialRecord | None = None

    @cached_property
    def root(self) -> "TrackedRun":
        return self.parent.root if self.parent else self

    @cached_property
    def key(self) -> str:
        """Its path within the outermost folder."""
        return self.folder.path.relative_to(self.root.folder.path).as_posix()

    @cached_property
    def version(self) -> object:
        """A value that changes with anything that is sent. Take it before reading the rest."""
        return [*map(self._modified, _WATCHED_FILES)], self.trial, self.is_live

    @cached_property
    def state(self) -> str:
        """`running`, a run's status, or a trial's state."""
        if self.trial and self.trial.state != "interrupted":
            return self.trial.state
        stored = str(self._result.get("status", "interrupted"))
        has_ended = self.kind == "seed" and stored != "interrupted"
        return RUNNING if self.is_live and not has_ended else stored

    @property
    def started(self) -> float:
        first = [row["time"] - row["seconds"] for row in self._history[:1]]
        return min([self._modified("config.yaml") or self.ended, *first])

    @property
    def ended(self) -> float:
        own = self._modified("result.json") or self._modified("config.yaml")
        return own or (self.parent.ended if self.parent else 0.0)

    @cached_property
    def first_start(self) -> JsonObject:
        """The command that began the job, and its git commit, if the folder records them."""
        if self.parent:
            return self.root.first_start
        return dict(next(iter(self.folder.manifest.get("starts", ())), {}))

    @cached_property
    def tags(self) -> list[str]:
        return self.root.tags if self.parent else list(self.setting("tags"))

    def setting(self, key: str) -> list[str]:
        """Return `tags` or `trackers`. Those of a sweep are those of all its studies."""
        return list(dict.fromkeys(item for own in self._configs for item in own.get(key, ())))

    @cached_property
    def config(self) -> JsonObject:
        """Its settings. A sweep has those that all its trials share."""
        first, *others = map(flatten, self._configs)
        space = (key for own in (first, *others) for key in own if key.startswith(_SPACE))
        searched = {key.removeprefix(_SPACE).removesuffix(".sweep") for key in space}
        config: JsonObject = {}
        for key, value in first.items():
            is_shared = key not in searched and all(own.get(key) == value for own in others)
            if is_shared and value not in (None, [], {}) and key not in ("tags", "trackers"):
                assign(config, key, value)
        if self.trial and not first:  # it was infeasible, and so never started
            for key, value in self.trial.params.items():
                assign(config, key, value)
        return public_config(config)

    @property
    def epochs(self) -> list[Epoch]:
        def values(row: JsonObject) -> dict[str, float]:
            return scalars(row) | {key: row[key] for key in ("fold", "epoch") if key in row}

        return [Epoch(row["epoch"], row["time"], values(row)) for row in self._history]

    @cached_property
    def scores(self) -> dict[str, float]:
        """The scores of its best epoch or trial, with the time and the size."""
        if self.state == RUNNING and not self._is_sweep:
            return {}
        result, metrics = self._result, self._result.get("metrics", {})
        scores = {key: result.get(key) for key in _RESULT_NUMBERS} | metrics.get("validation", {})
        scores |= {f"test/{name}": value for name, value in metrics.get("test", {}).items()}
        if self.trial:  # whose scores are means, if it has several seeds
            scores |= self.trial.measures | {"seconds": self.trial.seconds}
            scores |= {f"std/{name}": value for name, value in self.trial.deviations.items()}
        scores |= {f"trials/{state}": count for state, count in result.get("trials", {}).items()}
        return {f"result/{name}": value for name, value in scores.items() if value is not None}

    @cached_property
    def facts(self) -> dict[str, str]:
        """Its state, and what else is known of it in words. One that does not apply is empty."""
        result = {} if self.state == RUNNING else self._result
        facts = {key: result.get(key) for key in _RESULT_FACTS}
        facts |= {key: "true" for key in _RESULT_CAVEATS if result.get(key)}
        best = public_config(result.get("params", {}))
        facts |= {f"best.{key}": value for key, value in best.items()}
        if self.trial:
            facts["reason"] = self.trial.reason
        if not self.parent:
            facts |= {key: self.first_start.get(key) for key in ("command", "commit", "dirty")}
        facts |= {"kind": self.kind, "state": self.state}
        texts = {key: "" if value is None else str(value) for key, value in facts.items()}
        return texts | {"reason": without_secrets(self._public(texts["reason"]))}

    @cached_property
    def file_digests(self) -> dict[str, str]:
        """The digests of its `report` and `model`, once it has ended. A trial sends neither."""
        if self.is_live or self.kind in ("trial", "seed"):
            return {}
        files = {"report": self.folder.report_file}
        if (result := self._best.read_result()) and result.status == "complete":
            files["model"] = self._best.model_file
        return {name: _digest(file) for name, file in files.items() if file.is_file()}

    def report(self) -> str:
        return self._public(self.folder.report_file.read_text(encoding="utf-8"))

    @contextmanager
    def model_folder(self) -> Iterator[Path]:
        """Yield a run folder with only what predicting needs, and so with none of the examples."""
        best = self._best
        with tempfile.TemporaryDirectory() as scratch:
            (copy := Path(scratch, "run")).mkdir()
            shutil.copyfile(best.model_file, copy / best.model_file.name)
            shutil.copyfile(best.path / "result.json", copy / "result.json")
            atomic.write_text(copy / "config.yaml", to_yaml(public_config(best.read_config())))
            manifest = {key: value for key, value in best.manifest.items() if key != "starts"}
            atomic.write_json(copy / "manifest.json", manifest)
            yield copy

    def children(self) -> Iterator["TrackedRun"]:
        if self.kind == "trial":
            for path in sorted(self.folder.path.glob("seeds/[0-9]*")):
                name = f"{self.name} seed {path.name}"
                yield TrackedRun(RunFolder(path), "seed", name, self.is_live, self)
        if not self._is_sweep:
            return
        sweep, prefix = SweepFolder(self.folder.path), f"{self.name} " if self.parent else ""
        for name in self._studies:
            if (study := sweep.study(name)).has_trials:
                yield TrackedRun(RunFolder(study.path), "study", name, self.is_live, self)
        records = {own["number"]: TrialRecord(**own) for own in self._standings.get("trials", ())}
        for number in sorted({*records, *(number for number, _ in sweep.started_runs())}):
            name, record = f"{prefix}trial {number}", records.get(number)
            yield TrackedRun(sweep.trial(number), "trial", name, self.is_live, self, record)
        if sweep.ensemble.has_config and not self.is_live:
            yield TrackedRun(sweep.ensemble, "ensemble", f"{prefix}ensemble", self.is_live, self)

    @property
    def has_begun(self) -> bool:
        """Whether there is something to send. A job that is refused before that leaves no run."""
        if self._is_sweep:
            return any(self.children())
        is_given_up = self.trial is not None and self.trial.state != "interrupted"
        return is_given_up or bool(self._modified("config.yaml"))

    @property
    def _is_sweep(self) -> bool:
        return self.kind in ("sweep", "study")

    @property
    def _best(self) -> RunFolder:
        return SweepFolder(self.folder.path).best if self._is_sweep else self.folder

    @cached_property
    def _studies(self) -> list[str]:
        return list(self.folder.manifest.get("studies", ())) if self.kind == "sweep" else []

    @cached_property
    def _configs(self) -> list[JsonObject]:
        modified = self._modified("config.yaml")
        config = _read_config(self.folder.path, modified) if modified else {}
        return [config[name] for name in self._studies] or [config]

    @cached_property
    def _standings(self) -> JsonObject:
        return self.folder.read("standings.json") if self._is_sweep else {}

    @cached_property
    def _result(self) -> JsonObject:
        return self.folder.read("result.json")

    @cached_property
    def _history(self) -> list[JsonObject]:
        return self.folder.read_history()

    def _modified(self, name: str) -> float:
        with suppress(FileNotFoundError):
            return (self.folder.path / name).stat().st_mtime
        return 0.0

    def _public(self, text: str) -> str:
        for config in self._configs:
            text = public_text(text, config)
        return text


def read_runs(path: Path, name: str, *, is_live: bool) -> list[TrackedRun]:
    """Return the runs of a folder that have begun, each after its parent."""

    def tree(run: TrackedRun) -> Iterator[TrackedRun]:
        if run.has_begun:
            yield run
            for child in run.children():
                yield from tree(child)

    folder = RunFolder(path)
    if not folder.has_config:
        return []
    return list(tree(TrackedRun(folder, folder.manifest["kind"], name, is_live)))


@lru_cache(maxsize=1024)  # parsing YAML would take most of the time of each look at a sweep
def _read_config(folder: Path, modified: float) -> JsonObject:
    return Folder(folder).read_config()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
