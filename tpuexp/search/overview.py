"""The top of a sweep folder that holds several studies."""

from collections.abc import Sequence

from filelock import FileLock

from tpuexp.core.errors import UserError, some
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.leaderboard import (
    Leaderboard,
    by_problem,
    count_states,
    leaderboard,
    summary,
    table,
)
from tpuexp.search.plan import StudyPlan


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
