"""Host 0's side: it gathers the other hosts, and drives the workers of all hosts as one."""

import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpuexp.catalog.trainer import HostGroup
from tpuexp.config.experiment import Experiment
from tpuexp.core.errors import JobError, UserError, first_line, some
from tpuexp.core.events import Task
from tpuexp.search.hosts.link import JOINING_SECONDS, LOST, RESUME, Link, Message, description
from tpuexp.search.workers.jobs import Job, Outcome
from tpuexp.search.workers.pool import Died, WorkerProcess

_SECONDS_TO_FAIL_TOO = 5  # most faults strike every host, and host 0 then has the traceback


class Leader:
    def __init__(self, group: HostGroup) -> None:
        self.group = group
        self.inbox: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        """Each message with its sender: a link, or this host's worker."""
        self.interruption: KeyboardInterrupt | None = None
        self._hosts: dict[Link, int] = {}
        self._links: list[Link] = []

    def gather(self) -> None:
        group = self.group
        deadline = time.monotonic() + JOINING_SECONDS
        with (
            self._listening(group.port) as server,
            Task("Waiting for the other hosts", group.hosts, "hosts", done=1) as task,
        ):
            server.settimeout(0.05)
            while absent := sorted(set(range(1, group.hosts)) - set(self._hosts.values())):
                if time.monotonic() > deadline:
                    raise UserError(
                        f"After {JOINING_SECONDS} seconds, these hosts have not come to "
                        f"{group.coordinator}: {some(list(map(str, absent)))}.",
                        "Run the same command on every host.",
                    )
                with suppress(TimeoutError):
                    self._links.append(Link(server.accept()[0], self._deliver))
                while not self.inbox.empty():
                    self._admit(*self.inbox.get())
                    task.advance(len(self._hosts) + 1 - task.done)

    def tell(self, kind: str, **facts: Any) -> None:
        for link in self._hosts:
            link.send(kind, **facts)

    def host_of(self, sender: Any, message: Any) -> int | None:
        """Which of the other hosts has sent it, if any. Raises if that host is lost."""
        host = self._hosts.get(sender)
        if host is not None and message["kind"] == LOST:
            raise JobError(f"Host {host} is lost: {message['reason']}.", RESUME)
        return host

    def group_for_workers(self) -> HostGroup:
        """With a port for JAX's own coordinator. Each new set of workers takes another."""
        with self._listening(0) as probe:
            return self.group.at_port(probe.getsockname()[1])

    def close(self, code: int, lines: list[str]) -> None:
        for link in self._links:
            link.send("end", code=code, lines=lines)
        for link in self._links:
            link.close()

    def _deliver(self, link: Link, message: Message) -> None:
        if message["kind"] == "interrupted" and link in self._hosts:
            os.kill(os.getpid(), signal.SIGTERM)  # so that all save and stop as after a signal here
        else:
            self.inbox.put((link, message))

    def _admit(self, link: Link, message: Message) -> None:
        self.host_of(link, message)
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
    """However it ends, the other hosts end likewise."""
    leader = Leader(group)
    code, lines = 0, list[str]()
    try:
        leader.gather()
        yield leader
    except KeyboardInterrupt as interruption:
        leader.interruption = interruption
        raise
    except (UserError, JobError) as error:
        code, lines = 2 if isinstance(error, UserError) else 1, str(error).splitlines()
        raise
    except Exception as error:
        code, lines = 1, [f"Host 0 has failed: {type(error).__name__}: {first_line(error)}"]
        raise
    finally:
        if leader.interruption:
            code = 128 + getattr(leader.interruption, "signal_number", signal.SIGINT)
        leader.close(code, lines)


