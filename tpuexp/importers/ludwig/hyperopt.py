"""Converts Ludwig's `hyperopt` section to a search."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tpuexp.config.overrides import format_value
from tpuexp.importers.draft import Draft, Rule, Setting, Unsupported, in_section, string_value
from tpuexp.importers.ludwig.features import OLD_TYPES, Column, feature_rules
from tpuexp.importers.ludwig.training import translate_metric
from tpuexp.typing import JsonObject

Sections = Mapping[str, Mapping[str, Rule]]
"""The rules for `combiner` and `trainer`, by the section's name."""

_SAMPLER = Rule(
    "sampler",
    same={
        **dict.fromkeys(("random", "variant_generator"), "random"),
        **dict.fromkeys(("hyperopt", "optuna", "tpe", "auto"), "tpe"),
        "cmaes": "cmaes",
    },
    near=dict.fromkeys(("bohb", "ax", "bayesopt", "skopt", "hebo", "pysot", "gp"), "tpe"),
)
_PRUNER = Rule(
    "pruner",
    same={
        **dict.fromkeys(("async_hyperband", "asynchyperband", "asha"), "successive_halving"),
        **dict.fromkeys(("median_stopping_rule", "medianstoppingrule", "median"), "median"),
        "hyperband": "hyperband",
        **dict.fromkeys(("fifo", None), "none"),
    },
    near={"hb_bohb": "hyperband"},
)
_ALGORITHMS = (
    "search_alg",
    "executor.search_alg",
    "sampler.search_alg",
    "sampler",
    "executor.sampler",
)
_RULES = in_section(
    ("search",),
    {
        **{key: _SAMPLER for name in _ALGORITHMS for key in (f"{name}.type", name)},
        **dict.fromkeys(("executor.scheduler.type", "sampler.scheduler.type"), _PRUNER),
        **dict.fromkeys(("executor.pruner.type", "executor.pruner"), _PRUNER),
        **dict.fromkeys(("executor.num_samples", "sampler.num_samples"), Rule("trials")),
        "executor.max_concurrent_trials": Rule("workers"),
        "executor.num_workers": Rule("workers"),
        "executor.time_budget_s": Rule("timeout"),
    },
)
# These say where trials run, or ask for what tpuexp always does.
_IMPLIED = {
    "executor.type": ("ray", "serial", "parallel", "optuna"),
    "sampler.type": ("ray", "grid"),  # a space of choices and ranges is a grid
    "split": ("validation",),
    "eval_split": ("validation",),
}
_STORAGE_KEYS = ("executor.storage", "executor.study_name")


@dataclass(frozen=True)
class _Search:
    """How Ludwig would search, which decides what a parameter's range means."""

    is_grid: bool
    is_optuna: bool


def convert_hyperopt(sections: Sections, columns: list[Column], draft: Draft) -> None:
    given = draft.section("hyperopt")
    parameters = draft.section("hyperopt", "parameters")
    is_grid = string_value(given.get("sampler.type")) == "grid"
    search = _Search(is_grid, is_optuna=string_value(given.get("executor.type")) == "optuna")
    for name, setting in parameters.items():
        with draft.converting(setting):
            _convert_parameter(setting, _rules_for(name, sections, columns, draft), search, draft)
    for setting in filter(None, map(given.get, _STORAGE_KEYS)):
        with draft.converting(setting):
            if setting.value is not None:
                raise Unsupported("the study is kept in the sweep's folder, which out= names")
    for key, values in _IMPLIED.items():
        if string_value(given.get(key)) in values:
            draft.mark_converted(given.pop(key))
    spaces = [s.value.get("space") for s in parameters.values() if isinstance(s.value, dict)]
    if spaces and all(space == "grid_search" for space in spaces):
        for key in given.keys() & {"executor.num_samples", "sampler.num_samples"}:
            draft.reasons[given.pop(key)] = "each point of a grid is trained once"
    draft.apply(_RULES, given)
    _convert_goal(given, columns, draft)


def _rules_for(name: str, sections: Sections, columns: list[Column], draft: Draft) -> list[Rule]:
    """Return the rules for a parameter. One under `defaults` has a rule for each feature."""
    section, _, key = name.partition(".")
    section = "trainer" if section == "training" else section
    if section in sections:
        found = [sections[section].get(key)]
    else:
        if section in ("defaults", "preprocessing"):
            type_name, _, key = key.partition(".")
            key = key if section == "defaults" else f"preprocessing.{key}"
            type_name = OLD_TYPES.get(type_name, type_name)
            keys = [(c, key) for c in columns if c.ludwig_type == type_name]
        else:
            named = [c for c in columns if name.startswith(f"{c.feature}.")]
            keys = [(c, name.removeprefix(f"{c.feature}.")) for c in named]
        found = [feature_rules(column, draft).get(column.current_key(key)) for column, key in keys]
    return list({rule.key: rule for rule in found if rule and draft.has_key(rule.key)}.values())


