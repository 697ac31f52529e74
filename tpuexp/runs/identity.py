"""Decides whether two experiments are the same, so that one may resume the other."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from tpuexp.catalog.ensemble import Ensemble
from tpuexp.catalog.feature import Features
from tpuexp.catalog.lookup import INPUT, OUTPUT, entries
from tpuexp.catalog.plugins import BUILT_IN, origin_of
from tpuexp.config.experiment import Experiment
from tpuexp.config.keys import flatten, location_of
from tpuexp.core.errors import UserError
from tpuexp.typing import JsonObject

DATA = "the data"
_FREE_TO_CHANGE = ("hparams.default_search", "hparams.accelerator_search", "tags", "trackers")


def content_digests(experiment: Experiment, data_digest: str) -> dict[str, str]:
    """Return digests of the data and the model's files: their content counts, not their path."""
    digests = {DATA: f"digest {data_digest[:12]}"}
    for key, location in locations(experiment).items():
        if not key.startswith("problem.") and (file := file_behind(location)):
            digests[key] = describe_file(file)
    return digests


def file_behind(location: str) -> Path | None:
    """Return the file that a path names, or the model that a run or sweep folder stands for."""
    paths = (Path(location, *within) for within in ((), ("model.keras",), ("best", "model.keras")))
    return next((path for path in paths if path.is_file()), None)


def describe_file(path: Path) -> str:
    with path.open("rb") as file:
        return f"a file of digest {hashlib.file_digest(file, 'sha256').hexdigest()[:12]}"


def identity(experiment: Experiment, digests: Mapping[str, str]) -> JsonObject:
    """Return the settings that must stay the same for a run to resume.

    The trainer is left out, since a preempted job may come back on other hardware.
    """
    data_paths = [key for key in locations(experiment) if key.startswith("problem.")]
    values = {
        key: value
        for key, value in flatten(experiment.to_config()).items()
        if not key.startswith("trainer.") and key not in (*data_paths, *_FREE_TO_CHANGE)
    }
    if len(experiment.stages) > 2:
        values["the order of stages"] = ", ".join(stage.name for stage in experiment.stages)
    return {**values, **digests}


def plugins_of(experiment: Experiment, features: Features) -> list[dict[str, str]]:
    """Return the entries that the experiment uses and that are not built in."""
    model = experiment.model
    models = model.models() if isinstance(model, Ensemble) else [model]
    used = [
        (entry.kind, type(entry)) for entry in (experiment.problem, *models, experiment.trainer)
    ]
    used += [(optimizer.kind, type(optimizer)) for optimizer in experiment.optimizers()]
    used += [(INPUT, type(feature)) for feature in features.inputs.values()]
    for output in features.outputs.values():
        used.append((OUTPUT, type(output)))
        used += [(entry.kind, entry) for entry in output._registered_entries()]
    listed = [{"kind": k, "name": e.name, "origin": origin_of(e)} for k, e in dict.fromkeys(used)]
    return [plugin for plugin in listed if plugin["origin"] != BUILT_IN]


def check_plugins(plugins: list[dict[str, str]], folder: Path) -> None:
    for plugin in plugins:
        if plugin["name"] not in entries(plugin["kind"]):
            raise UserError(
                f"{folder} needs the {plugin['kind']} {plugin['name']}, {plugin['origin']}.",
                "Install that plugin, or run this from the folder that has it.",
            )


def locations(experiment: Experiment) -> dict[str, str]:
    """Return the keys that are set to a path or URL, with their values."""
    values = flatten(experiment.to_config())
    marks = {key: location_of(hint) for key, hint in experiment.key_hints().items()}
    return {
        key: values[key]
        for key, mark in marks.items()
        if mark and values.get(key) not in (None, *mark.keywords)
    }
