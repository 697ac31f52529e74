"""The side of every host but host 0: it trains the jobs that it is sent, and keeps no files."""

import queue
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from tpuexp.catalog.trainer import HostGroup
from tpuexp.config.composition import Composition
from tpuexp.config.experiment import Experiment
from tpuexp.core import atomic, interrupts
from tpuexp.core.errors import JobError, UserError, disk_full
from tpuexp.core.events import Notice, Task, emit, notify
from tpuexp.data.prepare import DataContext, prepare
from tpuexp.data.shards import Prepared
from tpuexp.search.hosts.link import JOIN_SECONDS, LOST, RESUME_ADVICE, Link, fingerprint
from tpuexp.search.workers.jobs import Died, Outcome, TrainingJob
from tpuexp.search.workers.process import Inbox, WorkerProcess
from tpuexp.typing import JsonObject


def follow(group: HostGroup, studies: Mapping[str, Composition]) -> None:
    """Work for host 0 until it ends, and then raise any error that it has raised."""
    with tempfile.TemporaryDirectory(prefix="tpuexp-") as scratch:
        _Follower(group, studies, Path(scratch)).run()


class _Follower:
    def __init__(self, group: HostGroup, studies: Mapping[str, Composition], scratch: Path) -> None:
        self._group, self._studies, self._scratch = group, studies, scratch
        self._data = DataContext()
        self._inbox = Inbox()
        self._link = Link(_connect(group), lambda *sent: self._inbox.put(sent))
        self._worker: WorkerProcess | None = None
        self._failure: JsonObject | None = None
        self._folders: list[Path] = []
        self._job_numbers, self._port = count(), 0

    def run(self) -> None:
        self._link.send("hello", host=self._group.host, hosts=self._group.hosts)
        notify(f"Host {self._group.host} of {self._group.hosts}. Host 0 reports the results.")
        try:
            with suppress(UserError):  # it is reported with the first job
                self._prepare(next(iter(self._studies.values())).experiment)
            with interrupts.deferred() as is_interrupted:
                self._serve(is_interrupted)
        finally:
            self._stop_worker()
            self._link.close()

    def _prepare(self, experiment: Experiment) -> Prepared:
        experiment.model.fetch()
        return prepare(experiment, self._data)

    def _serve(self, is_interrupted: Callable[[], bool]) -> None:
        has_sent_interrupt = False
        while True:
            if is_interrupted() and not has_sent_interrupt:
                self._link.send("interrupted")
                has_sent_interrupt = True
            try:
                sender, message = self._inbox.get(timeout=0.1)
            except queue.Empty:
                continue
            if sender is self._worker:
                self._on_worker_message(message)
            elif not isinstance(message, dict):
                continue  # from a worker that has been stopped
            elif message["kind"] == "train":
                self._train(message)
            elif message["kind"] == "stop":
                failure = self._stop_worker()
                if message["wants_reply"]:
                    self._link.send("stopped", failure=failure)
            elif message["kind"] == LOST:
                raise JobError(f"Host 0 is lost: {message['reason']}.", RESUME_ADVICE)
            elif message["kind"] == "end":
                return _raise_like_host_0(message["code"], message["lines"])

    def _train(self, request: JsonObject) -> None:
        self._port = request["port"]
        try:
            with interrupts.raising():  # preparing can take minutes
                job = self._job(request)
        except (UserError, OSError) as error:
            self._report("refused", lines=str(disk_full(error) or error).splitlines())
            return
        if self._worker is None:
            (environment,) = Experiment.from_config(job.config).trainer.worker_environments(1)
            self._worker = WorkerProcess(environment, self._scratch / "worker.log", self._inbox)
        self._worker.send(job)

    def _job(self, request: JsonObject) -> TrainingJob:
        """Build the job from this host's own config, since its files may have other paths."""
        if request["study"] not in self._studies:
            raise UserError("The hosts were given different commands.")
        experiment = self._studies[request["study"]].variant(request["overrides"])
        prepared = self._prepare(experiment)
        self._check_same(request["fingerprint"], fingerprint(experiment, prepared.digest))
        self._folders.append(self._scratch / str(next(self._job_numbers)))
        # Host 0 alone decides whether to prune or save the trial.
        return TrainingJob(
            label=request["label"],
            config=experiment.to_config(),
            data_key=prepared.key,
            data_digest=prepared.digest,
            feature_settings=prepared.features.network_settings(),
            goal=tuple(request["goal"]),
            folder=self._folders[-1],
            measures_latency=request["measures_latency"],
            hosts=self._group.at_port(request["port"]),
        )

    def _check_same(self, first: JsonObject, own: JsonObject) -> None:
        differences = [
            f"  {key}: {first.get(key)} on host 0, {own.get(key)} on host {self._group.host}"
            for key in first | own
            if first.get(key) != own.get(key)
        ]
        if differences:
            advice = "Run the same command on each, with the same files and versions."
            raise UserError("The hosts differ:", *differences[:6], advice)

    def _on_worker_message(self, message: object) -> None:
        if isinstance(message, Died):
            self._report("died", reason=message.cause, log_tail=message.log_tail)
        elif isinstance(message, UserError):
            self._report("refused", lines=str(message).splitlines())
        elif isinstance(message, Outcome):
            folder = self._folders.pop(0)
            if message.result.status == "failed":
                log_tail = (folder / "train.log").read_text("utf-8")[-8000:]
                self._report("failed", reason=message.result.reason, log_tail=log_tail)
            atomic.remove(folder)
        elif isinstance(message, Notice) and message.is_for_all_trials:
            emit(message)

    def _report(self, kind: str, **fields: object) -> None:
        """Keep the first failure, and alert host 0, which asks for it when it stops the worker."""
        if not self._failure:
            self._failure = {"kind": kind, **fields}
            self._link.send("failure", port=self._port)

    def _stop_worker(self) -> JsonObject | None:
        """Stop the worker, and return its first failure, if any."""
        if self._worker:
            if self._worker.process.poll() is not None:  # its last message is still in the inbox
                self._on_worker_message(self._worker.death())
            self._worker.close(keep_log=False)
        while self._folders:
            atomic.remove(self._folders.pop())
        failure, self._failure, self._worker = self._failure, None, None
        return failure


def _connect(group: HostGroup) -> socket.socket:
    deadline = time.monotonic() + JOIN_SECONDS
    with Task(f"Waiting for host 0 at {group.coordinator}"):
        while True:
            try:
                return socket.create_connection((group.address, group.port), timeout=10)
            except OSError as error:
                if time.monotonic() > deadline:
                    raise UserError(
                        f"After {JOIN_SECONDS} seconds, host 0 does not answer at "
                        f"{group.coordinator}: {error.strerror or error}.",
                        "Run the same command on every host.",
                    ) from error
                time.sleep(0.2)


def _raise_like_host_0(code: int, lines: list[str]) -> None:
    if code > 128:
        raise interrupts.Interrupted(code - 128)
    if code == 2:
        raise UserError(*lines)
    if code:
        raise JobError(*lines)
