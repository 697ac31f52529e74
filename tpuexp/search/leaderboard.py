"""Ranks a sweep's trials, and writes `trials.csv`, `result.json` and `best/`."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from filelock import FileLock

from tpuexp.core.errors import UserError, some
from tpuexp.core.events import TrialEnded
from tpuexp.runs.result import Rank, RunResult, TrialRecord, rank_of
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.goals import Goals, measures_of
from tpuexp.search.plan import StudyPlan
from tpuexp.search.study import Study
from tpuexp.typing import JsonObject

STATES = ("complete", "pruned", "diverged", "infeasible", "failed", "interrupted")
_SEED_LIMIT = 2**31
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class RerunScores:
    """One trial's value of the first goal, on each of several seeds."""

    trial: int
    values: dict[int, float]
    """The value for each seed that has completed."""
    seeds: int

    @property
    def mean(self) -> float:
        return statistics.mean(self.values.values())

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values.values()) if len(self.values) > 1 else None


class Leaderboard:
    """The trials of one study as of the last `refresh`, and the files that show them."""

    def __init__(self, plan: StudyPlan, goals: Goals, study: Study, folder: SweepFolder) -> None:
        self.plan, self.goals, self.study, self.folder = plan, goals, study, folder
        self.is_over = False
        """Until this is set, the published status is `interrupted`."""
        self.stopped = ""
        """Why the study ended before its budget was spent, if it did."""
        self.after_publishing: Callable[[], object] = lambda: None
        self.refresh()

    def refresh(self) -> None:
        self.trials = self.study.records()
        self.ended = [trial for trial in self.trials if trial.state != "interrupted"]
        self.has_running_trials = len(self.ended) < len(self.trials)
        self.ranked = self.goals.ranked(self.trials)
        self.seconds = self.study.seconds

    @property
    def front(self) -> list[TrialRecord]:
        return self.goals.pareto_front(self.trials)

    @property
    def searched_keys(self) -> list[str]:
        """The keys in which its trials differ. In a portfolio, each trial has only some."""
        given = (
            (key for trial in self.trials for key in trial.params) if self.plan.portfolio else ()
        )
        return list(dict.fromkeys([*self.plan.space.keys, *given]))

    def ended_event(self, trial: TrialRecord) -> TrialEnded:
        values = {m: trial.measures[m] for m in self.goals.directions if m in trial.measures}
        is_best = trial in self.ranked[:1]
        return TrialEnded(
            trial.number,
            trial.state,
            values,
            trial.params,
            trial.seconds,
            trial.reason,
            is_best,
            trial.deviations,
        )

    def leaders(self) -> dict[int, Rank]:
        """Return the ranks of the trials that keep their model, if one metric decides them."""
        kept = self.ranked[: self.plan.models_kept] if self.goals.has_learning_curve else []
        return {trial.number: rank_of(*self.goals.epoch_goal, trial.measures) for trial in kept}

    def reruns(self) -> list[tuple[TrialRecord, dict[int, RunResult | None]]]:
        """Return the best few trials, each with its result by seed (None if unfinished)."""
        search, first = self.plan.search, self.plan.seeds[0]
        further = [(max(self.plan.seeds) + n) % _SEED_LIMIT for n in range(1, search.rerun_seeds)]
        seeds = [*self.plan.seeds, *further][: max(search.rerun_seeds, len(self.plan.seeds))]

        def ended(trial: TrialRecord, seed: int) -> RunResult | None:
            result = self.folder.trial(trial.number, None if seed == first else seed).read_result()
            return result if result and result.status != "interrupted" else None

        best = self.ranked[: search.rerun_best]
        return [(trial, {seed: ended(trial, seed) for seed in seeds}) for trial in best]

    def rerun_scores(self) -> list[RerunScores]:
        def values(results: dict[int, RunResult | None]) -> dict[int, float]:
            complete = {s: r for s, r in results.items() if r and r.status == "complete"}
            return {seed: measures_of(run)[self.goals.first] for seed, run in complete.items()}

        return [RerunScores(t.number, values(runs), len(runs)) for t, runs in self.reruns()]

    def publish(self) -> None:
        """Write the files, and delete the weights of poor trials. Call it with the study locked."""
        self.refresh()
        result = summarize([self]) | self._extra_fields() | _ensemble_fields(self.folder)
        if self.ranked:
            self.folder.set_best(self.folder.trial(self.ranked[0].number))
        self.folder.write_leaderboard(self._to_json())
        self.folder.write_trials(*trials_table([self]))
        self.folder.write_result(result)
        self.after_publishing()
        kept = {trial.number for trial in (*self.ranked[: self.plan.models_kept], *self.front)}
        for trial in self.ended:
            if trial.number not in kept:
                self.folder.trial(trial.number).drop_weights()

    def _to_json(self) -> JsonObject:
        return {
            "goals": self.goals.directions,
            "budget": self.plan.trials,
            "space": {p.key: vars(p.domain) for p in self.plan.space.parameters},
            "ranked": [trial.number for trial in self.ranked],
            "near_best": [trial.number for trial in near_best(self.ranked)],
            "front": [trial.number for trial in self.front],
            "trials": list(map(vars, self.trials)),
        }

    def _extra_fields(self) -> JsonObject:
        fields: JsonObject = {"stopped": self.stopped}
        if len(self.goals.directions) > 1:
            fields["pareto_front"] = [trial.number for trial in self.front]
        if self.ranked and len(self.plan.seeds) > 1:
            best, first = self.ranked[0], self.goals.first
            spread = {"mean": best.measures[first], "std": best.deviations[first]}
            fields["replicates"] = {"seeds": list(self.plan.seeds), **spread}
        if rerun_scores := self.rerun_scores():
            fields["reruns"] = [
                {"trial": s.trial, "mean": s.mean, "std": s.deviation, "values": s.values}
                for s in rerun_scores
            ]
        return fields


