"""Parses a search space from Hydra's sweep grammar, and checks it against the keys it sweeps."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, RangeSweep

from tpuexp.catalog.problem import SPLIT_KEYS
from tpuexp.config.experiment import GROUPS, Experiment
from tpuexp.config.features import feature_keys
from tpuexp.config.interpolation import unescape_interpolation
from tpuexp.config.keys import alternatives, flatten, location_of
from tpuexp.config.overrides import format_value, parse_value, swept_values
from tpuexp.config.validation import check_value, describe, unknown_key
from tpuexp.core.errors import ConfigError
from tpuexp.data.sources import declared_features, problem_to_open
from tpuexp.typing import JsonObject

Point = dict[str, Any]
"""A value for each swept key."""

MAX_VALUES = 100_000
_SCALES = ("log", "reverse_log")


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    scale: str = "linear"

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int)

    def __contains__(self, value: object) -> bool:
        # A bool is an int to isinstance, so compare the types.
        if type(value) is int or (type(value) is float and not self.is_whole):
            return self.low <= value <= self.high
        return False

    def __str__(self) -> str:
        text = f"interval({self.low}, {self.high})"
        text = f"int({text})" if self.is_whole else text
        return text if self.scale == "linear" else f"tag({self.scale}, {text})"


@dataclass(frozen=True)
class Choices:
    values: tuple[Any, ...]
    step: float | None = None
    """Set for a `range`, whose values a sampler may treat as ordered."""

    def __contains__(self, value: object) -> bool:
        return value in self.values

    def __str__(self) -> str:
        if self.step is None:
            return f"choice({', '.join(map(format_value, self.values))})"
        end = self.values[-1] + (self.step if isinstance(self.step, int) else self.step / 2)
        return f"range({self.values[0]}, {round(end, 12)}, {self.step})"


@dataclass(frozen=True)
class Parameter:
    key: str
    domain: Interval | Choices
    when: Mapping[str, list[object]] = field(default_factory=dict)
    """The parameter is sampled only if each of these keys has one of the values listed for it."""

    @property
    def is_ordered(self) -> bool:
        """Whether it is an interval or a range, and not a set of choices."""
        return isinstance(self.domain, Interval) or self.domain.step is not None

    def applies(self, point: Point, fixed: Mapping[str, object]) -> bool:
        known = {**fixed, **point}
        return all(key in known and known[key] in values for key, values in self.when.items())

    def to_config(self) -> str | JsonObject:
        if self.when:
            return {"sweep": str(self.domain), "when": dict(self.when)}
        return str(self.domain)


@dataclass(frozen=True)
class Space:
    parameters: tuple[Parameter, ...]
    """Ordered so that each parameter follows those that its condition names."""
    fixed: Mapping[str, object]
    """The values of the keys that are not swept."""

    @property
    def keys(self) -> list[str]:
        return [parameter.key for parameter in self.parameters]

    @property
    def is_discrete(self) -> bool:
        """Whether its points can be listed."""
        domains = [parameter.domain for parameter in self.parameters]
        sizes = [len(d.values) if isinstance(d, Choices) else math.inf for d in domains]
        return math.prod(sizes) <= MAX_VALUES

    def points(self) -> list[Point]:
        """List every point of a discrete space."""
        points: list[Point] = [{}]
        for parameter in self.parameters:
            points = [longer for point in points for longer in self._extended(point, parameter)]
        return points

    def within(self, values: Mapping[str, object]) -> Point:
        """Return those of `values` that lie in the space."""
        point: Point = {}
        for parameter in self.parameters:
            is_inside = parameter.key in values and values[parameter.key] in parameter.domain
            if is_inside and parameter.applies(point, self.fixed):
                point[parameter.key] = values[parameter.key]
        return point

    def _extended(self, point: Point, parameter: Parameter) -> Iterator[Point]:
        assert isinstance(parameter.domain, Choices)
        if parameter.applies(point, self.fixed):
            yield from ({**point, parameter.key: value} for value in parameter.domain.values)
        else:
            yield point


def space_entries(section: Mapping[str, object], prefix: str = "") -> JsonObject:
    """Flatten `search.space` to dotted keys, each with an expression or a `sweep` mapping."""
    entries: JsonObject = {}
    for name, value in section.items():
        if isinstance(value, Mapping) and not {"sweep", "when"} & value.keys():
            entries |= space_entries(value, f"{prefix}{name}.")
        else:
            entries[f"{prefix}{name}"] = value
    return entries


def experiment_keys(experiment: Experiment) -> tuple[JsonObject, JsonObject]:
    """Return the type and the value of each dotted key, including the features' keys."""
    hints, values = experiment.key_hints(), flatten(experiment.to_config())
    problem = problem_to_open(experiment.problem, experiment.hparams.initial_weights)
    for key, (hint, value) in feature_keys(declared_features(problem)).items():
        hints[key], values[key] = hint, value
    return hints, values


