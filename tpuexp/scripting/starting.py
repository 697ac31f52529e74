"""`tpuexp.run`, `tpuexp.sweep` and `tpuexp.load`."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tpuexp import api
from tpuexp.catalog.lookup import INPUT, OUTPUT, entries
from tpuexp.config.composition import compose_run
from tpuexp.config.experiment import ENTRY_KINDS, Experiment
from tpuexp.config.hydra_app import create_hydra
from tpuexp.config.overrides import Overrides, format_value
from tpuexp.core import interrupts, timing
from tpuexp.core.errors import UserError
from tpuexp.core.events import listening
from tpuexp.data.sources import declared_features, resolve_auto
from tpuexp.report.terminal import Terminal
from tpuexp.runs.folder import kind_of, output_folder, readable_folder
from tpuexp.scripting.background import Background
from tpuexp.scripting.results import Run, Sweep
from tpuexp.search.plan import plan_studies
from tpuexp.training.runtime import set_environment

Given = str | Sequence[str] | Mapping[str, Any]
"""As on the command line, in one string or several; or a value for each dotted key."""
_NOT_THE_CHIEF = "This task has worked for the chief, which alone has the result."


def run(overrides: Given = (), *, wait: bool = True) -> Run:
    """Train once. A mistake raises `UserError`; a run that diverges or fails has that status.

    With `wait=False` it trains in another process, and the result fills as it goes.
    """
    arguments = _arguments(overrides)
    if not wait:
        composition = resolve_auto(
            compose_run(create_hydra().config_loader, Overrides.parse(arguments))
        )
        _check_is_importable(composition.experiment)
        return Run(*_in_background(arguments, composition.out, composition.experiment, ""))
    with _in_foreground():
        ended = api.run(Overrides.parse(arguments))
    if ended is None:
        raise UserError(_NOT_THE_CHIEF)
    return Run(ended[0])


def sweep(overrides: Given = (), *, wait: bool = True) -> Sweep:
    """As `run`, for what `-m` does."""
    arguments = _arguments(overrides)
    plans = plan_studies(create_hydra().config_loader, Overrides.parse(arguments))
    for plan in plans:
        _check_is_importable(plan.experiment)
    if not wait:
        out, first = plans[0].composition.out, plans[0].experiment
        return Sweep(*_in_background([*arguments, "-m"], out, first, "_sweep"))
    with _in_foreground():
        result = api.sweep(Overrides.parse(arguments))
    if result is None:
        raise UserError(_NOT_THE_CHIEF)
    if result.interruption:
        raise result.interruption
    return Sweep(result.folder.path)


def load(folder: str | os.PathLike[str]) -> Run | Sweep:
    """A run or a sweep, finished or not."""
    path = readable_folder(os.fspath(folder), with_trials=True)
    return Sweep(path) if kind_of(path) == "sweep" else Run(path)


def _arguments(overrides: Given) -> list[str]:
    if isinstance(overrides, Mapping):
        plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in overrides.items()}
        plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in plain.items()}  # NumPy's
        return [f"{key}={v if isinstance(v, str) else format_value(v)}" for key, v in plain.items()]
    try:
        return shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    except ValueError as error:
        raise UserError(f"Cannot read the overrides: {error}.") from error


@contextmanager
def _in_foreground() -> Iterator[None]:
    timing.restart()
    set_environment()
    with closing(Terminal()) as terminal, listening(terminal), interrupts.raising():
        yield


def _in_background(
    arguments: list[str], out: str | None, experiment: Experiment, suffix: str
) -> tuple[Path, Background]:
    if out and "://" in out:
        raise UserError("wait=False follows a folder on a disk, so out cannot be a URL.")
    with output_folder(out, f"{experiment.problem.name}_{experiment.model.name}{suffix}") as folder:
        pass
    folder.mkdir(parents=True, exist_ok=True)  # so that a second call takes another name
    return folder, Background([*arguments, f"out={folder}"])


def _check_is_importable(experiment: Experiment) -> None:
    used = [getattr(experiment, kind) for kind in ENTRY_KINDS]
    if any(e.__module__ == "__main__" for kind in (INPUT, OUTPUT) for e in entries(kind).values()):
        used += declared_features(experiment.problem).all.values()
    for entry in used:
        if type(entry).__module__ == "__main__":
            raise UserError(
                f"The {entry.kind} {entry.name} is defined in this script or notebook, where the "
                "process that trains cannot import it.",
                "Move it to a file in ./plugins. A plain run() takes it as it is.",
            )
