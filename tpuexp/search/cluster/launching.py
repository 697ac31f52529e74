"""A sweep on a cluster: the launching process starts jobs, and each job joins the studies."""

import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from tpuexp.core import atomic, interrupts
from tpuexp.core.errors import split_password
from tpuexp.core.events import Event, Notice, Task, emit, listening, notify
from tpuexp.data.prepare import DataContext
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.cluster.jobs import POLL_SECONDS, QUIT, RUN, SAVE, Order
from tpuexp.search.cluster.pool import Cluster, JobPool
from tpuexp.search.leaderboard import Leaderboard
from tpuexp.search.plan import StudyPlan
from tpuexp.search.study_run import StudyRun, opened_studies
from tpuexp.search.workers.pool import SAVING_SECONDS, STOPPING, with_shared_cores


class Launch:
    def __init__(
        self,
        cluster: Cluster,
        root: SweepFolder,
        runs: Sequence[StudyRun],
        studies: Sequence[Leaderboard],
    ) -> None:
        self._root, self._runs, self._studies = root, runs, studies
        self._folder = root.worker_logs / f"jobs-{datetime.now():%Y-%m-%d_%H-%M-%S}-{os.getpid()}"
        self._control = self._folder / "control"
        self._shown = [_ended(standings) for standings in studies]
        self._heard: dict[Path, int] = {}
        search = runs[0].plan.search
        password = split_password(search.storage or "")[1]
        password = os.environ.get("PGPASSWORD") if password is None else unquote(password)
        secrets = {"PGPASSWORD": password} if password and search.storage else {}
        environments = runs[0].environments
        environments = with_shared_cores(environments) if environments else [{}] * search.workers
        orders = [self._order(*pair) for pair in enumerate(environments)]
        self._fleet = JobPool(cluster.start, orders, secrets)

    def run(self) -> None:
        for run, standings in zip(self._runs, self._studies, strict=True):
            run.announce(standings)
        with self._runs[0].storage_errors(), interrupts.deferred() as is_interrupted:
            self._folder.mkdir(parents=True)
            self._say(RUN)
            try:
                self._follow(is_interrupted)
            finally:
                self._end_jobs()
            self._show_trials()
            self._conclude()

    def _order(self, number: int, environment: dict[str, str]) -> Order:
        plans = [replace(r.plan, composition=r.plan.composition.detached()) for r in self._runs]
        work = partial(join_sweep, plans, self._root.path, self._folder / f"{number}.jsonl")
        order = Order.of(work, [run.shards for run in self._runs])
        shared = "out= must be a folder that every machine shares, under the same path."
        return replace(
            order,
            needs={self._root.path / "manifest.json": shared, **order.needs},
            environment={**order.environment, **environment},
            control=self._control,
            log=self._folder / f"{number}.log",
        )

    def _follow(self, is_interrupted: Callable[[], bool]) -> None:
        fleet, plans = self._fleet, [run.plan for run in self._runs]
        jobs = len(fleet.orders)
        fleet.launch(range(jobs))
        notify(f"Submitted {jobs} job{'s' * (jobs > 1)} with {plans[0].composition.launcher}")
        budgets = [plan.trials for plan in plans]
        total = None if None in budgets else sum(budget or 0 for budget in budgets)
        with Task("Sweep", total, "trials", sum(map(len, self._shown))) as task:
            while not is_interrupted():
                fleet.look(replaces=not fleet.results)
                self._show_notices()
                self._show_trials()
                task.detail = f"{sum(map(self._has_begun, fleet.running))} of {jobs} jobs running"
                task.advance(sum(map(len, self._shown)) - task.done)
                # A job ends only when no trial is left, so those still queued are not waited for.
                is_busy = any(standings.has_running_trials for standings in self._studies)
                if fleet.results and not (is_busy and fleet.running):
                    return
                time.sleep(2 * POLL_SECONDS)
        notify(STOPPING)

    def _end_jobs(self) -> None:
        fleet, is_remote = self._fleet, not self._runs[0].plan.local_workers
        try:
            self._say(SAVE)
            for number, job in list(fleet.running.items()):
                if is_remote and not self._has_begun(number):  # it is still in the queue
                    job.cancel()
                    del fleet.running[number]
            fleet.wait(SAVING_SECONDS + 2)
        finally:
            with suppress(OSError):
                self._say(QUIT)
            fleet.cancel()
            fleet.wait(2)
        if not fleet.has_lost_jobs:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _conclude(self) -> None:
        reasons = next(iter(self._fleet.results.values()), None)
        for position, (run, standings) in enumerate(zip(self._runs, self._studies, strict=True)):
            standings.is_over = reasons is not None
            standings.stopped = reasons[position] if reasons else ""
            with standings.study.locked():
                run.publish_last(standings)
        self._root.remove_empty_logs()

    def _show_trials(self) -> None:
        for standings, shown in zip(self._studies, self._shown, strict=True):
            standings.refresh()
            for trial in standings.trials:
                if trial.state != "interrupted" and trial.number not in shown:
                    shown.add(trial.number)
                    emit(standings.ending_of(trial))
                    self._fleet.note_progress()

    def _show_notices(self) -> None:
        for file in sorted(self._folder.glob("*.jsonl")):
            lines = file.read_text(encoding="utf-8").split("\n")[:-1]  # the last is unfinished
            for line in lines[self._heard.get(file, 0) :]:
                with suppress(ValueError):  # its job died as it wrote
                    if (notice := Notice(**json.loads(line))).text != STOPPING:
                        emit(notice)
            self._heard[file] = len(lines)

    def _has_begun(self, number: int) -> bool:
        return (self._folder / f"{number}.log").exists()

    def _say(self, command: str) -> None:
        atomic.write_text(self._control, command)


def _ended(standings: Leaderboard) -> set[int]:
    return {trial.number for trial in standings.trials if trial.state != "interrupted"}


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
