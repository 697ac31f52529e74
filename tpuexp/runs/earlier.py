"""Finds the run that `hparams.initial_weights` names, and says how to train a run on."""

import shlex
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from tpuexp.catalog.ensemble import Ensemble
from tpuexp.catalog.feature import Features
from tpuexp.catalog.learner import Learner
from tpuexp.catalog.problem import Problem
from tpuexp.config.experiment import Experiment
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.runs.folder import readable_folder
from tpuexp.runs.identity import file_behind
from tpuexp.runs.model_features import recorded_features
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import open_run

KEY = "hparams.initial_weights"


@dataclass(frozen=True)
class EarlierModel:
    """A saved model to start from, with what is known about it."""

    file: Path
    features: Features | None = None
    """The features that it was trained with. A file of version 0.1 does not say."""
    run: RunFolder | None = None


def earlier_model(initial_weights: str) -> EarlierModel:
    """Open it only once: each trial of a sweep asks, and opening checks the whole model file."""
    file = file_behind(initial_weights)
    return _open(initial_weights, file.stat().st_ctime_ns if file else None)


@lru_cache(maxsize=8)
def _open(location: str, changed_at: int | None) -> EarlierModel:
    path, is_url = Path(location), "://" in location
    if is_url or path.is_dir():
        try:
            run = open_run(readable_folder(location.removesuffix("/model.keras")))
        except UserError as error:
            raise ConfigError(f"{KEY}: {error.args[0]}", *error.args[1:], key=KEY) from error
        return _of_run(run)
    if not (path.is_file() and path.suffix == ".keras"):
        raise ConfigError(
            f"{KEY}: {path} is not a .keras file here, nor a folder.",
            "Give the folder of a run or a sweep.",
            key=KEY,
        )
    path = path.resolve()  # a link to a run's model stands for that run
    run = RunFolder(path.parent)
    if path == run.model_file and run.has_config and run.manifest["kind"] == run.kind:
        return _of_run(run)
    return EarlierModel(path, recorded_features(path))


def _of_run(run: RunFolder) -> EarlierModel:
    if has_members(run.experiment()):
        raise ConfigError(
            f"{run.path} holds several models, and training can start from only one.",
            "Give a run that has no problem.folds and is no ensemble.",
            key=KEY,
        )
    return EarlierModel(run.model_file, run.features(), run)


def has_members(experiment: Experiment) -> bool:
    return bool(experiment.problem.folds) or isinstance(experiment.model, Ensemble)


def can_train_on(experiment: Experiment, out: str | None) -> bool:
    """Return whether `how_to_train_on` applies. Its `experiment=` takes no URL."""
    is_one_network = not (has_members(experiment) or isinstance(experiment.model, Learner))
    return is_one_network and "://" not in (out or "")


def kept_features(problem: Problem, initial_weights: str | None) -> Features | None:
    """Return the earlier model's features, if a run of this problem keeps them."""
    if not initial_weights:
        return None
    earlier = earlier_model(initial_weights)
    # Version 0.1 took only a file and fitted the features anew, and its runs must still resume.
    if problem.data_rules == 1 and earlier.run and Path(initial_weights).is_file():
        return None
    return earlier.features


def refuse_other_epochs(run: RunFolder, experiment: Experiment, data_digest: str) -> None:
    """If only `hparams.epochs` differs from the finished run's, say how to train that on."""
    done, wanted = run.experiment().hparams.epochs, experiment.hparams.epochs
    if wanted == done:
        return
    as_done = replace(experiment, hparams=replace(experiment.hparams, epochs=done))
    try:
        run.check_same(as_done, data_digest)
    except UserError:
        return  # the usual check lists all the differences
    result, more = run.read_result(), None
    if result and wanted != "auto":
        trained = as_done.sized(result.examples).hparams.total_epochs
        more = wanted - trained if wanted > trained else wanted
    raise UserError(
        f"{run.path} holds a different experiment, which has ended:",
        f"  hparams.epochs: {done} there, {wanted} now",
        "To start again, choose another out=.",
        *how_to_train_on(run, more),
    )


def how_to_train_on(
    run: RunFolder, epochs: int | None = None, *, beside: Path | None = None
) -> list[str]:
    """Return the lines that tell the user how to train a finished run for more epochs.

    The new folder lies next to the run's, or next to `beside`.
    """
    experiment = run.experiment()
    arguments = [f"experiment={run.path}", f"{KEY}={run.path}"]
    if experiment.problem.data_rules == 1:  # newer rules might validate on examples it trained on
        arguments.append("problem.data_rules=1")
    if len(experiment.stages) > 1:
        arguments.append("hparams.stages=null")
    arguments += [
        f"hparams.epochs={epochs or experiment.hparams.epochs}",
        f"out={beside or run.path}_more",
    ]
    command = shlex.join(["tpuexp", *arguments])
    return ["To train it for more epochs, in a new folder:", f"  {command}"]
