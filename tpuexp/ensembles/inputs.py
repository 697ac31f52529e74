"""Finds and checks the runs that `tpuexp ensemble` is given, without loading TensorFlow."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tpuexp.core.errors import ConfigError, UserError
from tpuexp.runs.folder import kind_of, readable_folder
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import kept_runs, open_run


def open_candidates(locations: Sequence[str]) -> dict[str, RunFolder]:
    """Return each run once, under the name that it was given by."""
    runs: dict[str, RunFolder] = {}
    for location in locations:
        folder = readable_folder(location, with_trials=True)
        found = {location: open_run(folder)}
        if kind_of(folder) == "sweep":
            kept = kept_runs(folder).items()
            found = {f"{location.rstrip('/')}/{name}": run for name, run in kept} or found
        known = {run.path.resolve() for run in runs.values()}
        runs |= {label: run for label, run in found.items() if run.path.resolve() not in known}
    if len(runs) < 2:
        raise UserError("An ensemble needs at least two different runs.")
    for label, run in runs.items():
        if run.experiment().problem.train_on_validation:
            raise UserError(f"{label} trained on its validation split, so it cannot be weighed.")
        if run.features().generates:
            raise UserError(f"{label} generates text or sequences, which cannot be averaged.")
    return runs


def goal_of(runs: Sequence[RunFolder], given: str | None) -> str:
    """Return the metric to choose by. All runs must have it, since any may describe the data."""
    metrics = list(dict.fromkeys(run.read("result.json")["metric"] for run in runs))
    if given is None and len(metrics) > 1:
        raise UserError(f"These runs aim at {' and '.join(metrics)}. Choose one with --metric.")
    metric = given or metrics[0]
    for run in runs:
        if metric not in (known := run.features().directions()):
            raise ConfigError.unknown(f"metric of {run.path.name}", metric, known)
    return metric


def check_replaceable(out: Path, runs: Mapping[str, RunFolder]) -> None:
    """Refuse a folder that holds anything but an ensemble, or that holds one of the members."""
    if any(run.path.resolve().is_relative_to(out.resolve()) for run in runs.values()):
        raise UserError(f"{out} holds one of the runs to join.", "Choose another -o.")
    folder = RunFolder(out)
    is_ensemble = folder.is_started and folder.read("result.json").get("members")
    if any(out.iterdir()) and not is_ensemble:
        raise UserError(f"{out} is neither empty nor an ensemble.", "Choose another -o.")
