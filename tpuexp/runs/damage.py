"""Finds a saved model that is damaged, and clears the way for a whole one."""

import shlex
from pathlib import Path

from tpuexp.core import zip_files
from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.runs.run_folder import RunFolder


def is_damaged(file: Path) -> bool:
    """Return whether a `.keras` file is there, but is cut short or fails its checksums."""
    try:
        return file.is_file() and not zip_files.is_intact(file.read_bytes())
    except OSError as error:  # this may be temporary, so it does not count as damage
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error


def check_model(file: Path) -> None:
    if not is_damaged(file):
        return
    run, hints = RunFolder(file.parent), ["Restore it from a copy."]
    if run.has_config:
        command = shlex.join(["tpuexp", f"experiment={run.path / 'config.yaml'}"])
        hints = [f"Restore it from a copy, or train it again: {command}"]
    raise UserError(f"Cannot load {file}: it is damaged or cut short.", *hints)


def has_lost_model(run: RunFolder) -> bool:
    """Return whether a complete run must be trained again, and if so say why."""
    set_aside_if_damaged(run)
    if not run.model_file.is_file():
        notify(f"{run.path} has lost its model, so it is trained again.", warning=True)
    return not run.model_file.is_file()


def set_aside_if_damaged(run: RunFolder) -> None:
    if is_damaged(run.model_file):
        aside = run.model_file.replace(run.model_file.with_suffix(".damaged"))
        notify(f"{run.model_file} is damaged. It is set aside as {aside.name}.", warning=True)
