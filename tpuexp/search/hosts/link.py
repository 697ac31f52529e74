"""Connects two hosts, and checks that they were given the same experiment.

Messages are lines of JSON. Empty lines are heartbeats, so that a lost host is noticed.
"""

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any

from tpuexp.config.experiment import Experiment
from tpuexp.core.errors import UserError
from tpuexp.runs.identity import content_digests, identity

Message = dict[str, Any]

JOINING_SECONDS = 600
SILENCE_SECONDS = 60.0
LOST = "lost"
"""The kind of the last message that a link delivers."""
RESUME = "Run the same command on every host again, and it resumes."
_LONGEST_LINE = 1 << 24


class Link:
    def __init__(
        self,
        connection: socket.socket,
        deliver: Callable[["Link", Message], None],
        silence: float = SILENCE_SECONDS,
    ) -> None:
        """`deliver` is called on a thread of the link's own."""
        connection.settimeout(silence)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._silence = connection, silence
        self._sending, self._ended = threading.Lock(), threading.Event()
        threading.Thread(target=self._listen, args=(deliver,), daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()

    def send(self, kind: str, **facts: Any) -> None:
        self._write(json.dumps({"kind": kind, **facts}).encode())

    def close(self) -> None:
        """Waits a moment for the other side to close too, or it might lose our last message."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)
        self._ended.wait(timeout=2)
        self._connection.close()

    def _write(self, line: bytes) -> None:
        with self._sending, suppress(OSError):  # the listener will tell of it
            self._connection.sendall(line + b"\n")

    def _beat(self) -> None:
        while not self._ended.wait(self._silence / 12):
            self._write(b"")

    def _listen(self, deliver: Callable[["Link", Message], None]) -> None:
        reason = "its connection closed"
        try:
            with self._connection.makefile("rb") as lines:
                while line := lines.readline(_LONGEST_LINE):
                    if line.strip():
                        message = json.loads(line)
                        deliver(self, {**message, "kind": message["kind"]})
        except TimeoutError:
            reason = f"it has been silent for {self._silence:g} seconds"
        except OSError:
            pass
        except (ValueError, TypeError, KeyError):
            reason = "it is not tpuexp"
        self._ended.set()
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        deliver(self, {"kind": LOST, "reason": reason})


_TRAINER_KEYS = ("devices", "precision", "accumulate")
_PACKAGES = ("tpuexp", "jax", "keras", "tensorflow")


def description(experiment: Experiment, data_digest: str) -> dict[str, Any]:
    values = identity(experiment, content_digests(experiment, data_digest))
    values |= {f"trainer.{key}": getattr(experiment.trainer, key) for key in _TRAINER_KEYS}
    for name in _PACKAGES:
        values[name] = next((found.version for found in metadata.distributions(name=name)), None)
    return dict(json.loads(json.dumps(values)))  # as it will arrive


def check_same(first: dict[str, Any], own: dict[str, Any], host: int) -> None:
    differences = [
        f"  {key}: {first.get(key)} on host 0, {own.get(key)} on host {host}"
        for key in first | own
        if first.get(key) != own.get(key)
    ]
    if differences:
        raise UserError(
            "The hosts differ:",
            *differences[:6],
            "Run the same command on each, with the same files and versions.",
        )
