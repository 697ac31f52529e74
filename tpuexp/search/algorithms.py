"""Creates Optuna's samplers and pruners by name, and translates a space into Optuna's terms."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from optuna import Study, Trial, pruners, samplers
from optuna.distributions import (
    BaseDistribution,
    CategoricalChoiceType,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from tpuexp.config.overrides import format_value
from tpuexp.search.space import Choices, Interval, Parameter, Point, Space
from tpuexp.typing import JsonObject

# Optuna's default of 10 random trials would be half of a default sweep.
_RANDOM_TRIALS = 6
_UNPRUNED_TRIALS = 4


def make_sampler(
    name: str, seed: int, trial_number: int, budget: int | None
) -> samplers.BaseSampler:
    """Create a sampler for one trial. With one seed for all, a resume would repeat points."""
    trial_seed = zlib.crc32(f"{seed}:{trial_number}".encode()) >> 1
    random = samplers.RandomSampler(trial_seed)
    if name in ("auto", "tpe"):
        return samplers.TPESampler(seed=trial_seed, n_startup_trials=_RANDOM_TRIALS)
    if name == "quasi_random":  # it keeps its place in the sequence in the study
        return samplers.QMCSampler(
            scramble=True, seed=seed, independent_sampler=random, warn_independent_sampling=False
        )
    if name == "cmaes":
        return samplers.CmaEsSampler(
            seed=trial_seed, independent_sampler=random, warn_independent_sampling=False
        )
    if name == "nsga2":
        population = min(max((budget or 80) // 4, 4), 50)
        # The default crossover only swaps values, and so often trains a parent's point again.
        crossover = samplers.nsgaii.BLXAlphaCrossover()
        return samplers.NSGAIISampler(
            seed=trial_seed, population_size=population, crossover=crossover, crossover_prob=1.0
        )
    return random


class WithoutRepeats(samplers.BaseSampler):
    """Searches a grid with another sampler, which by itself would propose a good point again.

    A point that has been tried gives way to the nearest of the `untried`, or the first of those.
    """

    def __init__(self, sampler: samplers.BaseSampler, space: Space, untried: Sequence[Point]):
        self._sampler, self._space, self._untried = sampler, space, untried

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {_name(parameter): _distribution(parameter) for parameter in self._space.parameters}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> JsonObject:
        own_space = self._sampler.infer_relative_search_space(study, trial)
        sampled = self._sampler.sample_relative(study, trial, own_space)
        proposal: Point = {}
        for parameter in self._space.parameters:
            name = _name(parameter)
            if parameter.applies(proposal, self._space.fixed) and not search_space[name].single():
                if name not in sampled:
                    sampled[name] = self.sample_independent(study, trial, name, search_space[name])
                proposal[parameter.key] = _from_optuna(parameter, sampled[name])
        nearest = min(self._untried, key=partial(self._distance, proposal), default=proposal)
        return optuna_params(self._space, nearest)

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        return self._sampler.sample_independent(study, trial, param_name, param_distribution)

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._sampler.before_trial(study, trial)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._sampler.after_trial(study, trial, state, values)

    def _distance(self, proposal: Point, point: Point) -> float:
        """Another choice counts as 1, and so does the whole length of a range."""
        distance = 0.0
        for parameter in self._space.parameters:
            key, domain = parameter.key, parameter.domain
            if key not in proposal or key not in point:
                continue
            if isinstance(domain, Choices) and domain.step is not None:
                distance += abs(proposal[key] - point[key]) / (domain.values[-1] - domain.values[0])
            else:
                distance += proposal[key] != point[key]
        return distance


def make_pruner(name: str, epochs: int) -> pruners.BasePruner:
    grace = max(epochs // 4, 1)  # a high rate looks bad until the schedule brings it down
    if name in ("auto", "median"):
        return pruners.MedianPruner(
            n_startup_trials=0, n_warmup_steps=grace, n_min_trials=_UNPRUNED_TRIALS
        )
    if name == "successive_halving":
        return pruners.SuccessiveHalvingPruner(min_resource=grace, reduction_factor=2)
    if name == "hyperband":
        return pruners.HyperbandPruner(min_resource=max(epochs // 9, 1), max_resource=epochs)
    return pruners.NopPruner()


def suggest(trial: Trial, space: Space) -> Point:
    """Sample a value for each parameter whose condition holds."""
    point: Point = {}
    for parameter in space.parameters:
        if parameter.applies(point, space.fixed):
            sampled = _suggest(trial, _name(parameter), _distribution(parameter))
            point[parameter.key] = _from_optuna(parameter, sampled)
    return point


def optuna_params(space: Space, point: Point) -> JsonObject:
    return {_name(p): _to_optuna(p, point[p.key]) for p in space.parameters if p.key in point}


def optuna_distributions(space: Space, point: Point) -> dict[str, BaseDistribution]:
    return {_name(p): _distribution(p) for p in space.parameters if p.key in point}


def _name(parameter: Parameter) -> str:
    return f"{parameter.key} (mirrored)" if _is_mirrored(parameter) else parameter.key


def _is_mirrored(parameter: Parameter) -> bool:
    """Optuna has no reverse-log scale, so it samples the mirror image on a log scale."""
    return isinstance(parameter.domain, Interval) and parameter.domain.scale == "reverse_log"


def _distribution(parameter: Parameter) -> BaseDistribution:
    domain = parameter.domain
    if isinstance(domain, Interval):
        is_log = domain.scale != "linear"
        if domain.is_whole:
            return IntDistribution(int(domain.low), int(domain.high), log=is_log)
        return FloatDistribution(domain.low, domain.high, log=is_log)
    if domain.step is None:
        return CategoricalDistribution([_label(value) for value in domain.values])
    low, high = domain.values[0], domain.values[-1]
    if isinstance(low, int):
        return IntDistribution(low, high, step=int(domain.step))
    return FloatDistribution(low, high, step=domain.step)


def _suggest(trial: Trial, name: str, dist: BaseDistribution) -> CategoricalChoiceType:
    if isinstance(dist, IntDistribution):
        return trial.suggest_int(name, dist.low, dist.high, step=dist.step, log=dist.log)
    if isinstance(dist, FloatDistribution):
        return trial.suggest_float(name, dist.low, dist.high, step=dist.step, log=dist.log)
    assert isinstance(dist, CategoricalDistribution)
    return trial.suggest_categorical(name, dist.choices)


def _to_optuna(parameter: Parameter, value: Any) -> Any:
    domain = parameter.domain
    if isinstance(domain, Interval) and _is_mirrored(parameter):
        return min(max(domain.low + domain.high - value, domain.low), domain.high)
    return _label(value)


def _from_optuna(parameter: Parameter, sampled: Any) -> object:
    domain = parameter.domain
    if isinstance(domain, Interval):
        return _rounded(_to_optuna(parameter, sampled), domain)
    if domain.step is None:
        return next(value for value in domain.values if _label(value) == sampled)
    return min(domain.values, key=lambda value: abs(value - sampled))


def _rounded(value: float, domain: Interval) -> float:
    """Keep enough digits to tell trials apart, and few enough to read in a command."""
    if domain.is_whole:
        return value
    for digits in (6, 9, 12):
        short = float(f"{value:.{digits}g}")
        if short in domain and abs(short - value) <= 1e-5 * (domain.high - domain.low):
            return short
    return value


def _label(value: Any) -> Any:
    """Optuna's choices must be scalars, so a list or mapping is stored as text."""
    return format_value(value) if isinstance(value, list | dict) else value
