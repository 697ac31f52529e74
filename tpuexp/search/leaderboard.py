"""Ranks a sweep's trials, and writes `trials.csv`, `result.json` and `best/`."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from filelock import FileLock

from tpuexp.core.errors import UserError, some
from tpuexp.core.events import TrialEnded
from tpuexp.runs.result import RunResult, TrialRecord
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.goals import Goals, measures_of
from tpuexp.search.plan import StudyPlan
from tpuexp.search.study import Study

STATES = ("complete", "pruned", "diverged", "infeasible", "failed", "interrupted")
_SEEDS = 2**31


@dataclass(frozen=True)
class Spread:
    """One trial's first goal over several seeds."""

    trial: int
    values: dict[int, float]
    """By seed, for those that completed."""
    seeds: int

    @property
    def mean(self) -> float:
        return statistics.mean(self.values.values())

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values.values()) if len(self.values) > 1 else None


class Leaderboard:
    def __init__(self, plan: StudyPlan, goals: Goals, study: Study, folder: SweepFolder) -> None:
        self.plan, self.goals, self.folder = plan, goals, folder
        self.study = study
        self.is_over = False
        """Until it is, the status is `interrupted`."""
        self.stopped = ""
        """Why it ended short of its trials."""
        self.after_publishing: Callable[[], object] = lambda: None
        self.refresh()

    def refresh(self) -> None:
        self.trials = self.study.records()
        self.ranked = self.goals.ranked(self.trials)
        self.seconds = self.study.seconds

    @property
    def ended(self) -> int:
        return sum(trial.state != "interrupted" for trial in self.trials)

    @property
    def has_running_trials(self) -> bool:
        return self.ended < len(self.trials)

    @property
    def front(self) -> list[TrialRecord]:
        return self.goals.pareto_front(self.trials)

    @property
    def best_run(self) -> RunFolder | None:
        return self.folder.trial(self.ranked[0].number) if self.ranked else None

    def ending_of(self, trial: TrialRecord) -> TrialEnded:
        values = {m: trial.measures[m] for m in self.goals.directions if m in trial.measures}
        is_best = trial in self.ranked[:1]
        return TrialEnded(
            trial.number, trial.state, values, trial.params, trial.seconds, trial.reason, is_best
        )

    def value_to_keep(self) -> float | None:
        keep = self.plan.search.keep
        if not self.goals.is_one_curve or len(self.ranked) < keep:
            return None
        return self.ranked[keep - 1].measures[self.goals.first]

    def reruns(self) -> list[tuple[TrialRecord, dict[int, RunResult | None]]]:
        """The best few trials, each with its result for every seed; None if it has yet to end."""
        search, first = self.plan.search, self.plan.seeds[0]
        further = [(max(self.plan.seeds) + n) % _SEEDS for n in range(1, search.rerun_seeds)]
        seeds = [*self.plan.seeds, *further][: max(search.rerun_seeds, len(self.plan.seeds))]

        def ended(trial: TrialRecord, seed: int) -> RunResult | None:
            result = self.folder.trial(trial.number, None if seed == first else seed).read_result()
            return result if result and result.status != "interrupted" else None

        best = self.ranked[: search.rerun_best]
        return [(trial, {seed: ended(trial, seed) for seed in seeds}) for trial in best]

    def spreads(self) -> list[Spread]:
        def values(results: dict[int, RunResult | None]) -> dict[int, float]:
            complete = {s: r for s, r in results.items() if r and r.status == "complete"}
            return {seed: measures_of(run)[self.goals.first] for seed, run in complete.items()}

        return [Spread(t.number, values(results), len(results)) for t, results in self.reruns()]

    def publish(self) -> None:
        """Call it with the study locked."""
        self.refresh()
        result = summary([self]) | self._facts()
        if best := self.best_run:
            self.folder.set_best(best)
        self.folder.write_leaderboard(self._in_full())
        self.folder.write_trials(*table([self]))
        self.folder.write_result(result)
        self.after_publishing()
        kept = {trial.number for trial in (*self.ranked[: self.plan.search.keep], *self.front)}
        for trial in self.trials:
            if trial.number not in kept and trial.state != "interrupted":
                self.folder.trial(trial.number).drop_weights()

    def _in_full(self) -> dict[str, Any]:
        return {
            "goals": self.goals.directions,
            "budget": self.plan.trials,
            "space": {p.key: vars(p.domain) for p in self.plan.space.parameters},
            "ranked": [trial.number for trial in self.ranked],
            "front": [trial.number for trial in self.front],
            "trials": list(map(vars, self.trials)),
        }

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"stopped": self.stopped}
        if len(self.goals.directions) > 1:
            facts["pareto_front"] = [trial.number for trial in self.front]
        if self.ranked and len(self.plan.seeds) > 1:
            best, first = self.ranked[0], self.goals.first
            spread = {"mean": best.measures[first], "std": best.deviations[first]}
            facts["replicates"] = {"seeds": list(self.plan.seeds), **spread}
        if spreads := self.spreads():
            facts["reruns"] = [
                {"trial": s.trial, "mean": s.mean, "std": s.deviation, "values": s.values}
                for s in spreads
            ]
        return facts


