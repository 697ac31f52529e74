"""Picks the importer for a file, by its content."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpuexp.config.yaml_files import to_yaml
from tpuexp.core.errors import UserError, without_passwords
from tpuexp.importers import ludwig, tuning
from tpuexp.importers.draft import Draft
from tpuexp.importers.settings import Setting, read_config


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


_ORDER = ("problem", "model", "hparams", "search")

_short = reprlib.Repr()
_short.maxstring, _short.maxdict, _short.maxlevel = 80, 8, 3


def experiment_text(draft: Draft, source: str) -> str:
    path = "" if draft.get(("problem", "path")) else " problem.path=DATA"
    path = path if draft.get(("problem", "name")) else " problem=NAME"
    sweep = " -m" if draft.get(("search", "space")) else ""
    lines = [
        f"Imported from {source}, a {draft.tool} config. What it leaves unset has our defaults.",
        f"  tpuexp experiment=THIS_FILE.yaml{path}{sweep}",
    ]
    left_out = draft.left_out()
    changed = [s for s in draft.settings if s in draft.changes and s not in left_out]
    lines += _listing("Carried over with a change:", changed, draft.changes)
    lines += _listing("Not carried over:", left_out, draft.reasons)
    comments = "".join(f"# {_one_line(line)}".rstrip() + "\n" for line in lines)
    return comments + to_yaml({name: draft.values[name] for name in _ORDER if name in draft.values})


def _listing(title: str, settings: Iterable[Setting], remarks: Mapping[Setting, str]) -> list[str]:
    lines = [
        f"  {setting.label}: {_shown(setting)}"
        + (f" ({remarks[setting]})" if setting in remarks else "")
        for setting in settings
    ]
    return ["", title, *lines] if lines else []


def _shown(setting: Setting) -> str:
    """An experiment file gets committed and shared, so a backend's credentials stay out of it."""
    is_secret = any(word in setting.label.lower() for word in ("credential", "secret", "password"))
    return "..." if is_secret else without_passwords(_short.repr(setting.value))


def _one_line(text: str) -> str:
    """YAML ends a comment at more characters than a line feed, and refuses others."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
