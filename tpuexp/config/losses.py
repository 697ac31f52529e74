"""Validates the loss and the metrics that `problem.features.NAME` chooses for an output.

`loss` takes a name, or a mapping with `name` and that loss's settings. `loss_KEY` sets one setting
by itself, so that it can be swept. `metrics` takes a list of names or mappings.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from tpuexp.catalog.feature import Feature, OutputFeature
from tpuexp.catalog.lookup import entries, find
from tpuexp.catalog.loss import OutputEntry
from tpuexp.config.keys import defaults_of, field_hints
from tpuexp.config.validation import check_value, split_name, unknown_key, validate
from tpuexp.core.errors import ConfigError, some
from tpuexp.typing import JsonObject

LOSS_PREFIX = "loss_"


def with_loss_and_metrics(feature: Feature, settings: JsonObject, section: str) -> Feature:
    """Return the feature with the loss and metrics that these keys choose."""
    if not isinstance(feature, OutputFeature):
        return feature
    settings = {key: value for key, value in settings.items() if value is not None}
    if (metrics := settings.pop("metrics", None)) is not None:
        feature = replace(feature, metric_configs=_metrics(metrics, feature, f"{section}.metrics"))
    if settings:
        feature = replace(feature, loss_config=_loss(settings, feature, section))
    return feature


def loss_keys(output: OutputFeature) -> dict[str, tuple[object, object]]:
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


def _loss(settings: JsonObject, output: OutputFeature, section: str) -> JsonObject:
    key = f"{section}.loss"
    if _has_own_loss(output):
        raise ConfigError(
            f"{key} cannot be set: the type {output.name} defines its own loss.", key=key
        )
    loss, values = _read("loss", settings.pop("loss", output._loss_config()), output, key)
    hints = {LOSS_PREFIX + name: hint for name, hint in field_hints(loss).items()}
    for name, value in settings.items():
        if name not in hints:
            error = unknown_key(f"{section}.{name}", [f"{section}.{k}" for k in ("loss", *hints)])
            error.args += (f"The loss of that output is {loss.name}.",)
            raise error
        values[name.removeprefix(LOSS_PREFIX)] = check_value(
            hints[name], value, f"{section}.{name}"
        )
    return validate(loss, values, key).to_config()


def _metrics(given: object, output: OutputFeature, key: str) -> list[JsonObject]:
    configs = {}
    for item in given if isinstance(given, list) else [given]:
        metric, values = _read("metric", item, output, key)
        if metric.name in configs:
            raise ConfigError(f"{key} names {metric.name} twice.", key=key)
        configs[metric.name] = validate(metric, values, key).to_config()
    return list(configs.values())


def _read(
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
