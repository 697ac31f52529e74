"""Parses KEY=VALUE arguments, quoting them for Hydra's grammar and sorting them by their role."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from tpuexp.catalog.fields import Location, Names
from tpuexp.catalog.lookup import entries
from tpuexp.catalog.names import escaped
from tpuexp.config.experiment import ENTRY_KINDS, GROUPS, TAGS
from tpuexp.config.features import PREFIX
from tpuexp.config.hparams import HParams
from tpuexp.config.interpolation import (
    check_nesting,
    escape_interpolation,
    unescape_interpolation,
)
from tpuexp.config.keys import leaf_hints, marker_of
from tpuexp.config.name_lists import with_quoted_names
from tpuexp.config.search import Search
from tpuexp.config.sources import YAML_SUFFIXES, store_experiment_file
from tpuexp.core.errors import ConfigError, first_line, is_database_url, split_password

CHOICE_KEYS = (*GROUPS, "experiment")

_ALIASES = {
    **{f"{group}.name": group for group in GROUPS},
    "hydra.run.dir": "out",
    "hydra.sweep.dir": "out",
}
_FUNCTION = re.compile(r"\s*(choice|range|interval|tag|glob|sort|shuffle|int|float|str|bool)\s*\(")
_SPACE = "search.space."
_STORAGE = "search.storage"
_MAX_KEY_BYTES = 255  # Hydra looks for a folder of each key's name


@dataclass
class Overrides:
    """A command's KEY=VALUE arguments."""

    typed: dict[str, str] = field(default_factory=dict)
    """Every argument as the user typed it, by key, with any password removed."""
    choices: dict[str, list[str | None]] = field(default_factory=dict)
    """The options named for each group; more than one is a list of entries."""
    fixed: dict[str, str] = field(default_factory=dict)
    """Hydra's form of each override that sets one value."""
    sweeps: dict[str, str] = field(default_factory=dict)
    """The expression of each key that is swept."""

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "Overrides":
        overrides = cls()
        for argument in arguments:
            overrides._add(argument)
        return overrides

    @property
    def swept_keys(self) -> list[str]:
        """The keys that are given several values."""
        return [*(group for group, names in self.choices.items() if len(names) > 1), *self.sweeps]

    def typed_choices(self, group: str) -> list[str]:
        """Return a group's options as the user typed them, with experiment files as paths."""
        text = _quoted_if_needed(group, self.typed[group].partition("=")[2])
        return swept_values(parse_value(group, text))

    def for_hydra(self) -> list[str]:
        """Return the overrides in Hydra's own grammar. Parsing those gives the same again."""
        choices = [
            f"{key}={','.join(map(format_value, names))}" for key, names in self.choices.items()
        ]
        swept = [f"{key}={text}" for key, text in self.sweeps.items()]
        return [*choices, *self.fixed.values(), *swept]

    def _add(self, argument: str) -> None:
        target, equals, text = argument.partition("=")
        key = target.strip().lstrip("+~")
        key = _ALIASES.get(key, key)
        if not key or not (equals or target.startswith("~")):
            raise ConfigError(
                f"'{argument}' is not of the form KEY=VALUE, with no spaces around =."
            )
        check_nesting(text, key[:80])
        if target.startswith("~") or key.startswith(("hydra.", "hydra/")):
            self.typed[key] = self.fixed[key] = argument  # Hydra handles these itself
            return
        is_several_lists = re.match(r"\[[^\[\]]*\]\s*,", text)  # unlike [[a],[b]]
        is_yaml_value = text.startswith(("{", "[", "null")) and not is_several_lists
        in_space = key.startswith(_SPACE) and not is_yaml_value
        key = key.removeprefix(_SPACE) if in_space else key
        if key.startswith(PREFIX):
            name, dot, setting = key.removeprefix(PREFIX).rpartition(".")
            key = PREFIX + escaped(name) + dot + escaped(setting)
        if len(key.encode(errors="replace")) > _MAX_KEY_BYTES:
            raise ConfigError(
                f"The key {target[:60]}... is too long, or nested too deeply, for a command line.",
                "Set it in an experiment file.",
            )
        may_have_password = key == _STORAGE or is_database_url(text)
        self.typed[key] = split_password(argument)[0] if may_have_password else argument
        text = _quoted_if_needed(key, text)
        override = parse_value(key, text)
        self.fixed.pop(key, None)
        self.sweeps.pop(key, None)
        if key in CHOICE_KEYS:
            self.choices[key] = _options(override)
        elif override.is_sweep_override():
            self.sweeps[key] = text
        elif in_space:
            inner = str(override.value())  # as YAML has it: a sweep in quotes
            self.sweeps[key] = inner if _FUNCTION.match(inner) else f"choice({inner})"
        else:
            # Forced, so that an unknown key reaches our own check, which knows the nearest name.
            self.fixed[key] = f"++{key}={text}"


