"""Reads the Arrow types that a problem records in its features' notes.

`notes["arrow_types"]` has `str(type)` for each output and id column whose data was typed. That text
is part of the data digest, which Arrow's binary form is not stable enough for.
"""

import re

import pyarrow as pa

from tpuexp.catalog.feature import Features


def recorded_types(features: Features) -> dict[str, pa.DataType]:
    """Return the type that each output and id column had, if the training data was typed."""
    return {name: parse_type(text) for name, text in features.notes.get("arrow_types", {}).items()}


def parse_type(text: str) -> pa.DataType:
    """Invert `str` for an Arrow type. One that no feature can predict, such as a map, is string."""
    if found := re.fullmatch(r"dictionary<values=(.+), indices=(\w+), ordered=(\d)>", text):
        return pa.dictionary(parse_type(found[2]), parse_type(found[1]), found[3] == "1")
    if found := re.fullmatch(r"(?:fixed_size_)?list<item: (.+)>(?:\[(\d+)\])?", text):
        return pa.list_(parse_type(found[1]), int(found[2] or -1))
    if found := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", text):
        return pa.timestamp(found[1], found[2])
    if found := re.fullmatch(r"(decimal\d+)\((\d+), (-?\d+)\)", text):
        return getattr(pa, found[1])(int(found[2]), int(found[3]))
    try:
        return pa.type_for_alias(text)
    except ValueError:
        return pa.string()
