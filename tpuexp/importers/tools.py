"""Picks the importer for a file, by its content."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpuexp.errors import UserError
from tpuexp.importers import ludwig
from tpuexp.importers.draft import Draft
from tpuexp.importers.settings import read_config


@dataclass(frozen=True)
class Tool:
    name: str
    signs: tuple[str, ...]
    """Top-level keys, any of which marks a config as this tool's."""
    convert: Callable[[dict[str, Any]], Draft]


_TOOLS = (Tool(ludwig.NAME, ludwig.FEATURE_LISTS, ludwig.convert),)


def import_file(path: Path) -> Draft:
    config = read_config(path)
    for tool in _TOOLS:
        if config.keys() & tool.signs:
            return tool.convert(config)
    raise UserError(
        f"{path} is not a config that can be imported.",
        *(f"A {tool.name} config has {' and '.join(tool.signs)}." for tool in _TOOLS),
    )
