"""Finds a trained run's own examples in the cache, or prepares them again."""

import shutil
from dataclasses import replace
from pathlib import Path

from tpuexp.catalog.feature import features_from_config
from tpuexp.config.experiment import Experiment, entry_from_config
from tpuexp.core.errors import UserError
from tpuexp.data.prepare import prepare, with_extra_inputs
from tpuexp.data.shards import Prepared, load_prepared
from tpuexp.runs.identity import locations
from tpuexp.runs.overwriting import FRAMES
from tpuexp.runs.run_folder import RunFolder


def prepared_for_model(run: RunFolder, *, accepts_data: bool = False) -> Prepared:
    """Return the run's own data, as its saved model takes it."""
    prepared = prepared_data(run, accepts_data=accepts_data)
    return with_extra_inputs(_with_moved_frames(run), prepared, run.features())


def prepared_data(run: RunFolder, *, accepts_data: bool = False) -> Prepared:
    """Return the run's own data. `accepts_data` says whether the command could use other data."""
    hint = "Restore the data, or train again."
    if accepts_data:
        hint = "To use other data, give its path after the run."
    experiment = _with_moved_frames(run)
    # A run that started from another has its features, and must not need that one any longer.
    earlier = None
    if experiment.hparams.initial_weights:
        earlier = features_from_config(run.manifest["data"]["features"])
    try:
        prepared = load_prepared(run.manifest["data"]["key"]) or prepare(experiment, None, earlier)
    except UserError as error:
        own = "That is the run's own data, and the cache has no copy of it."
        raise UserError(error.args[0], f"{own} {hint}") from error
    if not prepared.is_data_of(run):
        changed = f"The data has changed since {run.path} was trained"
        raise UserError(f"{changed}, and the cache has no copy of the earlier data.", hint)
    return prepared


def copy_frames(run: RunFolder, to: Path) -> None:
    """Give another folder the data frames that this run has saved, unless it finds them already."""
    for location in locations(_with_moved_frames(run)).values():
        saved = Path(location)
        if (
            saved.parent.name == FRAMES
            and saved.is_file()
            and not to.is_relative_to(saved.parents[1])
        ):
            (to / FRAMES).mkdir(exist_ok=True)
            shutil.copyfile(saved, to / FRAMES / saved.name)


def _with_moved_frames(run: RunFolder) -> Experiment:
    """Return the run's experiment. The data frames that were saved in its folder move with it."""
    experiment, moved = run.experiment(), {}
    for key, location in locations(experiment).items():
        if (saved := Path(location)).parent.name == FRAMES and key.startswith("problem."):
            copies = (folder / FRAMES / saved.name for folder in (run.path, *run.path.parents))
            if not saved.exists() and (copy := next(filter(Path.is_file, copies), None)):
                moved[key.removeprefix("problem.")] = str(copy)
    problem = entry_from_config("problem", experiment.problem.to_config() | moved)
    return replace(experiment, problem=problem)
