"""Annotations that say what a config field accepts."""

import os
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Interval

Count = Annotated[int, Ge(1)]
Fraction = Annotated[float, Interval(ge=0, lt=1)]
Seed = Annotated[int, Interval(ge=0, le=2**31 - 1)]


@dataclass(frozen=True)
class Location:
    """Marks a `str` field as a path or URL: `path: Annotated[str, Location()]`.

    The command line takes its value literally, `~` is expanded, and it is saved as an absolute
    path. `keywords` are the values that are not paths.
    """

    keywords: tuple[str, ...] = ()

    def resolve(self, value: str) -> str:
        if value.lower() in self.keywords:
            return value.lower()
        if "://" in value:
            return value
        if not value:
            raise ValueError("an empty path")
        return os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_after_validator_function(self.resolve, handler(source))


@dataclass(frozen=True)
class EntryName:
    """Marks a `str` field that names a registered entry of this kind."""

    kind: str


@dataclass(frozen=True)
class Names:
    """Marks a field that holds one or more of the data's own names: `Annotated[str, Names()]`.

    The command line takes them literally, and a name such as 2020 needs no quotes in YAML.
    """

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(_as_text, handler(source))


def _as_text(value: object) -> object:
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return str(value) if type(value) is int else value
