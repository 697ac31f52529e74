"""Applies `problem.features`, checking each feature's settings against its type."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, Literal

from tpuexp.catalog.feature import Feature, Features, OutputFeature
from tpuexp.catalog.lookup import INPUT, OUTPUT, ROLES, entries, find
from tpuexp.catalog.names import escaped
from tpuexp.catalog.problem import Problem
from tpuexp.config.keys import field_hints
from tpuexp.config.losses import LOSS_PREFIX, loss_keys, with_loss_and_metrics
from tpuexp.config.validation import check_value, unknown_key, validate
from tpuexp.core.errors import ConfigError
from tpuexp.typing import JsonObject

PREFIX = "problem.features."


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
    return with_loss_and_metrics(validate(feature_type, own, section), chosen, section)


def feature_keys(features: Features) -> dict[str, tuple[object, object]]:
    """Return the type and the value of each key that can be swept.

    Of an output, that is only what shapes the network: the rest would change what is scored.
    """
    keys = {}
    for name, feature in features.all.items():
        own = {key: (hint, getattr(feature, key)) for key, hint in _settable(type(feature)).items()}
        if name in features.outputs:
            own = {key: own[key] for key in feature.network_settings() if key in own}
            own = loss_keys(features.outputs[name]) | own
        forms = {escaped(name)} if "." in name else {escaped(name), name}
        keys |= {f"{PREFIX}{part}.{key}": own[key] for part in forms for key in own}
    return keys


def apply_feature_settings(problem: Problem, features: Features) -> Features:
    """Return the features with the settings that `problem.features` gives them."""
    by_feature = problem.settings_by_feature(list(features.all))

    def configure(name: str, feature: Feature) -> Feature:
        settings, section = dict(by_feature.get(name, {})), PREFIX + name
        if (type_name := settings.pop("type", feature.name)) != feature.name:
            subclass = entries(INPUT if name in features.inputs else OUTPUT).get(str(type_name))
            if subclass is None or not issubclass(subclass, type(feature)):
                raise ConfigError(
                    f"In problem {problem.name}, {name} can only be of type {feature.name}.",
                    key=f"{section}.type",
                )
            feature = subclass(**{f.name: getattr(feature, f.name) for f in fields(feature)})
        own, chosen = _split_settings(type(feature), settings, section)
        hints = _settable(type(feature))
        checked = {key: check_value(hints[key], v, f"{section}.{key}") for key, v in own.items()}
        return with_loss_and_metrics(replace(feature, **checked), chosen, section)

    return features.mapped(configure)


def _settable(feature_type: type[Feature]) -> dict[str, object]:
    hidden = (*feature_type.fitted_keys, "loss_config", "metric_configs")
    return {key: hint for key, hint in field_hints(feature_type).items() if key not in hidden}


def _split_settings(
    feature_type: type[Feature], settings: JsonObject, section: str
) -> tuple[JsonObject, JsonObject]:
    """Return the settings of the type's own fields, and those of its loss and metrics."""
    hints = _settable(feature_type)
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
