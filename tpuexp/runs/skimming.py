"""Reads the manifests and configs of many folders, several times faster than `Folder` does."""

import re
from contextlib import suppress
from functools import lru_cache

import yaml
from pydantic_core import from_json

from tpuexp.config.interpolation import unescape_interpolation
from tpuexp.config.keys import flatten
from tpuexp.core.errors import UserError
from tpuexp.core.redaction import HIDDEN, is_secret_key, without_secrets
from tpuexp.runs.folder import Folder
from tpuexp.runs.result import FORMAT
from tpuexp.typing import JsonObject

# What a file that was edited or cut short can raise, when its values are not of the usual shape.
DAMAGE = (UserError, OSError, LookupError, TypeError, ValueError, AttributeError, RecursionError)

_DATA_BEGINS, _DATA_ENDS = b'\n  "data": {\n', b"\n  }"
_TOP_LEVEL_KEY, _SECOND_LEVEL_KEY = re.compile(r"\n(?=\w+:)"), re.compile(r"\n(?=  \w+:)")


def skim_manifest(folder: Folder) -> JsonObject:
    """Return it, with only the type of each input. What it returns must not be changed."""
    with suppress(*DAMAGE):
        text = (folder.path / "manifest.json").read_bytes()
        if (start := text.find(_DATA_BEGINS)) < 0:
            manifest = from_json(text)
        else:
            start, end = start + len(_DATA_BEGINS), text.index(_DATA_ENDS, start)
            manifest = from_json(text[:start] + text[end:]) | {"data": _data_in(text[start:end])}
        if manifest["format"] == FORMAT:
            return dict(manifest)
    return folder.manifest  # which says what is wrong with it


@lru_cache(maxsize=100)
def _data_in(members: bytes) -> JsonObject:
    """Vocabularies and bins can take hundreds of kilobytes, which runs on the same data share."""
    data: JsonObject = from_json(b"{%b}" % members)
    inputs = data["features"]["inputs"]
    data["features"]["inputs"] = {name: {"name": own["name"]} for name, own in inputs.items()}
    return data


def skim_config(folder: Folder) -> JsonObject:
    """Return its values by dotted key, without secrets."""
    file, config = folder.path / "config.yaml", dict[str, object]()
    try:
        for section in _TOP_LEVEL_KEY.split(file.read_text(encoding="utf-8")):
            config |= _values_in(section)
    except (yaml.YAMLError, *DAMAGE) as error:
        raise UserError(f"{file} is damaged or missing.") from error
    if "seed" not in config:
        raise UserError(f"{file} is damaged: it has no seed.")
    config.setdefault("problem.data_rules", 1)
    return config


@lru_cache(maxsize=5000)
def _values_in(section: str) -> JsonObject:
    """Parsing YAML is slow, and most sections, or most of their keys, are the same in many runs."""
    heading, *keys = _SECOND_LEVEL_KEY.split(section)
    if len(keys) > 1 and re.fullmatch(r"\w+:", heading):
        return {name: v for key in keys for name, v in _values_in(f"{heading}\n{key}").items()}
    values = flatten(yaml.load(section, Loader=yaml.CSafeLoader) or {})
    if "${" in section:
        values = unescape_interpolation(values)
    return {key: _without_secrets(key, value) for key, value in values.items()}


def _without_secrets(key: str, value: object) -> object:
    if isinstance(value, list):
        return [_without_secrets(key, item) for item in value]
    if isinstance(value, dict):
        return {name: _without_secrets(str(name), item) for name, item in value.items()}
    if isinstance(value, str):
        return HIDDEN if is_secret_key(key) else without_secrets(value)
    return value
