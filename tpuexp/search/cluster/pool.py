"""Connects to a cluster and keeps its jobs running, replacing any that is lost.

Hydra's stock launchers supply their config keys, but their `launch` is not called. It blocks until
all jobs end, cannot cancel or replace one, and writes the whole config, with its password, to disk.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from tpuexp.config.launcher import Launcher
from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.data.prepare import ClusterWriter
from tpuexp.search.cluster.jobs import POLL_SECONDS, JobResult, JobSpec

_ATTEMPTS = 3
_PROGRESS_SECONDS = 600  # a job that was stopped after this long has made progress on its trial


class RemoteJob(Protocol):
    def result(self) -> JobResult | None:
        """Return how the job ended, or None while it is queued or running."""

    def cancel(self) -> None: ...


class Cluster(Protocol):
    def start(self, specs: Sequence[JobSpec], secrets: Mapping[str, str]) -> Sequence[RemoteJob]:
        """Submit the jobs. `secrets` are environment variables that must not reach any file."""

    def shard_writer(self) -> ClusterWriter | None:
        """Return a function that prepares data on the cluster, if the cluster supports that."""


@contextmanager
def connected(launcher: Launcher) -> Iterator[Cluster]:
    """Connect to the launcher's cluster, importing its library only now."""
    if launcher.kind == "ray":
        from tpuexp.search.cluster.on_ray import ray_cluster

        with ray_cluster(launcher) as cluster:
            yield cluster
    else:
        from tpuexp.search.cluster.on_submitit import SubmititCluster

        yield SubmititCluster(launcher)


class JobPool:
    """Runs a job for each spec. Jobs are numbered by their position in `specs`."""

    def __init__(self, cluster: Cluster, specs: Sequence[JobSpec], secrets: Mapping[str, str]):
        self._cluster, self.specs, self._secrets = cluster, specs, secrets
        self.running: dict[int, RemoteJob] = {}
        self.results: dict[int, Any] = {}
        self.has_lost_jobs = False
        self._start_times: dict[int, float] = {}
        self._losses = 0

    def launch(self, numbers: Sequence[int]) -> None:
        jobs = self._cluster.start([self.specs[number] for number in numbers], self._secrets)
        self.running |= zip(numbers, jobs, strict=True)
        self._start_times |= dict.fromkeys(numbers, time.monotonic())

    def note_progress(self) -> None:
        """Reset the count of lost jobs, so that only losses in a row end the sweep."""
        self._losses = 0

    def poll(self, *, replace_lost: bool = True) -> None:
        """Collect the jobs that have ended, and raise any `UserError` that one has met."""
        for number, job in list(self.running.items()):
            if (result := job.result()) is None:
                continue
            del self.running[number]
            if result.state == "done":
                self.results[number] = result.value
            elif replace_lost and result.state == "refused":
                raise UserError(*result.lines)
            elif replace_lost:
                job.cancel()  # or Slurm might run it again, beside its replacement
                has_lasted = time.monotonic() - self._start_times[number] > _PROGRESS_SECONDS
                if not (result.state == "stopped" and has_lasted):
                    self._losses += 1
                self._replace(number, result.lines)

    def wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self.running and time.monotonic() < until:
            time.sleep(POLL_SECONDS / 5)
            self.poll(replace_lost=False)

    def cancel(self) -> None:
        for job in self.running.values():
            job.cancel()

    def _replace(self, number: int, reasons: Sequence[str]) -> None:
        self.has_lost_jobs = True
        if self._losses >= _ATTEMPTS * len(self.specs):
            raise UserError(
                f"{self._losses} jobs in a row were lost, with no progress. The last:",
                *(f"  {reason}" for reason in reasons),
                "Each node needs this tpuexp with its extras, and the shared folders.",
                "What had finished is intact, and the same command resumes.",
            )
        notify(f"Job {number} was lost ({reasons[0]}), and is started again.", warning=True)
        self.launch([number])
