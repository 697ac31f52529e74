"""A sweep's goals and constraints, which decide how its trials rank."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tpuexp.catalog.feature import Direction
from tpuexp.catalog.names import escaped
from tpuexp.catalog.problem import Source
from tpuexp.config.composition import Composition
from tpuexp.config.experiment import Experiment
from tpuexp.config.features import PREFIX, unknown_goal, with_metrics
from tpuexp.config.search import Bounds, Search
from tpuexp.core.errors import ConfigError
from tpuexp.data.sources import declared_features, problem_to_open
from tpuexp.runs.result import RunResult, TrialRecord

COSTS: Mapping[str, Direction] = dict.fromkeys(("parameters", "latency_ms"), "minimize")


@dataclass(frozen=True)
class Goals:
    directions: Mapping[str, Direction]
    """The direction of each goal. The first goal decides which trial is best."""
    epoch_goal: tuple[str, Direction]
    """The validation metric that picks each trial's best epoch."""
    constraints: Mapping[str, Bounds]
    target: float | None

    @classmethod
    def of(cls, search: Search, experiment: Experiment, source: Source) -> "Goals":
        if experiment.problem.train_on_validation:
            raise ConfigError(
                "problem.train_on_validation leaves nothing to compare trials on.",
                "Sweep without it, then add it to the command that repeats the best trial.",
            )
        known = {**source.features.directions(), **COSTS}
        default = experiment.goal(source)
        named = [search.metric] if isinstance(search.metric, str) else search.metric
        named = named or [default[0]]
        for metric in (*named, *search.constraints):
            if metric not in known:
                raise unknown_goal(metric, source.features, known, "search.metric")
        directions = {metric: known[metric] for metric in named}
        epoch_goal = next((goal for goal in directions.items() if goal[0] not in COSTS), default)
        goals = cls(directions, epoch_goal, search.constraints, search.target)
        if search.pruner not in ("auto", "none") and not goals.has_learning_curve:
            raise ConfigError(
                "Pruning needs one goal, a validation metric. Set search.pruner=none."
            )
        if search.sampler == "cmaes" and len(directions) > 1:
            raise ConfigError("search.sampler=cmaes takes one goal. Use tpe or nsga2 for several.")
        return goals

    @property
    def first(self) -> str:
        return next(iter(self.directions))

    @property
    def has_learning_curve(self) -> bool:
        """Whether the only goal is measured after each epoch, as pruning requires."""
        return list(self.directions) == [self.epoch_goal[0]]

    @property
    def needs_latency(self) -> bool:
        return "latency_ms" in (*self.directions, *self.constraints)

    def worst_values(self) -> list[float]:
        return [_sign(direction) * math.inf for direction in self.directions.values()]

    def violations(self, measures: Mapping[str, float]) -> dict[str, float]:
        """Return each constraint's excess relative to its bound; 0 or less if it holds."""
        amounts = {}
        for metric, bounds in self.constraints.items():
            if metric not in measures:
                amounts[f"{metric} is undefined"] = 1.0
                continue
            if bounds.min is not None:
                excess = bounds.min - measures[metric]
                amounts[f"{metric} is below {bounds.min:g}"] = excess / (abs(bounds.min) or 1)
            if bounds.max is not None:
                excess = measures[metric] - bounds.max
                amounts[f"{metric} is above {bounds.max:g}"] = excess / (abs(bounds.max) or 1)
        return amounts

    def ranked(self, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Return the complete trials, best first. Ties go to the lower validation loss."""
        complete = [trial for trial in trials if trial.state == "complete"]
        return sorted(complete, key=lambda trial: (self._costs(trial), trial.measures["loss"]))

    def pareto_front(self, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        front: list[TrialRecord] = []
        for trial in self.ranked(trials):  # in this order, no trial is dominated by a later one
            costs = self._costs(trial)
            if not any(all(map(operator.le, self._costs(other), costs)) for other in front):
                front.append(trial)
        return front

    def is_met(self, trials: Sequence[TrialRecord]) -> bool:
        """Return whether the best trial has reached `search.target`."""
        ranked = self.ranked(trials)
        if self.target is None or not ranked:
            return False
        return self._costs(ranked[0])[0] <= _sign(self.directions[self.first]) * self.target

    def _costs(self, trial: TrialRecord) -> tuple[float, ...]:
        """Return the trial's value for each goal, with signs such that lower is better."""
        return tuple(_sign(d) * trial.measures[metric] for metric, d in self.directions.items())


def reporting_goals(composition: Composition) -> Composition:
    """Add the goals to their outputs' `metrics`, so that each trial has them under any loss."""
    experiment, search = composition.experiment, composition.search
    problem = problem_to_open(experiment.problem, experiment.hparams.initial_weights)
    features = declared_features(problem)
    named = [search.metric] if isinstance(search.metric, str) else search.metric or []
    default = [] if problem.metric or len(features.outputs) > 1 else list(features.directions())[:1]
    reporting = with_metrics(features, [*named, *default, *search.constraints])
    for name, output in reporting.outputs.items():
        if output.metric_configs != features.outputs[name].metric_configs:
            key = f"{PREFIX}{escaped(name)}.metrics"
            composition = composition.with_value(key, output.metric_configs)
    return composition


def measures_of(result: RunResult) -> dict[str, float]:
    """Return every value that a goal or constraint can name. None is from the test split."""
    costs = {name: getattr(result, name) for name in COSTS}
    known = {name: value for name, value in costs.items() if value is not None}
    return {**result.metrics.get("validation", {}), **known}


def _sign(direction: Direction) -> float:
    return -1.0 if direction == "maximize" else 1.0
