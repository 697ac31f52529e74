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
from tpuexp.search.cluster.jobs import POLL_SECONDS, QUIT, RUN, SAVE, JobSpec
from tpuexp.search.cluster.pool import Cluster, JobPool
from tpuexp.search.leaderboard import Leaderboard
from tpuexp.search.plan import StudyPlan
from tpuexp.search.study_run import StudyRun, opened_studies
from tpuexp.search.workers.pool import SAVE_SECONDS, STOPPING_NOTICE
from tpuexp.search.workers.process import with_shared_cores


class ClusterSweep:
    """The launching process's side: it submits the jobs and shows their progress."""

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
        self._shown = [{trial.number for trial in leaderboard.ended} for leaderboard in studies]
        self._lines_read: dict[Path, int] = {}
        search = runs[0].plan.search
        environments = runs[0].environments
        environments = with_shared_cores(environments) if environments else [{}] * search.workers
        specs = [self._job_spec(number, env) for number, env in enumerate(environments)]
        self._pool = JobPool(cluster, specs, _database_secrets(search.storage))

    def run(self) -> None:
        for run, leaderboard in zip(self._runs, self._studies, strict=True):
            run.announce(leaderboard)
        with self._runs[0].storage_errors(), interrupts.deferred() as is_interrupted:
            self._folder.mkdir(parents=True)
            atomic.write_text(self._control, RUN)
            try:
                self._follow(is_interrupted)
            finally:
                self._end_jobs()
            self._show_trials()
            self._publish_final()

    def _job_spec(self, number: int, environment: dict[str, str]) -> JobSpec:
        plans = [run.plan.detached() for run in self._runs]
        work = partial(join_sweep, plans, self._root.path, self._folder / f"{number}.jsonl")
        spec = JobSpec.of(work, [run.shards for run in self._runs])
        shared = "out= must be a folder that every machine shares, under the same path."
        return replace(
            spec,
            required_paths={self._root.path / "manifest.json": shared, **spec.required_paths},
            environment={**spec.environment, **environment},
            control=self._control,
            log=self._folder / f"{number}.log",
        )

    def _follow(self, is_interrupted: Callable[[], bool]) -> None:
        pool, plans = self._pool, [run.plan for run in self._runs]
        jobs = len(pool.specs)
        pool.launch(range(jobs))
        noun = "job" if jobs == 1 else "jobs"
        notify(f"Submitted {jobs} {noun} with {plans[0].composition.launcher}")
        budgets = [plan.trials for plan in plans]
        total = None if None in budgets else sum(budget or 0 for budget in budgets)
        with Task("Sweep", total, "trials", sum(map(len, self._shown))) as task:
            while not is_interrupted():
                pool.poll(replace_lost=not pool.results)
                self._show_notices()
                self._show_trials()
                task.detail = f"{sum(map(self._has_started, pool.running))} of {jobs} jobs running"
                task.advance(sum(map(len, self._shown)) - task.done)
                # A job ends only when no trial is left, so those still queued are not waited for.
                is_busy = any(leaderboard.has_running_trials for leaderboard in self._studies)
                if pool.results and not (is_busy and pool.running):
                    return
                time.sleep(2 * POLL_SECONDS)
        notify(STOPPING_NOTICE)

    def _end_jobs(self) -> None:
        pool, is_remote = self._pool, not self._runs[0].plan.local_workers
        try:
            atomic.write_text(self._control, SAVE)
            for number, job in list(pool.running.items()):
                if is_remote and not self._has_started(number):  # it is still in the queue
                    job.cancel()
                    del pool.running[number]
            pool.wait(SAVE_SECONDS + 2)
        finally:
            with suppress(OSError):
                atomic.write_text(self._control, QUIT)
            pool.cancel()
            pool.wait(2)
        if not pool.has_lost_jobs:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _publish_final(self) -> None:
        reasons = next(iter(self._pool.results.values()), None)
        for position, (run, leaderboard) in enumerate(zip(self._runs, self._studies, strict=True)):
            leaderboard.is_over = reasons is not None
            leaderboard.stopped = reasons[position] if reasons else ""
            with leaderboard.study.locked():
                run.publish_final(leaderboard)
        self._root.remove_empty_logs()

    def _show_trials(self) -> None:
        for leaderboard, shown in zip(self._studies, self._shown, strict=True):
            leaderboard.refresh()
            for trial in leaderboard.ended:
                if trial.number not in shown:
                    shown.add(trial.number)
                    emit(leaderboard.ended_event(trial))
                    self._pool.note_progress()

    def _show_notices(self) -> None:
        for file in sorted(self._folder.glob("*.jsonl")):
            lines = file.read_text(encoding="utf-8").split("\n")[:-1]  # the last is incomplete
            for line in lines[self._lines_read.get(file, 0) :]:
                with suppress(ValueError):  # the job died while writing this line
                    if (notice := Notice(**json.loads(line))).text != STOPPING_NOTICE:
                        emit(notice)
            self._lines_read[file] = len(lines)

    def _has_started(self, number: int) -> bool:
        return (self._folder / f"{number}.log").exists()


def _database_secrets(storage: str | None) -> dict[str, str]:
    """Return the database's password as a variable, since the jobs' config leaves it out."""
    if not storage:
        return {}
    _, password = split_password(storage)
    password = os.environ.get("PGPASSWORD") if password is None else unquote(password)
    return {"PGPASSWORD": password} if password else {}


def join_sweep(plans: Sequence[StudyPlan], out: Path, notices: Path) -> list[str]:
    """A job's side: work on each study with one worker, and return why each stopped early."""

    def forward_notice(event: Event) -> None:
        if isinstance(event, Notice):
            with notices.open("a", encoding="utf-8") as file:
                file.write(json.dumps(asdict(event)) + "\n")

    folder, data = SweepFolder(out), DataContext()
    runs = [StudyRun(plan, folder, data, workers=1) for plan in plans]
    with opened_studies(runs, folder) as studies, listening(forward_notice):
        for run, leaderboard in zip(runs, studies, strict=True):
            run.search(leaderboard, studies)
        return [leaderboard.stopped for leaderboard in studies]
