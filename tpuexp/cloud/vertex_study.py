"""Translates a sweep into a Vertex AI tuning job, and refuses what Vertex cannot do."""

from collections.abc import Sequence

from tpuexp.config.overrides import format_value
from tpuexp.config.search import Search
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.core.events import notify
from tpuexp.data.sources import declared_features
from tpuexp.search.goals import COSTS
from tpuexp.search.plan import StudyPlan
from tpuexp.search.space import Choices, Interval, Parameter, Space
from tpuexp.typing import JsonObject

SCALES = {
    "linear": "UNIT_LINEAR_SCALE",
    "log": "UNIT_LOG_SCALE",
    "reverse_log": "UNIT_REVERSE_LOG_SCALE",
}
_MAX_VALUES = 1000
# The keys of `search` that only tpuexp's own sweep supports.
_OWN_KEYS = ("timeout", "target", "constraints", "start_from", "rerun_best", "keep", "storage")


def tuning_fields(plans: Sequence[StudyPlan]) -> JsonObject:
    """Return a HyperparameterTuningJob's fields, apart from its name and its trials' machines."""
    plan, search = plans[0], plans[0].search
    if len(plans) > 1 or len(plan.seeds) > 1:
        raise _unsupported("a list of entries or seeds")
    if plan.portfolio:
        raise _unsupported("a portfolio")
    for key in _OWN_KEYS:
        if getattr(search, key) != getattr(Search(), key):
            raise _unsupported(f"search.{key}")
    if search.pruner not in ("auto", "none"):
        raise _unsupported(f"search.pruner={search.pruner}")
    if search.sampler not in ("auto", "random", "grid"):
        raise _unsupported(f"search.sampler={search.sampler}; it has auto, random and grid")
    roots = [p for p in plan.space.parameters if not _parent_key(p, plan.space)]
    if not roots:
        raise _unsupported("a space with nothing to search")
    assert plan.trials
    return {
        "studySpec": {
            "metrics": [_metric_spec(plan)],
            "parameters": [_parameter_spec(parameter, plan.space) for parameter in roots],
            "algorithm": _algorithm(plan),
        },
        "maxTrialCount": plan.trials,
        "parallelTrialCount": min(search.workers, plan.trials),
        "maxFailedTrialCount": min(search.max_failures, plan.trials),
    }


def _unsupported(what: str) -> UserError:
    return UserError(
        f"A Vertex tuning job cannot take {what}.",
        "Change that, or add --custom-job to run tpuexp's own sweep on one machine.",
    )


def _metric_spec(plan: StudyPlan) -> dict[str, str]:
    problem, named = plan.experiment.problem, plan.search.metric
    if problem.train_on_validation:
        raise ConfigError("problem.train_on_validation leaves nothing to compare trials on.")
    if isinstance(named, list) and len(named) > 1:
        raise _unsupported("several goals")
    features = declared_features(problem)
    directions = features.directions()
    default = next(iter(directions)) if len(features.outputs) == 1 else "loss"
    metric = (named[0] if isinstance(named, list) else named) or problem.metric or default
    if metric in COSTS or len(metric.split()) > 1:
        raise _unsupported(f"the goal '{metric}'")
    if metric not in directions:
        raise ConfigError.unknown("metric", metric, directions, "search.metric")
    notify(f"Goal: {directions[metric]} {metric}, on the validation split")
    return {"metricId": metric, "goal": directions[metric].upper()}


def _algorithm(plan: StudyPlan) -> str:
    if plan.space.is_discrete:
        return "GRID_SEARCH" if plan.trials == len(plan.space.points()) else "RANDOM_SEARCH"
    return "RANDOM_SEARCH" if plan.search.sampler == "random" else "ALGORITHM_UNSPECIFIED"


def _parent_key(parameter: Parameter, space: Space) -> str | None:
    """Return the swept key that the parameter's condition names, if any."""
    # A condition on a fixed key holds, or the parameter would not be in the space.
    swept = [key for key in parameter.when if key not in space.fixed]
    if len(swept) > 1:
        raise _unsupported(f"{parameter.key}, which depends on more than one swept key")
    return swept[0] if swept else None


def _parameter_spec(parameter: Parameter, space: Space) -> JsonObject:
    key, domain = parameter.key, parameter.domain
    if len(key.split()) > 1:
        raise _unsupported(f"'{key}', which has a space in it")
    spec: JsonObject = {"parameterId": key}
    if isinstance(domain, Interval):
        kind = "integerValueSpec" if domain.is_whole else "doubleValueSpec"
        spec[kind] = {"minValue": domain.low, "maxValue": domain.high}
        spec["scaleType"] = SCALES[domain.scale]
    elif len(domain.values) > _MAX_VALUES:
        raise _unsupported(f"over {_MAX_VALUES:,} values of {key}")
    elif _is_numeric(domain):
        spec["discreteValueSpec"] = {"values": sorted(domain.values)}
    else:
        spec["categoricalValueSpec"] = {"values": [format_value(value) for value in domain.values]}
    for child in space.parameters:
        values = [value for value in child.when.get(key, ()) if value in domain]
        if _parent_key(child, space) == key and values:
            entry = _condition(parameter, values) | {"parameterSpec": _parameter_spec(child, space)}
            spec.setdefault("conditionalParameterSpecs", []).append(entry)
    return spec


def _condition(parent: Parameter, values: list[object]) -> JsonObject:
    if isinstance(parent.domain, Interval):
        if not parent.domain.is_whole:
            raise _unsupported(f"a condition on {parent.key}, which is continuous")
        return {"parentIntValues": {"values": values}}
    if _is_numeric(parent.domain):
        return {"parentDiscreteValues": {"values": values}}
    return {"parentCategoricalValues": {"values": [format_value(value) for value in values]}}


def _is_numeric(choices: Choices) -> bool:
    return all(type(value) in (int, float) for value in choices.values)
