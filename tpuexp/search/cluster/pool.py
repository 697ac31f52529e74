"""Connects to a cluster and keeps its jobs running, replacing any that is lost.

Hydra's stock launchers supply their config keys, but their `launch` is not called. It blocks until
all jobs end, cannot cancel or replace one, and writes the whole config, with its password, to disk.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from tpuexp.config.launcher import Launcher
from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.data.prepare import ClusterWriter
from tpuexp.search.cluster.jobs import POLL_SECONDS, Order, Report


class RemoteJob(Protocol):
    def report(self) -> Report | None:
        """None while it waits or runs."""

    def cancel(self) -> None: ...


class Cluster(Protocol):
    def start(self, orders: Sequence[Order], secrets: Mapping[str, str]) -> Sequence[RemoteJob]:
        """`secrets` are environment variables that must reach no file."""

    def spread(self) -> ClusterWriter | None:
        """How to prepare data on it, if it does that."""


@contextmanager
def connected(launcher: Launcher) -> Iterator[Cluster]:
    if launcher.kind == "ray":
        from tpuexp.search.cluster.on_ray import ray_cluster

        with ray_cluster(launcher) as cluster:
            yield cluster
    else:
        from tpuexp.search.cluster.on_submitit import SubmititCluster

        yield SubmititCluster(launcher)


Start = Callable[[Sequence[Order], Mapping[str, str]], Sequence[RemoteJob]]

_TRIES = 3
_WORTHWHILE_SECONDS = 600  # a job that saved after this long has moved its trial on


class JobPool:
    def __init__(self, start: Start, orders: Sequence[Order], secrets: Mapping[str, str]) -> None:
        self._start, self.orders, self._secrets = start, orders, secrets
        self.running: dict[int, RemoteJob] = {}
        self.results: dict[int, Any] = {}
        self.has_lost_jobs = False
        self._began: dict[int, float] = {}
        self._losses = 0

    def launch(self, numbers: Sequence[int]) -> None:
        jobs = self._start([self.orders[number] for number in numbers], self._secrets)
        self.running |= zip(numbers, jobs, strict=True)
        self._began |= dict.fromkeys(numbers, time.monotonic())

    def note_progress(self) -> None:
        self._losses = 0

    def look(self, *, replaces: bool = True) -> None:
        """Collect the jobs that have ended. A mistake that one of them met is raised."""
        for number, job in list(self.running.items()):
            if (report := job.report()) is None:
                continue
            del self.running[number]
            if report.state == "done":
                self.results[number] = report.value
            elif replaces and report.state == "refused":
                raise UserError(*report.lines)
            elif replaces:
                job.cancel()  # or Slurm might run it again, beside its replacement
                has_lasted = time.monotonic() - self._began[number] > _WORTHWHILE_SECONDS
                self._losses += not (report.state == "stopped" and has_lasted)
                self._replace(number, report.lines)

    def wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self.running and time.monotonic() < until:
            time.sleep(POLL_SECONDS / 5)
            self.look(replaces=False)

    def cancel(self) -> None:
        for job in self.running.values():
            job.cancel()

    def _replace(self, number: int, reasons: Sequence[str]) -> None:
        self.has_lost_jobs = True
        if self._losses >= _TRIES * len(self.orders):
            raise UserError(
                f"{self._losses} jobs in a row were lost, with no progress. The last:",
                *(f"  {reason}" for reason in reasons),
                "Each node needs this tpuexp with its extras, and the shared folders.",
                "What had finished is intact, and the same command resumes.",
            )
        notify(f"Job {number} was lost ({reasons[0]}), and is started again.", warning=True)
        self.launch([number])
