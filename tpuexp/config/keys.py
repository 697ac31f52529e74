"""Dotted keys: in nested values, and in the dataclasses that describe them."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from tpuexp.catalog.fields import Location

Mark = TypeVar("Mark")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
    values[last] = value


def merged(base: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in values.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_sections else value
    return result


@cache
def field_hints(schema: type) -> dict[str, Any]:
    # Not get_type_hints on the class: that would also resolve its ClassVars.
    hints = {}
    for field in dataclasses.fields(schema):
        owner = next(c for c in schema.__mro__ if field.name in inspect.get_annotations(c))
        holder = type(
            "_", (), {"__annotations__": {"_": field.type}, "__module__": owner.__module__}
        )
        hints[field.name] = typing.get_type_hints(holder, include_extras=True)["_"]
    return hints


def leaf_hints(schema: type, prefix: str = "") -> dict[str, Any]:
    """The type of every dotted key that holds a value and not a section."""
    leaves: dict[str, Any] = {}
    for name, hint in field_hints(schema).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            leaves |= leaf_hints(hint, f"{prefix}{name}.")
        else:
            leaves[f"{prefix}{name}"] = hint
    return leaves


def defaults_of(schema: type) -> dict[str, Any]:
    defaults = {}
    for field in dataclasses.fields(schema):
        value = field.default_factory() if callable(field.default_factory) else field.default
        if dataclasses.is_dataclass(value):
            defaults[field.name] = defaults_of(type(value))
        elif value is not dataclasses.MISSING:
            defaults[field.name] = value
    return defaults


def alternatives(hint: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each type that a hint allows, with its annotations."""
    if get_origin(hint) in (typing.Union, types.UnionType):
        for member in get_args(hint):
            yield from alternatives(member)
    elif get_origin(hint) is Annotated:
        inner, *annotations = get_args(hint)
        for base, more in alternatives(inner):
            yield base, (*annotations, *more)
    else:
        yield hint, ()


def mark_of(hint: Any, kind: type[Mark]) -> Mark | None:
    marks = (mark for _, annotations in alternatives(hint) for mark in annotations)
    return next((mark for mark in marks if isinstance(mark, kind)), None)


def location_of(hint: Any) -> Location | None:
    return mark_of(hint, Location)


def literals_of(hint: Any) -> list[Any]:
    bases = (base for base, _ in alternatives(hint) if get_origin(base) is Literal)
    return [option for base in bases for option in get_args(base)]
