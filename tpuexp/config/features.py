"""Applies `problem.features`, checking each feature's settings against its type.

An output also takes `loss`, which is a name, or a mapping with `name` and that loss's settings.
`loss_KEY` sets one setting by itself, so that it can be swept. `metrics` takes a list of names or
mappings.
"""

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any, Literal, cast

from tpuexp.catalog.feature import Feature, Features, OutputFeature
from tpuexp.catalog.lookup import INPUT, OUTPUT, ROLES, entries, find
from tpuexp.catalog.loss import OutputEntry
from tpuexp.catalog.names import escaped
from tpuexp.catalog.problem import Problem
from tpuexp.config.keys import defaults_of, field_hints
from tpuexp.config.validation import check_value, split_name, unknown_key, validate
from tpuexp.core.errors import ConfigError, some
from tpuexp.typing import JsonObject

PREFIX = "problem.features."
LOSS_PREFIX = "loss_"


def declare_feature(
    role: Literal["input", "output"], name: str, settings: Mapping[str, object]
) -> Any:
    """Create the feature `name` from settings as users write them: a `type`, and its keys.

    An unknown type or key, or a wrong value, raises a `ConfigError` that names the key.
    """
    section, given = PREFIX + name, dict(settings)
    type_name, known = str(given.pop("type", None)), entries(ROLES[role])
    if type_name not in known:
        raise ConfigError.unknown(f"{ROLES[role]} for {name}", type_name, known, f"{section}.type")
    feature_type = find(ROLES[role], type_name)
    own, chosen = _split_settings(feature_type, given, section)
    return _with_loss_and_metrics(validate(feature_type, own, section), chosen, section)


def feature_keys(features: Features) -> dict[str, tuple[object, object]]:
    """Return the type and the value of each key that can be swept.

    Of an output, that is only what shapes the network: the rest would change what is scored.
    """
    keys: dict[str, tuple[object, object]] = {}
    for name, feature in features.all.items():
        own = {
            key: (hint, getattr(feature, key))
            for key, hint in settable_hints(type(feature)).items()
        }
        if name in features.outputs:
            own = {key: own[key] for key in feature.network_settings() if key in own}
            own = _loss_keys(features.outputs[name]) | own
        forms = {escaped(name)} if "." in name else {escaped(name), name}
        keys |= {f"{PREFIX}{part}.{key}": own[key] for part in forms for key in own}
    return keys


def apply_feature_settings(problem: Problem, features: Features) -> Features:
    """Return the features with the settings that `problem.features` gives them."""
    by_feature = problem.settings_by_feature(list(features.all))

    def configure(name: str, feature: Feature) -> Feature:
        settings, section = dict(by_feature.get(name, {})), PREFIX + name
        type_name = settings.pop("type", feature.name)
        if type_name not in (feature.name, feature.base_type):
            subclass = entries(INPUT if name in features.inputs else OUTPUT).get(str(type_name))
            if subclass is None or not issubclass(subclass, type(feature)):
                raise ConfigError(
                    f"In problem {problem.name}, {name} can only be of type {feature.name}.",
                    key=f"{section}.type",
                )
            feature = subclass(**{f.name: getattr(feature, f.name) for f in fields(feature)})
        own, chosen = _split_settings(type(feature), settings, section)
        hints = settable_hints(type(feature))
        checked = {key: check_value(hints[key], v, f"{section}.{key}") for key, v in own.items()}
        feature = replace(feature, **checked)._under_data_rules(problem.data_rules)
        return _with_loss_and_metrics(feature, chosen, section)

    return with_metrics(features.mapped(configure), [problem.metric] if problem.metric else [])


def with_metrics(features: Features, goals: Collection[str]) -> Features:
    """Return the features with each of these goals added to its output, if that can take it."""
    outputs = dict(features.outputs)
    for name, output in outputs.items():
        listed = {*output.metrics, *(config["name"] for config in output.metric_configs)}
        added = [
            validate(entry, {}, f"{PREFIX}{name}.metrics").to_config()
            for metric, entry in _fitting("metric", output).items()
            if metric not in listed and features.metric_name(name, metric) in goals
        ]
        if added:
            outputs[name] = replace(output, metric_configs=[*output.metric_configs, *added])
    return replace(features, outputs=outputs)


def unknown_goal(goal: str, features: Features, known: Collection[str], key: str) -> ConfigError:
    """Return the error for a goal that is neither among the `known` nor one that can be added."""
    outputs = features.outputs.items()
    fitting = [
        features.metric_name(n, metric) for n, f in outputs for metric in _fitting("metric", f)
    ]
    error = ConfigError.unknown("metric", goal, list(dict.fromkeys([*known, *fitting])), key)
    if goal in entries("metric") and len(outputs) == 1:
        ((name, output),) = outputs
        error.args = (
            f"The metric {goal} does not take {name}, whose type is {output.name}.",
            f"These do: {some(sorted(fitting), 24) or 'none'}.",
        )
    return error


