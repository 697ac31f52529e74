"""`problem.features`: the settings of each feature, checked against its type."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from tpuexp.catalog.feature import Feature, Features
from tpuexp.catalog.lookup import INPUT, OUTPUT, entries
from tpuexp.catalog.names import escaped
from tpuexp.catalog.problem import Problem
from tpuexp.config.keys import field_hints
from tpuexp.config.validation import check_value, unknown_key, validate
from tpuexp.core.errors import ConfigError

PREFIX = "problem.features."


def declare_feature(
    role: Literal["input", "output"], name: str, settings: Mapping[str, Any]
) -> Any:
    """The feature `name`, from settings as users write them: a `type`, and that type's keys."""
    kind, section = {"input": INPUT, "output": OUTPUT}[role], PREFIX + name
    given = dict(settings)
    type_name, known = str(given.pop("type", None)), entries(kind)
    if type_name not in known:
        raise ConfigError.unknown(f"{kind} for {name}", type_name, known, f"{section}.type")
    _check_keys(known[type_name], given, section)
    return validate(known[type_name], given, section)


def feature_keys(features: Features) -> dict[str, tuple[Any, Any]]:
    """The type and value of each key that can be swept.

    Of an output, that is only what shapes the network: the rest would change what is scored.
    """
    keys = {}
    for name, feature in features.all.items():
        hints = _settable(type(feature))
        for key in hints if name in features.inputs else feature.network_settings():
            for part in {escaped(name), name} - ({name} if "." in name else set()):
                keys[f"{PREFIX}{part}.{key}"] = hints[key], getattr(feature, key)
    return keys


def apply_feature_settings(problem: Problem, features: Features) -> Features:
    """Return the features with the settings that `problem.features` gives them."""
    by_feature = problem.settings_by_feature(list(features.all))

    def configure(name: str, feature: Feature) -> Feature:
        settings, section = dict(by_feature.get(name, {})), PREFIX + name
        if settings.pop("type", feature.name) != feature.name:
            raise ConfigError(
                f"In problem {problem.name}, {name} can only be of type {feature.name}.",
                key=f"{section}.type",
            )
        hints = _check_keys(type(feature), settings, section)
        checked = {k: check_value(hints[k], v, f"{section}.{k}") for k, v in settings.items()}
        return replace(feature, **checked)

    return features.mapped(configure)


def _settable(feature_type: Any) -> dict[str, Any]:
    hints = field_hints(feature_type)
    return {key: hint for key, hint in hints.items() if key not in feature_type.fitted_keys}


def _check_keys(feature_type: Any, settings: Mapping[str, Any], section: str) -> dict[str, Any]:
    hints = _settable(feature_type)
    for key in settings:
        if key not in hints:
            error = unknown_key(f"{section}.{key}", [f"{section}.{k}" for k in ("type", *hints)])
            error.args += (f"That feature is of type {feature_type.name}.",)
            raise error
    return hints