class WorkersOfAllHosts:
    """After any failure all are replaced, since some may be waiting for the one that failed."""

    def __init__(
        self,
        leader: Leader,
        study: str,
        environment: Mapping[str, str],
        log: Path,
        inbox: "queue.SimpleQueue[Any]",
    ) -> None:
        self.job: Job | None = None
        self.deadline: float | None = None
        self._leader, self._study, self._inbox = leader, study, inbox
        self._environment, self._log = environment, log
        self._cause, self._evidence = "", ""
        self._is_stopping = self._is_closed = False
        self._start()

    def send(self, message: object) -> None:
        if isinstance(message, Job):
            if not self._is_usable:
                self._thread.join()
                self._start()
            message = replace(message, hosts=self._group)
            same = description(Experiment.from_config(message.config), message.data_digest)
            self._leader.tell(
                "train",
                port=self._group.port,
                label=message.label,
                study=self._study,
                overrides=message.overrides,
                description=same,
                goal=message.goal,
                measures_latency=message.measures_latency,
            )
        self._own.send(message)

    def ask_to_stop(self) -> None:
        self._is_stopping = True
        self._own.ask_to_stop()

    def end_for_hanging(self) -> None:
        self.deadline = None
        self._own.end_for_hanging()

    def cause_of_death(self) -> str:
        return self._cause

    def log_tail(self) -> str:
        return self._evidence

    def close(self, *, keep_log: bool) -> None:
        self._is_closed = True
        self._own.close(keep_log=keep_log)
        self._thread.join()

    def _start(self) -> None:
        self._group, self._is_usable = self._leader.group_for_workers(), True
        self._own = WorkerProcess(self._environment, self._log, self._leader.inbox)
        self._thread = threading.Thread(target=self._relay, daemon=True)
        self._thread.start()

    def _relay(self) -> None:
        try:
            last = self._until_trouble()
            self._is_usable = False
            self._inbox.put((self, self._settled(last)))
        except JobError as error:
            self._inbox.put((self, error))

    def _until_trouble(self) -> Any:
        """Pass on what this host's worker says. Returns its last word, or None if it has none."""
        deadline = None
        while True:
            try:
                timeout = deadline and max(deadline - time.monotonic(), 0)
                sender, message = self._leader.inbox.get(timeout=timeout)
            except queue.Empty:
                return None
            if self._leader.host_of(sender, message) is not None:
                if message.get("port") == self._group.port:  # and not of workers that are gone
                    deadline = deadline or time.monotonic() + _SECONDS_TO_FAIL_TOO
            elif sender is self._own:
                has_failed = isinstance(message, Outcome) and message.result.status == "failed"
                if has_failed or isinstance(message, Died | UserError):
                    return message
                self._inbox.put((self, message))

    def _settled(self, last: Any) -> Any:
        """Stop all workers, and tell the cause from its effects. Asking also finds a lost host."""
        if self._is_closed or (self._is_stopping and isinstance(last, Died)):
            self._leader.tell("stop", is_asked=False)
            return Died()
        if isinstance(last, Died):
            self._cause, self._evidence = self._own.cause_of_death(), self._own.log_tail()
        troubles = self._stop_others()
        self._own.close(keep_log=True)
        for host, trouble in sorted(troubles.items()):
            if trouble["kind"] == "refused" and not isinstance(last, UserError):
                return UserError(f"On host {host}: {trouble['lines'][0]}", *trouble["lines"][1:])
            # JAX aborts a worker whose peer has died.
            is_first_death = trouble["kind"] == "died" and (
                not isinstance(last, Died) or "SIGABRT" in self._cause
            )
            if last is None or is_first_death:
                self._cause = f"on host {host}, {trouble['reason']}"
                self._evidence = trouble["evidence"]
                return Died()
        return last or Died()

    def _stop_others(self) -> dict[int, Any]:
        self._leader.tell("stop", is_asked=True)
        answers: dict[int, Any] = {}
        while len(answers) < self._group.hosts - 1:
            sender, message = self._leader.inbox.get()
            host = self._leader.host_of(sender, message)
            if host is not None and message["kind"] == "stopped":
                answers[host] = message["trouble"]
        return {host: trouble for host, trouble in answers.items() if trouble}
