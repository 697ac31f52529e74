"""The search, from Ludwig's `hyperopt`."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tpuexp.config.overrides import spell
from tpuexp.importers.draft import Draft, NotCarried, Rule, apply, within
from tpuexp.importers.ludwig.columns import Column, modern_type
from tpuexp.importers.ludwig.features import feature_rules
from tpuexp.importers.ludwig.training import goal_of
from tpuexp.importers.settings import Setting, below, word_of

Sections = Mapping[str, Mapping[str, Rule]]

_SAMPLER = Rule(
    "sampler",
    same={"random": "random", "variant_generator": "random", "hyperopt": "tpe", "optuna": "tpe"},
    near=dict.fromkeys(("bohb", "ax", "bayesopt", "skopt", "hebo", "pysot"), "tpe"),
)
_PRUNER = Rule(
    "pruner",
    same={
        **dict.fromkeys(("async_hyperband", "asynchyperband", "asha"), "successive_halving"),
        **dict.fromkeys(("median_stopping_rule", "medianstoppingrule"), "median"),
        **{"hyperband": "hyperband", "fifo": "none"},
    },
    near={"hb_bohb": "hyperband"},
)
_ALGORITHMS = ("search_alg", "executor.search_alg", "sampler.search_alg", "sampler")
_RULES = within(
    ("search",),
    {
        **{key: _SAMPLER for name in _ALGORITHMS for key in (f"{name}.type", name)},
        **dict.fromkeys(("executor.scheduler.type", "sampler.scheduler.type"), _PRUNER),
        **dict.fromkeys(("executor.num_samples", "sampler.num_samples"), Rule("trials")),
        **dict.fromkeys(
            ("executor.max_concurrent_trials", "executor.num_workers"), Rule("workers")
        ),
        "executor.time_budget_s": Rule("timeout"),
    },
)
# They say where trials run, or what is so in any case.
_ALWAYS = {
    "executor.type": ("ray", "serial", "parallel", "optuna"),
    "sampler.type": ("ray", "grid"),  # a space of choices and ranges is a grid
    "split": ("validation",),
    "eval_split": ("validation",),
}


def carry_hyperopt(sections: Sections, columns: list[Column], draft: Draft) -> None:
    given = below(draft.settings, "hyperopt")
    parameters = below(draft.settings, "hyperopt", "parameters")
    is_grid = word_of(given.get("sampler.type")) == "grid"
    for name, setting in parameters.items():
        with draft.carrying(setting):
            _carry_parameter(setting, _rules_for(name, sections, columns, draft), is_grid, draft)
    for key, values in _ALWAYS.items():
        if word_of(given.get(key)) in values:
            draft.carry(given.pop(key))
    spaces = [s.value.get("space") for s in parameters.values() if isinstance(s.value, dict)]
    if spaces and all(space == "grid_search" for space in spaces):
        for key in given.keys() & {"executor.num_samples", "sampler.num_samples"}:
            draft.reasons[given.pop(key)] = "each point of a grid is trained once"
    apply(_RULES, given, draft)
    _carry_goal(given, columns, draft)


def _rules_for(name: str, sections: Sections, columns: list[Column], draft: Draft) -> list[Rule]:
    """Several, for a key of all features of a type."""
    section, _, key = name.partition(".")
    section = "trainer" if section == "training" else section
    if section in sections:
        found = [sections[section].get(key)]
    else:
        if section in ("defaults", "preprocessing"):
            type_name, _, key = key.partition(".")
            key = key if section == "defaults" else f"preprocessing.{key}"
            keys = [(c, key) for c in columns if c.ludwig_type == modern_type(type_name)]
        else:
            named = [c for c in columns if name.startswith(f"{c.feature}.")]
            keys = [(c, name.removeprefix(f"{c.feature}.")) for c in named]
        found = [feature_rules(column, draft).get(column.modern(key)) for column, key in keys]
    return list({rule.key: rule for rule in found if rule and draft.has(rule.key)}.values())


def _carry_parameter(setting: Setting, rules: list[Rule], is_grid: bool, draft: Draft) -> None:
    if not rules:
        raise NotCarried("we have no such key to sweep")
    for rule in rules:
        expression, changes = expression_of(setting.value, rule, draft, is_grid=is_grid)
        draft.sweep(rule.key, expression)
        if changes := changes + ["for each feature on its own"] * (len(rules) > 1):
            draft.changes[setting] = ", ".join(changes)


def _carry_goal(given: Mapping[str, Setting], columns: list[Column], draft: Draft) -> None:
    metric, feature, goal = (given.get(key) for key in ("metric", "output_feature", "goal"))
    if metric or feature or goal:
        with draft.carrying(metric, feature, goal):
            name, direction = goal_of(metric, feature, columns, draft)
            if word_of(goal) not in (None, direction):
                raise NotCarried(f"we can only {direction} {name}")
            draft.take(("search", "metric"), name)


_KNOWN = {"space", "scale", "type", "categories", "values", "lower", "upper", "low", "high"}
_KNOWN |= {"q", "steps", "base"}  # a log scale is the same in any base
_RAY_SPACES = {
    f"{q}{log}{kind}" for q in ("", "q") for log in ("", "log") for kind in ("uniform", "randint")
}
_MOST_STEPS = 1000


def expression_of(entry: Any, rule: Rule, draft: Draft, *, is_grid: bool) -> tuple[str, list[str]]:
    """The expression, and how it differs from the entry."""
    if not isinstance(entry, dict):
        raise NotCarried("it is not a section of keys")
    changes = [f"without {key}" for key in entry if key not in _KNOWN]
    values = entry.get("categories", entry.get("values"))
    if isinstance(values, list):
        return _choice(values, rule, draft, changes), changes
    space = str(entry.get("space", entry.get("scale", "linear")))
    if space not in (*_RAY_SPACES, "linear", "log"):
        raise NotCarried(f"there is no space like {space}")
    low = _number(entry, "lower" if "lower" in entry else "low")
    high = _number(entry, "upper" if "upper" in entry else "high")
    is_whole = "randint" in space or entry.get("type") == "int"
    is_log, step = "log" in space, _number(entry, "q") if "q" in entry else None
    if space in ("randint", "lograndint"):  # these two leave out their upper end
        high -= 1
    if is_whole and low == 0 and rule.name == "depth":
        low = step or 1
        changes.append("without 0")
    if low == high:
        return _choice([low], rule, draft, changes), changes
    if is_grid and "steps" in entry:
        points = _spaced(low, high, int(_number(entry, "steps")), is_log)
        return _choice(
            [round(p) for p in points] if is_whole else points, rule, draft, changes
        ), changes
    if not is_log and (step or (is_whole and is_grid)):
        step = step or 1
        end = high + (1 if isinstance(step, int) else step / 2)
        return f"range({low}, {round(end, 12)}, {step})", changes
    changes += [f"without {key}" for key in ("q", "steps") if key in entry]
    interval = f"int(interval({low}, {high}))" if is_whole else f"interval({low}, {high})"
    return f"tag(log, {interval})" if is_log else interval, changes


def _choice(values: list[Any], rule: Rule, draft: Draft, changes: list[str]) -> str:
    ours, reason = [], "it has no values"
    for value in values:
        try:
            translated, is_same = rule.translate(value)
            ours.append(spell(draft.checked(rule.key, translated)))
        except NotCarried as error:
            reason = str(error)
            changes.append(f"without {str(value)[:40]}")
            continue
        if not is_same:
            changes.append(f"{translated} for {value}")
    if not ours:
        raise NotCarried(reason)
    return f"choice({', '.join(dict.fromkeys(ours))})"


def _spaced(low: float, high: float, steps: int, is_log: bool) -> list[float]:
    if not 2 <= steps <= _MOST_STEPS or (is_log and min(low, high) <= 0):
        raise NotCarried(f"a grid needs 2 to {_MOST_STEPS:,} steps, and on a log scale no 0")
    shares = [step / (steps - 1) for step in range(steps)]
    points = [low * (high / low) ** s if is_log else low + (high - low) * s for s in shares]
    return [float(f"{point:.6g}") for point in points]


def _number(entry: Mapping[str, Any], key: str) -> float:
    value = entry.get(key)
    with suppress(OverflowError):
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
            return value
    raise NotCarried(f"it needs a number for {key}")
