"""Imports the config of an AI Platform or Vertex AI tuning job as a search."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tpuexp.catalog.lookup import OUTPUT, entries, find
from tpuexp.cloud.vertex_study import SCALES
from tpuexp.cloud.vertex_trial import key_for, normalize_name
from tpuexp.config.hparams import HParams
from tpuexp.config.keys import alternatives, assign, leaf_hints
from tpuexp.config.validation import check_value, describe, unknown_key
from tpuexp.core.errors import ConfigError, UserError, some
from tpuexp.importers.draft import (
    MAX_DEPTH,
    Draft,
    Keys,
    Rule,
    Setting,
    Unsupported,
    flatten_config,
    in_section,
    string_value,
)
from tpuexp.search.space import Choices, Interval, parse_space
from tpuexp.typing import JsonObject

NAME = "Vertex AI or AI Platform tuning"
MARKER_KEYS = ("trainingInput", "studySpec", "training_input", "study_spec")
SHAPE = "studySpec or trainingInput"

# Google reads both maxTrials and max_trials, so fields are compared in lower case without `_`.
_LEGACY, _VERTEX = "traininginput.hyperparameters", "studyspec"  # AI Platform's, and Vertex AI's
_LISTS = (f"{_LEGACY}.params", f"{_VERTEX}.parameters")
_JOB_SECTIONS = ("traininginput.", "trialjobspec.")
_SAMPLER = Rule(
    "sampler",
    same={"GRID_SEARCH": "grid", "RANDOM_SEARCH": "random"},
    near={"ALGORITHM_UNSPECIFIED": "tpe"},
)
_RULES = in_section(
    ("search",),
    {
        **dict.fromkeys((f"{_LEGACY}.maxtrials", "maxtrialcount"), Rule("trials")),
        **dict.fromkeys((f"{_LEGACY}.maxparalleltrials", "paralleltrialcount"), Rule("workers")),
        f"{_LEGACY}.maxfailedtrials": Rule("max_failures"),
        "maxfailedtrialcount": Rule("max_failures"),
        **dict.fromkeys((f"{_LEGACY}.algorithm", f"{_VERTEX}.algorithm"), _SAMPLER),
        f"{_LEGACY}.enabletrialearlystopping": Rule(
            "pruner", same={False: "none"}, near={True: "median"}
        ),
    },
)
_STOPPING = tuple(
    f"{_VERTEX}.{kind}stoppingspec" for kind in ("medianautomated", "decaycurve", "convexautomated")
)
_TYPES = ("double", "integer", "categorical", "discrete")
_CHILDREN = "conditionalparameterspecs"
_METRICS = {"acc": "accuracy", "top1accuracy": "accuracy", "rocauc": "auc", "f1score": "f1"}


def convert(config: JsonObject, names: Mapping[str, str]) -> Draft:
    """`names` maps parameters to our keys and metrics to our metrics, as the user has asked."""
    draft = Draft(NAME, list(flatten_config(config, _is_leaf)))
    given = {_field(setting.keys): setting for setting in draft.settings}
    lists = [given[field] for field in _LISTS if field in given]
    if not lists or not isinstance(lists[0].value, list) or not lists[0].value:
        raise UserError(
            "This config tunes nothing.",
            "Expected a list under trainingInput.hyperparameters.params or studySpec.parameters.",
        )
    draft.apply(_RULES, given)
    parameters = _ParameterConverter(draft, names)
    parameters.convert(lists[0])
    known = [*parameters.names, *_convert_goals(given, names, draft)]
    for name in names.keys() - known:
        raise ConfigError.unknown("name for --map", name, known)
    if not draft.get(("search", "space")):
        reasons = [f"  {s.label}: {draft.reasons[s]}" for s in parameters.settings]
        raise UserError("No parameter can be carried over:", *reasons[:8])
    if parameters.unmapped:
        draft.advice.append(
            f"Which key is {some(parameters.unmapped)}? Add --map {parameters.unmapped[0]}=KEY,"
            " with a KEY such as hparams.dropout."
        )
    for setting in filter(None, map(given.get, _STOPPING)):
        with draft.converting(setting):
            draft.put_validated(("search", "pruner"), "median")
            draft.changes[setting] = "the nearest is pruner: median, by epochs"
    _explain_the_rest(given, draft)
    return draft


def _field(keys: Keys) -> str:
    return ".".join(normalize_name(str(key)) for key in keys)


def _is_leaf(keys: Keys) -> bool:
    return _field(keys) in (*_LISTS, *_STOPPING)


def _convert_goals(
    given: Mapping[str, Setting], names: Mapping[str, str], draft: Draft
) -> list[str]:
    """Set `search.metric`, and return the names that the config has for its metrics."""
    pairs = [(given.get(f"{_LEGACY}.hyperparametermetrictag"), given.get(f"{_LEGACY}.goal"))]
    pairs += [
        (setting, given.get(field.removesuffix("metricid") + "goal"))
        for field, setting in given.items()
        if field.startswith(f"{_VERTEX}.metrics.") and field.endswith(".metricid")
    ]
    goals = []
    for metric, goal in pairs:
        with draft.converting(metric, goal):
            if not metric:
                raise Unsupported("no metric is named, so the problem's default metric is used")
            name, direction = _translate_metric(str(metric.value), names)
            if direction != ("minimize" if string_value(goal) == "MINIMIZE" else "maximize"):
                raise Unsupported(f"tpuexp can only {direction} {name}")
            goals.append(name)
    if goals:
        draft.put(("search", "metric"), goals if len(goals) > 1 else goals[0])
    return [str(metric.value) for metric, _ in pairs if metric]


def _translate_metric(theirs: str, names: Mapping[str, str]) -> tuple[str, str]:
    directions = {"loss": "minimize"}
    for output in entries(OUTPUT):
        directions |= find(OUTPUT, output).metrics
    if ours := names.get(theirs):
        if (name := ours.rpartition("/")[2]) not in directions:
            raise ConfigError.unknown("metric", name, directions)
        return ours, directions[name]
    word = normalize_name(theirs.rpartition("/")[2])
    for prefix in ("validation", "val", "eval"):
        word = word.removeprefix(prefix)
    for name, direction in directions.items():
        if normalize_name(name) == _METRICS.get(word, word):
            return name, direction
    raise Unsupported(f"tpuexp has no such metric; name one with --map {theirs}=METRIC")


def _explain_the_rest(given: Mapping[str, Setting], draft: Draft) -> None:
    for field, setting in given.items():
        if setting in draft.converted:
            if field.endswith(("maxparalleltrials", "paralleltrialcount")) and setting.value > 1:
                draft.changes[setting] = "as processes on one machine; a TPU takes search.workers=1"
        elif field.endswith("resumepreviousjobid"):
            draft.reasons[setting] = "search.start_from takes an earlier tpuexp sweep"
        elif field.endswith("measurementselectiontype"):
            with draft.converting(setting):
                if string_value(setting) != "BEST_MEASUREMENT":
                    raise Unsupported("a trial's score is that of its best epoch")
        elif field.startswith(_JOB_SECTIONS) and not field.startswith(_LEGACY):
            draft.reasons[setting] = "`tpuexp submit vertex` sets up the job"


@dataclass(frozen=True)
class _Parent:
    """The parameter on which a conditional one depends, and the values that switch it on."""

    key: str | None
    """None if it could not be converted."""
    hint: object
    values: object


class _ParameterConverter:
    """Converts a job's parameters, and those conditional on them, to a search space."""

    def __init__(self, draft: Draft, mapped: Mapping[str, str]) -> None:
        self._draft, self._mapped = draft, mapped
        self._swept: dict[str, Setting] = {}
        self.settings: list[Setting] = []
        self.names: list[str] = []
        self.unmapped: list[str] = []

    def convert(self, listed: Setting) -> None:
        """Convert a list of parameters, and replace its setting by one for each parameter."""
        for item in listed.value:
            self._add(listed, item, None, 0)
        position = self._draft.settings.index(listed)
        self._draft.settings[position : position + 1] = self.settings
        momentum = self._swept.get("hparams.momentum")
        if momentum and "hparams.optimizer" not in self._swept:
            # Our default optimizer would use it as Adam's beta 1.
            self._draft.put(("hparams", "optimizer"), "sgd")
            self._note(momentum, ["read as SGD's momentum, so hparams.optimizer is sgd"])

    def _add(self, listed: Setting, item: object, parent: _Parent | None, depth: int) -> None:
        fields = _by_normalized_key(item)
        name = str(fields.pop("parametername", None) or fields.pop("parameterid", "unnamed"))
        children = fields.pop(_CHILDREN, None)
        hidden = ("parametername", "parameterid", _CHILDREN)
        shown = item
        if fields and isinstance(item, dict):
            shown = {k: v for k, v in item.items() if normalize_name(str(k)) not in hidden}
        setting = Setting(listed.keys, shown, f"{listed.label}[{name}]")
        self.settings.append(setting)
        self.names.append(name)
        key = hint = None
        with self._draft.converting(setting):
            key, hint = self._sweep(setting, name, _normalize(fields), parent)
        for child in children if isinstance(children, list) and depth < MAX_DEPTH else ():
            parts = _by_normalized_key(child)
            conditions = (_by_normalized_key(v) for k, v in parts.items() if k.startswith("parent"))
            values = next(conditions, {}).get("values")
            self._add(listed, parts.get("parameterspec"), _Parent(key, hint, values), depth + 1)

    def _sweep(
        self, setting: Setting, name: str, fields: JsonObject, parent: _Parent | None
    ) -> tuple[str, object]:
        """Add a parameter to the space, and return our key for it with that key's type hint."""
        key = self._mapped.get(name) or key_for(name)
        hints = _hints_by_key()
        if name in self._mapped and key not in hints:
            raise unknown_key(str(key), list(hints))
        if key is None or key not in hints:
            self.unmapped.append(name)
            raise Unsupported(f"name its tpuexp key with --map {name}=KEY")
        if key in self._swept:
            raise Unsupported(f"{key} is already swept")
        when = _condition(parent)
        # The model and the problem are chosen later, so any entry with this key may accept it.
        attempts, reason = [], ""
        for hint in hints[key]:
            try:
                expression, changes = _sweep_expression(fields, key, hint)
                parse_space({key: expression}, {key: hint}, {})
                attempts.append((expression, changes, hint))
            except (Unsupported, ConfigError) as error:
                reason = " ".join(error.args)
        if not attempts:
            raise Unsupported(reason)
        expression, changes, hint = min(attempts, key=lambda attempt: len(attempt[1]))
        if self._draft.get(("search", "sampler")) == "grid":
            expression = _for_grid(expression, fields)
        entry = {"sweep": expression, "when": when} if when else expression
        assign(self._draft.values, f"search.space.{key}", entry)
        self._swept[key] = setting
        if name not in self._mapped and normalize_name(name) not in normalize_name(key):
            changes.insert(0, f"as {key}")
        self._note(setting, changes)
        return key, hint

    def _note(self, setting: Setting, changes: list[str]) -> None:
        if notes := list(filter(None, [self._draft.changes.get(setting), *changes])):
            self._draft.changes[setting] = "; ".join(notes)


