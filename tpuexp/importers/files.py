"""Reads another tool's config file, picks its importer, and formats the resulting experiment."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tpuexp.config.yaml_files import MAX_BYTES, as_comment, read_yaml, to_yaml
from tpuexp.core.errors import UserError, without_passwords
from tpuexp.importers import ludwig, tuning
from tpuexp.importers.draft import Draft, Setting
from tpuexp.typing import JsonObject

# Each module has a NAME, the MARKER_KEYS that identify its configs, a SHAPE, and `convert`.
_IMPORTERS = (ludwig, tuning)
_SECTIONS = ("problem", "model", "hparams", "search")

_abbreviated = reprlib.Repr()
_abbreviated.maxstring, _abbreviated.maxdict, _abbreviated.maxlevel = 80, 8, 3


def import_file(path: Path, names: Mapping[str, str]) -> Draft:
    """Convert a config file. `names` holds the user's `--map NAME=KEY` arguments."""
    config = _read_config(path)
    for importer in _IMPORTERS:
        if config.keys() & importer.MARKER_KEYS:
            draft: Draft = importer.convert(config, names)
            return draft
    raise UserError(
        f"{path} is not a config that can be imported.",
        *(f"A {importer.NAME} config has {importer.SHAPE}." for importer in _IMPORTERS),
    )


def format_experiment(draft: Draft, source: str) -> str:
    """Return the experiment as YAML, under a comment that lists what was changed or left out."""
    command = "tpuexp experiment=THIS_FILE.yaml"
    if not draft.get(("problem", "name")):
        command += " problem=NAME"
    elif not draft.get(("problem", "path")):
        command += " problem.path=DATA"
    if draft.get(("search", "space")):
        command += " -m"
    left_out = draft.left_out()
    changed = [s for s in draft.settings if s in draft.changes and s not in left_out]
    lines = [
        f"Imported from {source}, a {draft.tool} config. Unset keys have tpuexp's defaults.",
        f"  {command}",
        *_listing("Carried over with a change:", changed, draft.changes),
        *_listing("Not carried over:", left_out, draft.reasons),
    ]
    comments = "".join(f"{as_comment(line)}\n" for line in lines)
    sections = {name: draft.values[name] for name in _SECTIONS if name in draft.values}
    return comments + to_yaml(sections)


def _read_config(path: Path) -> JsonObject:
    # YAML cannot read JSON with tabs or an escaped emoji, but its error messages are better.
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            values = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
            if isinstance(values, dict):
                return values
    return read_yaml(path)


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError("a duplicate key")
    return values


def _listing(title: str, settings: Iterable[Setting], remarks: Mapping[Setting, str]) -> list[str]:
    lines = []
    for setting in settings:
        # An experiment file gets committed and shared, so credentials must stay out of it.
        is_secret = any(w in setting.label.lower() for w in ("credential", "secret", "password"))
        value = "..." if is_secret else without_passwords(_abbreviated.repr(setting.value))
        remark = f" ({remarks[setting]})" if setting in remarks else ""
        lines.append(f"  {setting.label}: {value}{remark}")
    return ["", title, *lines] if lines else []
