"""A job's part in a sweep: one supervisor with one worker, on each study in turn."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tpuexp.core.events import Event, Notice, listening
from tpuexp.data.prepare import DataContext
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.plan import StudyPlan
from tpuexp.search.study_run import StudyRun, opened_studies


def join_sweep(plans: Sequence[StudyPlan], out: Path, notices: Path) -> list[str]:
    """Returns why each study ended short of its trials."""

    def pass_on(event: Event) -> None:
        if isinstance(event, Notice):
            with notices.open("a", encoding="utf-8") as file:
                file.write(json.dumps(asdict(event)) + "\n")

    folder, data = SweepFolder(out), DataContext()
    runs = [StudyRun(plan, folder, data, workers=1) for plan in plans]
    with opened_studies(runs, folder) as studies, listening(pass_on):
        for run, standings in zip(runs, studies, strict=True):
            run.search(standings)
        return [standings.stopped for standings in studies]
