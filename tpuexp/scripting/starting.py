"""`tpuexp.run`, `tpuexp.sweep` and `tpuexp.load`."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from tpuexp import api
from tpuexp.catalog.lookup import INPUT, OUTPUT, entries
from tpuexp.config.composition import compose, compose_run
from tpuexp.config.experiment import ENTRY_KINDS, Experiment
from tpuexp.config.hydra_app import create_hydra
from tpuexp.config.overrides import Overrides, format_value
from tpuexp.core import interrupts
from tpuexp.core.context import current_context, new_context
from tpuexp.core.errors import UserError
from tpuexp.core.events import listening
from tpuexp.core.invocation import Invocation
from tpuexp.data.sources import declared_features, resolve_auto
from tpuexp.report.terminal import Terminal
from tpuexp.runs.folder import kind_of, output_folder, readable_folder
from tpuexp.scripting.background import Background
from tpuexp.scripting.results import Run, Sweep
from tpuexp.search.plan import plan_studies
from tpuexp.training.runtime import set_environment

OverridesLike = str | Sequence[str] | Mapping[str, object]
"""Overrides as on the command line, in one string or a list, or a value for each dotted key."""
_NOT_THE_CHIEF = "This process has trained as a worker. Only the chief has the result."


def run(overrides: OverridesLike = (), *, wait: bool = True) -> Run:
    """Train once, as the `tpuexp` command does, and return the run.

    A run that diverges or fails raises nothing: its `status` says so.

    Args:
        overrides: A string such as `"model=cnn seed=1"`, a list of such overrides, or a mapping
            from dotted keys to values. In a mapping, `problem.path`, `problem.validation_path`
            and `problem.test_path` may be pandas or Polars data frames, or Arrow tables.
        wait: If False, train in another process and return at once. The run's attributes then
            update as it trains.

    Raises:
        UserError: If the config, the data or the set-up is wrong.
    """
    with _with_frames(overrides, "") as arguments:
        return _run(arguments, wait=wait)


def _run(arguments: list[str], *, wait: bool) -> Run:
    if not wait:
        loader = create_hydra().config_loader
        composition = resolve_auto(compose_run(loader, Overrides.parse(arguments)))
        _check_is_importable(composition.experiment)
        return Run(*_in_background(arguments, composition.out, composition.experiment, ""))
    with _in_foreground(arguments):
        ended = api.run(Overrides.parse(arguments))
    if ended is None:
        raise UserError(_NOT_THE_CHIEF)
    return Run(ended[0])


def sweep(overrides: OverridesLike = (), *, wait: bool = True) -> Sweep:
    """Search hyperparameters, as `tpuexp -m` does, and return the sweep.

    It takes the same arguments as `run`, and raises the same errors.
    """
    with _with_frames(overrides, "_sweep") as arguments:
        return _sweep(arguments, wait=wait)


def _sweep(arguments: list[str], *, wait: bool) -> Sweep:
    plans = plan_studies(create_hydra().config_loader, Overrides.parse(arguments))
    for plan in plans:
        _check_is_importable(plan.experiment)
    if not wait:
        out, first = plans[0].composition.out, plans[0].experiment
        return Sweep(*_in_background([*arguments, "-m"], out, first, "_sweep"))
    with _in_foreground([*arguments, "-m"]):
        result = api.sweep(Overrides.parse(arguments))
    if result is None:
        raise UserError(_NOT_THE_CHIEF)
    if result.interruption:
        raise result.interruption
    return Sweep(result.folder.path)


def load(folder: str | os.PathLike[str]) -> Run | Sweep:
    """Open the folder of a run or a sweep, which need not have finished."""
    path = readable_folder(os.fspath(folder), with_trials=True)
    return Sweep(path) if kind_of(path) == "sweep" else Run(path)


@contextmanager
def _with_frames(overrides: OverridesLike, suffix: str) -> Iterator[list[str]]:
    """Yield the command's arguments, in which each data frame has become a file."""
    values = overrides if isinstance(overrides, Mapping) else {}
    frames = {key: value for key, value in values.items() if _is_frame(value)}
    if not frames:
        yield _arguments(overrides)
        return
    from tpuexp.scripting.training_frames import saved_frames

    # Composing reads no data, so any path serves to find `out`.
    paths = {key: "frame" for key in frames if key.endswith("path")}
    arguments = _arguments({k: v for k, v in values.items() if k not in frames} | paths)
    composition = compose(create_hydra().config_loader, Overrides.parse(arguments))
    with saved_frames(frames, composition, suffix) as saved:
        yield [*arguments, *saved]


def _is_frame(value: object) -> bool:
    return hasattr(type(value), "columns")


def _arguments(overrides: OverridesLike) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{key}={_to_text(value)}" for key, value in overrides.items()]
    try:
        return shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    except ValueError as error:
        raise UserError(f"Cannot read the overrides: {error}.") from error


def _to_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):  # a NumPy scalar or array
        value = value.tolist()
    return value if isinstance(value, str) else format_value(value)


@contextmanager
def _in_foreground(arguments: list[str]) -> Iterator[None]:
    set_environment()
    with new_context(), closing(Terminal()) as terminal, listening(terminal), interrupts.raising():
        current_context().invocation = Invocation(arguments)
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
    used += [*experiment.optimizers(), *experiment.create_callbacks()]
    if any(e.__module__ == "__main__" for kind in (INPUT, OUTPUT) for e in entries(kind).values()):
        used += declared_features(experiment.problem).all.values()
    for entry in used:
        if type(entry).__module__ == "__main__":
            raise UserError(
                f"The {entry.kind} {entry.name} is defined in this script or notebook, where the "
                "process that trains cannot import it.",
                "Move it to a file in ./plugins. A plain run() takes it as it is.",
            )
