"""Writes an export, and puts it in its place only once it has been loaded and scored."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpuexp.catalog.lookup import find
from tpuexp.core import atomic
from tpuexp.core.errors import UserError, disk_full, first_line
from tpuexp.core.events import Task
from tpuexp.deploy.exports.metadata import Description, Format, description_file
from tpuexp.deploy.run_data import own_split, prepared_data
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training import runtime

if TYPE_CHECKING:
    from tpuexp.deploy.runtimes import Runtime

TITLES = {"savedmodel": "SavedModel", "litert": "LiteRT", "onnx": "ONNX"}
_LEAST_AGREEMENT = 0.99


@dataclass(frozen=True)
class Figures:
    metrics: dict[str, float]
    size_bytes: int
    latency_ms: float


@dataclass(frozen=True)
class Exported:
    before: Figures
    after: Figures
    agreement: float


def export(run: RunFolder, kind: Format, quantize: str | None, path: Path) -> Exported:
    _check_place(path, kind)
    description = Description.of(run, kind, quantize)
    validation = own_split(run, "validation", takes_other=False)
    runtime.connect(find("trainer", "cpu")())  # on a GPU, a trace may take ops that only it has
    from tpuexp.deploy.exports import verification
    from tpuexp.deploy.runtimes import RunRuntime

    source, title = RunRuntime(run), TITLES[kind]

    def samples() -> Any:
        return verification.samples(source, prepared_data(run).splits["train"])

    with _beside(path) as draft:
        with _refusing(f"{title} cannot hold this model"), Task("Converting"), _silenced():
            _format(kind).write(source, description, draft, samples)
        with _refusing(f"The export does not run in {title}'s runtime"):
            with _silenced():
                loaded = _format(kind).Loaded(draft, description, source.features)
            after = verification.checked(loaded, validation, "Scoring the export")
            takes_blanks = bool(quantize) or verification.agree_on_blanks(source, loaded)
        before = verification.checked(source, validation, "Scoring the run")
        agreement = verification.agreement(source.features, before.scores, after.scores)
        if not takes_blanks or (not quantize and agreement < _LEAST_AGREEMENT):
            which = f"{1 - agreement:.1%} of the validation split" if takes_blanks else "blanks"
            raise UserError(
                f"The export answers differently on {which}.",
                "Nothing is written. Try another --format, or `tpuexp serve` the run.",
            )
        exported = Exported(
            Figures(before.metrics, _size(run.model_file), before.latency_ms),
            Figures(after.metrics, _size(draft), after.latency_ms),
            agreement,
        )
        description.validation = {"run": before.metrics, "export": after.metrics}
        description.write(draft)
        if draft.is_file():
            description_file(draft).replace(description_file(path))
        with atomic.replacing(path) as scratch:
            draft.rename(scratch)
    return exported


def load(path: Path, description: Description) -> "Runtime":
    with _refusing(f"Cannot load {path}", hints=()), _silenced():
        kind = _format(description.export)
        loaded: Runtime = kind.Loaded(path, description, description.restored()[1])
    return loaded


def _format(kind: Format) -> Any:
    if kind not in TITLES:
        raise UserError(f"{kind} is no format that this tpuexp knows.")
    return import_module(f"{__package__}.{kind}")


def _check_place(path: Path, kind: Format) -> None:
    """It may replace an earlier export, and nothing else."""
    is_folder, notes = kind == "savedmodel", description_file(path)
    if path.exists() and path.is_dir() != is_folder:
        wanted = "a folder" if is_folder else "a file"
        raise UserError(f"Cannot write {path}: this format is {wanted}.", "Choose another -o.")
    is_taken = any(path.iterdir()) if path.is_dir() else path.exists()
    if is_taken or (notes.exists() and not is_folder):
        try:
            Description.beside(path)
        except UserError as error:
            there = path if is_taken else notes
            raise UserError(f"{there} exists, and is no export.", "Choose another -o.") from error


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
    missing = [folder for folder in path.parents if not os.path.lexists(folder)]
    try:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent)
        except OSError as error:
            raise disk_full(error) or UserError(
                f"Cannot write {path}: {error.strerror}."
            ) from error
        with scratch as folder:
            yield Path(folder, "model")
    finally:
        with suppress(OSError):  # they hold the export
            for made in missing:
                made.rmdir()


@contextmanager
def _refusing(
    what: str, hints: tuple[str, ...] = ("Nothing is written. Try another --format or --quantize.",)
) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error.args += hints * (len(error.args) == 1)
        raise
    except Exception as error:  # each converter and runtime has its own
        raise disk_full(error) or UserError(f"{what}: {first_line(error)}", *hints) from error


@contextmanager
def _silenced() -> Iterator[None]:
    """Converters print as they go."""
    with (
        warnings.catch_warnings(action="ignore"),
        runtime.quietly(),
        redirect_stdout(sys.__stderr__),
    ):
        yield


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
