"""Finds or creates an output folder, and holds what run and sweep folders have in common."""

import json
import os
import platform
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import ClassVar

from tpuexp.config.yaml_files import read_yaml, to_dict, to_yaml
from tpuexp.core import atomic
from tpuexp.core.context import current_context
from tpuexp.core.errors import ConfigError, UserError, disk_full, some
from tpuexp.runs.remote.staging import download_folder, staged_folder
from tpuexp.runs.result import FORMAT
from tpuexp.typing import JsonObject

RESTORE = "Restore it from a copy, or make it again in another folder."
_DIFFERENCES_SHOWN = 6
_RESUMES_KEPT = 20
_PACKAGES = ("tpuexp", "tensorflow", "keras", "optuna", "hydra-core", "numpy", "pillow")
OUR_NAMES = (
    *("config.yaml", "result.json", "metrics.jsonl", "model.keras", "train.log", "tensorboard"),
    *("checkpoints", "trials.csv", "study.db", "best", "trials", "studies", "workers"),
    *("report.html", "findings.json", "explanation.json", "standings.json"),
    *("ensemble", "scores.npz", "out_of_fold.csv", "trackers"),
)


class Folder:
    """A folder of results. Its manifest marks it as tpuexp's, and says of which kind."""

    kind: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self.path = path
        self.report_file = path / "report.html"

    @property
    def manifest(self) -> JsonObject:
        return read_json(self.path / "manifest.json")

    @property
    def is_started(self) -> bool:
        return (self.path / "manifest.json").is_file()

    def start(self, config: Mapping[str, object], **facts: object) -> None:
        """Write the config, and a manifest with these facts."""
        self.path.mkdir(parents=True, exist_ok=True)
        manifest = {"format": FORMAT, "kind": self.kind, "versions": _versions(), **facts}
        if starts := self._starts():
            manifest["starts"] = starts
        # The manifest marks the folder as ours, so it comes first.
        atomic.write_json(self.path / "manifest.json", manifest)
        atomic.write_text(self.path / "config.yaml", to_yaml(config))

    def record_start(self, **facts: object) -> None:
        """Record the current command with these facts about it, if the folder has been started."""
        if self.is_started and (starts := self._starts(**facts)):
            atomic.write_json(self.path / "manifest.json", self.manifest | {"starts": starts})

    def _starts(self, **facts: object) -> list[JsonObject]:
        """Return the command that began it and the latest that resumed it, with the current one."""
        starts: list[JsonObject] = self.manifest.get("starts", []) if self.is_started else []
        if invocation := current_context().invocation:
            own = next(
                (start for start in starts if invocation.record.items() <= start.items()), {}
            )
            if not own:
                starts.append(own)
            own.update(invocation.record, **facts)
        return starts[:1] + starts[1:][-_RESUMES_KEPT:]

    def read_config(self) -> JsonObject:
        file = self.path / "config.yaml"
        try:
            config = to_dict(read_yaml(file), resolve=True)
        except ConfigError as error:
            raise UserError(f"{file} is damaged.", error.args[0], RESTORE) from error
        if "problem" in config:
            config["problem"].setdefault("data_rules", 1)  # it was written before the key existed
        return config

    def retag(self, tags: list[str]) -> None:
        """Replace the tags of a job that has ended."""
        config = to_dict(read_yaml(self.path / "config.yaml"), resolve=True)
        if config.get("tags", []) != tags:
            atomic.write_text(self.path / "config.yaml", to_yaml(config | {"tags": tags}))

    @property
    def has_config(self) -> bool:
        return self.is_started and (self.path / "config.yaml").is_file()

    def read(self, name: str) -> JsonObject:
        """Return one of its JSON files, or an empty dict if that is not written yet."""
        return read_json(self.path / name) if (self.path / name).is_file() else {}

    def check_is_ours(self) -> None:
        """Refuse a folder in which we would overwrite someone else's files."""
        if self.is_started:
            kind = self.manifest.get("kind")
            if kind != self.kind:
                raise UserError(
                    f"{self.path} holds a {kind}, and this command makes a {self.kind}.",
                    "Choose another out=.",
                )
        elif clashes := [name for name in OUR_NAMES if os.path.lexists(self.path / name)]:
            raise UserError(
                f"{self.path} is not tpuexp's, and its {some(clashes)} would be overwritten.",
                "Choose another out=.",
            )

    def refuse_differences(self, stored: JsonObject, wanted: JsonObject) -> None:
        """Refuse to resume with settings other than the stored ones, listing what differs."""
        absent = "(not set)"
        differences = [
            f"  {key}: {stored.get(key, absent)} there, {wanted.get(key, absent)} now"
            for key in {**stored, **wanted}
            if stored.get(key, absent) != wanted.get(key, absent)
        ]
        if differences:
            shown = differences[:_DIFFERENCES_SHOWN]
            if len(differences) > len(shown):
                shown.append(f"  and {len(differences) - len(shown)} more")
            raise UserError(
                f"{self.path} holds a different experiment:",
                *shown,
                "Undo the change to resume it, or choose another out=.",
            )


