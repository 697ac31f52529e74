"""A sweep from start to end: its folder, and its studies one after another."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from tpuexp.errors import UserError
from tpuexp.runs.folder import claimed_out
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.overview import Overview, check_same_studies
from tpuexp.search.plan import StudyPlan
from tpuexp.search.standings import Standings
from tpuexp.search.study_run import Problems, StudyRun


@dataclass
class SweepResult:
    folder: SweepFolder
    studies: list[Standings] = field(default_factory=list)
    interruption: KeyboardInterrupt | None = None


def run_sweep(plans: Sequence[StudyPlan]) -> SweepResult:
    first = plans[0].experiment
    name = f"{first.problem.name}_{first.model.name}_sweep" if len(plans) == 1 else "sweep"
    with claimed_out(plans[0].composition.out, name) as out:
        result = SweepResult(SweepFolder(out))
        result.folder.check_is_ours()
        check_same_studies(result.folder, plans)
        try:
            problems = Problems()
            # Every study is checked before any trains.
            _run_studies([StudyRun(plan, result.folder, problems) for plan in plans], result)
        except KeyboardInterrupt as interruption:
            result.interruption = interruption
        return result


def _run_studies(runs: Sequence[StudyRun], result: SweepResult) -> None:
    new_folders = [f for f in (*(run.folder for run in runs), result.folder) if not f.is_started]
    overview = Overview(result.folder, [run.plan for run in runs]) if len(runs) > 1 else None
    try:
        with ExitStack() as stack:
            result.studies = [stack.enter_context(run.opened()) for run in runs]
            if overview:
                for standings in result.studies:
                    standings.after_publishing = partial(overview.publish, result.studies)
            for run, standings in zip(runs, result.studies, strict=True):
                run.search(standings)
    except UserError:
        if not runs[0].plan.search.storage:  # other machines may be at work
            for folder in new_folders:
                folder.discard_if_untrained()
        raise