def parse_value(key: str, text: str) -> Override:
    check_nesting(text, key)
    try:
        # A feature's name may hold characters that Hydra allows in no key.
        plain_key = re.sub(r"[^\w./-]", "_", key, flags=re.ASCII) if PREFIX in key else key
        return _parser().parse_overrides([f"{plain_key}={text}"])[0]
    except HydraException as error:
        hint = "A sweep looks like 1,2,3 or 'interval(0, 1)' or 'tag(log, interval(1e-4, 1e-1))'."
        if text.startswith(("{", "[")):
            hint = "Here, names in {} and [] are of ASCII letters. An experiment file takes any."
        raise ConfigError(
            f"Cannot read {key}={text}: {first_line(error)}.", hint, key=key
        ) from error


def swept_values(override: Override, limit: int | None = None) -> list[Any]:
    values = map(Override._convert_value, islice(override.sweep_iterator(), limit))
    return [unescape_interpolation(value) for value in values]


def format_value(value: object) -> str:
    """Format a value for the right side of an override, so that it parses back unchanged."""
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        reserved = value.lower() in ("true", "false", "null", "inf", "nan")
        is_plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", value, re.ASCII) and not reserved
        return value if is_plain else _quote(value)
    return "null" if value is None else repr(value).lower()


def _quoted_if_needed(key: str, text: str) -> str:
    """Quote paths, column names and other text that Hydra's grammar would reject or misread."""
    if (lists := re.fullmatch(r"choice\((.*\[.*)\)", text)) and key in _marked_keys(Names):
        return f"choice({with_quoted_names(key, lists[1], _quote)})"
    if re.fullmatch(r"""'.*'|".*"|null""", text) or _FUNCTION.match(text):
        return _quote(text) if _exists(text) else text
    if key in {"out", "experiment", *_marked_keys(Location)}:
        if text.startswith("${") or (key == "out" and "${now:" in text):
            return QuotedString(text, Quote.single).with_quotes()
        never_swept = key in ("out", _STORAGE) or key.startswith("problem.")
        if never_swept or "://" in text or _exists(text):  # a comma is part of the path
            return _quote(text)
        return ",".join(map(_quote, text.split(",")))
    if key in _marked_keys(Names):
        return with_quoted_names(key, text, _quote)
    if key.endswith(".separator") and len(text) == 1:
        return _quote(text)
    try:
        parse_value(key, text)
    except ConfigError:
        if not text.startswith(("[", "{")):
            return ",".join(map(_quote, text.split(",")))
    return text


def _options(override: Override) -> list[str | None]:
    key = override.key_or_group
    if override.is_sweep_override() and not override.is_choice_sweep():
        raise ConfigError(f"{key} takes a name, or a list of names such as a,b.", key=key)
    values = swept_values(override) if override.is_choice_sweep() else [override.value()]
    if key == "experiment":
        return [None if value is None else _experiment_option(str(value)) for value in values]
    for value in values:
        if not isinstance(value, str) or not re.fullmatch(r"\w[\w./-]*", value, re.ASCII):
            raise ConfigError(
                f"{key} takes a name of ASCII letters, digits, _ and -, not {format_value(value)}.",
                f"See `tpuexp list {key}`.",
                key=key,
            )
    return [str(value) for value in values]


def _experiment_option(text: str) -> str:
    file = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on ~nobody
    if (file / "config.yaml").is_file():
        file /= "config.yaml"
    if file.is_file() and (file.suffix in YAML_SUFFIXES or "/" in text):
        return store_experiment_file(file.resolve())
    if text.endswith(YAML_SUFFIXES) or not re.fullmatch(r"\w[\w./-]*", text, re.ASCII):
        raise ConfigError(f"There is no experiment file {file}.", key="experiment")
    return text


def _quote(text: str) -> str:
    return QuotedString(escape_interpolation(text), Quote.single).with_quotes()


def _exists(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111 - these never raise


def _marked_keys(marker: type) -> set[str]:
    """Return the keys, of any entry, whose type hint is annotated with such a marker."""
    schemas: list[tuple[str, type]] = [("search", Search), ("hparams", HParams)]
    schemas += [(kind, entry) for kind in ENTRY_KINDS for entry in entries(kind).values()]
    hints = [pair for name, schema in schemas for pair in leaf_hints(schema, f"{name}.").items()]
    return {key for key, hint in [*hints, ("tags", TAGS)] if marker_of(hint, marker)}


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()
