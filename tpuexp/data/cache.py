"""The cache: folders of files under a key, each valid once its manifest is written."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

import platformdirs
from filelock import FileLock, Timeout

from tpuexp.core import atomic
from tpuexp.core.errors import UserError, disk_full, first_line
from tpuexp.core.events import notify
from tpuexp.data.holds import holder_of
from tpuexp.runs.remote.store import opening_url
from tpuexp.typing import JsonObject

if TYPE_CHECKING:
    from upath import UPath

FORMAT = 1
VARIABLE = "TPUEXP_CACHE"


def path_or_url(location: str) -> Path:
    """Return an absolute path, or for a URL such as `gs://...` an object with a path's methods.

    Raises:
        UserError: No installed file system serves the URL's protocol.
    """
    if "://" not in location:
        return Path(location).expanduser().absolute()
    from upath import UPath

    with opening_url(location):
        remote = UPath(location)
        _ = remote.fs  # fails now if the protocol is unknown
    return cast(Path, remote)


def is_url(path: Path) -> bool:
    return "://" in str(path)


def cache_root(*, local: bool = False) -> Path:
    """Return the cache folder. With `local`, the user's own replaces one that is at a URL."""
    location = os.environ.get(VARIABLE, "")
    if not location or (local and "://" in location):
        return platformdirs.user_cache_path("tpuexp")
    return path_or_url(location)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def hold(entry: Path) -> None:
    """Keep an entry in the cache while this job runs. Call it before looking at the entry."""
    holder_of(cache_root(local=True)).hold(entry)


@contextmanager
def build_lock(target: Path, *, wait: bool = True) -> Iterator[bool]:
    """Lock `target`, so that several processes that need it build it only once.

    Yields whether this process may build it, which is always so with `wait`.
    """
    # An object store has no locks, and needs none: every builder writes the same bytes.
    lock = None if is_url(target) else FileLock(target.with_name(f".{target.name}.lock"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if lock:
            with suppress(Timeout):
                lock.acquire(timeout=2 if wait else 0)
            if wait and not lock.is_locked:
                notify(f"Waiting for another process, which is writing {target}")
                lock.acquire()
    except OSError as error:
        raise disk_full(error) or UserError(
            f"Cannot write to the cache at {target.parent}: {error.strerror or error}.",
            f"Set {VARIABLE} to a folder that you can write to.",
        ) from error
    try:
        yield lock is None or lock.is_locked
    finally:
        if lock:
            lock.release()


class CacheEntry:
    """One folder of the cache. Call `start`, `write` its files, and then `commit` it.

    Making this object holds the entry, so that it is not evicted while the job runs.
    """

    def __init__(self, kind: str, key: str) -> None:
        self.key = key
        self.folder = cache_root() / f"{kind}-v{FORMAT}" / key
        self._manifest = self.folder / "manifest.json"
        self._files: dict[str, JsonObject] = {}
        hold(self.folder)

    def read(self) -> JsonObject | None:
        """Return what `commit` recorded, or None if the entry is missing or damaged."""
        manifest = self._read_intact(self._manifest)
        return manifest.get("content") if manifest else None

    def start(self) -> None:
        """Get ready to write. Call it under `build_lock(entry.folder)`."""
        if self._manifest.exists():
            notify(f"The cache entry {self.folder} is damaged, and is built again.", warning=True)
            self._manifest.unlink()
        self.folder.mkdir(parents=True, exist_ok=True)
        if not is_url(self.folder):
            atomic.remove_partial(self.folder)

    def write(self, name: str, blocks: Iterable[bytes]) -> str:
        """Write one file and return its digest. Several threads may do so at once."""
        digest = hashlib.sha256()
        with _replacing(self.folder / name) as scratch, scratch.open("wb") as file:
            for block in blocks:
                digest.update(block)
                file.write(block)
        self._files[name] = {"sha256": digest.hexdigest(), "stamp": _stamp(self.folder / name)}
        return digest.hexdigest()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a local path for a library to write one file to."""
        with _replacing(self.folder / name) as scratch:
            yield scratch
            with scratch.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        self._files[name] = {"sha256": digest, "stamp": _stamp(self.folder / name)}

    def remove(self, name: str) -> None:
        """Delete a file that was needed only while the entry was built."""
        del self._files[name]
        (self.folder / name).unlink(missing_ok=True)

    def write_receipt(self, name: str, files: Iterable[str], content: JsonObject) -> None:
        """Record that some files are done, so that a build that is cut off need not redo them."""
        receipt = {"files": {file: self._files[file] for file in files}, "content": content}
        with _replacing(self._receipt(name)) as scratch:
            scratch.write_text(json.dumps(receipt), encoding="utf-8")

    def read_receipt(self, name: str) -> JsonObject | None:
        """Return what `write_receipt` recorded, or None. Its files then count as written."""
        receipt = self._read_intact(self._receipt(name))
        if receipt is None:
            return None
        self._files |= receipt["files"]
        return dict(receipt["content"])

    def count_receipts(self) -> int:
        if is_url(self.folder):  # other machines write them, and fsspec keeps listings
            cast("UPath", self.folder).fs.invalidate_cache()
        return sum(1 for _ in self.folder.glob(self._receipt("*").name))

    def commit(self, content: JsonObject, about: str = "") -> None:
        """Write the manifest, which makes the entry valid. `tpuexp cache` shows `about`."""
        manifest = {"format": FORMAT, "about": about, "files": self._files, "content": content}
        with _replacing(self._manifest) as scratch:
            scratch.write_text(json.dumps(manifest), encoding="utf-8")
        for receipt in list(self.folder.glob(self._receipt("*").name)):
            receipt.unlink(missing_ok=True)

    def _receipt(self, name: str) -> Path:
        return self.folder / f"receipt-{name}.json"

    def _read_intact(self, listing: Path) -> JsonObject | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            content: JsonObject = json.loads(listing.read_text(encoding="utf-8"))
            if all(self._is_intact(name, facts) for name, facts in content["files"].items()):
                return content
        return None

    def _is_intact(self, name: str, facts: JsonObject) -> bool:
        file = self.folder / name
        if _stamp(file) == facts["stamp"]:
            return True
        with file.open("rb") as content:
            return bool(hashlib.file_digest(content, "sha256").hexdigest() == facts["sha256"])


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yield a local scratch file, which takes the place of `path` on success."""
    if not is_url(path):
        with atomic.replacing(path) as scratch:
            yield scratch
        return
    with tempfile.TemporaryDirectory(prefix="tpuexp-") as folder:
        scratch = Path(folder, "upload")
        yield scratch
        remote = cast("UPath", path)
        try:
            atomic.upload(scratch, remote.fs, remote.path)
        except Exception as error:  # each file system has errors of its own
            raise disk_full(error) or UserError(
                f"Cannot write {path}: {first_line(error)}",
                "Check that this machine's account has access to it. The same command resumes.",
            ) from error


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """Return the bytes that the cache holds under `key`, calling `build` to make them if needed.

    The key is any value that JSON can hold, and must include all that the result depends on.
    """
    entry = CacheEntry("notes", digest_of(key))
    if entry.read() is None:
        with build_lock(entry.folder):
            if entry.read() is None:
                content = build()
                entry.start()
                entry.write("content", [content])
                entry.commit({})
                return content
    return (entry.folder / "content").read_bytes()


def _stamp(file: Path) -> list[float]:
    status = file.stat()
    return [status.st_size, status.st_mtime]
