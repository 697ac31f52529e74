"""The `tfds` problem: TensorFlow Datasets prepares and describes files, which tpuexp reads."""

import re
from collections.abc import Collection, Sequence
from dataclasses import field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from tpuexp import (
    ConfigError,
    Features,
    Location,
    Names,
    Problem,
    Source,
    Task,
    UserError,
    install_command,
    register,
    spawn,
)
from tpuexp.typing import JsonObject

from ..records.files import format_names
from ..records.inference import ID_KEY, with_user_settings
from ..records.sources import declare_features, open_new_records, open_records
from .tfrecord import Keys, as_list

SplitName = Annotated[str, Names()]

_USUAL_NAMES = {"validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
_descriptions: dict[tuple[str, str], JsonObject] = {}


@register("tfds")
class TensorFlowDatasets(Problem):
    """A data set of TensorFlow Datasets, by name. It needs the tfds extra."""

    sweepable_keys = ("inputs",)

    dataset: str
    """NAME, NAME/CONFIG or NAME:1.0.0."""
    data_dir: Annotated[str, Location()] | None = None
    """The folder of the built data. By default, where TFDS keeps it."""
    target: Keys = field(default_factory=list)
    """The features to predict. By default, as the supervised keys say."""
    inputs: Keys = field(default_factory=list)
    """The features that the model sees. By default, as the supervised keys say."""
    id: Keys = field(default_factory=list)
    """The features that are copied to the predictions."""
    train_split: SplitName = "train"
    """The name of the training split."""
    validation_split: SplitName | None = None
    """The name of the validation split. By default it is known by its name."""
    test_split: SplitName | None = None
    """The name of the test split. By default it is known by its name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # A namespace would have TFDS fetch and run other people's code.
        if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?", self.dataset, re.ASCII):
            raise ConfigError(
                f"problem.dataset takes NAME, NAME/CONFIG or NAME:1.0.0, not {self.dataset}.",
                key="problem.dataset",
            )
        if self.data_dir and "://" in self.data_dir:
            raise ConfigError(
                "problem.data_dir must be a folder on this machine.",
                "problem=tfrecord reads a prepared data set's files from a URL.",
                key="problem.data_dir",
            )

    def declared(self) -> Features:
        return _features(self, _describe(self, prepare=False))

    def open(self) -> Source:
        info = _describe(self, prepare=True)
        files = {ours: list(map(Path, info["splits"][own])) for ours, own in _splits(self, info)}
        description = f"{info['name']} of TensorFlow Datasets, in {info['folder']}"
        return open_records(self, _features(self, info), files, description)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        return open_new_records(location, features, labelled=labelled)


def _splits(problem: TensorFlowDatasets, info: JsonObject) -> list[tuple[str, str]]:
    """Pair each of our splits with the data set's name for it, if it has one."""
    known = info["splits"]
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
        if named:
            chosen.append((ours, named))
    return chosen


def _features(problem: TensorFlowDatasets, info: JsonObject) -> Features:
    types = info["types"]
    usual_inputs, usual_targets = info["supervised"]
    targets = _keys(as_list(problem.target) or usual_targets, types, "problem.target")
    if not targets:
        raise ConfigError(
            f"{problem.dataset} does not say what to predict, so it needs problem.target.",
            f"It has {format_names(list(types))}.",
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
                f"Choose problem.inputs and problem.target from {format_names(usable)}.",
            )
        schema[key] = with_user_settings(usual, own)
    codings = {key: coding for key, coding in info["codings"].items() if key in schema}
    for key in targets:
        if schema[key]["type"] == "binary" and "names" in codings.get(key, {}):
            schema[key] = {"positive": codings[key]["names"][-1], **schema[key]}
    return declare_features(schema, targets, ids, codings)


def _keys(names: Sequence[str], types: Collection[str], setting: str) -> list[str]:
    """Return the record keys for these names. A group's name stands for all its members."""
    keys = []
    for name in names:
        members = [key for key in types if key == name or key.startswith(f"{name}/")]
        if not members:
            raise ConfigError.unknown("feature", name, types, setting)
        keys += members
    return keys


def _describe(problem: TensorFlowDatasets, *, prepare: bool) -> JsonObject:
    key = (problem.dataset, problem.data_dir or "")
    if key not in _descriptions:
        with Task(f"Looking up {problem.dataset}"):
            _descriptions[key] = _call_tfds(*key, "describe")
    if prepare and not _descriptions[key]["splits"]:
        with Task(f"Downloading and preparing {problem.dataset}"):
            _descriptions[key] = _call_tfds(*key, "prepare")
    return _descriptions[key]


def _call_tfds(*arguments: str) -> JsonObject:
    """Call TFDS in a child process, since it loads TensorFlow and prints a lot."""
    if find_spec("tensorflow_datasets") is None:
        raise UserError(
            "problem=tfds needs the tfds extra.", f"To install it: {install_command('tfds')}"
        )
    # Without NO_GCE_CHECK, TensorFlow and Google's clients ask a cloud metadata address.
    env = {"NO_GCE_CHECK": "true", "CUDA_VISIBLE_DEVICES": "-1"}
    with spawn(f"{__package__}.tfds_process", arguments, env) as child:
        description: JsonObject = child.result("TensorFlow Datasets")
    return description