def parse_space(
    entries: Mapping[str, object], hints: Mapping[str, object], values: Mapping[str, object]
) -> Space:
    """Parse `entries`, given the type (`hints`) and the value of every key of the experiment."""
    for key in entries:
        _check_sweepable(key, hints)
    # An entry of null removes an inherited key from the space.
    parameters = {k: _parameter(k, v, hints) for k, v in entries.items() if v is not None}
    depends_on = {key: p.when.keys() & parameters.keys() for key, p in parameters.items()}
    try:
        ordered = [parameters[key] for key in TopologicalSorter(depends_on).static_order()]
    except CycleError as error:
        cycle = " and ".join(dict.fromkeys(error.args[1]))
        raise ConfigError(f"The conditions of {cycle} go in a circle.") from None
    fixed = {key: value for key, value in values.items() if key not in parameters}

    def is_ruled_out(parameter: Parameter) -> bool:
        return any(k in fixed and fixed[k] not in wanted for k, wanted in parameter.when.items())

    return Space(tuple(p for p in ordered if not is_ruled_out(p)), fixed)


def some_values(key: str, text: str) -> list[object]:
    """Return the first few values of a sweep expression, or the ends of an interval."""
    override = parse_value(key, text)
    sweep = override.value()
    if isinstance(sweep, IntervalSweep):
        return [sweep.start, sweep.end]
    if isinstance(sweep, ChoiceSweep) or (isinstance(sweep, RangeSweep) and sweep.step):
        return swept_values(override, limit=4)
    return []


def _parameter(key: str, entry: object, hints: Mapping[str, object]) -> Parameter:
    conditions = {}
    if isinstance(entry, Mapping):
        conditions = entry.get("when", {})
        if entry.keys() - {"when"} != {"sweep"} or not isinstance(conditions, Mapping):
            raise ConfigError(
                f"The space's entry for {key} takes `sweep` and `when`, like this:",
                '  {sweep: "interval(0.8, 0.99)", when: {hparams.optimizer: [sgd]}}',
                key=f"search.space.{key}",
            )
        entry = entry["sweep"]
    when = {}
    for other, wanted in space_entries(conditions).items():
        if other not in hints:
            raise unknown_key(other, list(hints))
        listed = wanted if isinstance(wanted, list) else [wanted]
        when[other] = [check_value(hints[other], value, other) for value in listed]
    return Parameter(key, _domain(key, entry, hints[key]), when)


def _check_sweepable(key: str, hints: Mapping[str, object]) -> None:
    section, _, name = key.partition(".")
    if section in ("search", "trainer", "out", "tags") or key in GROUPS:
        raise ConfigError(
            f"{key} cannot be swept: a space holds keys of problem, model and hparams, and seed.",
            "Entries are compared as in model=cnn,mlp, and one value that is a list is [a,b].",
        )
    if key not in hints:
        raise unknown_key(key, list(hints))
    if section == "problem" and (name in (*SPLIT_KEYS, "metric") or location_of(hints[key])):
        raise ConfigError(f"{key} cannot be swept: every trial must be scored in the same way.")


def _domain(key: str, entry: object, hint: object) -> Interval | Choices:
    if isinstance(entry, list):
        entry = f"choice({','.join(map(format_value, entry))})"
    text = str(entry)
    override = parse_value(key, text)
    if not override.is_sweep_override():
        return Choices((check_value(hint, unescape_interpolation(override.value()), key),))
    sweep: Any = override.value()
    if override.value_type and override.value_type.name.startswith("GLOB"):
        raise ConfigError(f"{key}={text}: list the values, as in choice(a, b).", key=key)
    if unknown := sweep.tags - set(_SCALES):
        raise ConfigError.unknown(f"scale for {key}", unknown.pop(), _SCALES, key)
    if isinstance(sweep, IntervalSweep):
        return _interval(key, text, sweep, hint)
    if sweep.tags:
        raise ConfigError(f"{key}={text}: only an interval has a scale.", key=key)
    step = sweep.step if isinstance(sweep, RangeSweep) else None
    if step == 0 or (step and abs((sweep.stop - sweep.start) / step) > MAX_VALUES):
        raise ConfigError(f"{key}={text} has over {MAX_VALUES:,} values. Use an interval.", key=key)
    values = swept_values(override)
    if step is not None:
        # Steps of 0.1 drift: 0.30000000000000004, and sometimes the end itself.
        rounded = (round(value, 12) for value in values)
        values, step = sorted(value for value in rounded if value != sweep.stop), abs(step)
    checked = {repr(v): v for v in (check_value(hint, value, key) for value in values)}
    if not checked:
        raise ConfigError(f"{key}={text} has no values.", key=key)
    return Choices(tuple(checked.values()), step)


def _interval(key: str, text: str, sweep: IntervalSweep, hint: object) -> Interval:
    types = {base for base, _ in alternatives(hint)}
    low, high = sweep.start, sweep.end
    assert low is not None and high is not None
    if float not in types:
        if int not in types or not all(float(end).is_integer() for end in (low, high)):
            raise ConfigError(f"{key} cannot be {text}.", f"It takes {describe(hint)}.", key=key)
        low, high = int(low), int(high)
    for end in (low, high):
        check_value(hint, end, key)
    scale = next(iter(sweep.tags), "linear")
    if low >= high or len(sweep.tags) > 1:
        raise ConfigError(f"{key}={text} must go from low to high, on one scale.", key=key)
    if scale != "linear" and low <= 0:
        raise ConfigError(f"{key}={text}: a {scale} scale must start above 0.", key=key)
    return Interval(low, high, scale)
