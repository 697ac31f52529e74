"""Decides what each column of a table is to a forecast, and reads the series by those roles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tpuexp import ConfigError, Features, UserError
from tpuexp.typing import JsonObject

from ..features.vocabulary import as_boolean
from ..tables.blocks import Floats
from ..tables.names import abridge, match_columns, quote, resolve_columns
from ..tables.parse.columns import Conventions
from ..tables.parse.values import NUMERIC_TYPES, ColumnParser
from ..tables.schema.inference import ColumnSample
from ..tables.schema.profile import TableProfile
from ..tables.series import Series, read_series
from ..tables.time_columns import TimeColumns
from ..tables.zones import zone_notes, zone_of

if TYPE_CHECKING:
    from .forecast import Forecast

_ONE_ROLE_EACH = ("target", "time", "group", "known", "static")


def column_notes(problem: Forecast, profile: TableProfile) -> JsonObject:
    """Return the roles of the columns, as a run keeps them.

    `seen` columns have a window of their past. Of those, `flags` are written as yes and no. `known`
    and `static` give each of their columns a type, `number` or `category`.
    """
    given = {
        key: resolve_columns(getattr(problem, key) or [], profile.columns, f"problem.{key}")
        for key in (*_ONE_ROLE_EACH, "inputs")
    }
    targets, groups, is_current = given["target"], given["group"], problem.data_rules > 1
    if is_current:
        _check_one_role_each(given)
    others = {
        name: _type_of(profile, name, problem, is_time=name in given["time"][:1])
        for name in profile.columns
        if name not in (*targets, *groups)
    }
    time, hour = _time_columns(given["time"], others)
    flags = [n for n, kind in others.items() if is_current and _is_flag(profile, n, kind)]

    def kinds(names: list[str]) -> dict[str, str]:
        numeric = [n for n in names if n in flags or _type_as_text(profile, n, problem) == "number"]
        return {name: "number" if name in numeric else "category" for name in names}

    known, static = kinds(given["known"]), kinds(given["static"])
    usable = [n for n, kind in others.items() if kind == "number" or n in flags]
    usable = [name for name in usable if name not in (time, hour, *static)]
    inputs = usable if problem.inputs is None else given["inputs"]
    inputs = [name for name in inputs if name not in static and known.get(name) != "category"]
    seen = list(dict.fromkeys([*targets, *inputs, *_of_kind(known, "number")]))
    numbers = [*seen, *_of_kind(static, "number")]
    types = dict.fromkeys(numbers, "number") | ({time: str(others[time])} if time else {})
    times = [name for name in (time, hour) if name]
    notes = {
        "conventions": asdict(Conventions.detect(profile.sample, types)),
        "time": [time, others[time]] if time else None,
        "groups": groups,
        "seen": seen,
        **profile.type_notes([*groups, *times, *targets]),
        **zone_notes(profile, [time] if time and others[time] == "date" else [], problem),
    }
    if is_current:
        flags = [name for name in flags if name in numbers]
        notes |= {"hour": hour, "flags": flags, "known": known, "static": static}
    return notes


def columns_read(notes: JsonObject) -> list[str]:
    time = [*(notes["time"] or [])[:1], *filter(None, [notes.get("hour")])]
    names = [*notes["seen"], *notes["groups"], *time]
    return list(dict.fromkeys([*names, *notes.get("known", ()), *notes.get("static", ())]))


def time_columns(profile: TableProfile, notes: JsonObject) -> TimeColumns | None:
    """Return the time under this table's own names."""
    if not notes["time"]:
        return None
    (name, kind), own = notes["time"], _own_names(profile, notes)
    zone = zone_of(profile, own[name]) if kind == "date" else None
    is_typed = pa.types.is_temporal(profile.types.get(own[name]) or pa.string())
    return TimeColumns(own[name], kind, own.get(notes.get("hour", "")), zone, is_typed)


def read_by_roles(profile: TableProfile, notes: JsonObject, problem: Forecast) -> list[Series]:
    own, flags = _own_names(profile, notes), notes.get("flags", [])
    kinds = (
        dict.fromkeys(notes["seen"], "number") | notes.get("known", {}) | notes.get("static", {})
    )
    series = read_series(
        profile,
        parser_of(notes, problem),
        time_columns(profile, notes),
        groups=[own[name] for name in notes["groups"]],
        numbers={name: own[name] for name in _of_kind(kinds, "number") if name not in flags},
        texts={name: own[name] for name in (*_of_kind(kinds, "category"), *flags)},
    )
    return [
        replace(one, values=one.values | {name: _as_flags(name, one.texts[name]) for name in flags})
        for one in series
    ]


