"""Ends a sweep with an ensemble of its best trials, which a worker chooses and saves."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tpuexp.catalog.lookup import find
from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.data.shards import Prepared
from tpuexp.runs.damage import is_damaged
from tpuexp.runs.result import FORMAT
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.leaderboard import Leaderboard, by_problem, rank_trials
from tpuexp.search.plan import StudyPlan
from tpuexp.search.workers.jobs import Outcome, TrainingJob

_RECORD = "candidates.json"
_MAX_SCORES = 100_000_000  # of one trial, since all candidates' are held in memory


def why_no_ensemble(data: Prepared) -> str:
    if data.features.generates:
        return "generated sequences cannot be averaged"
    width = sum(math.prod(output.shape) for output in data.features.outputs.values())
    if width * (data.examples["validation"] + data.examples["test"]) > _MAX_SCORES:
        return "the held-out predictions of its trials are too large to compare"
    return ""


def wants_ensemble(plan: StudyPlan, data: Prepared) -> bool:
    return bool(plan.ensemble_size) and not why_no_ensemble(data)


def ensemble_of(studies: Sequence[Leaderboard], study: Leaderboard, root: SweepFolder) -> RunFolder:
    """Return the ensemble's folder. With several problems, each is in its last study's folder."""
    groups = by_problem(studies)
    last = next(group for group in groups if study in group)[-1]
    return (root if len(groups) == 1 else last.folder).ensemble


class EnsembleScheduler:
    """Supplies a `WorkerPool` with one job, unless the ensemble is up to date."""

    def __init__(
        self, studies: Sequence[Leaderboard], root: SweepFolder, out: RunFolder, *, on_cpu: bool
    ) -> None:
        """`studies` are those of one problem. `on_cpu` is for a worker without their devices."""
        plan, self._out = studies[0].plan, out
        runs = (study.folder.trial(trial.number) for study, trial in rank_trials(studies))
        kept = [run.path for run in runs if run.model_file.is_file()][: plan.ensemble_size]
        self._candidates = {path.relative_to(root.path).as_posix(): path for path in kept}
        trainer = find("trainer", "cpu")() if on_cpu else plan.experiment.trainer
        self._job: TrainingJob | None = None
        if self._candidates and not self._is_up_to_date():
            self._job = TrainingJob(
                label="The ensemble",
                config=replace(plan.experiment, trainer=trainer).to_config(),
                goal=studies[0].goals.epoch_goal,
                folder=out.path,
                candidates=self._candidates,
            )

    def next_job(self) -> TrainingJob | None:
        job, self._job = self._job, None
        return job

    def is_waiting(self) -> bool:
        return self._job is not None

    def is_overdue(self, job: TrainingJob) -> bool:
        return False

    def on_epoch(self, job: TrainingJob, epoch: int, value: float) -> bool:
        return False

    def on_outcome(self, job: TrainingJob, outcome: Outcome) -> None:
        if outcome.state == "complete":
            record = {"format": FORMAT, "candidates": list(self._candidates)}
            atomic.write_json(self._out.path / _RECORD, record)

    def on_user_error(self, job: TrainingJob, error: UserError) -> None:
        self.give_up(job, "failed", str(error.args[0]))

    def give_up(self, job: TrainingJob, state: str, reason: str) -> None:
        """The trials are worth having without their ensemble, so the sweep does not fail."""
        atomic.remove(self._out.path / _RECORD)
        notify(f"The ensemble could not be made: {reason}", warning=True)

    def _is_up_to_date(self) -> bool:
        is_whole = self._out.model_file.is_file() and not is_damaged(self._out.model_file)
        has_result = self._out.read_result() is not None
        return (
            is_whole
            and has_result
            and self._out.read(_RECORD).get("candidates") == list(self._candidates)
        )
