"""Host 0's side: it gathers the other hosts, and drives the workers of all hosts as one."""

import math
import os
import queue
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tpuexp.catalog.feature import Direction
from tpuexp.catalog.trainer import HostGroup
from tpuexp.config.experiment import Experiment
from tpuexp.core import interrupts
from tpuexp.core.errors import JobError, UserError, first_line, some
from tpuexp.core.events import Event, Task, emit
from tpuexp.data.shards import Prepared
from tpuexp.runs.result import RunResult
from tpuexp.runs.run_folder import RunFolder
from tpuexp.search.hosts.link import JOIN_SECONDS, LOST, RESUME_ADVICE, Link, fingerprint
from tpuexp.search.workers.jobs import Died, Outcome, TrainingJob
from tpuexp.search.workers.pool import SAVE_SECONDS
from tpuexp.search.workers.process import Inbox, Worker, WorkerProcess
from tpuexp.typing import JsonObject

_GRACE_SECONDS = 5  # most failures occur on every host, and host 0 then has the traceback


class Leader:
    """Host 0's links to all other hosts."""

    def __init__(self, group: HostGroup) -> None:
        self.group = group
        self.inbox = Inbox()
        """Receives from the links to other hosts, and from this host's worker."""
        self.interruption: KeyboardInterrupt | None = None
        self._hosts: dict[Link, int] = {}
        self._links: list[Link] = []

    def gather(self) -> None:
        """Wait until every other host has connected."""
        group = self.group
        deadline = time.monotonic() + JOIN_SECONDS
        with (
            self._listening(group.port) as server,
            Task("Waiting for the other hosts", group.hosts, "hosts", done=1) as task,
        ):
            server.settimeout(0.05)
            while absent := sorted(set(range(1, group.hosts)) - set(self._hosts.values())):
                if time.monotonic() > deadline:
                    raise UserError(
                        f"After {JOIN_SECONDS} seconds, these hosts have not come to "
                        f"{group.coordinator}: {some(list(map(str, absent)))}.",
                        "Run the same command on every host.",
                    )
                with suppress(TimeoutError):
                    self._links.append(Link(server.accept()[0], self._deliver))
                while not self.inbox.empty():
                    link, message = self.inbox.get()
                    assert isinstance(link, Link) and isinstance(message, dict)
                    self._register(link, message)
                    task.advance(len(self._hosts) + 1 - task.done)

    def broadcast(self, kind: str, **fields: object) -> None:
        for link in self._hosts:
            link.send(kind, **fields)

    def host_of(self, sender: object, message: JsonObject) -> int | None:
        """Return the number of the host that sent a message, or raise if that host is lost."""
        host = self._hosts.get(sender) if isinstance(sender, Link) else None
        if host is not None and message["kind"] == LOST:
            raise JobError(f"Host {host} is lost: {message['reason']}.", RESUME_ADVICE)
        return host

    def group_for_workers(self) -> HostGroup:
        """Return the hosts with a free port for JAX's coordinator, for a new set of workers."""
        with self._listening(0) as probe:
            return self.group.at_port(probe.getsockname()[1])

    def close(self, code: int, lines: list[str]) -> None:
        for link in self._links:
            link.send("end", code=code, lines=lines)
        for link in self._links:
            link.close()

    def _deliver(self, link: Link, message: JsonObject) -> None:
        if message["kind"] == "interrupted" and link in self._hosts:
            os.kill(os.getpid(), signal.SIGTERM)  # all hosts then save and stop together
        else:
            self.inbox.put((link, message))

    def _register(self, link: Link, message: JsonObject) -> None:
        self.host_of(link, message)  # raises if a host that had joined is lost
        if message["kind"] != "hello":
            return
        host, hosts = message["host"], message["hosts"]
        if hosts != self.group.hosts:
            raise UserError(
                f"trainer.hosts is {self.group.hosts} on host 0, and {hosts} on {host}."
            )
        if host in self._hosts.values():
            raise UserError(f"Two hosts have trainer.host={host}. Each needs its own number.")
        self._hosts[link] = host

    def _listening(self, port: int) -> socket.socket:
        try:
            return socket.create_server((self.group.bind_address, port))
        except OSError as error:
            raise UserError(
                f"Host 0 cannot listen at {self.group.coordinator}: {error.strerror or error}.",
                "Only one host may have trainer.host=0. Or choose another trainer.coordinator.",
            ) from error


@contextmanager
def leading(group: HostGroup) -> Iterator[Leader]:
    """Gather the hosts. When the block ends, they all exit with the same code and error."""
    leader = Leader(group)
    code, lines = 0, list[str]()
    try:
        leader.gather()
        yield leader
    except KeyboardInterrupt as interruption:
        leader.interruption = interruption
        raise
    except (UserError, JobError) as error:
        code = 2 if isinstance(error, UserError) else 1
        lines = str(error).splitlines()
        raise
    except Exception as error:
        code, lines = 1, [f"Host 0 has failed: {type(error).__name__}: {first_line(error)}"]
        raise
    finally:
        if leader.interruption:
            code = 128 + getattr(leader.interruption, "signal_number", signal.SIGINT)
        leader.close(code, lines)


