"""Runs a sweep from start to end: claims its folder, and searches its studies in turn."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

from tpuexp.catalog.trainer import HostGroup
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.core.events import FolderClosing, emit
from tpuexp.data.budget import in_use
from tpuexp.data.prepare import DataContext
from tpuexp.runs.channel import serving
from tpuexp.runs.folder import output_folder
from tpuexp.runs.overwriting import check_out
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.cluster.launching import ClusterSweep
from tpuexp.search.cluster.pool import Cluster, connected
from tpuexp.search.hosts.follower import follow
from tpuexp.search.hosts.leader import Leader, leading
from tpuexp.search.leaderboard import Leaderboard, check_same_studies
from tpuexp.search.plan import StudyPlan
from tpuexp.search.study_run import StudyRun, opened_studies
from tpuexp.search.workers.early import EarlyWorker
from tpuexp.trackers.tracking import Tracking


@dataclass
class SweepResult:
    folder: SweepFolder
    studies: list[Leaderboard] = field(default_factory=list)
    interruption: KeyboardInterrupt | None = None


def run_sweep(plans: Sequence[StudyPlan]) -> SweepResult | None:
    """Run or resume the sweep. On several hosts, only host 0 returns a result."""
    group = _host_group(plans)
    if group is None:
        return _sweep(plans, None)
    if group.host:
        with in_use():
            follow(group, {plan.name: plan.composition for plan in plans})
        return None
    with leading(group) as leader:
        result = _sweep(plans, leader)
        leader.interruption = result.interruption
        return result


def _host_group(plans: Sequence[StudyPlan]) -> HostGroup | None:
    group, *others = {plan.experiment.trainer.host_group() for plan in plans}
    if others:
        raise ConfigError("The studies of a sweep must all train on the same hosts.")
    if group is None:
        return None
    if plans[0].composition.launcher:
        raise ConfigError("Several hosts train each trial together, so they take no launcher.")
    for plan in plans:
        plan.experiment.trainer.check()
        plan.experiment.trainer.worker_environments(plan.search.workers)
    return group


def _sweep(plans: Sequence[StudyPlan], leader: Leader | None) -> SweepResult:
    first = plans[0].experiment
    model = "portfolio" if plans[0].portfolio else first.model.name
    name = f"{first.problem.name}_{model}_sweep" if len(plans) == 1 else "sweep"
    trackers = [tracker for plan in plans for tracker in plan.experiment.trackers]
    with (
        in_use(),
        output_folder(plans[0].composition.out, name) as out,
        Tracking(out, trackers) as tracking,
        serving(out),
    ):
        result = SweepResult(SweepFolder(out))
        result.folder.check_is_ours()
        check_out(result.folder, [plan.experiment for plan in plans])
        check_same_studies(result.folder, plans)
        result.folder.set_aside_damaged_models()
        try:
            launcher = plans[0].composition.launcher
            with (
                connected(launcher) if launcher else nullcontext() as cluster,
                closing(EarlyWorker()) as worker,
            ):
                # A resumed sweep has its data prepared, and may have nothing left to train.
                early = None if leader or result.folder.is_started else worker
                data = DataContext(cluster.shard_writer() if cluster else None)
                # Every study is checked before any trains.
                runs = [StudyRun(p, result.folder, data, p.local_workers, early) for p in plans]
                tracking.start()
                _run_studies(runs, result, cluster, leader)
        except KeyboardInterrupt as interruption:
            result.interruption = interruption
        if result.studies:
            result.folder.record_start(ended=True)  # which a sweep that is killed never says
            emit(FolderClosing(out))
        tracking.finish(is_stopped=result.interruption is not None)
        return result


def _run_studies(
    runs: Sequence[StudyRun], result: SweepResult, cluster: Cluster | None, leader: Leader | None
) -> None:
    new_folders = [f for f in (*(run.folder for run in runs), result.folder) if not f.is_started]
    try:
        with opened_studies(runs, result.folder) as studies:
            result.studies = studies
            if cluster:
                ClusterSweep(cluster, result.folder, runs, studies).run()
                return
            for run, leaderboard in zip(runs, studies, strict=True):
                run.announce(leaderboard)
                run.search(leaderboard, studies, leader)
    except UserError:
        if not runs[0].plan.search.storage:  # with shared storage, other machines may be using it
            for folder in new_folders:
                folder.discard_if_untrained()
        raise