def by_problem(studies: Sequence[Leaderboard]) -> list[list[Leaderboard]]:
    """The studies whose scores can be compared."""
    groups: dict[str, list[Leaderboard]] = {}
    for study in studies:
        key = f"{study.plan.experiment.data_name} {study.goals.directions}"
        groups.setdefault(key, []).append(study)
    return list(groups.values())


def leaderboard(studies: Sequence[Leaderboard]) -> list[tuple[Leaderboard, TrialRecord]]:
    """The complete trials of studies that share a problem and its goals, best first."""
    owners = {id(trial): study for study in studies for trial in study.ranked}
    ranked = studies[0].goals.ranked([trial for study in studies for trial in study.ranked])
    return [(owners[id(trial)], trial) for trial in ranked]


def count_states(studies: Sequence[Leaderboard]) -> dict[str, int]:
    counts = Counter(trial.state for study in studies for trial in study.trials)
    return {state: counts[state] for state in STATES}


def summary(studies: Sequence[Leaderboard]) -> dict[str, Any]:
    """`result.json`: the best run's own, with the sweep's status, time and counts."""
    counts = count_states(studies)
    has_only_diverged = counts["diverged"] and not (counts["failed"] or counts["infeasible"])
    result = RunResult("diverged" if has_only_diverged else "failed", studies[0].goals.first)
    facts: dict[str, Any] = {"trials": counts}
    ranked = leaderboard(studies)
    kept = ((study, t) for study, t in ranked if t in study.ranked[: study.plan.search.keep])
    for study, trial in ranked[:1]:
        run = study.folder.trial(trial.number).read_result()
        if run is None:
            raise UserError(
                f"{study.folder.trial(trial.number).path} is gone, so the sweep cannot go on.",
                "Its best/ is intact. For more trials, use a new out= with search.start_from.",
            )
        result = replace(run, metric=result.metric, value=measures_of(run)[result.metric])
        facts |= {"best_trial": trial.number, "params": trial.params}
        facts["best_runs"] = [
            f"studies/{s.plan.name}/" * (len(studies) > 1) + f"trials/{t.number}" for s, t in kept
        ]
        facts |= {"best_study": study.plan.name} if len(studies) > 1 else {}
    seconds = round(sum(study.seconds for study in studies), 3)
    is_over = all(study.is_over for study in studies)
    result = replace(result, status=result.status if is_over else "interrupted", seconds=seconds)
    return result.to_json() | facts


def table(studies: Sequence[Leaderboard]) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns and rows of `trials.csv`."""
    columns = dict.fromkeys(["number", "state", "value", "seconds"])
    rows = []
    for study in studies:
        first, *others = goals = list(study.goals.directions)
        measured = [*others, *study.goals.constraints]
        extras = ["std"] * (len(study.plan.seeds) > 1) + ["study"] * (len(studies) > 1)
        columns |= dict.fromkeys([*study.plan.space.keys, *measured, *extras])
        rows += [
            {
                **{name: trial.measures.get(name) for name in (*goals, *measured)},
                **trial.params,
                "number": trial.number,
                "state": trial.state,
                "value": trial.measures.get(first),
                "seconds": trial.seconds,
                "std": trial.deviations.get(first),
                "study": study.plan.name,
            }
            for trial in study.trials
        ]
    return list(columns), rows


def check_same_studies(folder: SweepFolder, plans: Sequence[StudyPlan]) -> None:
    """A list of entries may grow. Each study then checks that it is the one it was."""
    if not folder.is_started:
        return
    stored = folder.manifest.get("studies", [""])
    if not set(stored) <= {plan.name for plan in plans}:
        held = f"a sweep over {some(stored)}" if any(stored) else "a sweep with one study"
        raise UserError(
            f"{folder.path} holds a different experiment: {held}.",
            "Give the same entries to resume it, or choose another out=.",
        )


class Overview:
    def __init__(self, folder: SweepFolder, plans: Sequence[StudyPlan]) -> None:
        self._folder = folder
        configs = {plan.name: plan.to_config() for plan in plans}
        folder.locks.mkdir(exist_ok=True)
        self._lock = FileLock(folder.locks / "overview")
        with self._lock:
            folder.start(configs, studies=list(configs))

    def publish(self, studies: Sequence[Leaderboard]) -> None:
        folder = self._folder
        with self._lock:
            for study in studies:
                study.refresh()
            if len(by_problem(studies)) == 1:
                overview = summary(studies)
                for study, trial in leaderboard(studies)[:1]:
                    folder.set_best(study.folder.trial(trial.number))
            else:
                status = "complete" if any(study.ranked for study in studies) else "failed"
                is_over = all(study.is_over for study in studies)
                overview = {"status": status if is_over else "interrupted"}
                overview["trials"] = count_states(studies)
                folder.drop_best()
            folder.write_trials(*table(studies))
            listed = {study.plan.name: summary([study]) for study in studies}
            folder.write_result(overview | {"studies": listed})
