"""What a cluster does for us, and how one is reached.

The stock launchers give their keys, but their `launch` is not called. It blocks until all jobs end,
cannot cancel or replace one, and writes the whole config, password included, to disk.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

from tpuexp.config.launcher import Launcher
from tpuexp.data.prepare import ClusterWriter
from tpuexp.search.cluster.messages import Order, Report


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
