"""Registers entries, and looks them up by kind and name."""

import dataclasses
import re
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, dataclass_transform

from tpuexp.catalog.entry import Entry
from tpuexp.catalog.plugins import import_plugins, load_built_ins, origin_of
from tpuexp.core.errors import ConfigError, UserError

EntryType = TypeVar("EntryType", bound=type[Entry])

KINDS = (
    "problem",
    "model",
    "trainer",
    "feature",
    "loss",
    "metric",
    "optimizer",
    "callback",
    "probe",
)
"""The `kind` of each base class that a plugin can extend, in the order of `tpuexp list`."""

# A feature type has a class for each role, and both may have the same name.
INPUT, OUTPUT = "input type", "output type"
ROLES = {"input": INPUT, "output": OUTPUT}

_entries: dict[str, dict[str, type[Entry]]] = {}
_loading_lock = threading.RLock()
_has_begun_loading = False


@dataclass_transform(kw_only_default=True)
def register(name: str) -> Callable[[EntryType], EntryType]:
    """Return a class decorator that makes an entry a dataclass, and lists it as `name`.

    The class extends one of the contracts, such as `Model`, `Problem`, `Loss` or `InputFeature`.
    Its annotated attributes become its config keys, and the first line of its docstring is what
    `tpuexp list` shows. Two entries of one kind may not have the same name.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        raise UserError('An entry needs a name of letters, digits and _: @register("my_model").')

    def add(cls: EntryType) -> EntryType:
        if not hasattr(cls, "kind"):
            kinds = f"{', '.join(KINDS[:-1])} or {KINDS[-1]}"
            raise UserError(f"{cls.__name__} must extend tpuexp's class for a {kinds}.")
        if "__dataclass_fields__" not in vars(cls):
            dataclasses.dataclass(kw_only=True)(cls)
        cls._set_name(name)
        for kind in cls._listed_kinds():
            owner = _entries.setdefault(kind, {}).setdefault(name, cls)
            if owner is not cls:
                raise UserError(
                    f"Two {plural(kind)} are named {name}: one is {origin_of(owner)}, "
                    f"the other {origin_of(cls)}.",
                    "Rename one of them.",
                )
        return cls

    return add


def plural(kind: str) -> str:
    return f"{kind}es" if kind.endswith(("ss", "ch")) else f"{kind}s"


def load_plugins() -> None:
    """Import the plugins once. Other threads wait for that, and a failure is tried again."""
    global _has_begun_loading
    with _loading_lock:
        if _has_begun_loading:  # they are loaded, or the caller is a plugin that is loading
            return
        _has_begun_loading = True
        try:
            import_plugins()
        except BaseException:
            _has_begun_loading = False
            _forget_failed_imports()
            raise


def _forget_failed_imports() -> None:
    """Drop what a module registered before it failed, which would clash with its next import."""
    for kind, known in _entries.items():
        _entries[kind] = {name: e for name, e in known.items() if e.__module__ in sys.modules}


def entries(kind: str) -> Mapping[str, type[Entry]]:
    load_plugins()
    return _entries.get(kind, {})


def find(kind: str, name: str, key: str | None = None) -> Any:
    """Return an entry's class. `key` is the config key that an unknown name is blamed on."""
    known = entries(kind)
    if name not in known:
        raise ConfigError.unknown(kind, name, known, key=key or kind)
    return known[name]


def feature_type(role: Literal["input", "output"], name: str) -> Any:
    """Return the class of a feature type, so that a plugin can extend it under a new name.

        @tpuexp.register("log_number")
        class LogNumber(tpuexp.feature_type("input", "number")): ...

    The subclass is accepted wherever its parent is. It may override the members of `InputFeature`
    or `OutputFeature`, and use the parent's config keys. The parent's other members may change.
    """
    load_built_ins()  # Not all plugins: the caller is one, and is only half imported.
    known = _entries[ROLES[role]]
    if name not in known:
        raise ConfigError.unknown(ROLES[role], name, known)
    return known[name]
