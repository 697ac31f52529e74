"""Keeps a command from writing over what it reads, over a run's data, or over a run's own files.

Paths are compared as files and not as text, so that no link or other spelling gets past.
"""

import fnmatch
import glob
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tpuexp.config.experiment import Experiment
from tpuexp.core.errors import UserError
from tpuexp.runs.folder import OUR_NAMES, Folder
from tpuexp.runs.identity import locations

FRAMES = "frames"
_WRITTEN_NAMES = (
    *OUR_NAMES,
    *("manifest.json", "compression.json", "initial.keras", ".lock", ".locks", ".stages"),
)
_LOCAL_SCHEMES = ("file://", "local://", "sqlite:///")


@dataclass(frozen=True)
class Input:
    """A file, folder or glob that must be left as it is."""

    location: str
    role: str
    """What messages call it."""
    reads_any_file: bool = True
    """Whether it is read in full. If not, a folder may also hold files that are no data."""
    is_read_again: bool = True
    """Whether a file that is added to it would change the data of a run."""

    @property
    def path(self) -> Path:
        location = self.location
        for scheme in _LOCAL_SCHEMES:
            location = location.removeprefix(scheme)
        return _real(os.path.expanduser(location))  # noqa: PTH111 - this one never raises

    def is_replaced_by(self, destination: Path) -> bool:
        """Return whether writing this file, or this whole folder, would replace any of it."""
        if not destination.exists():
            return False
        if destination.is_dir():
            return any(_is_within(_real(match), destination) for match in self._matches())
        files = list(self._matches())
        if self.reads_any_file:
            files += [file for match in files if match.is_dir() for file in match.rglob("*")]
        return any(_is_same(file, destination) for file in files)

    def would_include(self, destination: Path) -> bool:
        """Return whether a new file there would be read as part of it."""
        if not self.reads_any_file:
            return False
        folder, pattern = self._split()
        for path in (destination, *destination.parents):
            if _is_same(path, folder):
                parts = destination.relative_to(path).parts
                is_hidden = any(part.startswith(".") for part in parts)
                return not is_hidden and _starts_with(parts, pattern)
        return False

    def _matches(self) -> Iterator[Path]:
        folder, pattern = self._split()
        names = glob.iglob("/".join(pattern), root_dir=folder, recursive=True)  # noqa: PTH207
        return (folder / name for name in names) if pattern else iter([folder])

    def _split(self) -> tuple[Path, tuple[str, ...]]:
        """Return the part of the path that exists, and the rest, which may be a pattern."""
        path = self.path
        existing = next(part for part in (path, *path.parents) if os.path.lexists(part))
        return existing, path.relative_to(existing).parts


def inputs_of(experiment: Experiment, role: str = "the run's") -> list[Input]:
    """Return the data and the weights that an experiment reads."""
    problem = experiment.problem
    not_data = {f"problem.{key}" for key in problem.reading_keys}
    return [
        Input(
            location,
            f"{role} {key}",
            problem.reads_any_file and key.startswith("problem.") and key not in not_data,
        )
        for key, location in locations(experiment).items()
    ]


def inputs_in(path: Path) -> list[Input]:
    """Return what a run or sweep was trained from, and its own files."""
    inputs = [
        Input(str(path / name), "one of the run's own files", reads_any_file=False)
        for name in _WRITTEN_NAMES
        if name != "report.html"
    ]
    for folder in map(Folder, (path, *path.glob("studies/*"))):
        with suppress(UserError):  # a report can be made without the run's plugins
            if folder.has_config and "problem" in (config := folder.read_config()):
                inputs += inputs_of(Experiment.from_config(config))
    return inputs


def check_destination(destination: Path, inputs: Sequence[Input]) -> None:
    """Refuse to write a file or a whole folder there, if that would harm an input or any run."""
    real, hint = _real(destination), "Choose another -o."
    for given in inputs:
        if given.is_replaced_by(real):
            raise UserError(f"Writing {destination} would overwrite {given.role}.", hint)
    _check_is_not_added(destination, inputs, hint)
    _check_is_outside_runs(destination, hint)


def check_out(folder: Folder, experiments: Sequence[Experiment], flag: str = "out=") -> None:
    """Refuse a run or sweep folder whose files would replace its data, or be read as data."""
    hint = f"Choose another {flag}."
    inputs = [given for each in experiments for given in inputs_of(each, "the experiment's")]
    written = [_real(folder.path) / name for name in _WRITTEN_NAMES if name != "initial.keras"]
    for given in inputs:
        if any(_is_within(given.path, path) for path in written):
            raise UserError(f"Training in {folder.path} would overwrite {given.role}.", hint)
    if not folder.is_started:
        _check_is_outside_runs(folder.path, hint)
        for name in ("result.json", "trials.csv" if folder.kind == "sweep" else "metrics.jsonl"):
            _check_is_not_added(folder.path / name, inputs, hint)


def check_stdout(location: str) -> None:
    """Refuse to print into the file that is read, as `>> FILE` would."""
    with suppress(OSError, ValueError):  # stdout is no file, or the location is none
        if os.path.samestat(os.fstat(sys.stdout.fileno()), Input(location, "").path.stat()):
            raise UserError(f"The output is redirected to {location}, which this command reads.")


def _check_is_not_added(destination: Path, inputs: Sequence[Input], hint: str) -> None:
    for given in inputs:
        if given.is_read_again and given.would_include(_real(destination)):
            raise UserError(
                f"{destination} would become part of {given.role}, {given.location}.", hint
            )


def _check_is_outside_runs(destination: Path, hint: str) -> None:
    """A run's folder may hold a user's files, but not under the names of its own."""
    real = _real(destination)
    for folder in real.parents:
        if kind := _kind_of(folder):
            name = real.relative_to(folder).parts[0]
            if name in (*_WRITTEN_NAMES, FRAMES) and real != Folder(folder).report_file:
                raise UserError(f"{folder / name} is one of the {kind}'s own files.", hint)
            return


def _kind_of(path: Path) -> str | None:
    try:
        return Folder(path).manifest.get("kind")
    except UserError:  # it has no manifest, or that of another program
        return None


def _starts_with(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Return whether a glob's parts match a path, or a folder that holds it."""
    if not (parts and pattern):
        return not pattern
    if pattern[0] == "**":
        return _starts_with(parts, pattern[1:]) or _starts_with(parts[1:], pattern)
    return fnmatch.fnmatch(parts[0], pattern[0]) and _starts_with(parts[1:], pattern[1:])


def _real(path: Path | str) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links


def _is_within(path: Path, folder: Path) -> bool:
    return any(_is_same(part, folder) for part in (path, *path.parents))


def _is_same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return False
