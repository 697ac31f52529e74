"""Host 0's side of the job: it gathers the other hosts, and tells them what to train."""

import os
import queue
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tpuexp.catalog.trainer import HostGroup
from tpuexp.core.errors import JobError, UserError, first_line, some
from tpuexp.core.events import Task
from tpuexp.search.hosts.link import JOINING_SECONDS, LOST, RESUME, Link, Message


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
