"""Checks values against a dataclass, and says in a line or two what is wrong with them."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

from tpuexp.catalog.fields import EntryName
from tpuexp.config.keys import (
    alternatives,
    field_hints,
    is_section,
    leaf_hints,
    literals_of,
    marker_of,
)
from tpuexp.core.errors import ConfigError, as_many_as_fit, nearest
from tpuexp.typing import JsonObject

Schema = TypeVar("Schema")

_TYPE_NAMES: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "null",
}
_BOUND_NAMES = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def validate(schema: type[Schema], values: object, section: str) -> Schema:
    """Build `schema` from the values under the key `section`."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{section} must be a section of keys, not {values!r}.", key=section)
    hints = field_hints(cast(type, schema))
    for name in values:
        if name not in hints:
            known = leaf_hints(schema, f"{section}.")
            raise unknown_key(f"{section}.{name}", [*known, *(f"{section}.{n}" for n in hints)])
    for field in dataclasses.fields(cast(type, schema)):
        is_required = field.default is field.default_factory is dataclasses.MISSING
        if is_required and values.get(field.name) is None:
            key = f"{section}.{field.name}"
            raise ConfigError(f"{key} is required.", f"Add {key}=... to the command.", key=key)
    return schema(**{n: check_value(hints[n], v, f"{section}.{n}") for n, v in values.items()})


def check_value(hint: object, value: object, key: str) -> Any:
    """Return the value of `key` as the type `hint`, or raise a ConfigError that says why not."""
    if is_section(hint):
        return validate(hint, value, key)
    if marker_of(hint, EntryName):  # it allows the names that are registered now
        hint, _ = next(alternatives(hint))
    origin, arguments = get_origin(hint), get_args(hint)
    if isinstance(value, Mapping):
        items = {str(name): item for name, item in value.items()}  # {3: 2} on the command line
        if origin is dict and is_section(arguments[1]):
            return {name: validate(arguments[1], v, f"{key}.{name}") for name, v in items.items()}
        if origin is dict and get_origin(arguments[1]) is dict:
            return {name: _check_mapping(v, f"{key}.{name}") for name, v in items.items()}
        value = items
    if origin is list and isinstance(value, list) and is_section(arguments[0]):
        return [validate(arguments[0], v, f"{key}.{i}") for i, v in enumerate(value)]
    for candidate in _coercions(value):
        with suppress(ValidationError):
            return adapter_for(hint).validate_python(candidate)
    words = [option for option in literals_of(hint) if isinstance(option, str)]
    match = nearest(value, words) if isinstance(value, str) else None
    guess = f" Did you mean {match}?" if match else ""
    takes = f"It takes {describe(hint)}."
    if isinstance(value, int | float) and any(base is str for base, _ in alternatives(hint)):
        takes += " Put it in quotes."
    raise ConfigError(f"{key} cannot be {_format(value)}.{guess}", takes, key=key)


def split_name(kind: str, given: object, key: str) -> tuple[str, JsonObject]:
    """Return an entry's name and settings, from a bare name or a mapping that has `name`."""
    settings = dict(given) if isinstance(given, Mapping) else {"name": given}
    name = settings.pop("name", None)
    if not isinstance(name, str):
        raise ConfigError(
            f"{key} takes the name of a {kind}, or a mapping with `name` and its settings.",
            f"See `tpuexp list {kind}`.",
            key=key,
        )
    return name, settings


def _check_mapping(value: object, key: str) -> JsonObject:
    if not isinstance(value, Mapping):
        raise ConfigError(
            f"{key} must be a section of keys, not {_format(value)}.",
            f"For a type, write {key}.type={value}",
            key=key,
        )
    return dict(value)


def _coercions(value: object) -> Iterator[object]:
    """Yield the value, then the numbers it may stand for, as with "10" or 1e3 epochs."""
    yield value
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            return
        yield value
    if isinstance(value, float) and value.is_integer():
        yield int(value)


def unknown_key(key: str, known: list[str]) -> ConfigError:
    """Return the error for an unknown key: the `known` key that is nearest, and those beside it."""
    section, _, name = key.rpartition(".")
    # Of keys that end alike, the one in the same section wins, and otherwise the shortest.
    by_distance = sorted(known, key=lambda k: (k.rpartition(".")[0] == section, -len(k)))
    by_name = {option.rpartition(".")[2]: option for option in by_distance}
    match = nearest(name, by_name)
    guess = f" Did you mean {by_name[match]}?" if match else ""
    return ConfigError(f"Unknown key {key}.{guess}", _keys_of(section, known), key=key)


def _keys_of(section: str, known: list[str]) -> str:
    """List the keys of a section, or of the nearest one around it that exists."""
    prefix = f"{section}." if section else ""
    names = {key.removeprefix(prefix).partition(".")[0] for key in known if key.startswith(prefix)}
    if not known:
        return f"This {section} has no keys."
    if not names:
        return _keys_of(section.rpartition(".")[0], known)
    where = f"The keys of {section} are" if section else "The top-level keys are"
    return f"{where} {as_many_as_fit(sorted(names))}."


def describe(hint: object) -> str:
    """Say in words which values a type hint allows."""
    options = []
    for base, annotations in alternatives(hint):
        if get_origin(base) is Literal:
            options += [str(option) for option in get_args(base)]
        elif get_origin(base) is dict:
            options.append(f"a mapping from names to values (each {describe(get_args(base)[1])})")
        elif get_origin(base) is list:
            options.append(f"a list (each {describe(get_args(base)[0])})")
        else:
            bounds = " and ".join(
                f"{words} {getattr(annotation, attribute)}"
                for annotation in annotations
                for attribute, words in _BOUND_NAMES.items()
                if getattr(annotation, attribute, None) is not None
            )
            name = _TYPE_NAMES.get(base, "any value")
            options.append(f"{name} that is {bounds}" if bounds else name)
    return options[0] if len(options) == 1 else f"{', '.join(options[:-1])} or {options[-1]}"


def _format(value: object) -> str:
    return ("null" if value is None else repr(value))[:120]


@cache
def adapter_for(hint: object) -> TypeAdapter[object]:
    return TypeAdapter(cast(type, hint), config=ConfigDict(strict=True, allow_inf_nan=False))
