"""Downloads a file once, with progress."""

import hashlib
import threading
import urllib.request
from collections.abc import Sequence
from concurrent.futures import Future
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tpuexp.core import atomic
from tpuexp.core.errors import UserError, disk_full, first_line
from tpuexp.core.events import Task
from tpuexp.data.cache import build_lock, cache_root, digest_of

CONNECT_SECONDS = 10
_STALL_SECONDS = 60


def download(
    url: str, *, to: Path | None = None, sha256: str | None = None, hints: Sequence[str] = ()
) -> Path:
    """The local copy of `url`, in the cache unless `to` is given. `hints` follow any error."""
    name = Path(urlsplit(url).path).name or "download"
    target = to or cache_root(local=True) / "downloads" / digest_of(url) / name
    if target.is_file():
        return target
    with build_lock(target):
        if target.is_file():
            return target
        try:
            with atomic.replacing(target) as scratch:
                _fetch(url, scratch, f"Downloading {name}", sha256)
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", None) or first_line(error)
            failure = UserError(f"Cannot download {url}: {reason}.", *hints)
            raise disk_full(error) or failure from error
    return target


def _connect(url: str) -> Any:
    """A socket's own timeout leaves out the name lookup, and starts anew for each address."""
    response: Future[Any] = Future()

    def ask() -> None:
        try:
            # A new opener reads the proxy settings as they are now.
            response.set_result(urllib.request.build_opener().open(url, timeout=_STALL_SECONDS))
        except Exception as error:
            response.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        return response.result(CONNECT_SECONDS)
    except TimeoutError:
        raise TimeoutError(f"no answer in {CONNECT_SECONDS} seconds") from None


def _fetch(url: str, target: Path, label: str, sha256: str | None) -> None:
    if urlsplit(url).scheme not in ("http", "https"):
        raise ValueError("it is not an http or https address")
    digest = hashlib.sha256()
    with _connect(url) as response:
        size = int(response.headers.get("Content-Length") or 0) or None
        with target.open("wb") as file, Task(label, size, "bytes") as task:
            while block := response.read(1 << 18):
                digest.update(block)
                task.advance(file.write(block))
    if size and task.done != size:
        raise ValueError(f"the connection closed after {task.done:,.0f} of {size:,} bytes")
    if sha256 and digest.hexdigest() != sha256:
        raise ValueError("what arrived does not have the expected checksum")
