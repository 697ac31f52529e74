"""Flattens another tool's config to a list of settings, so that each can be accounted for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Keys = tuple[str | int, ...]

MAX_DEPTH = 8


@dataclass(frozen=True, eq=False)
class Setting:
    """One value in the config. Settings are compared by identity."""

    keys: Keys
    """Its path in the file."""
    value: Any
    label: str
    """Its path as the user sees it, in which an item of a list goes by its name."""


def flatten_config(
    value: object, is_leaf: Callable[[Keys], bool], keys: Keys = (), label: str = ""
) -> Iterator[Setting]:
    """Yield every value in the config. A section for which `is_leaf` holds is one setting."""
    if len(keys) >= MAX_DEPTH or is_leaf(keys):
        yield Setting(keys, value, label)
    elif isinstance(value, dict) and value:
        for key, item in value.items():
            child = f"{label}.{key}".removeprefix(".")
            yield from flatten_config(item, is_leaf, (*keys, key), child)
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            name = item["name"] if isinstance(item.get("name"), str) else index
            yield from flatten_config(item, is_leaf, (*keys, index), f"{label}[{name}]")
    else:
        yield Setting(keys, value, label)


def settings_under(settings: list[Setting], *prefix: str | int) -> dict[str, Setting]:
    """Return the settings of one section, by the rest of their dotted key."""
    return {
        ".".join(map(str, setting.keys[len(prefix) :])): setting
        for setting in settings
        if setting.keys[: len(prefix)] == prefix
    }


def string_value(setting: Setting | None) -> str | None:
    return setting.value if setting and isinstance(setting.value, str) else None
