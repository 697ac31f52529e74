"""What run and sweep folders share: a config, a manifest, a result, and one owner."""

import json
import os
import platform
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

from omegaconf import OmegaConf

from tpuexp.config.yaml_files import read_yaml, to_yaml
from tpuexp.core import atomic
from tpuexp.core.errors import UserError, disk_full, some
from tpuexp.runs.remote.staging import fetched, staged
from tpuexp.runs.result import FORMAT

_PACKAGES = ("tpuexp", "tensorflow", "keras", "optuna", "hydra-core", "numpy", "pillow")
_OUR_NAMES = (
    *("config.yaml", "result.json", "metrics.jsonl", "model.keras", "train.log", "tensorboard"),
    *("checkpoints", "trials.csv", "study.db", "best", "trials", "studies", "workers"),
    *("report.html", "findings.json", "standings.json"),
)


class Folder:
    kind: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def manifest(self) -> dict[str, Any]:
        return read_json(self.path / "manifest.json")

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def is_started(self) -> bool:
        return (self.path / "manifest.json").is_file()

    def start(self, config: Mapping[str, Any], **facts: Any) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        manifest = {"format": FORMAT, "kind": self.kind, "versions": _versions(), **facts}
        # The manifest marks the folder as ours, so it comes first.
        atomic.write_json(self.path / "manifest.json", manifest)
        atomic.write_text(self.path / "config.yaml", to_yaml(config))

    def read_config(self) -> dict[str, Any]:
        config = OmegaConf.create(read_yaml(self.path / "config.yaml"))
        resolved: Any = OmegaConf.to_container(config, resolve=True)
        return dict(resolved)

    @property
    def has_config(self) -> bool:
        return self.is_started and (self.path / "config.yaml").is_file()

    def read(self, name: str) -> dict[str, Any]:
        """One of its JSON files; nothing, if that is not written yet."""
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
        elif clashes := [name for name in _OUR_NAMES if os.path.lexists(self.path / name)]:
            raise UserError(
                f"{self.path} is not tpuexp's, and its {some(clashes)} would be overwritten.",
                "Choose another out=.",
            )

    def refuse_differences(self, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        absent = "(not set)"
        differences = [
            f"  {key}: {stored.get(key, absent)} there, {wanted.get(key, absent)} now"
            for key in {**stored, **wanted}
            if stored.get(key, absent) != wanted.get(key, absent)
        ]
        if differences:
            more = [f"  and {len(differences) - 6} more"] if len(differences) > 6 else []
            raise UserError(
                f"{self.path} holds a different experiment:",
                *differences[:6],
                *more,
                "Undo the change to resume it, or choose another out=.",
            )


@contextmanager
def output_folder(out: str | None, name: str) -> Iterator[Path]:
    """The folder that `out` names, or a new dated one. If we made it in vain, it is removed.

    For a URL it is a local stand-in, whose changes are sent there.
    """
    if out and "://" in out:
        with staged(out, _OUR_NAMES) as stand_in:
            yield stand_in
        return
    path = Path(out or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}").absolute()
    missing = [folder for folder in path.parents if not os.path.lexists(folder)]
    is_new = not (out and os.path.lexists(path))
    path = _writable(path, is_named=bool(out))
    try:
        yield path
    finally:
        with suppress(OSError):  # it is not empty
            for folder in [path] * is_new + missing:
                folder.rmdir()


def kind_of(path: Path) -> str:
    if not (folder := Folder(path)).is_started:
        state = "is not a run or sweep folder" if path.exists() else "does not exist"
        raise UserError(f"{path} {state}.", "Give the folder that tpuexp named when it trained.")
    return str(folder.manifest["kind"])


def readable_folder(location: str, *, with_trials: bool = False) -> Path:
    """A run or sweep folder; for a URL, a copy of its models, results and studies."""
    if "://" not in location:
        return Path(location).expanduser().absolute()
    left_out = ["checkpoints", "tensorboard", "workers", *["trials"] * (not with_trials)]
    return fetched(location, _OUR_NAMES, left_out)


def _writable(path: Path, *, is_named: bool) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_named:
            path.mkdir(exist_ok=True)
        else:
            path = _new_folder(path)
        with tempfile.TemporaryFile(dir=path):
            return path
    except OSError as error:
        in_the_way = isinstance(error, FileExistsError | NotADirectoryError)
        reason = "a file is in the way" if in_the_way else error.strerror
        raise disk_full(error) or UserError(
            f"Cannot write to {path}: {reason}.", "Choose a folder that you can write to with out=."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = int(content["format"])
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by tpuexp.") from error
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, from a newer tpuexp. Upgrade to read it.")
    return dict(content)


def _new_folder(wanted: Path) -> Path:
    for attempt in count(1):
        path = wanted if attempt == 1 else wanted.with_name(f"{wanted.name}_{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in metadata.distributions(name=package):
            versions[package] = distribution.version
    return versions
