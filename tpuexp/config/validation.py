"""Checks values against a dataclass, and says in a line or two what is wrong with them."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

from tpuexp.config.keys import alternatives, field_hints, leaf_hints, literals_of
from tpuexp.core.errors import ConfigError, nearest, some

Schema = TypeVar("Schema")

_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "null",
}
_BOUND_NAMES = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def validate(schema: type[Schema], values: Any, section: str) -> Schema:
    """Build `schema` from the values under the key `section`."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{section} must be a section of keys, not {values!r}.", key=section)
    hints = field_hints(cast(type, schema))
    for name in values:
        if name not in hints:
            known = leaf_hints(schema, f"{section}.")
            raise unknown_key(f"{section}.{name}", [*known, *(f"{section}.{n}" for n in hints)])
    required = [
        field.name
        for field in dataclasses.fields(schema)  # type: ignore[arg-type]
        if field.default is field.default_factory is dataclasses.MISSING
    ]
    for name in required:
        if values.get(name) is None:
            key = f"{section}.{name}"
            raise ConfigError(f"{key} is required.", f"Add {key}=... to the command.", key=key)
    return schema(**{n: check_value(hints[n], v, f"{section}.{n}") for n, v in values.items()})


def check_value(hint: Any, value: Any, key: str) -> Any:
    if _is_section(hint):
        return validate(hint, value, key)
    if isinstance(value, Mapping):
        value = {str(name): item for name, item in value.items()}  # {3: 2} on the command line
        if get_origin(hint) is dict and _is_section(item_hint := get_args(hint)[1]):
            return {name: validate(item_hint, v, f"{key}.{name}") for name, v in value.items()}
        if get_origin(hint) is dict and get_origin(item_hint := get_args(hint)[1]) is dict:
            return {name: _section(v, f"{key}.{name}") for name, v in value.items()}
    if get_origin(hint) is list and isinstance(value, list) and _is_section(get_args(hint)[0]):
        return [validate(get_args(hint)[0], v, f"{key}.{i}") for i, v in enumerate(value)]
    for reading in _readings(value):
        with suppress(ValidationError):
            return _adapter(hint).validate_python(reading)
    words = [option for option in literals_of(hint) if isinstance(option, str)]
    match = nearest(value, words) if isinstance(value, str) else None
    is_unquoted = isinstance(value, int | float) and any(t is str for t, _ in alternatives(hint))
    raise ConfigError(
        f"{key} cannot be {_shown(value)}." + (f" Did you mean {match}?" if match else ""),
        f"It takes {describe(hint)}." + " Put it in quotes." * is_unquoted,
        key=key,
    )


def _section(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(
            f"{key} must be a section of keys, not {_shown(value)}.",
            f"For a type, write {key}.type={value}",
            key=key,
        )
    return dict(value)


def _readings(value: Any) -> Iterator[Any]:
    """The value, and then what it plainly means: "10" from the environment, or 1e3 epochs."""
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
    """`known` are whole dotted keys; they are compared by their last part."""
    section, _, name = key.rpartition(".")
    by_name = {option.rpartition(".")[2]: option for option in sorted(known, key=len, reverse=True)}
    match = nearest(name, by_name)
    if match:
        return ConfigError(f"Unknown key {key}. Did you mean {by_name[match]}?", key=key)
    siblings = sorted({name for name, k in by_name.items() if k.rpartition(".")[0] == section})
    where = f"The keys of {section} are" if section else "The top-level keys are"
    listing = f"{where} {some(siblings, 24)}." if siblings else f"This {section} has no keys."
    return ConfigError(f"Unknown key {key}.", listing, key=key)


def describe(hint: Any) -> str:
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


def _is_section(hint: Any) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint)


def _shown(value: Any) -> str:
    return ("null" if value is None else repr(value))[:120]


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint, config=ConfigDict(strict=True, allow_inf_nan=False))
