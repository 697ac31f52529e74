"""The space, from the parameters of an AI Platform or Vertex AI tuning job."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpuexp.catalog.lookup import entries
from tpuexp.cloud.parameter_names import bare, key_for
from tpuexp.config.hparams import HParams
from tpuexp.config.keys import assign, leaf_hints
from tpuexp.config.validation import unknown_key
from tpuexp.core.errors import ConfigError
from tpuexp.importers.draft import Draft, NotCarried
from tpuexp.importers.settings import Setting
from tpuexp.importers.tuning_ranges import domain_of, our_values
from tpuexp.search.space import parse_space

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
