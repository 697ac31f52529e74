"""The tfds problem at work. TFDS prepares and describes the files, and we read them."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tpuexp import ConfigError, Features, Source, Task, UserError, spawn

from ..problems.tfds import TensorFlowDatasets
from ..problems.tfrecord import as_list
from .files import shown
from .inference import ID_KEY
from .sources import declared, open_records

Description = dict[str, Any]

_USUAL_NAMES = {"validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
_descriptions: dict[tuple[str, str], Description] = {}


def declared_dataset(problem: TensorFlowDatasets) -> Features:
    return _features(problem, _described(problem, prepare=False))


def open_dataset(problem: TensorFlowDatasets) -> Source:
    found = _described(problem, prepare=True)
    files = {ours: list(map(Path, found["splits"][own])) for ours, own in _splits(problem, found)}
    description = f"{found['name']} of TensorFlow Datasets, in {found['folder']}"
    return open_records(problem, _features(problem, found), files, description)


def _splits(problem: TensorFlowDatasets, found: Description) -> list[tuple[str, str]]:
    known = found["splits"]
    chosen: list[tuple[str, str]] = []
    for ours in ("train", "validation", "test"):
        key, named = f"problem.{ours}_split", getattr(problem, f"{ours}_split")
        taken = [own for _, own in chosen]
        if named is None:
            usual = [name for name in _USUAL_NAMES[ours] if name in known and name not in taken]
            named = usual[0] if usual else None
        elif named not in known:
            error = ConfigError.unknown(f"split of {problem.dataset}", named, known, key)
            error.args += (f"Name one with {key}.",)
            raise error
        elif named in taken:
            raise ConfigError(f"{key}={named} is in use as another split.", key=key)
        chosen += [(ours, named)] if named else []
    return chosen


def _features(problem: TensorFlowDatasets, found: Description) -> Features:
    types: dict[str, Any] = found["types"]
    usual_inputs, usual_targets = found["supervised"]
    targets = _keys(as_list(problem.target) or usual_targets, types, "problem.target")
    if not targets:
        raise ConfigError(
            f"{problem.dataset} does not say what to predict, so it needs problem.target.",
            f"It has {shown(list(types))}.",
            key="problem.target",
        )
    ids = _keys(as_list(problem.id), types, "problem.id")
    inputs = _keys(as_list(problem.inputs) or usual_inputs, types, "problem.inputs")
    inputs = [key for key in inputs if key not in targets]
    usable = [key for key in types if types[key]]
    others = [key for key in usable if key not in (*targets, *ids) and not ID_KEY.fullmatch(key)]
    inputs = inputs or others
    if not inputs:
        raise ConfigError(
            f"{problem.dataset} has nothing to use as an input.", key="problem.inputs"
        )
    schema, given = {}, problem.settings_by_feature([*inputs, *targets])
    for key in (*inputs, *targets):
        usual, own = types[key], given.get(key, {})
        if not usual and "type" not in own:
            raise ConfigError(
                f"No feature type takes the {key} of {problem.dataset}.",
                f"Choose problem.inputs and problem.target from {shown(usable)}.",
            )
        is_same = own.get("type", usual.get("type")) == usual.get("type")
        schema[key] = usual | own if is_same else own
    codings = {key: coding for key, coding in found["codings"].items() if key in schema}
    for key in targets:
        if schema[key]["type"] == "binary" and "names" in codings.get(key, {}):
            schema[key] = {"positive": codings[key]["names"][-1], **schema[key]}
    return declared(schema, targets, ids, codings)


def _keys(names: Sequence[str], types: Mapping[str, Any], setting: str) -> list[str]:
    """A group's name stands for all that is in it."""
    keys = []
    for name in names:
        members = [key for key in types if key == name or key.startswith(f"{name}/")]
        if not members:
            raise ConfigError.unknown("feature", name, types, setting)
        keys += members
    return keys


def _described(problem: TensorFlowDatasets, *, prepare: bool) -> Description:
    key = (problem.dataset, problem.data_dir or "")
    if key not in _descriptions:
        with Task(f"Looking up {problem.dataset}"):
            _descriptions[key] = _asked(*key, "describe")
    if prepare and not _descriptions[key]["splits"]:
        with Task(f"Downloading and preparing {problem.dataset}"):
            _descriptions[key] = _asked(*key, "prepare")
    return _descriptions[key]


def _asked(*arguments: str) -> Description:
    """In a process of its own, since TFDS loads TensorFlow and prints as it likes."""
    if find_spec("tensorflow_datasets") is None:
        raise UserError(
            "problem=tfds needs the tfds extra.", "In tpuexp's folder: pip install '.[tfds]'"
        )
    # Without NO_GCE_CHECK, TensorFlow and Google's clients ask a cloud metadata address.
    env = {"NO_GCE_CHECK": "true", "CUDA_VISIBLE_DEVICES": "-1"}
    with spawn(f"{__package__}.tfds_process", arguments, env) as child:
        description: Description = child.result("TensorFlow Datasets")
    return description
