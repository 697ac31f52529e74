"""Loads YAML files for Hydra and adds its boilerplate, so that users can write them plainly.

An experiment needs no `# @package _global_`, and may choose an entry as `model: cnn` or
`model: {name: cnn}`. A file with the name of a built-in file or entry may build on it.
"""

import hashlib
import re
from importlib import import_module
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from tpuexp.catalog.ensemble import cannot_train
from tpuexp.catalog.lookup import entries, find
from tpuexp.config.experiment import ENTRY_KINDS, GROUPS
from tpuexp.config.keys import defaults_of, merged
from tpuexp.config.stages import with_named_stages
from tpuexp.config.yaml_files import read_yaml
from tpuexp.core.errors import ConfigError
from tpuexp.typing import JsonObject

PRIMARY = "config"
YAML_SUFFIXES = (".yaml", ".yml")


def built_in_folder() -> Path:
    return Path(import_module("tpuexp.conf").__path__[0])


class ConfFolder(FileConfigSource):
    """The Hydra config source for a `conf/` folder."""

    @staticmethod
    def scheme() -> str:
        return "tpuexp"

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = super().list(config_path, results_filter)
        return sorted({name.removesuffix(".yml") for name in names if not name.startswith(".")})

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        group = config_path.partition("/")[0]
        values = _read(file)
        if config_path == PRIMARY:
            values = _extend_primary(values, file)
        elif group == "experiment":
            values = _as_experiment(_extend_shadowed(values, config_path, file), file)
        elif group in GROUPS:
            values = _as_option(group, _extend_shadowed(values, config_path, file), file)
        package = {"experiment": "_global_", **{name: name for name in GROUPS}}.get(group)
        if package is None:  # Hydra's own groups, such as hydra/launcher
            package = self._get_header_dict(file.read_text(errors="replace")[:512])["package"]
        return ConfigResult(
            config=OmegaConf.create(values),
            path=str(file),
            provider=self.provider,
            header={"package": package},
        )

    def _file(self, config_path: str) -> Path:
        if config_path.endswith(YAML_SUFFIXES):
            return Path(self.path, config_path)
        candidates = [Path(self.path, config_path + suffix) for suffix in YAML_SUFFIXES]
        return next((file for file in candidates if file.is_file()), candidates[0])


def entry_defaults(kind: str, name: str) -> JsonObject:
    return {"name": name, **defaults_of(find(kind, name))}


def store_experiment_file(file: Path, parents: tuple[Path, ...] = ()) -> str:
    """Make a file from anywhere an option of the `experiment` group, and return its name."""
    if file in parents:
        raise ConfigError(f"{file} inherits from itself through `defaults`.")
    values = _as_experiment(_read(file), file)
    for position, item in enumerate(values["defaults"]):
        siblings = (file.parent / f"{item}{suffix}" for suffix in YAML_SUFFIXES)
        if sibling := next((path for path in siblings if path.is_file()), None):
            values["defaults"][position] = store_experiment_file(
                sibling.resolve(), (*parents, file)
            )
    name = "_" + re.sub(r"\W", "_", file.stem, flags=re.ASCII)
    name += "-" + hashlib.sha256(bytes(file)).hexdigest()[:6]
    store = ConfigStore.instance()
    store.store(name, values, group="experiment", package="_global_", provider=str(file))
    return name


def _read(file: Path) -> JsonObject:
    values = with_named_stages(read_yaml(file))
    if isinstance(values.get("hparams"), dict):
        values["hparams"] = with_named_stages(values["hparams"])
    if not isinstance(values.setdefault("defaults", []), list):
        raise ConfigError(f"`defaults` in {file} must be a list, such as [linear_probe].")
    values["defaults"] = [
        item if isinstance(item, dict) else str(item)
        for item in values["defaults"]
        if item != "_self_"
    ]
    return values


def _extend_shadowed(values: JsonObject, config_path: str, file: Path) -> JsonObject:
    """Resolve `defaults: [NAME]` in NAME.yaml to the built-in file that it hides."""
    if file.stem not in values["defaults"]:
        return values
    values["defaults"].remove(file.stem)
    hidden = built_in_folder() / f"{config_path}.yaml"
    if not hidden.is_file():
        return values
    base = _read(hidden)
    return merged(base, values) | {"defaults": base["defaults"] + values["defaults"]}


def _as_option(group: str, values: JsonObject, file: Path) -> JsonObject:
    """Start a file that configures an entry from that entry's defaults."""
    if group in ENTRY_KINDS and not values["defaults"]:
        name = str(values.get("name", file.stem))
        if "name" in values or name in entries(group):
            values = merged(entry_defaults(group, name), values)
    return values | {"defaults": [*values["defaults"], "_self_"]}


def _as_experiment(values: JsonObject, file: Path) -> JsonObject:
    if values == {"defaults": []}:
        raise ConfigError(f"{file} is empty. An experiment sets something, as in `model: cnn`.")
    if isinstance(values.get("model"), dict) and "prepared_for" in values["model"]:
        raise cannot_train()
    choices = _pop_choices(values, file)
    overrides = [{f"override /{group}": option} for group, option in choices.items()]
    return values | {"defaults": [*values["defaults"], "_self_", *overrides]}


def _extend_primary(values: JsonObject, file: Path) -> JsonObject:
    """Lay a user's config.yaml, which holds only what it changes, over the built-in one."""
    base = read_yaml(built_in_folder() / f"{PRIMARY}.yaml")
    choices = _pop_choices(values, file)
    defaults = []
    for item in base["defaults"]:
        if isinstance(item, dict):
            item = {key: choices.pop(_group_of(key), option) for key, option in item.items()}
        defaults.append(item)
    defaults[1:1] = [item for item in values["defaults"] if item not in defaults]
    defaults += [{f"override {group}": option} for group, option in choices.items()]
    return merged(base, values) | {"defaults": defaults}


def _pop_choices(values: JsonObject, file: Path) -> JsonObject:
    """Remove the file's choices of a group's option, in whatever form, and return them."""
    choices, others = {}, []
    for item in values["defaults"]:
        group = _group_of(next(iter(item))) if isinstance(item, dict) and len(item) == 1 else ""
        if group in (*GROUPS, "experiment") or group.startswith("hydra/"):
            choices[group] = next(iter(item.values()))
        else:
            others.append(item)
    values["defaults"] = others
    for key in values:
        if key == "experiment":
            raise ConfigError(f"To build on another experiment, {file} needs `defaults: [NAME]`.")
        if "." in str(key):
            outer, _, inner = str(key).partition(".")
            raise ConfigError(f"Write {key} in {file} as nested keys: {outer}: {{{inner}: ...}}.")
    for group in GROUPS:
        section = values.get(group)
        if isinstance(section, dict):
            if "name" in section:
                choices[group] = str(section.pop("name"))
        elif isinstance(section, str):
            choices[group] = values.pop(group)
        elif section is None:
            values.pop(group, None)
        else:
            raise ConfigError(f"{group} in {file} must be a name or a section of keys.")
    return choices


def _group_of(key: object) -> str:
    return str(key).removeprefix("override ").strip().lstrip("/")
