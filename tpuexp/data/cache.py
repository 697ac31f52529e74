"""The cache: folders of files under a key, which count only once their manifest is written."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import platformdirs
from filelock import FileLock, Timeout

from tpuexp.core import atomic
from tpuexp.core.errors import UserError, disk_full, first_line
from tpuexp.core.events import notify

FORMAT = 1
VARIABLE = "TPUEXP_CACHE"


def path_or_url(location: str) -> Path:
    """A local path, or an object with the same methods for a URL such as `gs://`."""
    if "://" not in location:
        return Path(location).expanduser().absolute()
    from upath import UPath

    try:
        remote = UPath(location)
        _ = remote.fs
    except (ImportError, ValueError) as error:
        mend = ["In tpuexp's folder: pip install '.[gcs]'"] if location.startswith("gs:") else []
        raise UserError(f"Cannot open {location}: {first_line(error)}", *mend) from error
    return cast(Path, remote)


def is_url(path: Path) -> bool:
    return "://" in str(path)


def cache_root(*, local: bool = False) -> Path:
    """With `local`, a remote cache gives way to the user's: archives unpack on a disk."""
    location = os.environ.get(VARIABLE, "")
    if not location or (local and "://" in location):
        return platformdirs.user_cache_path("tpuexp")
    return path_or_url(location)


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


@contextmanager
def build_lock(target: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold the right to build `target`, so that processes with the same need do it once.

    Yields whether it is held, which it always is after a `wait`.
    """
    is_held = True
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # An object store has no locks, and needs none: every builder writes the same bytes.
        lock = None if is_url(target) else FileLock(target.with_name(f".{target.name}.lock"))
        try:
            if lock:
                lock.acquire(timeout=2 if wait else 0)
        except Timeout:
            if is_held := wait:
                notify(f"Waiting for another process, which is writing {target}")
                cast(FileLock, lock).acquire()
    except OSError as error:
        raise disk_full(error) or UserError(
            f"Cannot write to the cache at {target.parent}: {error.strerror or error}.",
            f"Set {VARIABLE} to a folder that you can write to.",
        ) from error
    try:
        yield is_held
    finally:
        if lock:
            lock.release()


class CacheEntry:
    def __init__(self, kind: str, key: str) -> None:
        self.key = key
        self.folder = cache_root() / f"{kind}-v{FORMAT}" / key
        self._manifest = self.folder / "manifest.json"
        self._files: dict[str, dict[str, Any]] = {}

    def read(self) -> Any:
        """What `commit` recorded, or None if the entry is missing or damaged."""
        manifest = self._read_intact(self._manifest)
        return manifest and manifest.get("content")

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

    def write_receipt(self, name: str, files: Iterable[str], content: Any) -> None:
        """Record that some files are done, so that a build that is cut off need not redo them."""
        receipt = {"files": {file: self._files[file] for file in files}, "content": content}
        with _replacing(self._receipt(name)) as scratch:
            scratch.write_text(json.dumps(receipt), encoding="utf-8")

    def read_receipt(self, name: str) -> Any:
        """What `write_receipt` recorded, or None. Its files then count as written."""
        receipt = self._read_intact(self._receipt(name))
        if receipt is None:
            return None
        self._files |= receipt["files"]
        return receipt["content"]

    def count_receipts(self) -> int:
        if is_url(self.folder):  # other machines write them, and fsspec keeps listings
            cast(Any, self.folder).fs.invalidate_cache()
        return sum(1 for _ in self.folder.glob(self._receipt("*").name))

    def commit(self, content: Any, about: str = "") -> None:
        """`about` is what `tpuexp cache` says of it."""
        manifest = {"format": FORMAT, "about": about, "files": self._files, "content": content}
        with _replacing(self._manifest) as scratch:
            scratch.write_text(json.dumps(manifest), encoding="utf-8")
        for receipt in list(self.folder.glob(self._receipt("*").name)):
            receipt.unlink(missing_ok=True)

    def _receipt(self, name: str) -> Path:
        return self.folder / f"receipt-{name}.json"

    def _read_intact(self, listing: Path) -> Any:
        try:
            content = json.loads(listing.read_text(encoding="utf-8"))
            if all(self._is_intact(name, facts) for name, facts in content["files"].items()):
                return content
        except (OSError, ValueError, KeyError, TypeError):
            pass
        return None

    def _is_intact(self, name: str, facts: dict[str, Any]) -> bool:
        file = self.folder / name
        if _stamp(file) == facts["stamp"]:
            return True
        with file.open("rb") as content:
            return bool(hashlib.file_digest(content, "sha256").hexdigest() == facts["sha256"])


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A local scratch file, which takes the place of `path` on success."""
    if not is_url(path):
        with atomic.replacing(path) as scratch:
            yield scratch
        return
    with tempfile.TemporaryDirectory(prefix="tpuexp-") as folder:
        yield (scratch := Path(folder, "upload"))
        remote = cast(Any, path)
        try:
            atomic.upload(scratch, remote.fs, remote.path)
        except Exception as error:  # each file system has errors of its own
            raise disk_full(error) or UserError(
                f"Cannot write {path}: {first_line(error)}",
                "Check that this machine's account has access to it. The same command resumes.",
            ) from error


def cached(key: Any, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, kept in the cache under `key`, which is anything that JSON holds."""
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