def settable_hints(feature_type: type[Feature]) -> dict[str, object]:
    hidden = (*feature_type.fitted_keys, "loss_config", "metric_configs")
    return {key: hint for key, hint in field_hints(feature_type).items() if key not in hidden}


def _split_settings(
    feature_type: type[Feature], settings: JsonObject, section: str
) -> tuple[JsonObject, JsonObject]:
    """Return the settings of the type's own fields, and those of its loss and metrics."""
    hints = settable_hints(feature_type)
    entry_keys = ("loss", "metrics") if issubclass(feature_type, OutputFeature) else ()
    own, chosen = {}, {}
    for key, value in settings.items():
        if key in hints:
            own[key] = value
        elif key in entry_keys or (entry_keys and str(key).startswith(LOSS_PREFIX)):
            chosen[key] = value
        else:
            known = [f"{section}.{name}" for name in ("type", *hints, *entry_keys)]
            error = unknown_key(f"{section}.{key}", known)
            error.args += (f"That feature is of type {feature_type.name}.",)
            raise error
    return own, chosen


def _with_loss_and_metrics(feature: Feature, settings: JsonObject, section: str) -> Feature:
    """Return the feature with the loss and metrics that these keys choose."""
    if not isinstance(feature, OutputFeature):
        return feature
    settings = {key: value for key, value in settings.items() if value is not None}
    if "metrics" in settings:
        metrics = _chosen_metrics(settings.pop("metrics"), feature, f"{section}.metrics")
        feature = replace(feature, metric_configs=metrics)
    if settings:
        feature = replace(feature, loss_config=_chosen_loss(settings, feature, section))
    return feature


def _loss_keys(output: OutputFeature) -> dict[str, tuple[object, object]]:
    """Return the type and the value of `loss`, and of the settings of each loss that fits."""
    if _has_own_loss(output):
        return {}
    current = output._loss_config()
    keys: dict[str, tuple[object, object]] = {"loss": (str, current["name"])}
    losses = _fitting("loss", output)
    for name in sorted(losses, key=lambda name: name == current["name"]):  # The current one wins.
        values = defaults_of(losses[name]) | current
        for key, hint in field_hints(losses[name]).items():
            keys[LOSS_PREFIX + key] = hint, values.get(key)
    return keys


def _chosen_loss(settings: JsonObject, output: OutputFeature, section: str) -> JsonObject:
    key = f"{section}.loss"
    if _has_own_loss(output):
        raise ConfigError(
            f"{key} cannot be set: the type {output.name} defines its own loss.", key=key
        )
    loss, values = _find_fitting("loss", settings.pop("loss", output._loss_config()), output, key)
    hints = {LOSS_PREFIX + name: hint for name, hint in field_hints(loss).items()}
    for name, value in settings.items():
        own_key = f"{section}.{name}"
        if name not in hints:
            error = unknown_key(own_key, [f"{section}.{known}" for known in ("loss", *hints)])
            error.args += (f"The loss of that output is {loss.name}.",)
            raise error
        values[name.removeprefix(LOSS_PREFIX)] = check_value(hints[name], value, own_key)
    return validate(loss, values, key).to_config()


def _chosen_metrics(given: object, output: OutputFeature, key: str) -> list[JsonObject]:
    configs = {}
    for item in given if isinstance(given, list) else [given]:
        metric, values = _find_fitting("metric", item, output, key)
        if metric.name in configs:
            raise ConfigError(f"{key} names {metric.name} twice.", key=key)
        configs[metric.name] = validate(metric, values, key).to_config()
    return list(configs.values())


def _find_fitting(
    kind: str, given: object, output: OutputFeature, key: str
) -> tuple[type[OutputEntry], JsonObject]:
    """Return the class that a name or a mapping stands for, and the mapping's other values."""
    name, values = split_name(kind, given, key)
    entry, fitting = find(kind, name, key), _fitting(kind, output)
    if name not in fitting:
        raise ConfigError(
            f"The {kind} {name} does not take an output of type {output.name}.",
            f"These do: {some(sorted(fitting), 24) or 'none'}.",
            key=key,
        )
    return entry, values


def _fitting(kind: str, output: OutputFeature) -> dict[str, type[OutputEntry]]:
    known = cast(Mapping[str, type[OutputEntry]], entries(kind))
    return {n: e for n, e in known.items() if e.accepts is None or output.is_one_of(e.accepts)}


def _has_own_loss(output: OutputFeature) -> bool:
    return type(output).loss is not OutputFeature.loss
