"""Decides which columns are ids, inputs and outputs, and warns of inputs that leak the target."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np

from tpuexp import ConfigError, Features, UserError, feature_type
from tpuexp.typing import JsonObject

from ...problems.row_splits import hash_indices
from ..blocks import Block, Floats, as_floats
from ..options import ReadOptions
from ..parse.values import CLASS_TYPES, NUMERIC_TYPES, ColumnParser
from .guesses import Inferred
from .inference import ColumnSample
from .profile import TableProfile

_MIN_LEAK_ROWS, _MAX_LEAK_ROWS = 30, 5000
_MAX_UNEXPLAINED = 0.01


@dataclass(frozen=True)
class SchemaOverrides:
    """What the config says about the columns, with each name as the file has it."""

    outputs: list[str]
    ids: list[str] | None
    inputs: list[str] | None
    ignored: list[str]
    settings: Mapping[str, JsonObject]
    media_ids: list[str] = field(default_factory=list)
    """The inputs that name photos or recordings by an id, and so are ids as well."""
    unused: Mapping[str, str] = field(default_factory=dict)
    """The columns that are known to be no inputs, each with the reason."""


@dataclass
class Schema:
    ids: list[str]
    inputs: dict[str, JsonObject] = field(default_factory=dict)
    outputs: dict[str, JsonObject] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)
    """The columns that inference left out, each with the reason."""
    doubts: dict[str, list[str]] = field(default_factory=dict)
    """Warnings about the columns whose reading rests on a doubtful guess."""

    @cached_property
    def types(self) -> dict[str, str]:
        """The type that each input and output is parsed as."""
        inputs = {name: base_type_of("input", given) for name, given in self.inputs.items()}
        return inputs | {
            name: base_type_of("output", given) for name, given in self.outputs.items()
        }


def base_type_of(role: Literal["input", "output"], settings: JsonObject) -> str:
    """A plugin's type is parsed as the built-in type that it extends."""
    try:
        return str(feature_type(role, str(settings["type"])).base_type)
    except ConfigError:  # Declaring the feature reports an unknown type, along with its key.
        return str(settings["type"])


def infer_schema(profile: TableProfile, options: ReadOptions, overrides: SchemaOverrides) -> Schema:
    column = partial(ColumnSample, profile, options=options)
    doubts: dict[str, list[str]] = {}

    def infer(name: str, **role: bool) -> Inferred:
        given = overrides.settings.get(name, {})
        sample = column(name)
        if "type" in given:
            base_type = base_type_of("output" if name in overrides.outputs else "input", given)
            suggested = sample.infer_settings(base_type)
            inferred = replace(suggested, settings={"type": given["type"], **suggested.settings})
        else:
            inferred = sample.infer(**role)
        if not inferred.settings:
            return inferred
        inferred = inferred.overridden(given)
        doubts[name] = inferred.warnings(name)
        if inferred.settings["type"] in CLASS_TYPES and (doubt := sample.marker_doubt()):
            doubts[name].append(doubt)
        return inferred

    roles = {"inputs": overrides.inputs, "ignore": overrides.ignored, "id": overrides.ids}
    for key, names in roles.items():
        for name in set(names or ()).intersection(overrides.outputs):
            raise ConfigError(f"The target {name} is also in problem.{key}.", key=f"problem.{key}")
    media_ids = overrides.media_ids
    taken = {*overrides.outputs, *overrides.ignored} | set(overrides.ids or ()) - set(media_ids)
    free = [name for name in profile.columns if name not in taken]
    requested = {*overrides.settings, *(overrides.inputs or ())}
    candidates = [name for name in free if name not in requested] if len(free) > 1 else []
    like_ids = [n for n in candidates if column(n).is_id(is_first=n == profile.columns[0])]
    named_ids = [name for name in like_ids if column(name).has_id_name] + media_ids
    schema = Schema(ids=(named_ids or like_ids[:1]) if overrides.ids is None else overrides.ids)
    schema.doubts = doubts
    for name in like_ids if overrides.inputs is None else ():
        if doubt := column(name).id_doubt(is_first=name == profile.columns[0]):
            doubts[name] = [doubt]
    inputs = overrides.inputs or [n for n in free if n not in schema.ids or n in media_ids]
    if options.data_rules >= 2 and len(free) == 1 and free[0] not in requested:
        _check_is_no_id(column(free[0]))
    for name in inputs:
        if name in like_ids:
            schema.unused[name] = "an id"
        elif name in overrides.unused:
            schema.unused[name] = overrides.unused[name]
        elif (inferred := infer(name, is_only_input=len(inputs) == 1)).settings:
            schema.inputs[name] = inferred.settings
        else:
            schema.unused[name] = inferred.unused_because
    for name in overrides.outputs:
        inferred = infer(name, is_output=True)
        if not inferred.settings or column(name).is_empty:
            raise UserError(f"The target {name} is {inferred.unused_because or 'empty'}.")
        schema.outputs[name] = inferred.settings
    if not schema.inputs:
        reasons = [f"{name} is {reason}." for name, reason in list(schema.unused.items())[:5]]
        raise UserError("No column is left to predict from.", *reasons)
    return schema