def parser_of(notes: JsonObject, problem: Forecast) -> ColumnParser:
    return ColumnParser.of(Features({}, {}, notes=notes), problem)


def unused_columns(profile: TableProfile, notes: JsonObject, problem: Forecast) -> Iterator[str]:
    """Yield a warning for the columns that are left out without the user's saying so."""
    if problem.inputs is not None:
        return
    unused = [name for name in profile.columns if name not in columns_read(notes)]
    typed = (name for name in unused if profile.types.get(name) == pa.string())
    strings = [name for name in typed if _type_as_text(profile, name, problem) == "number"]
    if strings:
        yield (
            f"Left out {abridge(strings)}: stored as strings, though they look like numbers."
            " Columns that problem.inputs= names are read as numbers."
        )
    others = [n for n in unused if n not in strings and _type_of(profile, n, problem)]
    if others and problem.data_rules > 1:
        yield (
            f"Left out {abridge(others)}: not numbers. To use them, name them in problem.known="
            " if their future is known, or in problem.static= if each series has one value."
        )


def _own_names(profile: TableProfile, notes: JsonObject) -> dict[str, str]:
    own = match_columns(needed := columns_read(notes), profile.columns)
    for name in needed:
        if name not in own:
            raise ConfigError.unknown("column", name, profile.columns)
    return own


def _of_kind(kinds: dict[str, str], wanted: str) -> list[str]:
    return [name for name, kind in kinds.items() if kind == wanted]


def _check_one_role_each(given: dict[str, list[str]]) -> None:
    roles: dict[str, str] = {}
    for key in _ONE_ROLE_EACH:
        for name in given[key]:
            if roles.setdefault(name, key) != key:
                raise ConfigError(
                    f"{name} is in both problem.{roles[name]} and problem.{key}.",
                    key=f"problem.{key}",
                )


def _type_of(
    profile: TableProfile, name: str, problem: Forecast, *, is_time: bool = False
) -> str | None:
    column = ColumnSample(profile, name, problem)
    if not is_time and column.is_id(is_first=False):
        return None
    # However they are stored, the times are parsed.
    as_text = _type_as_text(profile, name, problem) if name in profile.types else None
    if as_text == "date" or (as_text and is_time):
        return as_text
    return column.infer().settings.get("type")


def _type_as_text(profile: TableProfile, name: str, problem: Forecast) -> str | None:
    """Return the type that a typed column would get if it came from a text file."""
    with suppress(ConfigError):  # it holds numbers and words
        return ColumnSample(replace(profile, types={}), name, problem).infer().settings.get("type")
    return None


def _is_flag(profile: TableProfile, name: str, kind: str | None) -> bool:
    if kind != "binary":
        return False
    cells = profile.sample.text(name).drop_null().unique().to_pylist()
    return {as_boolean(cell) for cell in cells} >= {False, True}


def _as_flags(name: str, cells: pa.Array) -> Floats:
    encoded = cells.dictionary_encode()
    meanings = {cell: as_boolean(cell) for cell in encoded.dictionary.to_pylist()}
    if wrong := [cell for cell, meaning in meanings.items() if cell and meaning is None]:
        raise UserError(f"{name} holds {quote(wrong[0])}, which means neither yes nor no.")
    return np.asarray(np.array(list(meanings.values()), float)[encoded.indices.to_numpy()])


def _time_columns(given: list[str], types: dict[str, str | None]) -> tuple[str | None, str | None]:
    dates = given or [name for name, kind in types.items() if kind == "date"]
    if len(given) == 2 and types.get(given[0]) == "date":
        return given[0], given[1]
    if len(given) > 1:
        raise ConfigError("problem.time is one column, or a date and an hour.", key="problem.time")
    if len(dates) > 1:
        raise ConfigError(f"Say which is the time, {' or '.join(dates[:5])}, with problem.time.")
    if dates and types.get(dates[0]) not in NUMERIC_TYPES:
        raise ConfigError(f"{dates[0]} holds neither dates nor numbers.", key="problem.time")
    return (dates[0] if dates else None), None
