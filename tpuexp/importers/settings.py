"""Another tool's config as a list of settings, so that each can be accounted for."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpuexp.config.yaml_files import MAX_BYTES, read_yaml

Keys = tuple[str | int, ...]

_DEEPEST = 8


@dataclass(frozen=True, eq=False)
class Setting:
    keys: Keys
    """Where it is in the file."""
    value: Any
    label: str
    """The same, for a reader: an item of a list goes by its name."""


def read_config(path: Path) -> dict[str, Any]:
    # YAML reads most JSON, but not tabs or an escaped emoji. It gives the better messages.
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            values = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
            if isinstance(values, dict):
                return values
    return read_yaml(path)


def settings_of(
    value: Any, is_whole: Callable[[Keys], bool], keys: Keys = (), label: str = ""
) -> Iterator[Setting]:
    """Every value in the config. `is_whole` tells the sections that count as one."""
    if len(keys) >= _DEEPEST or is_whole(keys):
        yield Setting(keys, value, label)
    elif isinstance(value, dict) and value:
        for key, item in value.items():
            yield from settings_of(item, is_whole, (*keys, key), f"{label}.{key}".removeprefix("."))
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            name = item["name"] if isinstance(item.get("name"), str) else index
            yield from settings_of(item, is_whole, (*keys, index), f"{label}[{name}]")
    else:
        yield Setting(keys, value, label)


def below(settings: list[Setting], *start: str | int) -> dict[str, Setting]:
    """The settings of one section, by the rest of their dotted key."""
    return {
        ".".join(map(str, setting.keys[len(start) :])): setting
        for setting in settings
        if setting.keys[: len(start)] == start
    }


def word_of(setting: Setting | None) -> str | None:
    return setting.value if setting and isinstance(setting.value, str) else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError("a repeated key")
    return values
