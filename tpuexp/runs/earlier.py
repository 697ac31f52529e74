"""Finds the run that `hparams.initial_weights` names, and says how to train a run on."""

import shlex
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from tpuexp.catalog.feature import Features, features_from_config
from tpuexp.catalog.problem import Problem
from tpuexp.config.experiment import Experiment
from tpuexp.core import atomic
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.runs.folder import read_json
from tpuexp.runs.identity import file_behind
from tpuexp.runs.result import FORMAT
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import open_run

KEY = "hparams.initial_weights"


@dataclass(frozen=True)
class EarlierModel:
    """A saved model to start from, with what is known about it."""

    file: Path
    features: Features | None = None
    """The features that it was trained with. Those of a bare file are unknown."""
    run: RunFolder | None = None


def earlier_model(initial_weights: str) -> EarlierModel:
    """Open it only once: each trial of a sweep asks, and opening checks the whole model file."""
    file = file_behind(initial_weights)
    return _open(Path(initial_weights), file.stat().st_ctime_ns if file else None)


@lru_cache(maxsize=8)
def _open(path: Path, changed_at: int | None) -> EarlierModel:
    if path.is_dir():
        try:
            run = open_run(path)
        except UserError as error:
            raise ConfigError(f"{KEY}: {error.args[0]}", *error.args[1:], key=KEY) from error
        return EarlierModel(run.model_file, run.features(), run)
    if not (path.is_file() and path.suffix == ".keras"):
        raise ConfigError(
            f"{KEY}: {path} is not a .keras file here, nor a folder.",
            "Give the folder of a run or a sweep.",
            key=KEY,
        )
    path = path.resolve()  # a link to a run's model stands for that run
    run = RunFolder(path.parent)
    if path == run.model_file and run.has_config and run.manifest["kind"] == run.kind:
        return EarlierModel(path, run.features(), run)
    if _features_file(path).is_file():
        return EarlierModel(path, features_from_config(read_json(_features_file(path))))
    return EarlierModel(path)


def kept_features(problem: Problem, initial_weights: str | None) -> Features | None:
    """Return the earlier model's features, if a run of this problem keeps them."""
    if not initial_weights:
        return None
    earlier = earlier_model(initial_weights)
    # Version 0.1 took only a file and fitted the features anew, and its runs must still resume.
    if problem.data_rules == 1 and earlier.run and Path(initial_weights).is_file():
        return None
    return earlier.features


def save_features(model_file: Path, features: Features) -> None:
    """Record the features of a model that lies in no run's folder."""
    atomic.write_json(_features_file(model_file), {"format": FORMAT, **features.to_config()})


def _features_file(model_file: Path) -> Path:
    return model_file.with_suffix(".features.json")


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
    raise UserError(
        f"{run.path} holds a different experiment, which has ended:",
        f"  hparams.epochs: {done} there, {wanted} now",
        "To start again, choose another out=.",
        *how_to_train_on(run, wanted - done if wanted > done else wanted),
    )


def how_to_train_on(run: RunFolder, epochs: int | None = None) -> list[str]:
    """Return the lines that tell the user how to train a finished run for more epochs."""
    experiment = run.experiment()
    arguments = [f"experiment={run.path}", f"{KEY}={run.path}"]
    if experiment.problem.data_rules == 1:  # newer rules might validate on examples it trained on
        arguments.append("problem.data_rules=1")
    if len(experiment.stages) > 1:
        arguments.append("hparams.stages=null")
    arguments += [f"hparams.epochs={epochs or experiment.hparams.epochs}", f"out={run.path}_more"]
    command = shlex.join(["tpuexp", *arguments])
    return ["To train it for more epochs, in a new folder:", f"  {command}"]
