"""Composes overrides into an experiment's config."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode
from omegaconf import OmegaConf

from tpuexp.config.experiment import OUT, Experiment, check_top_level, entry_from_config
from tpuexp.config.hydra_app import config_errors
from tpuexp.config.interpolation import escape_interpolation
from tpuexp.config.keys import assign, flatten
from tpuexp.config.launcher import Launcher, launcher_of
from tpuexp.config.overrides import Overrides, format_value
from tpuexp.config.search import Search
from tpuexp.config.sources import PRIMARY
from tpuexp.config.validation import check_value, validate
from tpuexp.config.yaml_files import to_dict
from tpuexp.core.errors import ConfigError, is_database_url, some, split_password
from tpuexp.core.events import notify
from tpuexp.typing import JsonObject


@dataclass(frozen=True)
class Composition:
    """A composed config, which can be composed again with other choices or values."""

    loader: ConfigLoader | None
    """It is None in a `detached` copy."""
    overrides: Overrides
    choices: Mapping[str, str | None]
    """The option in use for each group."""
    unresolved: JsonObject
    """The values with their interpolations, which may refer to a key that a trial changes."""
    launcher: Launcher | None = None
    is_model_chosen: bool = False
    """Whether `model=auto` picked the model."""

    @cached_property
    def config(self) -> JsonObject:
        return self._resolve({})

    @cached_property
    def experiment(self) -> Experiment:
        with self.annotating_errors():
            experiment = Experiment.from_config(self.config)
            experiment.create_callbacks()  # which validates them
            return experiment

    @cached_property
    def search(self) -> Search:
        with self.annotating_errors():
            return validate(Search, self.config["search"], "search")

    @property
    def out(self) -> str | None:
        out: str | None = check_value(OUT, self.config.get("out"), "out")
        return out

    @property
    def hydra_arguments(self) -> list[str]:
        return _arguments(self.overrides, self.choices)

    def announce(self, *, with_model: bool = True) -> None:
        """Tell the user which experiment this is."""
        experiment = self.experiment
        chosen = " (chosen for these inputs)" if self.is_model_chosen else ""
        model = f"model={experiment.model.name}{chosen} hparams={self.choices['hparams']} "
        notify(
            f"Experiment: problem={experiment.problem.name} {model if with_model else ''}"
            f"trainer={experiment.trainer.name}"
        )
        if "hparams" in self.overrides.choices and self.choices["experiment"]:
            in_file = self.keys_in_files("experiment/").keys() - self.overrides.typed.keys()
            if kept := sorted(key for key in in_file if key.startswith("hparams.")):
                named = f"hparams={self.choices['hparams']}"
                notify(f"The experiment file's {some(kept, 3)} win over {named}.", warning=True)

    def variant(self, values: Mapping[str, object]) -> Experiment:
        """Return the experiment with some dotted keys changed."""
        return Experiment.from_config(self._resolve(values))

    def with_choice(self, group: str, option: str) -> "Composition":
        assert self.loader
        again = _load(self.loader, self.overrides, {**self.choices, group: option})
        return replace(again, is_model_chosen=self.is_model_chosen)

    def with_value(self, key: str, value: object) -> "Composition":
        assert self.loader
        fixed = self.overrides.fixed | {key: f"++{key}={format_value(value)}"}
        return _load(self.loader, replace(self.overrides, fixed=fixed), self.choices)

    def detached(self) -> "Composition":
        """Return a copy for another machine: it needs no YAML or variables, and has no password."""
        values = _with_resolvers_called(self.unresolved, self.config)
        storage = self.search.storage and split_password(self.search.storage)[0]
        assign(values, "search.storage", escape_interpolation(storage))
        return Composition(None, Overrides(), self.choices, without_data_passwords(values))

    def keys_in_files(self, prefix: str | tuple[str, ...] = "") -> dict[str, str]:
        """Return the file that sets each dotted key, among the configs under `prefix`."""
        found: dict[str, str] = {}
        if self.loader is None:
            return found
        with config_errors():
            defaults = self.loader.compute_defaults_list(PRIMARY, self.hydra_arguments, RunMode.RUN)
        for default in defaults.defaults:
            path = str(default.config_path)
            if path.startswith(prefix) and not path.startswith("hydra/"):
                loaded = self.loader.repository.load_config(path)  # type: ignore[attr-defined]
                file = loaded.provider if loaded.path.startswith("structured:") else loaded.path
                package = f"{default.package}." if default.package else ""
                found |= {key: file for key in flatten(to_dict(loaded.config), package) if file}
        return found

    def _resolve(self, changes: Mapping[str, object]) -> JsonObject:
        values = copy.deepcopy(self.unresolved)
        for key, value in changes.items():
            assign(values, key, escape_interpolation(value))
        with config_errors():
            return to_dict(values, resolve=True)

    @contextmanager
    def annotating_errors(self, prefix: str = "") -> Iterator[None]:
        """Add to a ConfigError the file that sets its key, perhaps under `prefix`."""
        try:
            yield
        except ConfigError as error:
            wrong = f"{error.key}."

            def concerns(key: str) -> bool:
                return f"{key.removeprefix(prefix)}.".startswith(wrong)

            if error.key and not any(map(concerns, self.overrides.typed)):
                files = [file for key, file in self.keys_in_files().items() if concerns(key)]
                if files:
                    error.args = (*error.args, f"It is set in {files[-1]}.")
            raise


def compose(loader: ConfigLoader, overrides: Overrides) -> Composition:
    """Compose one config without reading any data. `resolve_auto` completes and validates it."""
    choices = {group: options[0] for group, options in overrides.choices.items()}
    composed = _load(loader, overrides, choices)
    if composed.choices["hydra/sweeper"] != "tpuexp":
        raise ConfigError(
            "tpuexp brings its own sweeper, so hydra/sweeper cannot be changed.",
            "Choose the algorithm with search.sampler.",
        )
    with composed.annotating_errors():
        check_top_level(composed.config)
        entry_from_config("problem", composed.config.get("problem"))
    return composed


def compose_run(loader: ConfigLoader, overrides: Overrides) -> Composition:
    """Compose the config of one run on this machine, refusing a sweep or a launcher."""
    composition = compose_one(loader, overrides)
    if composition.search.portfolio:
        raise ConfigError("A portfolio is a sweep, and not one run. Add -m, or call tpuexp.sweep.")
    if composition.launcher:
        raise ConfigError(
            f"{composition.launcher} spreads a sweep, and without -m this is one run.",
            "Add -m, with search.trials=1 for one run there; or set hydra/launcher=basic.",
        )
    return composition


def compose_one(loader: ConfigLoader, overrides: Overrides) -> Composition:
    """Compose one config, refusing overrides that ask for a sweep."""
    if overrides.swept_keys:
        key = overrides.swept_keys[0]
        raise ConfigError(
            f"{overrides.typed[key]} asks for several values. Add -m to sweep over them.",
            "For one value that is a list, write [a,b]; for text with a comma, \"'a,b'\".",
            key=key,
        )
    return compose(loader, overrides)


def _load(
    loader: ConfigLoader, overrides: Overrides, choices: Mapping[str, str | None]
) -> Composition:
    with config_errors():
        config = loader.load_configuration(PRIMARY, _arguments(overrides, choices), RunMode.RUN)
        launcher = launcher_of(config.hydra)
    chosen = dict(config.hydra.runtime.choices)
    values = to_dict(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
    return Composition(loader, overrides, chosen, values, launcher)


def without_data_passwords(config: JsonObject) -> JsonObject:
    """Return the config without the passwords of the databases that its problem reads."""
    problem = {
        key: split_password(value)[0] if is_database_url(value) else value
        for key, value in config["problem"].items()
    }
    return {**config, "problem": problem}


def _with_resolvers_called(unresolved: JsonObject, resolved: JsonObject) -> JsonObject:
    """Fill in `${oc.env:X}` and the like, but keep `${KEY}`, since a trial may change KEY."""
    values = dict(unresolved)
    for key, value in unresolved.items():
        if isinstance(value, dict):
            values[key] = _with_resolvers_called(value, resolved[key])
        elif re.search(r"\$\{\s*[\w.]+\s*:", str(value)):
            values[key] = escape_interpolation(resolved[key])
    return values


def _arguments(overrides: Overrides, choices: Mapping[str, str | None]) -> list[str]:
    chosen = [
        f"{group}={format_value(option)}"
        for group, option in choices.items()
        if option is not None and not group.startswith("hydra/")
    ]
    return [*chosen, *overrides.fixed.values()]
