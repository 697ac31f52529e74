"""The space, from the parameters of an AI Platform or Vertex AI tuning job."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tpuexp.catalog.lookup import entries
from tpuexp.cloud.parameter_names import bare, key_for
from tpuexp.cloud.vertex_study import SCALES
from tpuexp.config.hparams import HParams
from tpuexp.config.keys import alternatives, assign, leaf_hints
from tpuexp.config.validation import check_value, describe, unknown_key
from tpuexp.core.errors import ConfigError, some
from tpuexp.importers.draft import Draft, NotCarried
from tpuexp.importers.settings import Setting
from tpuexp.search.space import Choices, Interval, parse_space

_TYPES = ("double", "integer", "categorical", "discrete")
_CHILDREN = "conditionalparameterspecs"
_DEEPEST = 8


@dataclass(frozen=True)
class _Parent:
    key: str | None
    """None if it was not carried over."""
    hint: Any
    values: Any


class Parameters:
    def __init__(self, draft: Draft, mapped: Mapping[str, str]) -> None:
        self._draft, self._mapped = draft, mapped
        self._swept: dict[str, Setting] = {}
        self.settings: list[Setting] = []
        self.names: list[str] = []
        self.unmapped: list[str] = []

    def carry(self, listed: Setting) -> None:
        """Each parameter in the list becomes a setting of its own."""
        for item in listed.value:
            self._add(listed, item, None, 0)
        position = self._draft.settings.index(listed)
        self._draft.settings[position : position + 1] = self.settings
        momentum = self._swept.get("hparams.momentum")
        if momentum and "hparams.optimizer" not in self._swept:
            # Our default optimizer would take it for Adam's beta 1.
            self._draft.put(("hparams", "optimizer"), "sgd")
            self._note(momentum, ["taken for SGD's, so hparams.optimizer is sgd"])

    def _add(self, listed: Setting, item: Any, parent: _Parent | None, depth: int) -> None:
        fields = _by_bare_name(item)
        name = str(fields.pop("parametername", None) or fields.pop("parameterid", "unnamed"))
        children = fields.pop(_CHILDREN, None)
        told = ("parametername", "parameterid", _CHILDREN)
        shown = {k: v for k, v in item.items() if bare(str(k)) not in told} if fields else item
        setting = Setting(listed.keys, shown, f"{listed.label}[{name}]")
        self.settings.append(setting)
        self.names.append(name)
        key = hint = None
        with self._draft.carrying(setting):
            key, hint = self._sweep(setting, name, _flat(fields), parent)
        for child in children if isinstance(children, list) and depth < _DEEPEST else ():
            parts = _by_bare_name(child)
            conditions = (_by_bare_name(v) for k, v in parts.items() if k.startswith("parent"))
            values = next(conditions, {}).get("values")
            self._add(listed, parts.get("parameterspec"), _Parent(key, hint, values), depth + 1)

    def _sweep(
        self, setting: Setting, name: str, fields: dict[str, Any], parent: _Parent | None
    ) -> tuple[str, Any]:
        key = self._mapped.get(name) or key_for(name)
        hints = _hints_by_key()
        if name in self._mapped and key not in hints:
            raise unknown_key(str(key), list(hints))
        if key is None or key not in hints:
            self.unmapped.append(name)
            raise NotCarried(f"name our key for it with --map {name}=KEY")
        if key in self._swept:
            raise NotCarried(f"{key} is already swept")
        when = _condition(parent)
        # The model and the problem are chosen later, so any entry with this key may take it.
        attempts, reason = [], ""
        for hint in hints[key]:
            try:
                expression, changes = domain_of(fields, key, hint)
                parse_space({key: expression}, {key: hint}, {})
                attempts.append((expression, changes, hint))
            except (NotCarried, ConfigError) as error:
                reason = " ".join(error.args)
        if not attempts:
            raise NotCarried(reason)
        expression, changes, hint = min(attempts, key=lambda attempt: len(attempt[1]))
        if self._draft.get(("search", "sampler")) == "grid":
            expression = _for_grid(expression, fields)
        entry = {"sweep": expression, "when": when} if when else expression
        assign(self._draft.values, f"search.space.{key}", entry)
        self._swept[key] = setting
        is_renamed = name not in self._mapped and bare(name) not in bare(key)
        self._note(setting, [f"as {key}"] * is_renamed + changes)
        return key, hint

    def _note(self, setting: Setting, changes: list[str]) -> None:
        if notes := list(filter(None, [self._draft.changes.get(setting), *changes])):
            self._draft.changes[setting] = "; ".join(notes)


def _by_bare_name(item: Any) -> dict[str, Any]:
    return {bare(str(key)): value for key, value in item.items()} if isinstance(item, dict) else {}


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    """Either service's parameter, with its `type` and any `values` at the top."""
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        if (kind := name.removesuffix("valuespec")) in _TYPES:
            flat |= {"type": kind, **_by_bare_name(value)}
        else:
            flat["values" if name in ("discretevalues", "categoricalvalues") else name] = value
    if (kind := str(flat.get("type")).lower()) not in _TYPES:
        raise NotCarried("its type is not DOUBLE, INTEGER, CATEGORICAL or DISCRETE")
    return flat | {"type": kind}


def _condition(parent: _Parent | None) -> dict[str, list[Any]]:
    if parent is None:
        return {}
    if parent.key is None:
        raise NotCarried("it depends on a parameter that is not carried over")
    return {parent.key: our_values(parent.values, parent.key, parent.hint)[0]}


def _for_grid(expression: str, fields: dict[str, Any]) -> str:
    if fields["type"] == "double" and "interval" in expression:
        raise NotCarried("a grid cannot hold a DOUBLE")
    ends = re.search(r"interval\((-?\d+), (-?\d+)\)", expression)
    return f"range({ends[1]}, {int(ends[2]) + 1})" if ends else expression


def _hints_by_key() -> dict[str, list[Any]]:
    schemas = [(kind, entry) for kind in ("problem", "model") for entry in entries(kind).values()]
    hints: dict[str, list[Any]] = {}
    for section, schema in [("hparams", HParams), *schemas]:
        for key, hint in leaf_hints(schema, f"{section}.").items():
            hints.setdefault(key, []).append(hint)
    return hints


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
