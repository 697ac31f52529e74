"""The Optuna study, which any number of processes on any machines can share."""

import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from tpuexp.core import atomic
from tpuexp.runs.result import TrialRecord
from tpuexp.search import algorithms
from tpuexp.search.goals import Goals
from tpuexp.search.plan import StudyPlan
from tpuexp.search.space import Point, experiment_keys
from tpuexp.search.storage import Storage, sqlite_file
from tpuexp.search.study_copy import StudyCopy

FORMAT = 1
OUT_OF_TIME = "out of time"
_UNUSABLE = "diverged or could not run"
# The samplers and pruners that keep nothing of their own in the study, so that a copy will do.
_STATELESS = {"auto", "tpe", "random", "grid", "median", "none"}

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


@dataclass(frozen=True)
class Claim:
    """A running trial whose lock this process holds."""

    number: int
    params: Point


class Study:
    """Hands out trials and records their results, on top of an `optuna.Study`."""

    def __init__(
        self, storage: Storage, name: str, plan: StudyPlan, goals: Goals, examples: int = 0
    ) -> None:
        """`examples` is how many a trial trains on, which decides an `auto` number of epochs."""
        self.storage, self._plan, self._goals = storage, plan, goals
        self._claimed: set[int] = set()
        self._budget = plan.trials
        self._grid = self._grid_points() if plan.is_grid else None
        pruner = plan.search.pruner
        is_whole_grid = self._grid is not None and len(self._grid) == self._budget
        # With constraints, infeasible trials would set the median that feasible ones are pruned by.
        # In a portfolio, a weaker model may still add to the ensemble.
        should_not_prune = pruner == "auto" and (
            is_whole_grid or goals.constraints or plan.portfolio
        )
        if should_not_prune or not goals.has_learning_curve or len(plan.seeds) > 1:
            pruner = "none"
        self.prunes = pruner != "none"
        self._may_copy = {plan.search.sampler, pruner} <= _STATELESS
        self._copy: StudyCopy | None = None
        self._stored = optuna.create_study(
            storage=storage.optuna,
            study_name=name,
            directions=list(goals.directions.values()),
            pruner=algorithms.make_pruner(
                pruner,
                plan.experiment.problem.folds
                or plan.experiment.hparams.sized(examples).total_epochs,
            ),
            load_if_exists=True,
        )
        self._earlier_seconds = self.seconds + 0.001  # a trial's end is rounded
        if "format" not in self._stored.user_attrs:
            self._stored.set_metric_names(list(goals.directions))
            self._stored.set_user_attr("format", FORMAT)

    @property
    def _study(self) -> optuna.Study:
        return self._copy.study if self._copy else self._stored

    def locked(self) -> AbstractContextManager[None]:
        return self.storage.holding("study")

    def records(self) -> list[TrialRecord]:
        """Return this sweep's trials. One that has not finished has the state `interrupted`."""
        self._synchronize()
        return _to_records(self._study.get_trials(deepcopy=False))

    def claim(self, *, may_start: bool) -> Claim | None:
        """Resume a trial whose process has died, or start a new one if the budget allows."""
        with self.locked():
            records = self.records()
            for record in records:
                if record.state == "interrupted" and self._try_lock(record.number):
                    return self._resume(record.number)
            if not may_start or (self._budget is not None and len(records) >= self._budget):
                return None
            return self._start(records)

    def report(self, claim: Claim, epoch: int, value: float) -> bool:
        """Record an epoch's score, and return whether to prune the trial."""
        if not self._goals.has_learning_curve:
            return False
        if self._copy:
            self._copy.add_score(claim.number, epoch, value)
            if self._copy.has_scores_due:
                self._synchronize()
        trial = self._trial(claim.number, self._copy)
        try:
            with warnings.catch_warnings(action="ignore"):  # a resumed trial may repeat an epoch
                trial.report(value, epoch)
        except UpdateFinishedTrialError:  # ended by hand, in a dashboard
            return True
        return self.prunes and trial.should_prune()

    def finish(self, claim: Claim, record: TrialRecord) -> None:
        """Record the trial's result and release its lock. Call this with the study locked."""
        self._synchronize()
        with suppress(UpdateFinishedTrialError):  # ended by hand, in a dashboard
            self._tell(self._trial(claim.number, None), record)
            if self._copy:
                self._tell(self._trial(claim.number, self._copy), record)
        self._claimed.remove(claim.number)
        self.storage.release(f"trial-{claim.number}")

    def _synchronize(self) -> None:
        """Give up the copy if another process, or a dashboard, has changed the study."""
        if self._copy and not self._copy.synchronize():
            self._copy = None

    def _trial(self, number: int, copy: StudyCopy | None) -> optuna.Trial:
        study, backend = (copy.study, copy.storage) if copy else (self._stored, self.storage.optuna)
        study_id = backend.get_study_id_from_name(study.study_name)
        trial_id = backend.get_trial_id_from_study_id_trial_number(study_id, number)
        return optuna.Trial(study, trial_id)

    def _tell(self, trial: optuna.Trial, record: TrialRecord) -> None:
        outcome = {k: v for k, v in asdict(record).items() if k not in ("number", "params")}
        trial.set_user_attr("outcome", outcome)
        if record.state == "failed":  # a crash says nothing about the values
            trial.study.tell(trial, state=TrialState.FAIL)
        elif record.state == "pruned":
            trial.study.tell(trial, state=TrialState.PRUNED)
        else:
            values, constraints = self._values_and_constraints(record)
            # A killed sweep may have set a constraint already, and CMA-ES warns that it has none.
            with warnings.catch_warnings(action="ignore"):
                for name, amount in constraints.items():
                    trial.set_constraint(name, amount)
                trial.study.tell(trial, values)

    def inherit(self, earlier: Sequence[TrialRecord]) -> int:
        """Let the sampler learn from another sweep's trials, and try their best point first.

        They count toward neither the budget nor the ranking. Returns how many lie in this space.
        """
        usable = [record for record in earlier if self._can_learn_from(record)]
        with self.locked():
            self._copy = None
            trials = self._study.get_trials(deepcopy=False)
            if all("inherited" in trial.user_attrs for trial in trials):
                for record in usable[len(trials) :]:
                    self._study.add_trial(self._to_inherited_trial(record))
                if ranked := self._goals.ranked(usable):
                    self._enqueue(self._plan.space.within(ranked[0].params))
        return len(usable)

    @property
    def seconds(self) -> float:
        """How long the sweep has run, over all its starts."""
        return float(self._stored.user_attrs.get("seconds", 0.0))

    def record_seconds(self, seconds: float) -> None:
        self._stored.set_user_attr("seconds", max(seconds, self.seconds))

    def copy_to(self, path: Path) -> None:
        with atomic.replacing(path) as scratch, sqlite_file(scratch) as copy:
            name, original = self._stored.study_name, self.storage.optuna
            optuna.copy_study(from_study_name=name, from_storage=original, to_storage=copy)

    def _start(self, records: list[TrialRecord]) -> Claim | None:
        trials = self._study.get_trials(deepcopy=False)
        unfinished = {trial.number for trial in trials if not trial.state.is_finished()}
        if self._may_copy and not self._copy and unfinished <= self._claimed:
            self._copy = StudyCopy(self._stored, self.storage.optuna)
        waiting = [trial.number for trial in trials if trial.state == TrialState.WAITING]
        if not waiting and self._grid is not None and not self._plan.uses_sampler:
            self._enqueue(next(self._untried_points()))
        elif not waiting and not records and (defaults := self._default_point()):
            self._enqueue(defaults)
        number = waiting[0] if waiting else len(trials)
        self._try_lock(number)
        self._seed_sampler(number)
        claim = self._make_claim(self._study.ask())
        if self._copy:
            self._copy.store_last_trial()
        return claim

    def _enqueue(self, point: Point) -> None:
        self._study.enqueue_trial(algorithms.optuna_params(self._plan.space, point))

    def _resume(self, number: int) -> Claim:
        self._seed_sampler(number)
        return self._make_claim(self._trial(number, self._copy))

    def _make_claim(self, trial: optuna.Trial) -> Claim:
        # A resumed trial keeps its earlier values.
        params = algorithms.suggest(trial, self._plan.space)
        if portfolio := self._plan.portfolio:
            params = trial.user_attrs.get("params") or portfolio.next_point(self._tried_recipes())
        trial.set_user_attr("params", params)
        return Claim(trial.number, params)

    def _tried_recipes(self) -> Iterator[Point]:
        """A recipe that ran out of an earlier start's time is tried again."""
        for record in _to_records(self._study.get_trials(deepcopy=False)):
            if not (
                record.reason.startswith(OUT_OF_TIME) and record.ended <= self._earlier_seconds
            ):
                yield record.params

    def _try_lock(self, number: int) -> bool:
        if number in self._claimed or not self.storage.acquire(f"trial-{number}", wait=False):
            return False
        self._claimed.add(number)
        return True

    def _seed_sampler(self, number: int) -> None:
        search, seed = self._plan.search, self._plan.experiment.seed
        sampler = algorithms.make_sampler(search.sampler, seed, number, self._budget)
        if self._grid is not None and self._plan.uses_sampler:
            untried = list(self._untried_points())
            sampler = algorithms.WithoutRepeats(sampler, self._plan.space, untried)
        self._stored.sampler = self._study.sampler = sampler

    def _untried_points(self) -> Iterator[Point]:
        records = _to_records(self._study.get_trials(deepcopy=False))
        tried = {repr(sorted(record.params.items())) for record in records}
        return (point for point in self._grid or () if repr(sorted(point.items())) not in tried)

    def _default_point(self) -> Point:
        """Return the experiment's own values of the swept keys, which are tried first."""
        return self._plan.space.within(experiment_keys(self._plan.experiment)[1])

    def _grid_points(self) -> list[Point]:
        """List the grid, defaults first. It is shuffled if only a sample may be tried."""
        points, defaults = self._plan.space.points(), self._default_point()
        if self._plan.samples_grid:
            random.Random(self._plan.experiment.seed).shuffle(points)
        return sorted(points, key=lambda point: point != defaults)

    def _values_and_constraints(self, record: TrialRecord) -> tuple[list[float], dict[str, float]]:
        """A sampler learns nothing from NaN, so a trial with no score gets the worst value."""
        if not record.measures:
            return self._goals.worst_values(), {_UNUSABLE: 1e9}
        values = [record.measures[metric] for metric in self._goals.directions]
        return values, self._goals.violations(record.measures)

    def _can_learn_from(self, record: TrialRecord) -> bool:
        shared = {key: record.params[key] for key in self._plan.space.keys if key in record.params}
        is_inside = bool(shared) and self._plan.space.within(shared) == shared
        is_measured = {*self._goals.directions, *self._goals.constraints} <= record.measures.keys()
        return is_inside and (
            record.state == "diverged" or (record.state == "complete" and is_measured)
        )

    def _to_inherited_trial(self, record: TrialRecord) -> FrozenTrial:
        space = self._plan.space
        point = space.within(record.params)
        values, constraints = self._values_and_constraints(record)
        return optuna.create_trial(
            params=algorithms.optuna_params(space, point),
            distributions=algorithms.optuna_distributions(space, point),
            values=values,
            constraints=constraints,
            user_attrs={"inherited": record.number},
        )


def read_records(study_file: Path) -> list[TrialRecord]:
    with sqlite_file(study_file) as storage:
        study = optuna.load_study(study_name=None, storage=storage)
        return _to_records(study.get_trials(deepcopy=False))


def _to_records(trials: Sequence[FrozenTrial]) -> list[TrialRecord]:
    own = (trial for trial in trials if "inherited" not in trial.user_attrs)
    return [_to_record(trial) for trial in own if trial.state != TrialState.WAITING]


def _to_record(trial: FrozenTrial) -> TrialRecord:
    params = trial.user_attrs.get("params", {})
    if not trial.state.is_finished():
        return TrialRecord(trial.number, "interrupted", params)
    if "outcome" not in trial.user_attrs:  # it was ended in a dashboard
        return TrialRecord(trial.number, "failed", params, reason="ended by hand")
    return TrialRecord(trial.number, params=params, **trial.user_attrs["outcome"])
