"""Registering entries, and looking them up by kind and name."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, dataclass_transform

from tpuexp.catalog.entry import Entry
from tpuexp.catalog.feature import Features, InputFeature, OutputFeature
from tpuexp.catalog.plugins import load_plugins, origin_of
from tpuexp.core.errors import ConfigError, UserError

EntryType = TypeVar("EntryType", bound=type[Entry])

INPUT, OUTPUT = "input type", "output type"

_entries: dict[str, dict[str, type[Entry]]] = {}


@dataclass_transform(kw_only_default=True)
def register(name: str) -> Callable[[EntryType], EntryType]:
    """Make a Problem, Model, Trainer, Probe or feature a dataclass, and list it as `name`."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        raise UserError('An entry needs a name of letters, digits and _: @register("my_model").')

    def add(cls: EntryType) -> EntryType:
        if not hasattr(cls, "kind"):
            raise UserError(
                f"{cls.__name__} must extend a Problem, Model, Trainer, Probe or feature."
            )
        if "__dataclass_fields__" not in vars(cls):
            dataclasses.dataclass(kw_only=True)(cls)
        if inspect.isabstract(cls):
            missing = ", ".join(sorted(cls.__abstractmethods__))
            raise UserError(f"The {cls.kind} {name} must define {missing}.")
        for kind in _kinds_of(cls):
            owner = _entries.setdefault(kind, {}).setdefault(name, cls)
            if owner is not cls:
                raise UserError(
                    f"Two {kind}s are named {name}: one is {origin_of(owner)}, "
                    f"the other {origin_of(cls)}.",
                    "Rename one of them.",
                )
        cls.name = name
        return cls

    return add


def _kinds_of(cls: type[Entry]) -> list[str]:
    """A feature type may have a class for each role, or one for both."""
    roles = {INPUT: InputFeature, OUTPUT: OutputFeature}
    return [kind for kind, base in roles.items() if issubclass(cls, base)] or [cls.kind]


def entries(kind: str) -> Mapping[str, type[Entry]]:
    load_plugins()
    return _entries.get(kind, {})


def find(kind: str, name: str) -> Any:
    known = entries(kind)
    if name not in known:
        raise ConfigError.unknown(kind, name, known, key=kind)
    return known[name]


def features_from_config(config: Mapping[str, Any]) -> Features:
    def restore(kind: str, saved: Mapping[str, Any]) -> Any:
        fields = {key: value for key, value in saved.items() if key != "name"}
        return find(kind, saved["name"])(**fields)

    return Features(
        inputs={name: restore(INPUT, saved) for name, saved in config["inputs"].items()},
        outputs={name: restore(OUTPUT, saved) for name, saved in config["outputs"].items()},
        id_columns=tuple(config["id_columns"]),
        notes=config["notes"],
    )
