"""Writes an export to a scratch folder, and moves it into place once it is verified."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tpuexp.catalog.feature import Features
from tpuexp.catalog.lookup import find
from tpuexp.core import atomic
from tpuexp.core.errors import UserError, disk_full, first_line
from tpuexp.core.events import Task, notify
from tpuexp.data.run_shards import prepared_for_model
from tpuexp.deploy.exports.metadata import ExportMetadata, Format, metadata_file
from tpuexp.deploy.run_data import own_split
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training import runtime

if TYPE_CHECKING:
    from tpuexp.deploy.exports.verification import Measurement
    from tpuexp.deploy.runtimes import Arrays, Runtime

TITLES = {"savedmodel": "SavedModel", "litert": "LiteRT", "onnx": "ONNX"}
_MIN_AGREEMENT = 0.99
_HINT = "Nothing was written. Try another --format or --quantize."


def export(
    run: RunFolder, kind: Format, quantize: str | None, path: Path
) -> tuple["Measurement", "Measurement", float]:
    """Return how the run and its export score, and the fraction of examples they agree on."""
    _check_destination(path, kind)
    metadata = ExportMetadata.from_run(run, kind, quantize)
    validation = own_split(run, "validation", accepts_data=False)
    if validation.folds:
        validation = validation.folds[0]
        notify(
            "The export is checked on the first fold. The other folds trained on that, so its "
            "scores are too good, and only compare the export with the run.",
            warning=True,
        )
    runtime.connect(find("trainer", "cpu")())  # on a GPU, a trace may use GPU-only ops
    from tpuexp.deploy.exports import verification
    from tpuexp.deploy.runtimes import RunRuntime

    source, title = RunRuntime(run), TITLES[kind]

    def samples() -> Iterator["Arrays"]:
        return verification.calibration_batches(source, prepared_for_model(run).splits["train"])

    with _scratch_path(path) as draft:
        with _as_user_error(f"Cannot convert to {title}", _HINT), Task("Converting"), _silenced():
            _format_module(kind).write(source, metadata, draft, samples)
        with _as_user_error(f"The export does not run in {title}'s runtime", _HINT):
            with _silenced():
                loaded = _format_module(kind).LoadedModel(draft, metadata, source.features)
            after = verification.measure(loaded, validation, "Scoring the export")
            handles_missing = bool(quantize) or verification.agree_on_missing_values(source, loaded)
        before = verification.measure(source, validation, "Scoring the run")
        agreement = verification.agreement(source.features, before.scores, after.scores)
        if not handles_missing or (not quantize and agreement < _MIN_AGREEMENT):
            share = f"{1 - agreement:.1%} of the validation split"
            which = share if handles_missing else "missing values"
            raise UserError(
                f"The export predicts differently from the run on {which}.",
                "Nothing was written. Try another --format, or `tpuexp serve` the run.",
            )
        metadata.validation = {"run": before.metrics, "export": after.metrics}
        metadata.write(draft)
        if draft.is_file():
            metadata_file(draft).replace(metadata_file(path))
        with atomic.replacing(path) as scratch:
            draft.rename(scratch)
    return before, after, agreement


def load(path: Path, metadata: ExportMetadata, features: Features) -> "Runtime":
    hint = "It may be damaged or cut short. Copy it again, or export the run again."
    with _as_user_error(f"Cannot load {path}", hint), _silenced():
        loaded: Runtime = _format_module(metadata.export).LoadedModel(path, metadata, features)
    return loaded


def _format_module(kind: Format) -> ModuleType:
    if kind not in TITLES:
        raise UserError(f"This version of tpuexp does not know the format {kind}.")
    return import_module(f"{__package__}.{kind}")


def _check_destination(path: Path, kind: Format) -> None:
    """An export may replace an earlier export, but nothing else."""
    is_folder, sidecar = kind == "savedmodel", metadata_file(path)
    if path.exists() and path.is_dir() != is_folder:
        wanted = "a folder" if is_folder else "a file"
        raise UserError(f"Cannot write {path}: this format is {wanted}.", "Choose another -o.")
    is_occupied = any(path.iterdir()) if path.is_dir() else path.exists()
    if is_occupied or (sidecar.exists() and not is_folder):
        try:
            ExportMetadata.read(path)
        except UserError as error:
            there = path if is_occupied else sidecar
            raise UserError(f"{there} is not an export.", "Choose another -o.") from error


@contextmanager
def _scratch_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path next to `path`. Folders made for it are removed if left empty."""
    missing = [folder for folder in path.parents if not os.path.lexists(folder)]
    try:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent)
        except OSError as error:
            message = f"Cannot write {path}: {error.strerror}."
            raise disk_full(error) or UserError(message) from error
        with scratch as folder:
            yield Path(folder, "model")
    finally:
        with suppress(OSError):  # a folder that holds the export stays
            for made in missing:
                made.rmdir()


@contextmanager
def _as_user_error(what: str, *hints: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if len(error.args) == 1:  # it has no hint of its own
            error.args += hints
        raise
    except Exception as error:  # each converter and runtime has its own error classes
        raise disk_full(error) or UserError(f"{what}: {first_line(error)}", *hints) from error


@contextmanager
def _silenced() -> Iterator[None]:
    """Hide the converters' progress output and warnings."""
    with (
        warnings.catch_warnings(action="ignore"),
        runtime.hold_stderr(),
        redirect_stdout(sys.__stderr__),
    ):
        yield
