"""Lists the cache's entries, and removes those that no running process holds."""

import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.data.cache import FORMAT, cache_root, digest_of, is_url
from tpuexp.data.holds import Holds, exclusive, read_holds, use_marker

if TYPE_CHECKING:
    from upath import UPath

KINDS = ("shards", "frozen", "compiled", "notes", "queries", "downloads", "unpacked", "experiments")
UNFINISHED = "(unfinished)"
# TPUEXP_CACHE may name a folder where the user has folders of these names too.
_PLAINLY_NAMED = ("downloads", "unpacked", "experiments")
_ALWAYS_LOCAL = (*_PLAINLY_NAMED, "compiled")
_KEY = "[0-9a-f]{24}"
_LABEL = ".tpuexp-size"
_REMOVED = ".tpuexp-removed-"


@dataclass(frozen=True)
class EntryInfo:
    kind: str
    path: Path
    size: int
    last_used: float | None
    """A timestamp. A bucket does not record it."""

    @property
    def key(self) -> str:
        return self.path.stem

    @property
    def about(self) -> str:
        if self.kind == "compiled":
            return "steps that JAX has compiled"
        if self.kind == "experiments":
            return "configs given with --experiment-json"
        if self.kind in _PLAINLY_NAMED:
            names = (self.path / "files" if self.kind == "unpacked" else self.path).glob("[!.]*")
            return min((path.name for path in names), default=UNFINISHED)
        try:
            return str(json.loads((self.path / "manifest.json").read_bytes()).get("about", ""))
        except FileNotFoundError:
            return UNFINISHED
        except (OSError, ValueError, AttributeError):
            return "(unreadable)"


def folder_of(kind: str, *, local: bool = False) -> Path:
    root = cache_root(local=local or kind in _ALWAYS_LOCAL)
    return root / (kind if kind in _PLAINLY_NAMED else f"{kind}-v{FORMAT}")


def list_entries(kind: str, *, local: bool = False) -> Iterator[EntryInfo]:
    """Yield the entries of a kind. With `local`, the user's own cache replaces one at a URL."""
    parent = folder_of(kind, local=local)
    if not parent.is_dir():
        return
    for path in sorted(parent.iterdir()):
        with suppress(OSError):  # another process has just removed it, or it is another user's
            if _is_ours(kind, path):
                yield EntryInfo(kind, path, size_of(path), _last_use(path))


def label(folder: Path) -> None:
    """Mark a finished download or unpacked archive as ours, and save counting its files again."""
    with suppress(OSError):  # the cache is read-only
        if not (folder / _LABEL).exists():
            atomic.write_text(folder / _LABEL, str(size_of(folder)))


def size_of(entry: Path) -> int:
    if is_url(entry):
        remote = cast("UPath", entry)
        return int(remote.fs.du(remote.path))
    if entry.is_file():
        return entry.stat().st_size
    with suppress(OSError, ValueError):
        return int((entry / _LABEL).read_bytes())
    size = 0
    for folder, _, names in os.walk(entry):
        for name in names:
            with suppress(OSError):  # another process has just renamed it
                size += os.lstat(f"{folder}/{name}").st_size
    return size


def free_bytes() -> float:
    root = cache_root()
    if is_url(root):
        return float("inf")
    return shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free


def current_holds() -> Holds:
    root = cache_root(local=True)
    with suppress(OSError), exclusive(root):
        return read_holds(root)
    return Holds()


def remove_unheld(entries: Iterable[EntryInfo], enough: float = math.inf) -> list[EntryInfo]:
    """Remove entries in order until `enough` bytes are free, and return those that were removed.

    It passes over those that a process holds, and those that this user may not delete.
    """
    root, removed, freed = cache_root(local=True), [], 0
    with exclusive(root):
        holds = read_holds(root)
        for entry in entries:
            if freed >= enough:
                break
            if entry.key not in holds and (is_url(entry.path) or _set_aside(entry.path)):
                removed.append(entry)
                freed += entry.size
    # Deleting is slow, so nobody waits for it. This also takes what a killed process set aside.
    for kind in KINDS:
        for path in folder_of(kind, local=True).glob(f"{_REMOVED}*"):
            atomic.remove(path)
    for entry in removed:
        if is_url(entry.path):
            remove_entry(entry.path)
    return removed


def remove_entry(folder: Path) -> None:
    """Remove an entry that no other process can be using."""
    try:
        if is_url(folder):
            cast("UPath", folder).fs.rm(str(folder), recursive=True)
        else:
            shutil.rmtree(folder)
            _forget(folder)
    except OSError as error:
        raise UserError(f"Cannot remove {folder}: {error.strerror or error}.") from error


def _set_aside(entry: Path) -> bool:
    """Take an entry out of the cache in one step, so that nobody finds a part of it."""
    if not os.access(entry, os.W_OK):  # it could be renamed, but never emptied
        return False
    try:
        entry.rename(entry.with_name(f"{_REMOVED}{secrets.token_hex(8)}"))
    except OSError:
        return False
    _forget(entry)
    return True


def _forget(entry: Path) -> None:
    build_lock = entry.with_name(f".{entry.name}.lock")
    for file in (build_lock, use_marker(cache_root(local=True), entry)):
        with suppress(OSError):
            file.unlink()


def _last_use(entry: Path) -> float | None:
    if is_url(entry):
        return None
    written = entry.stat().st_mtime
    with suppress(OSError):
        return max(written, use_marker(cache_root(local=True), entry).stat().st_mtime)
    return written


def _is_ours(kind: str, path: Path) -> bool:
    if not is_url(path) and path.is_symlink():
        return False
    if kind == "experiments":
        with suppress(ValueError):
            is_named = re.fullmatch(rf"{_KEY}\.yaml", path.name) is not None
            return is_named and digest_of(json.loads(path.read_bytes())) == path.stem
        return False
    if not (re.fullmatch(_KEY, path.name) and path.is_dir()):
        return False
    # Other programs' ids have 24 digits too. Before its label, an entry has only its build lock.
    return kind not in _PLAINLY_NAMED or (path / _LABEL).exists() or any(path.glob(".*.lock"))
