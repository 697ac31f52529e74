"""Records which cache entries each running process uses, so that no other process removes them.

A process lists its entries in `.users/NAME.holds`, and keeps `.users/NAME.lock` locked. The system
frees that lock when the process ends, however it ends, and the list then counts for nothing.
"""

import atexit
import secrets
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

_FOR_EVERY_USER = 0o666  # testing a lock opens its file for writing
_WAIT_SECONDS = 30  # only a suspended process keeps the others waiting that long


@dataclass
class Holds:
    """The keys of the entries that running processes hold."""

    keys: set[str] = field(default_factory=set)
    has_all: bool = False
    """Whether a process may be using any entry. Those of version 0.1 keep no list."""

    def __contains__(self, key: str) -> bool:
        return self.has_all or key in self.keys


class Holder:
    """This process's holds in one cache."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._list = users_folder(root) / f"{secrets.token_hex(8)}.holds"
        self._lock = FileLock(
            self._list.with_suffix(".lock"), mode=_FOR_EVERY_USER, thread_local=False
        )
        self._stamps: dict[Path, int | None] = {}
        self.checked_size: int | None = None
        """The cache's size when this process last tried to bring it within its budget."""

    @property
    def is_recorded(self) -> bool:
        return self._lock.is_locked

    def hold(self, entry: Path) -> None:
        """Hold an entry, which need not exist yet. Call this before looking at its files."""
        with _state_lock:
            if entry in self._stamps:
                return
            # A cache that this user cannot write to can still be read.
            with suppress(OSError), exclusive(self._root):
                if not self.is_recorded:
                    self._lock.acquire()
                    self._list.touch()
                    self._list.chmod(0o644)
                with self._list.open("a", encoding="utf-8") as keys:
                    keys.write(f"{entry.stem}\n")
            self._mark_used(entry)
            self._stamps[entry] = _stamp(entry)

    def take_changed(self) -> list[Path]:
        """Return the held entries that may have gained files since the last call."""
        with _state_lock:
            earlier, self._stamps = self._stamps, {entry: _stamp(entry) for entry in self._stamps}
            return [entry for entry, stamp in self._stamps.items() if stamp != earlier[entry]]

    def release(self) -> None:
        for entry in self._stamps:
            self._mark_used(entry)
        if self.is_recorded:
            self._lock.release()
            if self._list.exists():  # or the whole cache has been deleted, and must not come back
                with suppress(OSError), exclusive(self._root):
                    read_holds(self._root)  # it deletes the files of each process that has let go

    def _mark_used(self, entry: Path) -> None:
        if _stamp(entry) is not None:
            marker = use_marker(self._root, entry)
            with suppress(OSError):
                _make_shared(marker.parent, self._root)
                marker.unlink(missing_ok=True)  # it may be another user's, who alone can touch it
                marker.touch()


# Holds belong to the process and not to a run, since its threads share what they have opened.
_holders: dict[Path, Holder] = {}
_open_blocks = 0
_state_lock = threading.RLock()


def holder_of(root: Path) -> Holder:
    with _state_lock:
        if root not in _holders:
            _holders[root] = Holder(root)
        return _holders[root]


@contextmanager
def holding() -> Iterator[None]:
    """Release this process's holds when its last such block ends, and otherwise at its exit."""
    global _open_blocks
    with _state_lock:
        _open_blocks += 1
    try:
        yield
    finally:
        with _state_lock:
            _open_blocks -= 1
            if not _open_blocks:
                _release_all()


@atexit.register
def _release_all() -> None:
    while _holders:
        _holders.popitem()[1].release()


def users_folder(root: Path) -> Path:
    return root / ".users"


def use_marker(root: Path, entry: Path) -> Path:
    """Return the file whose time is the entry's last use, which leaves the entry unchanged."""
    return users_folder(root) / "used" / entry.stem


def exclusive(root: Path) -> AbstractContextManager[object]:
    """Keep every other process from taking a hold, for a block that must be brief."""
    folder = users_folder(root)
    _make_shared(folder, root)
    return FileLock(folder / "turn", timeout=_WAIT_SECONDS, mode=_FOR_EVERY_USER)


def read_holds(root: Path) -> Holds:
    """Return what is held, and forget the processes that have ended. Call it under `exclusive`."""
    holds = Holds()
    for lock in users_folder(root).glob("*.lock"):
        listing = lock.with_suffix(".holds")
        if not _is_locked(lock):
            listing.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)
            continue
        try:
            holds.keys.update(listing.read_text(encoding="utf-8").split())
        except OSError:
            holds.has_all = True
    return holds


def _is_locked(file: Path) -> bool:
    try:
        with FileLock(file, timeout=0):
            return False
    except (Timeout, PermissionError):
        return True


def _make_shared(folder: Path, root: Path) -> None:
    """Make a folder that everyone who may write to the cache may write to, whatever the umask."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(root.stat().st_mode & 0o2777)


def _stamp(entry: Path) -> int | None:
    """Return when a file was last added. It is None if the entry is missing, or is at a URL."""
    if "://" not in str(entry):
        with suppress(OSError):
            return entry.stat().st_mtime_ns
    return None
