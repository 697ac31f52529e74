"""What inference concludes about a column, along with what it is not sure of."""

from dataclasses import dataclass, field, replace
from typing import Self

from tpuexp.typing import JsonObject

from ..names import abridge

NEARLY_ALL = 0.95
_MAX_DOUBTS = 6


@dataclass(frozen=True)
class Inferred:
    """A type with the settings that the cells suggest, or else why the column is not used."""

    settings: JsonObject = field(default_factory=dict)
    unused_because: str = ""
    doubts: dict[str, str] = field(default_factory=dict)
    """A warning for each doubtful setting. `{name}` stands for the column, `{key}` for the key."""

    def doubting(self, setting: str, warning: str | None) -> Self:
        return replace(self, doubts={**self.doubts, setting: warning}) if warning else self

    def warnings(self, name: str) -> list[str]:
        # The text may quote cells, so it cannot be a format string.
        return [
            text.replace("{key}", f"problem.features.{name}.{setting}").replace("{name}", name, 1)
            for setting, text in self.doubts.items()
        ]

    def overridden(self, given: JsonObject) -> Self:
        """Apply the user's settings, which leave no doubt about themselves."""
        doubts = {setting: text for setting, text in self.doubts.items() if setting not in given}
        return replace(self, settings=self.settings | given, doubts=doubts)


def of_type(type_name: str, **settings: object) -> Inferred:
    return Inferred({"type": type_name, **settings})


def first_doubts(doubts: dict[str, list[str]]) -> list[str]:
    """Return the warnings of the first few columns, and one that names the other columns."""
    names = [name for name, warnings in doubts.items() if warnings]
    shown = [warning for name in names[:_MAX_DOUBTS] for warning in doubts[name]]
    if rest := names[_MAX_DOUBTS:]:
        shown.append(f"There are such doubts about {abridge(rest)} too. `tpuexp init` lists types.")
    return shown
