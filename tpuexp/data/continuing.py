"""Reads data with an earlier run's features, so that its weights keep their meaning."""

from dataclasses import dataclass, fields, replace

from tpuexp.catalog.feature import Feature, Features, InputFeature
from tpuexp.catalog.problem import Problem, Source
from tpuexp.config.features import with_metrics
from tpuexp.core.errors import ConfigError, some
from tpuexp.core.events import notify
from tpuexp.data.cache import digest_of
from tpuexp.data.mismatches import warn_of_mismatches
from tpuexp.data.shards import Prepared
from tpuexp.runs.earlier import KEY, earlier_model

_NOTICES_SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class ContinuedSource(Source):
    """A source whose features extend those of an earlier run, instead of being fitted anew."""

    earlier: Features


def continued(source: Source, problem: Problem, earlier: Features) -> ContinuedSource:
    """Return the source with the earlier run's features, in their order and with their settings."""
    declared = source.features
    _check_names(declared, earlier)
    given = problem.settings_by_feature(list(declared.all))

    def inherit(name: str, before: Feature) -> Feature:
        return _inherited(name, declared.all[name], before, set(given.get(name, ())))

    features = replace(earlier.mapped(inherit), id_columns=declared.id_columns)
    features = with_metrics(features, [problem.metric] if problem.metric else [])
    warnings = list(source.warnings)
    if extra := [name for name in declared.inputs if name not in earlier.inputs]:
        warnings.append(f"Left out, since the run in {KEY} has no such input: {some(extra)}")
    kept = replace(
        source,
        features=replace(features, notes=declared.notes, sample_weight=declared.sample_weight),
        fingerprint=f"{source.fingerprint} {digest_of(earlier.to_config(with_network=False))}",
        warnings=warnings,
    )
    return ContinuedSource(**vars(kept), earlier=earlier)


def report_additions(features: Features, earlier: Features) -> None:
    notify("The earlier run's vocabularies, scales and classes are kept.")
    lines = [
        f"  {name}: {some([str(value)[:24] or 'missing' for value in added])}"
        for name, feature in {**features.outputs, **features.inputs}.items()
        if (added := _added(feature, earlier.all[name]))
    ]
    if len(lines) > _NOTICES_SHOWN:
        lines[_NOTICES_SHOWN:] = [f"  and values of {len(lines) - _NOTICES_SHOWN} more inputs"]
    if lines:
        notify("\n".join(["These are new, and are added untrained:", *lines]), warning=True)


def warn_of_other_scales(prepared: Prepared, initial_weights: str) -> None:
    """Warn of inputs that the kept features do not suit, such as numbers in another unit."""
    run = earlier_model(initial_weights).run
    shares = run.manifest["data"].get("mismatches", {}) if run else {}
    heading = "This data does not look like that of the earlier run, whose scales are kept:"
    warn_of_mismatches(prepared.samples.get("train", {}), shares, heading)


def warn_of_refitting(features: Features, initial_weights: str) -> None:
    """Warn that the features were fitted anew, unless they are known to be the same again."""
    earlier = earlier_model(initial_weights).features
    if earlier is None or _fitted(earlier) != _fitted(features):
        notify(
            f"The vocabularies, scales and classes of {initial_weights} are not kept, but fitted "
            "anew. Unless this is the very data that it was trained on, its weights will be "
            f"scrambled. To keep them, give {KEY} the run's folder.",
            warning=True,
        )


def _fitted(features: Features) -> list[object]:
    return [(n, [getattr(f, key) for key in f.fitted_keys]) for n, f in features.all.items()]


def _added(feature: Feature, before: Feature) -> list[object]:
    for key in feature.fitted_keys:
        now, then = getattr(feature, key), getattr(before, key, None)
        if isinstance(now, list) and isinstance(then, list) and len(now) > len(then):
            return now[len(then) :]
    return []


def _check_names(declared: Features, earlier: Features) -> None:
    if declared.outputs.keys() != earlier.outputs.keys():
        raise ConfigError(
            f"The run in {KEY} predicts {some(list(earlier.outputs))}, "
            f"and this one {some(list(declared.outputs))}.",
            "A run can start only from one with the same inputs and outputs.",
            key=KEY,
        )
    if missing := [name for name in earlier.inputs if name not in declared.inputs]:
        raise ConfigError(
            f"The run in {KEY} needs the input {some(missing)}.",
            f"This one has {some(list(declared.inputs), 12)}.",
            key=KEY,
        )


def _inherited(name: str, declared: Feature, before: Feature, given: set[str]) -> Feature:
    """Return the declared feature with the earlier one's fields, except those that were given."""
    if not isinstance(before, type(declared)) and not isinstance(declared, type(before)):
        raise ConfigError(
            f"{name} is of type {before.name} in the run in {KEY}, and {declared.name} here.",
            key=KEY,
        )
    own = {field.name for field in fields(declared)}
    if any(key == "objective" or key.startswith("loss") for key in given):
        given = given | {"loss_config"}
    if "metrics" in given or type(declared) is not type(before):
        given = given | {"metric_configs"}
    if not isinstance(declared, InputFeature):  # the problem may know classes that are new
        given = given | set(declared.fitted_keys)
    elif declared.is_picture:  # the problem sets the size, and a network may take any
        chosen = {key for key in own if getattr(declared, key) is not None}
        given = given | (chosen - set(declared.fitted_keys))
    kept = (own - given) & {field.name for field in fields(before)}
    return replace(declared, **{key: getattr(before, key) for key in kept})
