"""Turns type hints and dataclasses into JSON Schema, accepting what `check_value` accepts."""

import copy
import json
from collections.abc import Iterable, Mapping
from functools import cache
from typing import get_args, get_origin

from pydantic import PydanticUserError

from tpuexp.catalog.fields import EntryName, Names
from tpuexp.config.descriptions import description_of
from tpuexp.config.keys import alternatives, defaults_of, field_hints, is_section, marker_of
from tpuexp.config.validation import adapter_for
from tpuexp.typing import JsonObject

Properties = dict[str, JsonObject]

NULL = {"type": "null"}
_INTERPOLATION = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}
# YAML 1.1 reads 1e-3 as text, where tpuexp reads a number.
_EXPONENT = {"type": "string", "pattern": r"^[-+]?[0-9.]+[eE][-+]?[0-9]+$"}


def section(properties: Mapping[str, JsonObject]) -> JsonObject:
    return {"type": "object", "properties": dict(properties), "additionalProperties": False}


def one_of(*schemas: JsonObject) -> JsonObject:
    """Return the schema of whatever any of these allows."""
    options = [own for s in schemas for own in (s["anyOf"] if s.keys() == {"anyOf"} else [s])]
    distinct = list({json.dumps(option, sort_keys=True): option for option in options}.values())
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def described(schema: JsonObject, text: str) -> JsonObject:
    return {**schema, "description": text} if text else schema


def with_shape(key: JsonObject, *shapes: JsonObject) -> JsonObject:
    """Return a key's description with other values than its type hint says."""
    return described(one_of(*shapes, _INTERPOLATION), key.get("description", ""))


def properties_of(schema: type, names: Iterable[str] | None = None) -> Properties:
    """Return the schema of each field of a dataclass, with its description and its default."""
    hints, defaults = field_hints(schema), defaults_of(schema)
    properties = {}
    for name in hints if names is None else names:
        properties[name] = described(value_schema(hints[name]), description_of(schema, name))
        if name in defaults and not is_section(hints[name]):
            properties[name] = {**properties[name], "default": defaults[name]}
    return properties


def shared_properties(variants: Mapping[str, Properties]) -> Properties:
    """Return every key that any variant has. Where descriptions differ, each names its owners."""
    shared = {}
    for key in dict.fromkeys(key for properties in variants.values() for key in properties):
        owned = {name: own[key] for name, own in variants.items() if key in own}
        owners: dict[str, list[str]] = {}
        for name, schema in owned.items():
            owners.setdefault(schema.get("description", ""), []).append(name)
        owners.pop("", None)
        is_common = len(owners) == 1 and len(owned) == len(variants)
        texts = (text if is_common else f"{', '.join(own)}: {text}" for text, own in owners.items())
        shapes = (
            {
                word: value
                for word, value in schema.items()
                if word not in ("description", "default")
            }
            for schema in owned.values()
        )
        shared[key] = described(one_of(*shapes), "\n".join(texts))
    return shared


def value_schema(hint: object) -> JsonObject:
    origin, arguments = get_origin(hint), get_args(hint)
    if is_section(hint):
        return section(properties_of(hint))
    if origin is dict and is_section(arguments[1]):
        return {"type": "object", "additionalProperties": value_schema(arguments[1])}
    if origin is list and is_section(arguments[0]):
        return {"type": "array", "items": value_schema(arguments[0])}
    if marker_of(hint, EntryName):
        hint, _ = next(alternatives(hint))
    schema = copy.deepcopy(_strict_schema(hint))
    return _lenient(schema, schema.pop("$defs", {}), takes_names=bool(marker_of(hint, Names)))


@cache
def _strict_schema(hint: object) -> JsonObject:
    try:
        return adapter_for(hint).json_schema()
    except PydanticUserError:  # a plugin's type that JSON has no word for
        return {}


def _lenient(schema: JsonObject, definitions: JsonObject, *, takes_names: bool) -> JsonObject:
    """Also allow what YAML or OmegaConf turns into such a value, at any depth."""

    def inner(part: JsonObject) -> JsonObject:
        return _lenient(part, definitions, takes_names=takes_names)

    if "$ref" in schema:  # each is filled in once, so that a recursive type ends
        return inner(definitions.pop(schema["$ref"].rpartition("/")[2], {}))
    if "anyOf" in schema:
        return one_of(*map(inner, schema["anyOf"]))
    for word in ("items", "additionalProperties"):
        if isinstance(schema.get(word), dict):
            schema[word] = inner(schema[word])
    if "properties" in schema:
        schema["properties"] = {name: inner(own) for name, own in schema["properties"].items()}
    options = [schema] if schema == {"type": "string"} else [schema, _INTERPOLATION]
    if schema.get("type") in ("number", "integer") and "enum" not in schema:
        options.append(_EXPONENT)
    if schema.get("type") == "string" and takes_names:  # a column may be named 2020
        options.append({"type": "integer"})
    return one_of(*options)
