"""The search, from Ludwig's `hyperopt`."""

from collections.abc import Mapping

from tpuexp.importers.draft import Draft, NotCarried
from tpuexp.importers.ludwig_columns import Column, modern_type
from tpuexp.importers.ludwig_features import feature_rules
from tpuexp.importers.ludwig_metrics import goal_of
from tpuexp.importers.ludwig_ranges import expression_of
from tpuexp.importers.rules import Rule, apply, within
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
