"""How one key of another tool becomes one of ours, whether it is fixed or swept."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tpuexp.importers.draft import Draft, Key, NotCarried
from tpuexp.importers.settings import Setting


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