def _by_normalized_key(item: object) -> JsonObject:
    if not isinstance(item, dict):
        return {}
    return {normalize_name(str(key)): value for key, value in item.items()}


def _normalize(fields: JsonObject) -> JsonObject:
    """Give both services' parameters one shape, with `type` and `values` at the top level."""
    flat: JsonObject = {}
    for name, value in fields.items():
        if (kind := name.removesuffix("valuespec")) in _TYPES:
            flat |= {"type": kind, **_by_normalized_key(value)}
        else:
            flat["values" if name in ("discretevalues", "categoricalvalues") else name] = value
    if (kind := str(flat.get("type")).lower()) not in _TYPES:
        raise Unsupported("its type is not DOUBLE, INTEGER, CATEGORICAL or DISCRETE")
    return flat | {"type": kind}


def _condition(parent: _Parent | None) -> dict[str, list[object]]:
    if parent is None:
        return {}
    if parent.key is None:
        raise Unsupported("it depends on a parameter that is not carried over")
    return {parent.key: _split_values(parent.values, parent.key, parent.hint)[0]}


def _for_grid(expression: str, fields: JsonObject) -> str:
    if fields["type"] == "double" and "interval" in expression:
        raise Unsupported("a grid cannot hold a DOUBLE")
    ends = re.search(r"interval\((-?\d+), (-?\d+)\)", expression)
    return f"range({ends[1]}, {int(ends[2]) + 1})" if ends else expression