def _check_is_no_id(only_input: ColumnSample) -> None:
    if only_input.has_id_name and only_input.is_id(is_first=True):
        raise UserError(
            f"The only column to predict from, {only_input.name}, holds ids.",
            "If they name photos or recordings, give their folder with problem.media_root=FOLDER.",
            f'To learn from the ids themselves, set "problem.inputs=[{only_input.name}]".',
        )


def leak_warnings(sample: Block, parser: ColumnParser, features: Features) -> Iterator[str]:
    """Yield a warning for each input that alone predicts a target almost perfectly."""
    rows = np.argsort(hash_indices(np.arange(len(sample.table))))[:_MAX_LEAK_ROWS]
    types = {name: feature.base_type for name, feature in features.all.items()}

    def as_numbers(name: str) -> Floats:
        if types[name] in NUMERIC_TYPES:
            return parser.floats(sample, name, types[name])[rows]
        return as_floats(parser.values(sample, name, "category").dictionary_encode().indices)[rows]

    targets = {n: as_numbers(n) for n in features.outputs if types[n] in (*CLASS_TYPES, "number")}
    for name in features.inputs:
        if not targets or types[name] not in (*NUMERIC_TYPES, *CLASS_TYPES):
            continue
        column, is_ordered = as_numbers(name), types[name] in NUMERIC_TYPES
        for output, target in targets.items():
            known, is_class = ~np.isnan(target), types[output] in CLASS_TYPES
            if _leaks(column[known], target[known], is_ordered=is_ordered, is_class=is_class):
                yield (
                    f"The column {name} alone gives {output} away. If it will not be known when "
                    f'you predict, leave it out: "problem.ignore=[{name}]"'
                )


def _leaks(column: Floats, target: Floats, *, is_ordered: bool, is_class: bool) -> bool:
    """Tell whether rows that are neighbours in the column nearly always agree on the target.

    The rows must come in random order. Missing counts as a value, since it may be what leaks.
    """
    if len(target) < _MIN_LEAK_ROWS or target.min() == target.max():
        return False
    column = np.nan_to_num(column, nan=np.inf, posinf=np.inf)
    order = np.argsort(column, kind="stable")
    column, target = column[order], target[order]
    is_tie = column[1:] == column[:-1]
    mostly_ties = is_tie.mean() >= 0.5
    if not mostly_ties and not is_ordered:
        return False
    pairs = is_tie if mostly_ties else np.ones(len(is_tie), bool)
    steps, paired = np.diff(target)[pairs], target[1:][pairs]
    if not is_class:
        return bool(np.mean(steps**2) < _MAX_UNEXPLAINED * 2 * np.var(paired))
    counts = np.unique(paired, return_counts=True)[1]
    by_chance = len(steps) * (1 - np.sum((counts / counts.sum()) ** 2))
    # Even in a column that leaks, the class changes once at each threshold.
    changes = np.count_nonzero(steps) - (0 if mostly_ties else len(counts) - 1)
    is_clear = by_chance >= _MIN_LEAK_ROWS / 3 and 2 * len(counts) <= len(steps)
    return bool(is_clear and changes <= _MAX_UNEXPLAINED * by_chance)
