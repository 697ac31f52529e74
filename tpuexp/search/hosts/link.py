"""Connects two hosts, and says what they must have in common.

Messages are lines of JSON. Empty lines are heartbeats, so that a lost host is noticed.
"""

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata

from tpuexp.config.experiment import Experiment
from tpuexp.runs.identity import content_digests, identity
from tpuexp.typing import JsonObject

JOIN_SECONDS = 600
_SILENCE_SECONDS = 60.0
LOST = "lost"
"""The kind of the last message that a link delivers."""
RESUME_ADVICE = "Run the same command on every host again, and it resumes."
_MAX_LINE_BYTES = 1 << 24
_TRAINER_KEYS = ("devices", "precision", "accumulate")
_PACKAGES = ("tpuexp", "jax", "keras", "tensorflow")


class Link:
    """A connection to another host. It calls `deliver` for each message, on its own thread."""

    def __init__(
        self,
        connection: socket.socket,
        deliver: Callable[["Link", JsonObject], None],
        silence: float = _SILENCE_SECONDS,
    ) -> None:
        connection.settimeout(silence)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._silence = connection, silence
        self._sending, self._ended = threading.Lock(), threading.Event()
        threading.Thread(target=self._listen, args=(deliver,), daemon=True).start()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def send(self, kind: str, **fields: object) -> None:
        self._write(json.dumps({"kind": kind, **fields}).encode())

    def close(self) -> None:
        """Close, after a short wait for the other side, which might else lose our last message."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)
        self._ended.wait(timeout=2)
        self._connection.close()

    def _write(self, line: bytes) -> None:
        with self._sending, suppress(OSError):  # the listening thread reports the loss
            self._connection.sendall(line + b"\n")

    def _send_heartbeats(self) -> None:
        while not self._ended.wait(self._silence / 12):
            self._write(b"")

    def _listen(self, deliver: Callable[["Link", JsonObject], None]) -> None:
        reason = "its connection closed"
        try:
            with self._connection.makefile("rb") as lines:
                while line := lines.readline(_MAX_LINE_BYTES):
                    if line.strip():
                        message = json.loads(line)
                        # Anything but an object with a kind raises here.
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


def fingerprint(experiment: Experiment, data_digest: str) -> JsonObject:
    """Return what all hosts must have in common to train one model together."""
    values = identity(experiment, content_digests(experiment, data_digest))
    values |= {f"trainer.{key}": getattr(experiment.trainer, key) for key in _TRAINER_KEYS}
    for name in _PACKAGES:
        values[name] = next((found.version for found in metadata.distributions(name=name)), None)
    return dict(json.loads(json.dumps(values)))  # as another host will receive it