def _convert_parameter(setting: Setting, rules: list[Rule], search: _Search, draft: Draft) -> None:
    if not rules:
        raise Unsupported("tpuexp has no such key to sweep")
    for rule in rules:
        expression, changes = _sweep_expression(setting.value, rule, search, draft)
        draft.sweep(rule.key, expression)
        if len(rules) > 1:
            changes.append("swept separately for each feature")
        if changes:
            draft.changes[setting] = ", ".join(changes)


def _convert_goal(given: Mapping[str, Setting], columns: list[Column], draft: Draft) -> None:
    metric, feature, goal = (given.get(key) for key in ("metric", "output_feature", "goal"))
    if metric or feature or goal:
        with draft.converting(metric, feature, goal):
            name, direction = translate_metric(metric, feature, columns, draft)
            if string_value(goal) not in (None, direction):
                raise Unsupported(f"tpuexp can only {direction} {name}")
            draft.put_validated(("search", "metric"), name)


_RANGE_KEYS = {"space", "scale", "type", "categories", "values", "lower", "upper", "low", "high"}
_RANGE_KEYS |= {"q", "steps", "base"}  # a log scale is the same in any base
_RAY_SPACES = {
    f"{q}{log}{kind}" for q in ("", "q") for log in ("", "log") for kind in ("uniform", "randint")
}
_MAX_STEPS = 1000


def _sweep_expression(
    entry: object, rule: Rule, search: _Search, draft: Draft
) -> tuple[str, list[str]]:
    """Return a parameter's sweep expression, and the ways in which it differs from Ludwig's."""
    if not isinstance(entry, dict):
        raise Unsupported("it is not a section of keys")
    changes = [f"without {key}" for key in entry if key not in _RANGE_KEYS]
    values = entry.get("categories", entry.get("values"))
    if isinstance(values, list):
        return _choice(values, rule, draft, changes), changes
    space = str(entry.get("space", entry.get("scale", "linear")))
    if space not in (*_RAY_SPACES, "linear", "log", "int", "float"):
        raise Unsupported(f"there is no space like {space}")
    low = _number(entry, "lower" if "lower" in entry else "low")
    high = _number(entry, "upper" if "upper" in entry else "high")
    is_integer = "randint" in space or "int" in (space, entry.get("type"))
    is_log, step = "log" in space, _number(entry, "q") if "q" in entry else None
    if space in ("randint", "lograndint") and not search.is_optuna:  # Ray excludes the upper bound
        high -= 1
    if is_integer and low == 0 and rule.name == "depth":
        low = step or 1
        changes.append("without 0")
    if low == high:
        return _choice([low], rule, draft, changes), changes
    if search.is_grid and "steps" in entry:
        points = _grid_points(low, high, int(_number(entry, "steps")), is_log)
        if is_integer:
            points = [round(point) for point in points]
        return _choice(points, rule, draft, changes), changes
    if not is_log and (step or (is_integer and search.is_grid)):
        step = step or 1
        end = high + (1 if isinstance(step, int) else step / 2)
        return f"range({low}, {round(end, 12)}, {step})", changes
    changes += [f"without {key}" for key in ("q", "steps") if key in entry]
    interval = f"int(interval({low}, {high}))" if is_integer else f"interval({low}, {high})"
    return f"tag(log, {interval})" if is_log else interval, changes


def _choice(values: Sequence[object], rule: Rule, draft: Draft, changes: list[str]) -> str:
    """Return a `choice` of the supported values, and add the others to `changes`."""
    ours, reason = [], "it has no values"
    for value in values:
        try:
            translated, is_same = rule.translate(value)
            ours.append(format_value(draft.validate(rule.key, translated)))
        except Unsupported as error:
            reason = str(error)
            changes.append(f"without {str(value)[:40]}")
            continue
        if not is_same:
            changes.append(f"{translated} for {value}")
    if not ours:
        raise Unsupported(reason)
    return f"choice({', '.join(dict.fromkeys(ours))})"


def _grid_points(low: float, high: float, steps: int, is_log: bool) -> list[float]:
    if not 2 <= steps <= _MAX_STEPS or (is_log and min(low, high) <= 0):
        raise Unsupported(f"a grid needs 2 to {_MAX_STEPS:,} steps, and on a log scale no 0")
    fractions = [step / (steps - 1) for step in range(steps)]
    points = [low * (high / low) ** s if is_log else low + (high - low) * s for s in fractions]
    return [float(f"{point:.6g}") for point in points]


def _number(entry: JsonObject, key: str) -> float:
    value = entry.get(key)
    with suppress(OverflowError):
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
            return value
    raise Unsupported(f"it needs a number for {key}")