@contextmanager
def output_folder(out: str | None, name: str) -> Iterator[Path]:
    """Yield the folder that `out` names, or a new dated one. A new folder left empty is removed.

    For a URL it is a local copy, whose changes are uploaded.
    """
    if out and "://" in out:
        with staged_folder(out, OUR_NAMES) as local_copy:
            yield local_copy
        return
    path = Path(out or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}").absolute()
    new_parents = [folder for folder in path.parents if not os.path.lexists(folder)]
    is_new = not (out and os.path.lexists(path))
    path = _make_writable(path, is_named=bool(out))
    try:
        yield path
    finally:
        if is_new:
            with suppress(OSError):  # it is not empty
                for folder in (path, *new_parents):
                    folder.rmdir()


def kind_of(path: Path) -> str:
    """Return "run" or "sweep", or raise a UserError if the folder is neither."""
    if not (folder := Folder(path)).is_started:
        state = "is not a run or sweep folder" if path.exists() else "does not exist"
        raise UserError(f"{path} {state}.", "Give the folder that tpuexp named when it trained.")
    return str(folder.manifest["kind"])


def readable_folder(location: str, *, with_trials: bool = False) -> Path:
    """Return a run or sweep folder. For a URL, download its models, results and studies."""
    if "://" not in location:
        return Path(location).expanduser().absolute()
    left_out = ["checkpoints", "tensorboard", "workers"]
    if not with_trials:
        left_out.append("trials")
    return download_folder(location, OUR_NAMES, left_out)


def _make_writable(path: Path, *, is_named: bool) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_named:
            path.mkdir(exist_ok=True)
        else:
            path = _make_unique_folder(path)
        with tempfile.TemporaryFile(dir=path):
            return path
    except OSError as error:
        in_the_way = isinstance(error, FileExistsError | NotADirectoryError)
        reason = "a file is in the way" if in_the_way else error.strerror
        raise disk_full(error) or UserError(
            f"Cannot write to {path}: {reason}.", "Choose a folder that you can write to with out=."
        ) from error


def read_json(path: Path) -> JsonObject:
    """Read one of tpuexp's JSON files, refusing one that is damaged or of a newer format."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = int(content["format"])
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by tpuexp.", RESTORE) from error
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, from a newer tpuexp. Upgrade to read it.")
    return dict(content)


def _make_unique_folder(wanted: Path) -> Path:
    path, number = wanted, 1
    while True:
        with suppress(FileExistsError):
            path.mkdir()
            return path
        number += 1
        path = wanted.with_name(f"{wanted.name}_{number}")


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in metadata.distributions(name=package):
            versions[package] = distribution.version
    return versions
