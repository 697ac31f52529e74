"""Picks the importer for a file, by its content."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpuexp.core.errors import UserError
from tpuexp.importers import ludwig, tuning
from tpuexp.importers.draft import Draft
from tpuexp.importers.settings import read_config


@dataclass(frozen=True)
class Tool:
    name: str
    signs: tuple[str, ...]
    """Top-level keys, any of which marks a config as this tool's."""
    shape: str
    convert: Callable[[dict[str, Any], Mapping[str, str]], Draft]


_TOOLS = (
    Tool(ludwig.NAME, ludwig.FEATURE_LISTS, " and ".join(ludwig.FEATURE_LISTS), ludwig.convert),
    Tool(tuning.NAME, tuning.SIGNS, "studySpec or trainingInput", tuning.convert),
)


def import_file(path: Path, names: Mapping[str, str] | None = None) -> Draft:
    """`names` says what the user takes some of the config's own names for."""
    config = read_config(path)
    for tool in _TOOLS:
        if config.keys() & tool.signs:
            return tool.convert(config, names or {})
    raise UserError(
        f"{path} is not a config that can be imported.",
        *(f"A {tool.name} config has {tool.shape}." for tool in _TOOLS),
    )
