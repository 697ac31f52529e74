"""The workers of all hosts, which a supervisor on host 0 handles as one."""

import queue
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpuexp.config.experiment import Experiment
from tpuexp.core.errors import JobError, UserError
from tpuexp.search.hosts.agreement import description
from tpuexp.search.hosts.leader import Leader
from tpuexp.search.workers.jobs import Job, Outcome
from tpuexp.search.workers.worker_process import Died, WorkerProcess

_SECONDS_TO_FAIL_TOO = 5  # most faults strike every host, and host 0 then has the traceback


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
