"""The experiment that an importer builds, and the rules that map another tool's keys into it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tpuexp.catalog.lookup import INPUT, OUTPUT, find
from tpuexp.catalog.names import escaped
from tpuexp.config.hparams import HParams
from tpuexp.config.keys import assign, field_hints
from tpuexp.config.search import Search
from tpuexp.config.validation import check_value, describe, unknown_key
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.search.space import parse_space
from tpuexp.typing import JsonObject

Key = tuple[str, ...]
"""A key of the experiment. It is kept in parts, because a column's name may contain a dot."""
Keys = tuple[str | int, ...]
"""A path in the other tool's config."""

MAX_DEPTH = 8


@dataclass(frozen=True, eq=False)
class Setting:
    """One value in the config. Settings are compared by identity."""

    keys: Keys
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


def string_value(setting: Setting | None) -> str | None:
    return setting.value if setting and isinstance(setting.value, str) else None


class Unsupported(Exception):
    """A setting cannot be converted. The argument is the reason, which the user will see."""


@dataclass(frozen=True)
class Rule:
    """Maps one key of another tool to a tpuexp key, whether it is fixed or swept."""

    name: str
    """The tpuexp key, within `section`."""
    same: Mapping[Any, Hashable] = field(default_factory=dict)
    """Our value for each of theirs. With neither this nor `near`, values are copied."""
    near: Mapping[Any, Hashable] = field(default_factory=dict)
    """Like `same`, for values of which tpuexp has only an approximation."""
    section: Key = ()

    @property
    def key(self) -> Key:
        return (*self.section, self.name)

    def translate(self, value: object) -> tuple[object, bool]:
        """Return our value, and whether it means exactly the same."""
        if not self.same and not self.near:
            return value, True
        for table in (self.same, self.near):
            if isinstance(value, str | int | None) and value in table:
                return table[value], table is self.same
        raise Unsupported(f"{'.'.join(self.key)} has no equivalent value")


def in_section(section: Key, rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Return the rules, with `section` filled in for those that have none."""
    return {theirs: replace(r, section=r.section or section) for theirs, r in rules.items()}


@dataclass
class Draft:
    """An experiment that accepts only valid values, and records what became of each setting."""

    tool: str
    settings: list[Setting]
    values: JsonObject = field(default_factory=dict)
    converted: set[Setting] = field(default_factory=set)
    changes: dict[Setting, str] = field(default_factory=dict)
    """For a setting that was approximated, how the result differs."""
    reasons: dict[Setting, str] = field(default_factory=dict)
    """Why a setting was not converted, unless tpuexp simply has no such key."""
    advice: list[str] = field(default_factory=list)
    """What the user can do to have more converted."""

    def section(self, *prefix: str | int) -> dict[str, Setting]:
        """Return the settings under a path of the config, by the rest of their dotted key."""
        return dict(self._sections.get(prefix, {}))

    @cached_property
    def _sections(self) -> dict[Keys, dict[str, Setting]]:
        sections: dict[Keys, dict[str, Setting]] = defaultdict(dict)
        for setting in self.settings:
            for depth in range(len(setting.keys) + 1):
                sections[setting.keys[:depth]][".".join(map(str, setting.keys[depth:]))] = setting
        return sections

    @property
    def targets(self) -> list[str]:
        return list(self.get(("problem", "target")) or [])

    def left_out(self) -> list[Setting]:
        # A default may be converted for some features and have a reason for others.
        return [s for s in self.settings if s not in self.converted or s in self.reasons]

    @contextmanager
    def converting(self, *settings: Setting | None) -> Iterator[None]:
        """Mark the settings as converted, or record the reason if the block raises Unsupported."""
        try:
            yield
        except Unsupported as error:
            self.reasons |= dict.fromkeys(filter(None, settings), str(error))
        else:
            self.mark_converted(*settings)

    def mark_converted(self, *settings: Setting | None) -> None:
        self.converted.update(filter(None, settings))

    def apply(self, rules: Mapping[str, Rule], given: Mapping[str, Setting]) -> None:
        """Convert each setting that has a rule. If two rules set one key, the first wins."""
        for theirs, rule in rules.items():
            setting = given.get(theirs)
            if not (setting and self.has_key(rule.key)):
                continue
            with self.converting(setting):
                if setting.value is None and None not in rule.same:
                    raise Unsupported("it has no value, so tpuexp's default applies")
                value, is_same = rule.translate(setting.value)
                self.put_validated(rule.key, value)
                if not is_same:
                    self.changes[setting] = f"the nearest is {rule.name}: {value}"

    def get(self, key: Key) -> Any:
        found: object = self.values
        for part in key:
            found = found.get(part) if isinstance(found, dict) else None
        return found

    def put(self, key: Key, value: object) -> None:
        section = self.values
        for part in key[:-1]:
            section = section.setdefault(part, {})
        section[key[-1]] = value

    def put_validated(self, key: Key, value: object) -> None:
        """Like `put`, but raise Unsupported if the value is invalid or the key has another."""
        value = self.validate(key, value)
        if (earlier := self.get(key)) not in (None, value):
            raise Unsupported(f"{'.'.join(key)} is already {earlier}")
        self.put(key, value)

    def validate(self, key: Key, value: object) -> object:
        hint = self._hint(key)
        try:
            return check_value(hint, value, ".".join(key))
        except ConfigError:
            raise Unsupported(f"{'.'.join(key)} takes {describe(hint)}") from None

    def sweep(self, key: Key, expression: str) -> None:
        """Add the key to the search space."""
        dotted = ".".join(map(escaped, key))
        is_of_output = len(key) > 2 and key[2] in self.targets
        if is_of_output and key[3] not in self.schema(key)().network_settings():
            raise Unsupported("it would change what is scored")
        if self.get(("search", "space", *dotted.split("."))):
            raise Unsupported(f"{'.'.join(key)} is already swept")
        try:
            parse_space({dotted: expression}, {dotted: self._hint(key)}, {})
        except ConfigError as error:
            raise Unsupported(" ".join(error.args)) from None
        assign(self.values, f"search.space.{dotted}", expression)

    def override_problem(self, values: JsonObject) -> None:
        """Apply the `problem.KEY=VALUE` arguments of the command line."""
        if not self.get(("problem", "name")):
            if values:
                raise UserError("This config names no problem. Choose one when you run the file.")
            return
        hints = field_hints(self.schema(("problem", "")))
        for name, value in values.items():
            if name not in hints:
                raise unknown_key(f"problem.{name}", [f"problem.{known}" for known in hints])
            # The validated value is not used, because its paths have been made absolute.
            check_value(hints[name], value, f"problem.{name}")
            if name != "features":
                self.put(("problem", name), value)
                continue
            columns = {escaped(column): column for column in self.get(("problem", name)) or {}}
            for part, settings in value.items():
                for key, item in settings.items():
                    self.put(("problem", name, columns.get(part, part), key), item)

    def has_key(self, key: Key) -> bool:
        """Return whether the chosen entry or feature type has this key."""
        return key[-1] in field_hints(self.schema(key))

    def schema(self, key: Key) -> Any:
        """Return the dataclass that declares the key."""
        if len(key) > 2:
            return find(OUTPUT if key[2] in self.targets else INPUT, self.get((*key[:3], "type")))
        if key[0] in ("problem", "model"):
            return find(key[0], self.get((key[0], "name")) or "auto")
        return {"hparams": HParams, "search": Search}[key[0]]

    def _hint(self, key: Key) -> object:
        return field_hints(self.schema(key))[key[-1]]
