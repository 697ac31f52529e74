"""Hands YAML files to Hydra in the shape that it needs, so that users can write them plainly.

An experiment needs no `# @package _global_`, and may choose an entry as `model: cnn` or
`model: {name: cnn}`. A file with the name of a built-in file or entry may build on it.
"""

import hashlib
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_store import ConfigStore
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from tpuexp.catalog.lookup import entries, find
from tpuexp.config.experiment import ENTRY_KINDS, GROUPS
from tpuexp.config.keys import defaults_of, merged
from tpuexp.config.stages import with_named_stages
from tpuexp.config.yaml_files import read_yaml
from tpuexp.core.errors import ConfigError

PRIMARY = "config"
YAML_SUFFIXES = (".yaml", ".yml")


def built_in_folder() -> Path:
    return Path(import_module("tpuexp.conf").__path__[0])


class ConfFolder(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "tpuexp"

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: Any) -> list[str]:
        names = super().list(config_path, results_filter)
        return sorted({name.removesuffix(".yml") for name in names if not name.startswith(".")})

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        group = config_path.partition("/")[0]
        values = _read(file)
        if config_path == PRIMARY:
            values = _over_built_in_primary(values, file)
        elif group == "experiment":
            values = _as_experiment(_over_namesake(values, config_path, file), file)
        elif group in GROUPS:
            values = _as_option(group, _over_namesake(values, config_path, file), file)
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
        spellings = [Path(self.path, config_path + suffix) for suffix in YAML_SUFFIXES]
        return next((file for file in spellings if file.is_file()), spellings[0])


def entry_defaults(kind: str, name: str) -> dict[str, Any]:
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


def _read(file: Path) -> dict[str, Any]:
    values: dict[str, Any] = with_named_stages(read_yaml(file))
    if "hparams" in values:
        values["hparams"] = with_named_stages(values["hparams"])
    if not isinstance(values.setdefault("defaults", []), list):
        raise ConfigError(f"`defaults` in {file} must be a list, such as [linear_probe].")
    values["defaults"] = [
        item if isinstance(item, dict) else str(item)
        for item in values["defaults"]
        if item != "_self_"
    ]
    return values


def _over_namesake(values: dict[str, Any], config_path: str, file: Path) -> dict[str, Any]:
    """Resolve `defaults: [NAME]` in NAME.yaml to the built-in file that it hides."""
    if file.stem not in values["defaults"]:
        return values
    values["defaults"].remove(file.stem)
    hidden = built_in_folder() / f"{config_path}.yaml"
    if not hidden.is_file():
        return values
    base = _read(hidden)
    return merged(base, values) | {"defaults": base["defaults"] + values["defaults"]}


def _as_option(group: str, values: dict[str, Any], file: Path) -> dict[str, Any]:
    if group in ENTRY_KINDS and not values["defaults"]:
        name = str(values.get("name", file.stem))
        if "name" in values or name in entries(group):
            values = merged(entry_defaults(group, name), values)
    return values | {"defaults": [*values["defaults"], "_self_"]}


def _as_experiment(values: dict[str, Any], file: Path) -> dict[str, Any]:
    if values == {"defaults": []}:
        raise ConfigError(f"{file} is empty. An experiment sets something, as in `model: cnn`.")
    choices = _take_choices(values, file)
    overrides = [{f"override /{group}": option} for group, option in choices.items()]
    return values | {"defaults": [*values["defaults"], "_self_", *overrides]}


def _over_built_in_primary(values: dict[str, Any], file: Path) -> dict[str, Any]:
    """A user's config.yaml holds only what it changes."""
    base = read_yaml(built_in_folder() / f"{PRIMARY}.yaml")
    choices = _take_choices(values, file)
    defaults = []
    for item in base["defaults"]:
        if isinstance(item, dict):
            item = {key: choices.pop(_group_of(key), option) for key, option in item.items()}
        defaults.append(item)
    defaults[1:1] = [item for item in values["defaults"] if item not in defaults]
    defaults += [{f"override {group}": option} for group, option in choices.items()]
    return merged(base, values) | {"defaults": defaults}


def _take_choices(values: dict[str, Any], file: Path) -> dict[str, Any]:
    """Remove from `values` every spelling of "use this option of that group"."""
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
            example = "{}: {{{}: ...}}".format(*str(key).split(".", 1))
            raise ConfigError(f"Write {key} in {file} as nested keys: {example}.")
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


def _group_of(key: Any) -> str:
    return str(key).removeprefix("override ").strip().lstrip("/")