def _ensemble_fields(folder: SweepFolder) -> JsonObject:
    result = folder.ensemble.read("result.json")
    keys = ("metric", "value", "metrics", "members", "chosen_on_validation")
    return {"ensemble": {key: result[key] for key in keys}} if result else {}


def near_best(ranked: Sequence[TrialRecord]) -> list[TrialRecord]:
    """Return the later trials that the folds cannot tell from the first, by a paired t-test."""
    if not (ranked and ranked[0].folds):
        return []
    from scipy.special import stdtrit

    best, count = ranked[0].folds, len(ranked[0].folds)
    limit = stdtrit(count - 1, 1 - _SIGNIFICANCE / 2) / count**0.5

    def is_near(trial: TrialRecord) -> bool:
        gaps = [own - other for own, other in zip(trial.folds, best, strict=True)]
        return bool(abs(statistics.fmean(gaps)) <= limit * statistics.stdev(gaps))

    return list(filter(is_near, ranked[1:]))


def by_problem(studies: Sequence[Leaderboard]) -> list[list[Leaderboard]]:
    """Group the studies whose scores can be compared."""
    groups: dict[str, list[Leaderboard]] = {}
    for study in studies:
        key = f"{study.plan.experiment.data_name} {study.goals.directions}"
        groups.setdefault(key, []).append(study)
    return list(groups.values())


def rank_trials(studies: Sequence[Leaderboard]) -> list[tuple[Leaderboard, TrialRecord]]:
    """Return the complete trials of studies that share a problem and goals, best first."""
    owners = {id(trial): study for study in studies for trial in study.ranked}
    ranked = studies[0].goals.ranked([trial for study in studies for trial in study.ranked])
    return [(owners[id(trial)], trial) for trial in ranked]


def count_states(studies: Sequence[Leaderboard]) -> dict[str, int]:
    counts = Counter(trial.state for study in studies for trial in study.trials)
    return {state: counts[state] for state in STATES}


def summarize(studies: Sequence[Leaderboard]) -> JsonObject:
    """Return `result.json`: that of the best run, with the sweep's status, time and counts."""
    counts = count_states(studies)
    has_only_diverged = counts["diverged"] and not (counts["failed"] or counts["infeasible"])
    result = RunResult("diverged" if has_only_diverged else "failed", studies[0].goals.first)
    fields: JsonObject = {"trials": counts}
    ranked = rank_trials(studies)
    if ranked:
        study, trial = ranked[0]
        run = study.folder.trial(trial.number).read_result()
        if run is None:
            raise UserError(
                f"{study.folder.trial(trial.number).path} is gone, so the sweep cannot go on.",
                "Its best/ is intact. For more trials, use a new out= with search.start_from.",
            )
        result = replace(run, metric=result.metric, value=measures_of(run)[result.metric])
        fields |= {"best_trial": trial.number, "params": trial.params}
        fields["best_runs"] = [
            f"studies/{s.plan.name}/trials/{t.number}" if len(studies) > 1 else f"trials/{t.number}"
            for s, t in ranked
            if t in s.ranked[: s.plan.models_kept]
        ]
        if len(studies) > 1:
            fields["best_study"] = study.plan.name
    seconds = round(sum(study.seconds for study in studies), 3)
    is_over = all(study.is_over for study in studies)
    result = replace(result, status=result.status if is_over else "interrupted", seconds=seconds)
    return result.to_json() | fields


def trials_table(studies: Sequence[Leaderboard]) -> tuple[list[str], list[JsonObject]]:
    """Return the columns and rows of `trials.csv`."""
    columns = dict.fromkeys(["number", "state", "value", "seconds"])
    rows = []
    for study in studies:
        first, *others = study.goals.directions
        measured = [*others, *study.goals.constraints]
        columns |= dict.fromkeys([*study.searched_keys, *measured])
        if len(study.plan.seeds) > 1 or study.plan.experiment.problem.folds:
            columns["std"] = None
        if len(studies) > 1:
            columns["study"] = None
        rows += [
            {
                **{name: trial.measures.get(name) for name in measured},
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
    """Refuse to resume a sweep without all of its earlier studies. New ones may be added."""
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
    """Writes the top level of a sweep folder that holds several studies."""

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
                overview = summarize(studies)
                if ranked := rank_trials(studies):
                    study, trial = ranked[0]
                    folder.set_best(study.folder.trial(trial.number))
            else:
                status = "complete" if any(study.ranked for study in studies) else "failed"
                is_over = all(study.is_over for study in studies)
                counts = count_states(studies)
                overview = {"status": status if is_over else "interrupted", "trials": counts}
                folder.drop_best()
            folder.write_trials(*trials_table(studies))
            listed = {study.plan.name: summarize([study]) for study in studies}
            folder.write_result(overview | {"studies": listed} | _ensemble_fields(folder))
