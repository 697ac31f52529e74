"""The side of every host but the first: it trains what it is told to, and keeps nothing."""

import queue
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpuexp.catalog.trainer import HostGroup
from tpuexp.config.composition import Composition
from tpuexp.config.experiment import Experiment
from tpuexp.core import atomic, interrupts
from tpuexp.core.errors import JobError, UserError, disk_full
from tpuexp.core.events import Notice, Task, emit, notify
from tpuexp.data.prepare import DataContext, prepare
from tpuexp.data.shards import Prepared
from tpuexp.search.hosts.link import (
    JOINING_SECONDS,
    LOST,
    RESUME,
    Link,
    Message,
    check_same,
    description,
)
from tpuexp.search.workers.jobs import Job, Outcome
from tpuexp.search.workers.pool import Died, WorkerProcess


def follow(group: HostGroup, studies: Mapping[str, Composition]) -> None:
    """Until host 0 ends. It raises what host 0 has raised."""
    with tempfile.TemporaryDirectory(prefix="tpuexp-") as scratch:
        _Follower(group, studies, Path(scratch)).run()


class _Follower:
    def __init__(self, group: HostGroup, studies: Mapping[str, Composition], scratch: Path) -> None:
        self._group, self._studies, self._scratch = group, studies, scratch
        self._data = DataContext()
        self._inbox: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self._link = Link(_connected(group), lambda *sent: self._inbox.put(sent))
        self._worker: WorkerProcess | None = None
        self._trouble: Message | None = None
        self._folders: list[Path] = []
        self._jobs = self._port = 0

    def run(self) -> None:
        self._link.send("hello", host=self._group.host, hosts=self._group.hosts)
        notify(f"Host {self._group.host} of {self._group.hosts}. Host 0 reports the results.")
        try:
            with suppress(UserError):  # it is reported with the first job
                self._prepare(next(iter(self._studies.values())).experiment)
            with interrupts.deferred() as is_interrupted:
                self._obey(is_interrupted)
        finally:
            self._stop_worker()
            self._link.close()

    def _prepare(self, experiment: Experiment) -> Prepared:
        experiment.model.fetch()
        return prepare(experiment, self._data)

    def _obey(self, is_interrupted: Callable[[], bool]) -> None:
        has_told = False
        while True:
            if is_interrupted() and not has_told:
                self._link.send("interrupted")
                has_told = True
            try:
                sender, message = self._inbox.get(timeout=0.1)
            except queue.Empty:
                continue
            if sender is self._worker:
                self._hear_worker(message)
            elif sender is not self._link:
                continue  # a worker that has been stopped
            elif message["kind"] == "train":
                self._train(message)
            elif message["kind"] == "stop":
                trouble = self._stop_worker()
                if message["is_asked"]:
                    self._link.send("stopped", trouble=trouble)
            elif message["kind"] == LOST:
                raise JobError(f"Host 0 is lost: {message['reason']}.", RESUME)
            elif message["kind"] == "end":
                return _end_like_host_0(message["code"], message["lines"])

    def _train(self, order: Message) -> None:
        self._port = order["port"]
        try:
            with interrupts.raising():  # preparing can take minutes
                job = self._job(order)
        except (UserError, OSError) as error:
            self._report("refused", lines=str(disk_full(error) or error).splitlines())
            return
        if self._worker is None:
            (environment,) = Experiment.from_config(job.config).trainer.worker_environments(1)
            self._worker = WorkerProcess(environment, self._scratch / "worker.log", self._inbox)
        self._worker.send(job)

    def _job(self, order: Message) -> Job:
        """From this host's own config and files, which may lie elsewhere than host 0's."""
        if order["study"] not in self._studies:
            raise UserError("The hosts were given different commands.")
        experiment = self._studies[order["study"]].variant(order["overrides"])
        prepared = self._prepare(experiment)
        check_same(order["description"], description(experiment, prepared.digest), self._group.host)
        self._jobs += 1
        self._folders.append(self._scratch / str(self._jobs))
        # Whether to prune it or to save it is host 0's to decide.
        return Job(
            label=order["label"],
            config=experiment.to_config(),
            data_key=prepared.key,
            data_digest=prepared.digest,
            feature_settings=prepared.features.network_settings(),
            goal=tuple(order["goal"]),
            folder=self._folders[-1],
            measures_latency=order["measures_latency"],
            hosts=self._group.at_port(order["port"]),
        )

    def _hear_worker(self, message: Any) -> None:
        if isinstance(message, Died):
            self._report_death()
        elif isinstance(message, UserError):
            self._report("refused", lines=str(message).splitlines())
        elif isinstance(message, Outcome):
            folder = self._folders.pop(0)
            if message.result.status == "failed":
                evidence = (folder / "train.log").read_text("utf-8")[-8000:]
                self._report("failed", reason=message.result.reason, evidence=evidence)
            atomic.remove(folder)
        elif isinstance(message, Notice) and message.is_for_all_trials:
            emit(message)

    def _report_death(self) -> None:
        assert self._worker
        self._report("died", reason=self._worker.cause_of_death(), evidence=self._worker.log_tail())

    def _report(self, kind: str, **facts: Any) -> None:
        if not self._trouble:
            self._trouble = {"kind": kind, **facts}
            self._link.send("trouble", port=self._port)

    def _stop_worker(self) -> Message | None:
        """Returns the first thing that went wrong with it."""
        if self._worker:
            if self._worker.has_ended:
                self._report_death()
            self._worker.close(keep_log=False)
        while self._folders:
            atomic.remove(self._folders.pop())
        trouble, self._trouble, self._worker = self._trouble, None, None
        return trouble


def _connected(group: HostGroup) -> socket.socket:
    deadline = time.monotonic() + JOINING_SECONDS
    with Task(f"Waiting for host 0 at {group.coordinator}"):
        while True:
            try:
                return socket.create_connection((group.address, group.port), timeout=10)
            except OSError as error:
                if time.monotonic() > deadline:
                    raise UserError(
                        f"After {JOINING_SECONDS} seconds, host 0 does not answer at "
                        f"{group.coordinator}: {error.strerror or error}.",
                        "Run the same command on every host.",
                    ) from error
                time.sleep(0.2)


def _end_like_host_0(code: int, lines: list[str]) -> None:
    if code > 128:
        raise interrupts.Interrupted(code - 128)
    if code:
        raise (UserError if code == 2 else JobError)(*lines)