class MultiHostWorker(Worker):
    """One worker process on each host, which a `WorkerPool` treats as a single worker.

    After any failure all are replaced, since some may be waiting for the one that failed.
    """

    def __init__(
        self, leader: Leader, study: str, environment: Mapping[str, str], log: Path, inbox: Inbox
    ) -> None:
        self._leader, self._study, self._inbox = leader, study, inbox
        self._environment, self._log = environment, log
        self._is_stopping = self._is_closed = False
        self._start()

    def send(self, message: object) -> None:
        if isinstance(message, TrainingJob):
            if not self._is_usable:
                self._thread.join()
                self._start()
            message = replace(message, hosts=self._group)
            expected = fingerprint(Experiment.from_config(message.config), message.data_digest)
            self._leader.broadcast(
                "train",
                port=self._group.port,
                label=message.label,
                study=self._study,
                overrides=message.overrides,
                fingerprint=expected,
                goal=message.goal,
                measures_latency=message.measures_latency,
            )
        self._local.send(message)

    def ask_to_stop(self) -> None:
        self._is_stopping = True
        self._local.ask_to_stop()

    def kill_for_timeout(self) -> None:
        self._local.kill_for_timeout()

    def close(self, *, keep_log: bool) -> None:
        self._is_closed = True
        self._local.close(keep_log=keep_log)
        self._thread.join()

    def _start(self) -> None:
        self._group, self._is_usable = self._leader.group_for_workers(), True
        self._local = WorkerProcess(self._environment, self._log, self._leader.inbox)
        self._thread = threading.Thread(target=self._relay, daemon=True)
        self._thread.start()

    def _relay(self) -> None:
        try:
            last = self._relay_until_failure()
            self._is_usable = False
            self._inbox.put((self, self._stop_and_diagnose(last)))
        except JobError as error:
            self._inbox.put((self, error))

    def _relay_until_failure(self) -> object:
        """Forward the local worker's messages. Return its failure, or None for another host's."""
        deadline = None
        while True:
            try:
                timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
                sender, message = self._leader.inbox.get(timeout=timeout)
            except queue.Empty:
                return None
            if sender is self._local:
                has_failed = isinstance(message, Outcome) and message.result.status == "failed"
                if has_failed or isinstance(message, Died | UserError):
                    return message
                self._inbox.put((self, message))
            elif isinstance(message, dict):
                host = self._leader.host_of(sender, message)
                # A failure with another port is that of workers which have been replaced.
                if host and deadline is None and message.get("port") == self._group.port:
                    deadline = time.monotonic() + _GRACE_SECONDS

    def _stop_and_diagnose(self, last: object) -> object:
        """Stop all workers, and return the failure that came first and caused the others."""
        if self._is_closed or (self._is_stopping and isinstance(last, Died)):
            self._leader.broadcast("stop", wants_reply=False)
            return last
        failures = self._stop_others()
        self._local.close(keep_log=True)
        for host, failure in sorted(failures.items()):
            if failure["kind"] == "refused" and not isinstance(last, UserError):
                return UserError(f"On host {host}: {failure['lines'][0]}", *failure["lines"][1:])
            # JAX aborts a worker whose peer has died.
            died_by_itself = isinstance(last, Died) and "SIGABRT" not in last.cause
            if last is None or (failure["kind"] == "died" and not died_by_itself):
                return Died(f"on host {host}, {failure['reason']}", failure["log_tail"])
        return last or Died("a worker on another host has failed")

    def _stop_others(self) -> dict[int, JsonObject]:
        """Stop the other hosts' workers, and return their failures. A lost host raises."""
        self._leader.broadcast("stop", wants_reply=True)
        failures: dict[int, JsonObject | None] = {}
        while len(failures) < self._group.hosts - 1:
            sender, message = self._leader.inbox.get()
            if isinstance(message, dict):
                host = self._leader.host_of(sender, message)
                if host is not None and message["kind"] == "stopped":
                    failures[host] = message["failure"]
        return {host: failure for host, failure in failures.items() if failure}


def train_on_hosts(
    leader: Leader,
    experiment: Experiment,
    prepared: Prepared,
    goal: tuple[str, Direction],
    folder: RunFolder,
    notices: list[str],
) -> RunResult:
    """Train a single run, outside any sweep."""
    job = TrainingJob(
        label="The run",
        config=experiment.to_config(),
        data_key=prepared.key,
        data_digest=prepared.digest,
        feature_settings=prepared.features.network_settings(),
        goal=goal,
        folder=folder.path,
        earlier_notices=notices,
    )
    (environment,) = experiment.trainer.worker_environments(1)
    inbox = Inbox()
    with tempfile.TemporaryDirectory(prefix="tpuexp-") as scratch:
        workers = MultiHostWorker(leader, "", environment, Path(scratch, "worker.log"), inbox)
        try:
            with interrupts.deferred() as is_interrupted:
                workers.send(job)
                ending = _relay_events(workers, inbox, is_interrupted)
        finally:
            workers.close(keep_log=False)
    if isinstance(ending, Outcome):
        return ending.result
    if not folder.is_started:
        last_lines = (f"  {line[:200]}" for line in ending.log_tail.splitlines()[-5:])
        raise JobError(f"The run did not start: {ending.cause}.", *last_lines)
    ending.log_to(folder.path)
    more = f"There is more in {folder.log_file}."
    raise JobError(f"The run was cut off: {ending.cause}.", more, RESUME_ADVICE)


def _relay_events(
    workers: MultiHostWorker, inbox: Inbox, is_interrupted: Callable[[], bool]
) -> Outcome | Died:
    """Show the worker's events as this process's own, until it has an outcome or dies."""
    deadline = math.inf
    while time.monotonic() < deadline:
        if is_interrupted() and deadline == math.inf:
            workers.ask_to_stop()
            deadline = time.monotonic() + SAVE_SECONDS
        try:
            _, message = inbox.get(timeout=0.1)
        except queue.Empty:
            continue
        if isinstance(message, Outcome | Died):
            return message
        if isinstance(message, UserError | JobError):
            raise message
        if isinstance(message, Event):
            emit(message)
    return Died("its worker did not stop when it was asked to")