def _hints_by_key() -> dict[str, list[object]]:
    schemas = [(kind, entry) for kind in ("problem", "model") for entry in entries(kind).values()]
    hints: dict[str, list[object]] = {}
    for section, schema in [("hparams", HParams), *schemas]:
        for key, hint in leaf_hints(schema, f"{section}.").items():
            hints.setdefault(key, []).append(hint)
    return hints


_SCALES = {theirs: ours for ours, theirs in SCALES.items()} | dict.fromkeys(
    ("None", "NONE", "SCALE_TYPE_UNSPECIFIED"), "linear"
)
# An interval ends this far inside an exclusive bound.
_ABOVE, _BELOW = 1e-6, 1e-3


def _sweep_expression(fields: JsonObject, key: str, hint: object) -> tuple[str, list[str]]:
    """Return the sweep expression, narrowed to what the key accepts, and what was changed."""
    scale = _SCALES.get(str(fields.get("scaletype")))
    if scale is None:
        raise Unsupported(f"there is no scale {fields['scaletype']}")
    domain: Choices | Interval
    if fields["type"] in ("double", "integer"):
        used = {"minvalue", "maxvalue"}
        domain, changes = _interval(fields, scale, hint)
    else:
        used = {"values"}
        values, rejected = _split_values(fields.get("values"), key, hint)
        domain = Choices(tuple(values))
        changes = [f"without {some(rejected)}, which {key} does not take"] if rejected else []
        if scale != "linear":
            changes.append("a choice has no scale")
    if unused := sorted(fields.keys() - used - {"type", "scaletype"}):
        changes.append(f"without its {some(unused)}")
    return str(domain), changes


