"""From the list that a record holds under a key to the value that a feature type takes."""

import io
from collections.abc import Mapping
from typing import Any

_NUMBERS, _ANY = (int, float), (bytes, int, float)
_NOUNS = {bytes: "string", int: "integer", float: "float"}
# The kinds of value that each type takes alone and in a list, and the words for that.
_TAKES: dict[str, tuple[tuple[type, ...], tuple[type, ...], str]] = {
    "audio": ((bytes,), _NUMBERS, "one encoded recording, or a list of samples"),
    "binary": (_ANY, (), "one value"),
    "category": (_ANY, (), "one value"),
    "date": (_ANY, (), "one value"),
    "image": ((bytes,), (), "one encoded image"),
    "number": (_NUMBERS, (), "one integer or float"),
    "pretrained_text": ((bytes,), (), "one string"),
    "sequence": ((), (bytes, int), "strings or integers"),
    "set": ((), (bytes, int), "strings or integers"),
    "text": ((bytes,), (), "one string"),
    "timeseries": ((), _NUMBERS, "integers or floats"),
    "vector": ((), _NUMBERS, "integers or floats"),
}


class Misfit(Exception):
    """What a key holds is not what its type takes. The argument is what it does take."""


def value_of(values: list[Any] | None, feature: Any, coding: Mapping[str, Any]) -> Any:
    """`coding` may give the `names` that integers stand for, or the `rate` of samples."""
    if not values:
        return values if feature.name == "set" else None
    if "names" in coding and feature.name != "number" and isinstance(values[0], int):
        names = coding["names"]  # a label that is withheld is -1
        values = [names[value].encode() for value in values if 0 <= value < len(names)]
        return value_of(values, feature, {})
    if feature.name not in _TAKES:  # a plugin's type
        return values[0] if len(values) == 1 else values
    alone, in_list, takes = _TAKES[feature.name]
    if len(values) == 1 and isinstance(values[0], alone):
        if feature.name not in ("image", "audio") and is_binary(values[0]):
            raise Misfit("no binary data")
        return values[0]
    if not isinstance(values[0], in_list):
        raise Misfit(takes)
    if feature.name == "vector" and feature.size not in (None, len(values)):
        raise Misfit(f"{feature.size:,} numbers here")
    return _as_wav(values, coding["rate"]) if "rate" in coding else values


def is_binary(value: Any) -> bool:
    """A stray byte in a text is not enough."""
    return (
        isinstance(value, bytes) and b"\0" in value and "\ufffd" in value.decode(errors="replace")
    )


def described(values: list[Any]) -> str:
    if not values:
        return "empty"
    return f"{len(values):,} {_NOUNS[type(values[0])]}{'s' * (len(values) > 1)}"


def _as_wav(samples: list[Any], rate: int) -> bytes:
    """So that they are resampled to whatever rate the feature has."""
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, list(map(float, samples)), rate, "FLOAT", format="WAV")
    return file.getvalue()
