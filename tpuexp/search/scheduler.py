"""Turns a study's trials into jobs, and the jobs' outcomes into finished trials."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tpuexp.catalog.learner import Learner
from tpuexp.config.experiment import Experiment
from tpuexp.core import interrupts
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.core.events import Task, emit
from tpuexp.data.shards import Prepared
from tpuexp.runs.history import log
from tpuexp.runs.result import RunResult, Status, TrialRecord
from tpuexp.runs.run_folder import RunFolder
from tpuexp.search.ensembling import wants_ensemble
from tpuexp.search.goals import measures_of
from tpuexp.search.leaderboard import Leaderboard
from tpuexp.search.packing import pack_request
from tpuexp.search.space import Point
from tpuexp.search.study import OUT_OF_TIME, Claim
from tpuexp.search.workers.jobs import Outcome, TrainingJob

_POLL_SECONDS = 1.0  # between reads of the study, while there is no trial to claim
_PUBLISH_SECONDS = 1.0  # the trials of a pack end together, and are published together
_NETWORK_HPARAMS = {
    *("unfreeze", "train_batch_norm", "image_size", "conv_widths"),
    *("model_shape", "initial_weights", "prune"),
}


@dataclass
class _OpenTrial:
    claim: Claim
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    """The outcome of each seed that has finished."""
    is_out_of_time: bool = False
    finished_folds: int = 0
    opened: float = field(default_factory=time.monotonic)


class TrialScheduler:
    """Supplies a `WorkerPool` with the jobs of one study. A trial has one job for each seed."""

    def __init__(
        self, leaderboard: Leaderboard, prepare: Callable[[Experiment], Prepared], task: Task
    ):
        self._leaderboard, self._prepare, self._task = leaderboard, prepare, task
        self._plan, self._goals = leaderboard.plan, leaderboard.goals
        self._study, self._folder = leaderboard.study, leaderboard.folder
        self._open: dict[int, _OpenTrial] = {}
        self._ready: deque[TrainingJob] = deque()
        self._reruns: set[tuple[int, int]] = set()
        self._failed_before = {t.number for t in leaderboard.trials if t.state == "failed"}
        self._started = time.monotonic() - leaderboard.seconds
        self._has_worked = False
        self._pack = pack_request(
            self._plan, prunes=self._study.prunes, ended=len(leaderboard.ended)
        )
        self._next_poll = 0.0
        """When to ask the study for a trial again, after it had none. Otherwise 0."""
        self._unpublished: list[TrialRecord] = []
        self._next_publishing = 0.0
        self._show_progress()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def _failures(self) -> list[TrialRecord]:
        """The trials that have failed since this command started, on any machine."""
        failed = (trial for trial in self._leaderboard.trials if trial.state == "failed")
        return [trial for trial in failed if trial.number not in self._failed_before]

    def _reason_to_stop(self) -> str:
        """Return why the sweep ends before its budget is spent, or "" if it goes on."""
        search = self._plan.search
        if len(self._failures) >= search.max_failures:
            last = self._failures[-1].reason
            return f"{len(self._failures)} trials failed (search.max_failures); the last: {last}"
        if self._goals.is_met(self._leaderboard.trials):
            return f"{self._goals.first} reached search.target={search.target:g}"
        if search.timeout is not None and self.seconds >= search.timeout:
            return f"search.timeout={search.timeout:g} seconds have passed"
        if search.timeout is not None and self._plan.portfolio:
            quickest = min((trial.seconds for trial in self._leaderboard.ranked), default=0)
            if self.seconds + quickest > search.timeout:
                return f"no further trial would end within search.timeout={search.timeout:g}"
        return ""

    def next_job(self) -> TrainingJob | None:
        self.publish()
        if not self._ready and time.monotonic() >= self._next_poll:
            self._next_poll = 0.0
            if claim := self._study.claim(may_start=not self._reason_to_stop()):
                self._open_trial(claim)
            else:
                self._next_poll = time.monotonic() + _POLL_SECONDS
                self._leaderboard.refresh()  # other machines may have finished trials
                self._show_progress()
                if not self._leaderboard.has_running_trials:
                    self._queue_reruns()
        return self._ready.popleft() if self._ready else None

    def is_waiting(self) -> bool:
        """Return whether more jobs may come, even though the pool is idle."""
        may_have_more = not self._next_poll
        return may_have_more or self._leaderboard.has_running_trials or bool(self._missing_reruns())

    def publish(self) -> None:
        """Put the trials that have ended on the leaderboard, and announce them."""
        if not self._unpublished:
            return
        with self._study.locked():
            self._study.record_seconds(self.seconds)
            self._leaderboard.publish()
        while self._unpublished:
            emit(self._leaderboard.ended_event(self._unpublished.pop(0)))
        self._show_progress()
        self._next_publishing = time.monotonic() + _PUBLISH_SECONDS

    def conclude(self, *, is_interrupted: bool) -> None:
        """Record how the sweep ended. Call this with the study locked, and then publish."""
        leaderboard, budget = self._leaderboard, self._plan.trials
        if self._has_worked:
            self._study.record_seconds(self.seconds)
        leaderboard.refresh()
        if budget is None or len(leaderboard.trials) < budget:
            leaderboard.stopped = self._reason_to_stop()
        leaderboard.is_over = not is_interrupted

    def on_epoch(self, job: TrainingJob, epoch: int, value: float) -> bool:
        """Record an epoch's score, and return whether to prune the trial."""
        self._publish_if_due()
        trial = self._open[job.trial]
        trial.finished_folds = epoch
        pace = (time.monotonic() - trial.opened) / epoch
        trial.is_out_of_time = self._would_overrun(trial, pace)
        return self._study.report(trial.claim, epoch, value) or trial.is_out_of_time

    def is_overdue(self, job: TrainingJob) -> bool:
        """Return whether the timeout has passed, and the trial would be pruned after its fold."""
        trial, folds = self._open.get(job.trial), self._plan.experiment.problem.folds or 0
        if not (trial and job.can_be_pruned and trial.finished_folds + 1 < folds):
            return False
        is_overdue = self._would_overrun(trial, pace=0.0)
        trial.is_out_of_time |= is_overdue
        return is_overdue

    def _would_overrun(self, trial: _OpenTrial, pace: float) -> bool:
        """Return whether a portfolio's trial ends after the timeout, at `pace` seconds a fold."""
        plan, folds = self._plan, self._plan.experiment.problem.folds
        if not (plan.portfolio and plan.search.timeout and folds and self._leaderboard.ranked):
            return False
        return self.seconds + pace * (folds - trial.finished_folds) > plan.search.timeout

    def on_outcome(self, job: TrainingJob, outcome: Outcome) -> None:
        if outcome.state == "interrupted":
            return
        self._next_poll = 0.0
        if (job.trial, job.seed) in self._reruns:
            self._reruns.remove((job.trial, job.seed))
            self._study.storage.release(f"rerun-{job.trial}-{job.seed}")
            return
        outcomes = self._open[job.trial].outcomes
        outcomes[job.seed] = outcome
        if len(outcomes) == len(self._plan.seeds):
            self._close_trial(job.trial, [outcomes[seed] for seed in self._plan.seeds])

    def on_user_error(self, job: TrainingJob, error: UserError) -> None:
        """Mark the trial as infeasible, or raise the error if every trial would meet it."""
        if not self._is_trial_specific(error):
            raise error
        self.give_up(job, "infeasible", error.args[0])

    def give_up(self, job: TrainingJob, state: str, reason: str) -> None:
        """End a job whose worker has written no result."""
        outcome, folder = self._unfinished(state, reason), RunFolder(job.folder)
        log(folder, f"{state}: {reason}")
        folder.write_result(outcome.result)
        self.on_outcome(job, outcome)

    def _open_trial(self, claim: Claim) -> None:
        self._open[claim.number] = _OpenTrial(claim)
        try:
            jobs = [self._job(claim.number, claim.params, seed) for seed in self._plan.seeds]
        except ConfigError as error:  # the study's own experiment has passed the same checks
            self._close_trial(claim.number, [self._unfinished("infeasible", error.args[0])])
            return
        for job in jobs:
            result = RunFolder(job.folder).read_result()
            # A killed sweep may have left a finished run that the study has no record of.
            if result and result.status in ("complete", "diverged"):
                self.on_outcome(job, Outcome(result.status, result))
            else:
                self._ready.append(job)

    def _job(self, number: int, params: Point, seed: int) -> TrainingJob:
        plan, goals = self._plan, self._goals
        overrides = {**params, "problem.metric": goals.epoch_goal[0]}
        if seed != plan.seeds[0] or not plan.portfolio:  # whose trials have their own first seeds
            overrides["seed"] = seed
        experiment = plan.variant(overrides)
        with interrupts.raising():  # these can take minutes, and have nothing to save
            experiment.model.fetch()
            prepared = self._prepare(experiment)
        experiment.check_against(prepared.features)
        self._has_worked = True
        is_first_seed = seed == plan.seeds[0]
        is_only_seed = is_first_seed and len(plan.seeds) == 1
        return TrainingJob(
            label=f"Trial {number}" if is_only_seed else f"Trial {number}, seed {seed}",
            trial=number,
            seed=seed,
            config=experiment.to_config(),
            params=params,
            overrides=overrides,
            data_key=prepared.key,
            data_digest=prepared.digest,
            feature_settings=prepared.features.network_settings(),
            goal=goals.epoch_goal,
            folder=self._folder.trial(number, None if is_first_seed else seed).path,
            shared_stages=self._folder.shared_stages,
            is_quiet=bool(plan.portfolio or prepared.folds)
            or isinstance(experiment.model, Learner),
            reports_epochs=is_only_seed,
            can_be_pruned=is_only_seed and (self._study.prunes or bool(plan.portfolio)),
            saves_model=is_first_seed,
            leaders=self._leaderboard.leaders(),
            models_kept=plan.models_kept if is_only_seed and goals.has_learning_curve else None,
            has_constraints=bool(goals.constraints),
            explains=not wants_ensemble(plan, prepared),  # else the ensemble is explained, once
            measures_latency=goals.needs_latency,
            keeps_scores=wants_ensemble(plan, prepared),
            pack=self._pack,
        )

    def _close_trial(self, number: int, outcomes: Sequence[Outcome]) -> None:
        trial = self._open.pop(number)
        claim = trial.claim
        record = replace(self._record(claim, outcomes), ended=round(self.seconds, 3))
        if record.state == "pruned" and trial.is_out_of_time:  # which its score has no part in
            record = replace(record, measures={}, reason=f"{OUT_OF_TIME}, {record.reason}")
        with self._study.locked():
            self._study.finish(claim, record)
        self._unpublished.append(record)
        self._publish_if_due()

    def _publish_if_due(self) -> None:
        if not self._open or time.monotonic() >= self._next_publishing:
            self.publish()

    def _record(self, claim: Claim, outcomes: Sequence[Outcome]) -> TrialRecord:
        """Combine the outcomes of a trial's seeds, and check the constraints."""
        seconds = round(sum(outcome.result.seconds for outcome in outcomes), 3)
        record = TrialRecord(claim.number, "complete", claim.params, seconds=seconds)
        for outcome in outcomes:
            if outcome.state != "complete":
                so_far = measures_of(outcome.result) if outcome.state == "pruned" else {}
                return replace(
                    record, state=outcome.state, measures=so_far, reason=outcome.result.reason
                )
        runs = [measures_of(outcome.result) for outcome in outcomes]
        columns = {name: [run[name] for run in runs] for name in runs[0]}
        means = {name: statistics.mean(values) for name, values in columns.items()}
        deviations = {name: statistics.stdev(v) for name, v in columns.items() if len(v) > 1}
        record = replace(record, measures=means, deviations=deviations)
        record = _with_folds(record, [outcome.result for outcome in outcomes], self._goals.first)
        broken = [name for name, excess in self._goals.violations(means).items() if excess > 0]
        return replace(record, state="infeasible", reason="; ".join(broken)) if broken else record

    def _missing_reruns(self) -> list[tuple[TrialRecord, int]]:
        """Return each of the best trials with each further seed that it still has to run on."""
        if len(self._failures) >= self._plan.search.max_failures:
            return []
        return [
            (trial, seed)
            for trial, results in self._leaderboard.reruns()
            for seed, result in results.items()
            if result is None
        ]

    def _queue_reruns(self) -> None:
        for trial, seed in self._missing_reruns():
            key, lock = (trial.number, seed), f"rerun-{trial.number}-{seed}"
            if key not in self._reruns and self._study.storage.acquire(lock, wait=False):
                self._reruns.add(key)
                self._ready.append(self._job(trial.number, trial.params, seed))

    def _unfinished(self, state: str, reason: str) -> Outcome:
        status: Status = "interrupted" if state == "pruned" else "failed"
        return Outcome(state, RunResult(status, self._goals.epoch_goal[0], reason=reason))

    def _is_trial_specific(self, error: UserError) -> bool:
        """Return whether the sampled values may have caused the error, so others may succeed."""
        if not isinstance(error, ConfigError):
            return False
        if self._plan.portfolio:  # its other models may take what this one does not
            return True
        if error.key in self._plan.space.keys:
            return True
        # An error names one key, but any of those that shape the network may be the cause.
        is_about_network = not error.key or _shapes_network(error.key)
        return is_about_network and any(map(_shapes_network, self._plan.space.keys))

    def _show_progress(self) -> None:
        if ranked := self._leaderboard.ranked:
            first = self._goals.first
            self._task.detail = f"best {first} {ranked[0].measures[first]:.4g}"
        self._task.advance(len(self._leaderboard.ended) - self._task.done)


def _with_folds(record: TrialRecord, seeds: Sequence[RunResult], goal: str) -> TrialRecord:
    """Add the goal's value in each fold, and with one seed the spreads over the folds."""
    by_fold = [[f["metrics"] for f in same] for same in zip(*(s.folds for s in seeds), strict=True)]
    shared = [m for m in record.measures if by_fold and all(m in s for f in by_fold for s in f)]
    values = {m: [statistics.fmean(s[m] for s in fold) for fold in by_fold] for m in shared}
    deviations = record.deviations or {m: statistics.stdev(own) for m, own in values.items()}
    return replace(record, deviations=deviations, folds=values.get(goal, []))


def _shapes_network(key: str) -> bool:
    section, *parts = key.split(".")
    return section in ("problem", "model") or not _NETWORK_HPARAMS.isdisjoint(parts)
