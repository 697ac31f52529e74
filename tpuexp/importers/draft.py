"""An experiment in the making, which takes only valid values and knows what each came from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tpuexp.catalog.lookup import INPUT, OUTPUT, find
from tpuexp.catalog.names import escaped
from tpuexp.config.hparams import HParams
from tpuexp.config.keys import assign, field_hints
from tpuexp.config.search import Search
from tpuexp.config.validation import check_value, describe, unknown_key
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.importers.settings import Setting
from tpuexp.search.space import parse_space

Key = tuple[str, ...]
"""A key of the experiment, in parts, since a column's name may hold a dot."""


class NotCarried(Exception):
    """Its argument is the reason."""


@dataclass
class Draft:
    tool: str
    settings: list[Setting]
    values: dict[str, Any] = field(default_factory=dict)
    carried: set[Setting] = field(default_factory=set)
    changes: dict[Setting, str] = field(default_factory=dict)
    """For those that were carried as the nearest thing, how that differs."""
    reasons: dict[Setting, str] = field(default_factory=dict)
    """For those that were not, why, if there is more to say than that we have no such key."""
    advice: list[str] = field(default_factory=list)
    """What the user can do for more to be carried over."""

    def left_out(self) -> list[Setting]:
        # One default may reach some features and not others.
        return [s for s in self.settings if s not in self.carried or s in self.reasons]

    @contextmanager
    def carrying(self, *settings: Setting | None) -> Iterator[None]:
        """Counts the settings as carried, unless the block raises `NotCarried`."""
        try:
            yield
        except NotCarried as error:
            self.reasons |= dict.fromkeys(filter(None, settings), str(error))
        else:
            self.carry(*settings)

    def carry(self, *settings: Setting | None) -> None:
        self.carried.update(filter(None, settings))

    def get(self, key: Key) -> Any:
        found: Any = self.values
        for part in key:
            found = found.get(part) if isinstance(found, dict) else None
        return found

    def put(self, key: Key, value: Any) -> None:
        section = self.values
        for part in key[:-1]:
            section = section.setdefault(part, {})
        section[key[-1]] = value

    def take(self, key: Key, value: Any) -> None:
        """As `put`, if the key takes the value and has no other yet."""
        value = self.checked(key, value)
        if (earlier := self.get(key)) not in (None, value):
            raise NotCarried(f"{'.'.join(key)} is already {earlier}")
        self.put(key, value)

    def checked(self, key: Key, value: Any) -> Any:
        hint = self._hint(key)
        try:
            return check_value(hint, value, ".".join(key))
        except ConfigError:
            raise NotCarried(f"{'.'.join(key)} takes {describe(hint)}") from None

    def sweep(self, key: Key, expression: str) -> None:
        dotted = ".".join(map(escaped, key))
        is_of_output = len(key) > 2 and key[2] in self.targets
        if is_of_output and key[3] not in self.schema(key)().network_settings():
            raise NotCarried("it would change what is scored")
        if self.get(("search", "space", *dotted.split("."))):
            raise NotCarried(f"{'.'.join(key)} is already swept")
        try:
            parse_space({dotted: expression}, {dotted: self._hint(key)}, {})
        except ConfigError as error:
            raise NotCarried(" ".join(error.args)) from None
        assign(self.values, f"search.space.{dotted}", expression)

    def override_problem(self, values: dict[str, Any]) -> None:
        """With what the user gave on the command line."""
        if not self.get(("problem", "name")):
            if values:
                raise UserError("This config names no problem. Choose one when you run the file.")
            return
        hints = field_hints(self.schema(("problem", "")))
        for name, value in values.items():
            if name not in hints:
                raise unknown_key(f"problem.{name}", [f"problem.{known}" for known in hints])
            check_value(hints[name], value, f"problem.{name}")  # its result has absolute paths
            if name != "features":
                self.put(("problem", name), value)
                continue
            by_part = {escaped(column): column for column in self.get(("problem", name)) or {}}
            for part, settings in value.items():
                for key, item in settings.items():
                    self.put(("problem", name, by_part.get(part, part), key), item)

    @property
    def targets(self) -> list[str]:
        return list(self.get(("problem", "target")) or [])

    def has(self, key: Key) -> bool:
        """Whether the entry or feature type that was chosen has this key."""
        return key[-1] in field_hints(self.schema(key))

    def schema(self, key: Key) -> Any:
        if len(key) > 2:
            return find(OUTPUT if key[2] in self.targets else INPUT, self.get((*key[:3], "type")))
        if key[0] in ("problem", "model"):
            return find(key[0], self.get((key[0], "name")) or "auto")
        return {"hparams": HParams, "search": Search}[key[0]]

    def _hint(self, key: Key) -> Any:
        return field_hints(self.schema(key))[key[-1]]


@dataclass(frozen=True)
class Rule:
    name: str
    """Our key, within `section`."""
    same: Mapping[Any, Any] = field(default_factory=dict)
    """Our value for each of theirs. With neither this nor `near`, a value stays as it is."""
    near: Mapping[Any, Any] = field(default_factory=dict)
    """The same, where ours is only the nearest thing."""
    section: Key = ()

    @property
    def key(self) -> Key:
        return (*self.section, self.name)

    def translate(self, value: Any) -> tuple[Any, bool]:
        """Our value, and whether it means the same."""
        if not self.same and not self.near:
            return value, True
        for table in (self.same, self.near):
            if isinstance(value, str | int | None) and value in table:
                return table[value], table is self.same
        raise NotCarried(f"{'.'.join(self.key)} has nothing like it")


def within(section: Key, rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """The rules, with `section` for those that name none."""
    return {theirs: replace(r, section=r.section or section) for theirs, r in rules.items()}


def apply(rules: Mapping[str, Rule], given: Mapping[str, Setting], draft: Draft) -> None:
    """In the rules' order, so that the first of two with the same key of ours wins."""
    for theirs, rule in rules.items():
        if (setting := given.get(theirs)) and draft.has(rule.key):
            with draft.carrying(setting):
                if setting.value is None and None not in rule.same:
                    raise NotCarried("it has no value, so our default holds")
                value, is_same = rule.translate(setting.value)
                draft.take(rule.key, value)
                if not is_same:
                    draft.changes[setting] = f"the nearest is {rule.name}: {value}"
