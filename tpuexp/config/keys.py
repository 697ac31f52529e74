"""Works with dotted keys, in nested values and in the dataclasses that describe them."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypeGuard, TypeVar, cast, get_args, get_origin

from tpuexp.catalog.fields import EntryName, Location
from tpuexp.catalog.lookup import entries
from tpuexp.typing import JsonObject

Marker = TypeVar("Marker")


def flatten(values: Mapping[str, object], prefix: str = "") -> JsonObject:
    """Return nested values by dotted key."""
    flat: JsonObject = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def assign(values: JsonObject, key: str, value: object) -> None:
    """Set a dotted key in nested values, adding any section that is missing."""
    *sections, last = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
    values[last] = value


def merged(base: JsonObject, values: JsonObject) -> JsonObject:
    """Return `base` with `values` laid over it, section by section."""
    result = dict(base)
    for key, value in values.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_sections else value
    return result


@cache
def field_hints(schema: type) -> dict[str, object]:
    """Return the type hint of each field of a dataclass."""
    # get_type_hints on the class itself would also resolve its ClassVars, which may fail.
    hints = {}
    for field in dataclasses.fields(schema):
        owner = next(c for c in schema.__mro__ if field.name in inspect.get_annotations(c))
        holder = type(
            "_", (), {"__annotations__": {"_": field.type}, "__module__": owner.__module__}
        )
        hints[field.name] = typing.get_type_hints(holder, include_extras=True)["_"]
    return hints


def is_section(hint: object) -> TypeGuard[type]:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint)


def leaf_hints(schema: type, prefix: str = "") -> dict[str, object]:
    """Return the type hint of every dotted key that holds a value and not a section."""
    leaves: dict[str, object] = {}
    for name, hint in field_hints(schema).items():
        if is_section(hint):
            leaves |= leaf_hints(hint, f"{prefix}{name}.")
        else:
            leaves[f"{prefix}{name}"] = hint
    return leaves


def defaults_of(schema: type) -> JsonObject:
    defaults = {}
    for field in dataclasses.fields(schema):
        value = field.default_factory() if callable(field.default_factory) else field.default
        if dataclasses.is_dataclass(value):
            defaults[field.name] = defaults_of(type(value))
        elif value is not dataclasses.MISSING:
            defaults[field.name] = value
    return defaults


def alternatives(hint: object) -> Iterator[tuple[object, tuple[object, ...]]]:
    """Yield each type that a hint allows, with the metadata that `Annotated` gives it."""
    if get_origin(hint) in (typing.Union, types.UnionType):
        for member in get_args(hint):
            yield from alternatives(member)
    elif get_origin(hint) is Annotated:
        inner, *annotations = get_args(hint)
        if isinstance(annotations[0], EntryName):  # resolved late, since plugins add names
            inner = cast(Any, Literal)[tuple(entries(annotations[0].kind))]
        for base, more in alternatives(inner):
            yield base, (*annotations, *more)
    else:
        yield hint, ()


def marker_of(hint: object, kind: type[Marker]) -> Marker | None:
    markers = (marker for _, annotations in alternatives(hint) for marker in annotations)
    return next((marker for marker in markers if isinstance(marker, kind)), None)


def location_of(hint: object) -> Location | None:
    """Return the hint's `Location` marker, if the key holds a path or URL."""
    return marker_of(hint, Location)


def literals_of(hint: object) -> list[object]:
    bases = (base for base, _ in alternatives(hint) if get_origin(base) is Literal)
    return [option for base in bases for option in get_args(base)]
