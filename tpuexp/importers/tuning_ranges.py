"""The values of one tuning parameter in our grammar, narrowed to those that our key takes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tpuexp.cloud.vertex_study import SCALES
from tpuexp.config.keys import alternatives
from tpuexp.config.validation import check_value, describe
from tpuexp.core.errors import ConfigError, some
from tpuexp.importers.draft import NotCarried
from tpuexp.search.space import Choices, Interval

_SCALES = {theirs: ours for ours, theirs in SCALES.items()} | dict.fromkeys(
    ("None", "NONE", "SCALE_TYPE_UNSPECIFIED"), "linear"
)
# How far inside a bound that is itself excluded an interval ends.
_ABOVE, _BELOW = 1e-6, 1e-3


def domain_of(fields: Mapping[str, Any], key: str, hint: Any) -> tuple[str, list[str]]:
    """The expression, and how it differs from theirs."""
    scale = _SCALES.get(str(fields.get("scaletype")))
    if scale is None:
        raise NotCarried(f"there is no scale {fields['scaletype']}")
    domain: Choices | Interval
    if fields["type"] in ("double", "integer"):
        used = {"minvalue", "maxvalue"}
        domain, changes = _interval(fields, scale, hint)
    else:
        used = {"values"}
        values, refused = our_values(fields.get("values"), key, hint)
        domain = Choices(tuple(values))
        changes = [f"without {some(refused)}, which {key} does not take"] * bool(refused)
        changes += ["a choice has no scale"] * (scale != "linear")
    unused = sorted(fields.keys() - used - {"type", "scaletype"})
    return str(domain), changes + [f"without its {some(unused)}"] * bool(unused)


def our_values(theirs: Any, key: str, hint: Any) -> tuple[list[Any], list[str]]:
    """Those that the key takes, as it takes them, and the others."""
    values, refused = [], []
    for value in theirs if isinstance(theirs, list) else ():
        for reading in _readings(value):
            with suppress(ConfigError):
                values.append(check_value(hint, reading, key))
                break
        else:
            refused.append(str(value))
    if not values:
        raise NotCarried(f"{key} takes {describe(hint)}")
    return values, refused


def _readings(value: Any) -> Iterator[Any]:
    """A category is text even where it means a number, and a discrete value is a float."""
    yield value
    word = str(value).lower()
    yield {"true": True, "false": False, "null": None}.get(word, word)
    if (number := _number(value)) is not None:
        yield int(number) if number.is_integer() else number


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):  # JSON has an int64 as text
            return number
    return None


def _interval(
    fields: Mapping[str, Any], scale: str, hint: Any
) -> tuple[Choices | Interval, list[str]]:
    # Google's own tools leave out a field that is 0.
    low, high = (_number(fields.get(end, 0)) for end in ("minvalue", "maxvalue"))
    if low is None or high is None or low > high:
        raise NotCarried("it needs a minValue and a higher maxValue")
    theirs = (low, high)
    for bound in (mark for _, marks in alternatives(hint) for mark in marks):
        ge, gt, le, lt = (getattr(bound, name, None) for name in ("ge", "gt", "le", "lt"))
        low = gt + _ABOVE if gt is not None and low <= gt else low if ge is None else max(low, ge)
        high = lt - _BELOW if lt is not None and high >= lt else high
        high = high if le is None else min(high, le)
    if low > high:
        raise NotCarried(f"our key takes {describe(hint)}")
    is_whole = fields["type"] == "integer"
    low, high = (math.ceil(low), math.floor(high)) if is_whole else (float(low), float(high))
    changes = [f"from {low:g} to {high:g}, as our key allows"] * ((low, high) != theirs)
    return Choices((low,)) if low == high else Interval(low, high, scale), changes
