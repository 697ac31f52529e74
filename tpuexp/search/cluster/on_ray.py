"""Runs jobs as tasks on a Ray cluster, both for sweeps and for preparing data."""

import os
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import ray

from tpuexp.config.experiment import Experiment
from tpuexp.config.launcher import Launcher
from tpuexp.core import interrupts
from tpuexp.core.errors import ConfigError, UserError, first_line, without_passwords
from tpuexp.core.events import Task, notify
from tpuexp.data.cache import CacheEntry
from tpuexp.data.prepare import ClusterWriter
from tpuexp.search.cluster.jobs import POLL_SECONDS, Order, Report, carry_out, thread_limits
from tpuexp.search.cluster.pool import JobPool, Start


class RayJob:
    def __init__(self, reference: Any) -> None:
        self._reference = reference

    def report(self) -> Report | None:
        if not ray.wait([self._reference], timeout=0)[0]:
            return None
        try:
            report: Report = ray.get(self._reference)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            return Report("lost", (f"{type(cause).__name__}: {first_line(cause, 160)}",))
        return report

    def cancel(self) -> None:
        ray.cancel(self._reference, force=True)


class RayCluster:
    def __init__(self, options: Mapping[str, Any]) -> None:
        # Ray's own retries would be silent, and would not stop when the sweep does.
        options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", **options, "max_retries": 0}
        try:
            self._task = ray.remote(**options)(carry_out)
        except (AssertionError, TypeError, ValueError) as error:
            raise ConfigError(f"hydra.launcher.ray.remote: {first_line(error)}") from error
        self._options = options
        self._wanted = {"CPU": options["num_cpus"] or 0, "GPU": options.get("num_gpus") or 0}
        self._wanted |= options.get("resources") or {}

    def start(self, orders: Sequence[Order], secrets: Mapping[str, str]) -> list[RayJob]:
        limits = thread_limits(self._wanted["CPU"])
        orders = [replace(order, environment={**limits, **order.environment}) for order in orders]
        # As an argument, since Ray logs a task's runtime_env.
        return [RayJob(self._task.remote(order, secrets)) for order in orders]

    def spread(self) -> ClusterWriter:
        """Preparing uses no accelerator, so it neither waits for one nor holds one."""
        resources = {k: v for k, v in (self._options.get("resources") or {}).items() if k != "TPU"}
        plain = {"num_gpus": 0, "accelerator_type": None, "resources": resources}
        cluster = RayCluster(self._options | plain)
        return partial(write_parts_on, cluster.start, max(cluster._room(), 1))

    def announce(self) -> None:
        nodes, room = len(self._nodes()), self._room()
        notify(f"Cluster: Ray, {nodes} node{'s' * (nodes != 1)}, with room for {room} jobs")
        if not room:
            wanted = ", ".join(f"{count:g} {name}" for name, count in self._wanted.items() if count)
            notify(f"No node has {wanted}, so jobs wait until one joins.", warning=True)

    def _room(self) -> int:
        wanted = {name: count for name, count in self._wanted.items() if count} or {"CPU": 1}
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
    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            _connect(settings["init"])
        cluster.announce()
        yield cluster
    finally:
        if is_ours:
            ray.shutdown()


def _connect(settings: Mapping[str, Any]) -> None:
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


def write_parts_on(
    start: Start, room: int, experiment: Experiment, entry: CacheEntry, parts: Sequence[int]
) -> None:
    from tpuexp.data.writing import write_parts  # it loads Arrow

    # A share a job and not a part a job, since each job opens the source anew.
    jobs = min(room, len(parts))
    write = partial(write_parts, experiment.to_config(), entry.key)
    orders = [Order.of(partial(write, parts[n::jobs]), [entry.folder]) for n in range(jobs)]
    fleet, earlier = JobPool(start, orders, {}), entry.count_receipts()
    with Task(f"Preparing in {jobs} job{'s' * (jobs > 1)}", len(parts), "parts") as task:
        try:
            fleet.launch(range(jobs))
            while fleet.running:
                time.sleep(POLL_SECONDS)
                fleet.look()
                if new := entry.count_receipts() - earlier - task.done:
                    task.advance(new)
                    fleet.note_progress()
        finally:
            fleet.cancel()
            fleet.wait(5)