def _split_values(theirs: object, key: str, hint: object) -> tuple[list[object], list[str]]:
    """Return the values that the key accepts, converted to its type, and the rejected ones."""
    values, rejected = [], []
    for value in theirs if isinstance(theirs, list) else ():
        for reading in _readings(value):
            with suppress(ConfigError):
                values.append(check_value(hint, reading, key))
                break
        else:
            rejected.append(str(value))
    if not values:
        raise Unsupported(f"{key} takes {describe(hint)}")
    return values, rejected


def _readings(value: object) -> Iterator[object]:
    """Yield what a value may mean: Google stores categories as text, and integers as floats."""
    yield value
    word = str(value).lower()
    yield {"true": True, "false": False, "null": None}.get(word, word)
    if (number := _number(value)) is not None:
        yield int(number) if number.is_integer() else number


def _number(value: object) -> float | None:
    with suppress(ValueError, OverflowError):
        # Google's JSON stores an int64 as text.
        if isinstance(value, str | int | float) and math.isfinite(number := float(value)):
            return number
    return None


def _interval(fields: JsonObject, scale: str, hint: object) -> tuple[Choices | Interval, list[str]]:
    # Google's own tools leave out a field that is 0.
    low, high = (_number(fields.get(end, 0)) for end in ("minvalue", "maxvalue"))
    if low is None or high is None or low > high:
        raise Unsupported("it needs a minValue and a higher maxValue")
    theirs = (low, high)
    for bound in (mark for _, marks in alternatives(hint) for mark in marks):
        ge, gt, le, lt = (getattr(bound, name, None) for name in ("ge", "gt", "le", "lt"))
        if gt is not None and low <= gt:
            low = gt + _ABOVE
        elif ge is not None:
            low = max(low, ge)
        if lt is not None and high >= lt:
            high = lt - _BELOW
        if le is not None:
            high = min(high, le)
    if low > high:
        raise Unsupported(f"the tpuexp key takes {describe(hint)}")
    is_integer = fields["type"] == "integer"
    low, high = (math.ceil(low), math.floor(high)) if is_integer else (float(low), float(high))
    changes = [f"narrowed to the valid range, {low:g} to {high:g}"] if (low, high) != theirs else []
    return Choices((low,)) if low == high else Interval(low, high, scale), changes
