"""A server as a process, and clients that each send a request as soon as the last is answered."""

import asyncio
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import psutil

_HEAD = b"POST /v1/models/default:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
_LOOKS = 6


@dataclass(frozen=True)
class Load:
    a_second: float
    median_ms: float
    errors: int
    megabytes: list[float]


@contextmanager
def server(folder: Path, *arguments: object) -> Iterator[tuple[int, int]]:
    """Its process id and port."""
    command = [sys.executable, *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = (re.search(r"Ready.*?:(\d+)/", line) for line in process.stdout or ())
            yield process.pid, int(next(filter(None, ready))[1])
        finally:
            process.terminate()
            process.communicate()


def loaded(running: tuple[int, int], bodies: Sequence[bytes], clients: int, seconds: float) -> Load:
    """Plain sockets, since an HTTP library would take as much of the cores as the server."""
    (pid, port), requests = running, cycle([_HEAD % len(body) + body for body in bodies])
    times, statuses, megabytes = [], [], []
    started = time.perf_counter()

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.perf_counter()) < started + seconds:
            writer.write(next(requests))
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            times.append(time.perf_counter() - sent)
            statuses.append(int(head.split()[1]))
        writer.close()

    async def watch() -> None:
        for _ in range(_LOOKS):
            await asyncio.sleep(seconds / _LOOKS)
            megabytes.append(psutil.Process(pid).memory_info().rss / 1e6)

    async def together() -> None:
        await asyncio.gather(watch(), *(client() for _ in range(clients)))

    asyncio.run(together())
    errors = sum(status != 200 for status in statuses)
    pace = len(times) / (time.perf_counter() - started)
    return Load(pace, 1000 * statistics.median(times), errors, megabytes)
