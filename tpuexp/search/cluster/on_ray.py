"""Runs jobs as tasks on a Ray cluster, both for sweeps and for preparing data."""

import os
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import ray

from tpuexp.config.experiment import Experiment
from tpuexp.config.launcher import Launcher
from tpuexp.core import interrupts
from tpuexp.core.errors import ConfigError, UserError, first_line, without_passwords
from tpuexp.core.events import Task, notify
from tpuexp.data.cache import CacheEntry
from tpuexp.data.prepare import ClusterWriter
from tpuexp.search.cluster.jobs import POLL_SECONDS, JobResult, JobSpec, run_job, thread_limits
from tpuexp.search.cluster.pool import JobPool
from tpuexp.typing import JsonObject


class RayJob:
    def __init__(self, reference: "ray.ObjectRef[JobResult]") -> None:
        self._reference = reference

    def result(self) -> JobResult | None:
        if not ray.wait([self._reference], timeout=0)[0]:
            return None
        try:
            result: JobResult = ray.get(self._reference)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            return JobResult("lost", (f"{type(cause).__name__}: {first_line(cause, 160)}",))
        return result

    def cancel(self) -> None:
        ray.cancel(self._reference, force=True)


class RayCluster:
    def __init__(self, options: JsonObject) -> None:
        # Ray's own retries would be silent, and would not stop when the sweep does.
        options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", **options, "max_retries": 0}
        try:
            self._task = ray.remote(**options)(run_job)
        except (AssertionError, TypeError, ValueError) as error:
            raise ConfigError(f"hydra.launcher.ray.remote: {first_line(error)}") from error
        self._options = options
        self._resources = {"CPU": options["num_cpus"] or 0, "GPU": options.get("num_gpus") or 0}
        self._resources |= options.get("resources") or {}

    def start(self, specs: Sequence[JobSpec], secrets: Mapping[str, str]) -> list[RayJob]:
        limits = thread_limits(self._resources["CPU"])
        specs = [replace(spec, environment={**limits, **spec.environment}) for spec in specs]
        # The secrets go as an argument, since Ray logs a task's runtime_env.
        return [RayJob(self._task.remote(spec, secrets)) for spec in specs]

    def shard_writer(self) -> ClusterWriter:
        """Preparing data uses no accelerator, so its tasks neither wait for one nor hold one."""
        resources = {k: v for k, v in (self._options.get("resources") or {}).items() if k != "TPU"}
        plain = {"num_gpus": 0, "accelerator_type": None, "resources": resources}
        cluster = RayCluster(self._options | plain)
        return partial(_write_parts, cluster, max(cluster._capacity(), 1))

    def announce(self) -> None:
        nodes, capacity = len(self._nodes()), self._capacity()
        noun = "node" if nodes == 1 else "nodes"
        notify(f"Cluster: Ray, {nodes} {noun}, with room for {capacity} jobs")
        if not capacity:
            wanted = ", ".join(f"{n:g} {name}" for name, n in self._resources.items() if n)
            notify(f"No node has {wanted}, so jobs wait until one joins.", warning=True)

    def _capacity(self) -> int:
        """Return how many jobs fit on the nodes that are alive."""
        wanted = {name: count for name, count in self._resources.items() if count} or {"CPU": 1}
        return sum(
            int(min(node.get(name, 0) / count for name, count in wanted.items()))
            for node in self._nodes()
        )

    def _nodes(self) -> list[dict[str, float]]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]


@contextmanager
def ray_cluster(launcher: Launcher) -> Iterator[RayCluster]:
    settings = launcher.settings["ray"]
    cluster = RayCluster(settings["remote"])
    owns_connection = not ray.is_initialized()
    try:
        if owns_connection:
            _connect(settings["init"])
        cluster.announce()
        yield cluster
    finally:
        if owns_connection:
            ray.shutdown()


def _connect(settings: JsonObject) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    options = {"logging_level": "error", "log_to_driver": False, **settings}
    # With no address Ray would start on this machine, and pass that off as the cluster.
    options["address"] = options.get("address") or "auto"
    # Ray logs the command line and shows it on its dashboard, and has no setting for that.
    command = shlex.join(["tpuexp", *map(without_passwords, sys.argv[1:])])
    masked = patch("ray._private.utils.get_entrypoint_name", lambda: command, create=True)
    try:
        with masked, interrupts.raising():  # it puts back the SIGTERM handler that Ray replaces
            ray.init(**options)
    except (OSError, RuntimeError, TypeError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Cannot join a Ray cluster: {first_line(error)}",
            "Run this on one of its nodes, or set hydra.launcher.ray.init.address=HOST:PORT.",
        ) from error


def _write_parts(
    cluster: RayCluster,
    capacity: int,
    experiment: Experiment,
    entry: CacheEntry,
    parts: Sequence[int],
) -> None:
    """Write a source's parts in jobs. The caller then commits the cache entry."""
    from tpuexp.data.writing import write_parts  # it loads Arrow

    # Each job writes several parts, because every job has to open the source again.
    jobs = min(capacity, len(parts))
    write = partial(write_parts, experiment.to_config(), entry.key)
    specs = [JobSpec.of(partial(write, parts[n::jobs]), [entry.folder]) for n in range(jobs)]
    pool, earlier = JobPool(cluster, specs, {}), entry.count_receipts()
    noun = "job" if jobs == 1 else "jobs"
    with Task(f"Preparing in {jobs} {noun}", len(parts), "parts") as task:
        try:
            pool.launch(range(jobs))
            while pool.running:
                time.sleep(POLL_SECONDS)
                pool.poll()
                if new := entry.count_receipts() - earlier - task.done:
                    task.advance(new)
                    pool.note_progress()
        finally:
            pool.cancel()
            pool.wait(5)
