"""Which of a table's columns are ids, inputs and outputs, and of which types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tpuexp import ConfigError, UserError

from ..names import match_column
from ..options import Reading
from .inference import Column, Verdict
from .profile import Survey

Settings = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Wishes:
    """What the config says, with each name as the file spells it."""

    outputs: list[str]
    ids: list[str] | None
    inputs: list[str] | None
    left_out: list[str]
    settings: Mapping[str, Mapping[str, Any]]


@dataclass
class Schema:
    ids: list[str]
    inputs: Settings = field(default_factory=dict)
    outputs: Settings = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)
    """The columns that were left out unasked, each with the reason."""


def columns_named(names: str | Sequence[str], columns: Sequence[str], key: str) -> list[str]:
    """A name may differ in letter case. On a command line, a,b may stand for a list."""
    if isinstance(names, str):
        is_list = "," in names and match_column(names, columns) is None
        names = [name.strip() for name in names.split(",")] if is_list else [names]
    found = []
    for name in names:
        if (column := match_column(name, columns)) is None:
            raise ConfigError.unknown("column", name, columns, key)
        found.append(column)
    return list(dict.fromkeys(found))


def infer_schema(survey: Survey, reading: Reading, wishes: Wishes) -> Schema:
    def column(name: str) -> Column:
        return Column(survey, name, reading)

    _refuse_two_roles(wishes)
    taken = {*wishes.outputs, *(wishes.ids or ()), *wishes.left_out}
    free = [name for name in survey.columns if name not in taken]
    asked_for = {*wishes.settings, *(wishes.inputs or ())}
    like_ids = [
        name
        for name in free
        if len(free) > 1
        and name not in asked_for
        and column(name).is_id(is_first=name == survey.columns[0])
    ]
    named_ids = [name for name in like_ids if column(name).has_id_name]
    schema = Schema(ids=(named_ids or like_ids[:1]) if wishes.ids is None else wishes.ids)
    inputs = wishes.inputs or [name for name in free if name not in schema.ids]
    for name in inputs:
        given = wishes.settings.get(name, {})
        verdict = Verdict(unused_because="an id") if name in like_ids else None
        verdict = verdict or _verdict(column(name), given, False, len(inputs) == 1)
        if verdict.settings:
            schema.inputs[name] = verdict.settings
        else:
            schema.unused[name] = verdict.unused_because
    for name in wishes.outputs:
        verdict = _verdict(column(name), wishes.settings.get(name, {}), True, False)
        if not verdict.settings or column(name).is_blank:
            raise UserError(f"The target {name} is {verdict.unused_because or 'all blank'}.")
        schema.outputs[name] = verdict.settings
    if not schema.inputs:
        reasons = [f"{name} is {reason}." for name, reason in list(schema.unused.items())[:5]]
        raise UserError("No column is left to predict from.", *reasons)
    return schema


def _verdict(column: Column, given: Mapping[str, Any], is_output: bool, is_alone: bool) -> Verdict:
    if "type" in given:
        return Verdict({"type": given["type"], **column.settings_as(given["type"]), **given})
    verdict = column.verdict(is_output=is_output, is_alone=is_alone)
    return Verdict({**verdict.settings, **given}) if verdict.settings else verdict


def _refuse_two_roles(wishes: Wishes) -> None:
    roles = {"inputs": wishes.inputs or [], "ignore": wishes.left_out, "id": wishes.ids or []}
    for key, names in roles.items():
        for name in set(names).intersection(wishes.outputs):
            raise ConfigError(f"The target {name} is also in problem.{key}.", key=f"problem.{key}")
