"""Reads and writes YAML files, and converts configs to plain values."""

import copy
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_omega_conf_dumper, get_yaml_loader

from tpuexp.config.interpolation import (
    MAX_DEPTH,
    check_nesting,
    escape_interpolation,
    limited_expansion,
)
from tpuexp.core.errors import ConfigError, first_line
from tpuexp.typing import JsonObject

MAX_BYTES = 1_000_000
MAX_VALUES = 20_000
_OTHER_ENCODINGS = ("utf-16", "utf-32", "cp1252")


class _Loader(get_yaml_loader()):  # type: ignore[misc]
    """OmegaConf's safe loader, which reads 1e-3 as a number and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> object:
        for key, _ in node.value:  # keys stay text, since a class may be named 007 or no
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                key.tag = yaml.resolver.BaseResolver.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


class _OneLineDumper(get_omega_conf_dumper()):  # type: ignore[misc]
    """OmegaConf's dumper, with line breaks written as escapes."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> object:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def read_yaml(path: Path) -> JsonObject:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config file.")
    try:
        values = copy.deepcopy(_parse(content))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = ["Indent with spaces, not tabs."] if "'\\t'" in str(error.problem) else []
        raise ConfigError(f"{path}{line} is not valid YAML: {error.problem}.", *tabs) from error
    except RecursionError as error:
        raise _too_deep(path) from error
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {first_line(error)}.") from error
    if not isinstance(values, dict | None):
        raise ConfigError(f"{path} must hold `key: value` lines, with a space after each colon.")
    _check_size(values, path)
    return values or {}


def to_dict(config: DictConfig | JsonObject, *, resolve: bool = False) -> JsonObject:
    """Return a config as plain values. With `resolve`, its interpolations are filled in."""
    node = config if isinstance(config, DictConfig) else OmegaConf.create(config)
    with limited_expansion():
        return cast(JsonObject, OmegaConf.to_container(node, resolve=resolve))


def to_yaml(config: Mapping[str, object]) -> str:
    return OmegaConf.to_yaml(escape_interpolation(config))


def to_short_yaml(value: Mapping[str, object] | list[str]) -> str:
    """Return a line for each item, whose own lists and sections are in brackets."""
    dumper = _OneLineDumper(None, default_flow_style=True, sort_keys=False)
    node = dumper.represent_data(escape_interpolation(value))
    node.flow_style = False
    return str(yaml.serialize(node, width=sys.maxsize, allow_unicode=True)).removesuffix("\n")


def as_comment(text: str) -> str:
    """Escape control characters: YAML ends a comment at some, and rejects others."""
    return f"# {''.join(c if c.isprintable() else ascii(c)[1:-1] for c in text)}".rstrip()


@lru_cache(maxsize=32)  # a command reads the same files many times, and PyYAML is slow
def _parse(content: bytes) -> object:
    return yaml.load(_decode(content), Loader=_Loader)


def _decode(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        import chardet  # only here, since loading it would slow every command's start

        detected = chardet.detect(content, max_bytes=MAX_BYTES, include_encodings=_OTHER_ENCODINGS)
        return content.decode(detected["encoding"] or "utf-8")


def _check_size(values: object, path: Path) -> None:
    # Aliases let a small file stand for a huge, or endless, config.
    pending, seen = [(values, 0)], 0
    while pending:
        value, depth = pending.pop()
        seen += 1
        if seen > MAX_VALUES:
            raise ConfigError(f"{path} expands to over {MAX_VALUES:,} values. Check its aliases.")
        if depth > MAX_DEPTH:
            raise _too_deep(path)
        if isinstance(value, dict | list):
            items = value.values() if isinstance(value, dict) else value
            pending += [(item, depth + 1) for item in items]
        elif isinstance(value, str) and "${" in value:
            check_nesting(value, str(path))


def _too_deep(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} is nested over {MAX_DEPTH} levels deep. Check its indentation and aliases."
    )
