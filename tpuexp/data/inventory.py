"""Lists and clears what the cache holds."""

import json
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from filelock import FileLock, Timeout

from tpuexp.core.errors import UserError
from tpuexp.data.cache import FORMAT, cache_root, is_url

if TYPE_CHECKING:
    from upath import UPath

KINDS = ("shards", "frozen", "compiled", "notes", "queries", "downloads", "unpacked")
_LOCAL_KINDS = ("downloads", "unpacked")
# Only such names are ours: TPUEXP_CACHE may name a folder where the user has a `downloads` too.
_KEY_PATTERN = re.compile("[0-9a-f]{24}")


@dataclass(frozen=True)
class EntryInfo:
    kind: str
    folder: Path
    size: int
    about: str


def folder_of(kind: str) -> Path:
    if kind in _LOCAL_KINDS:
        return cache_root(local=True) / kind
    return cache_root(local=kind == "compiled") / f"{kind}-v{FORMAT}"


def list_entries(kind: str) -> Iterator[EntryInfo]:
    parent = folder_of(kind)
    if not parent.is_dir():
        return
    for folder in sorted(parent.iterdir()):
        if _KEY_PATTERN.fullmatch(folder.name) and folder.is_dir():
            yield EntryInfo(kind, folder, _size(folder), _describe(kind, folder))


def free_bytes() -> float:
    root = cache_root()
    if is_url(root):
        return float("inf")
    return shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free


def clear(entries: Sequence[EntryInfo]) -> None:
    if any(map(_is_locked, _usage_locks().glob("*.lock"))):
        raise UserError("Another tpuexp is using the cache.", "Clear it once that has ended.")
    for entry in entries:
        remove_entry(entry.folder)


def remove_entry(folder: Path) -> None:
    try:
        if is_url(folder):
            cast("UPath", folder).fs.rm(str(folder), recursive=True)
        else:
            shutil.rmtree(folder)
            folder.with_name(f".{folder.name}.lock").unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot remove {folder}: {error.strerror or error}.") from error


@contextmanager
def in_use() -> Iterator[None]:
    """Keep `clear` on this machine from removing the files of a running command."""
    file = _usage_locks() / f"{secrets.token_hex(8)}.lock"
    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be written cannot be cleared either
            file.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(file).acquire()
            stack.callback(file.unlink, missing_ok=True)
            stack.enter_context(lock)
        yield


def _usage_locks() -> Path:
    return cache_root(local=True) / ".users"


def _is_locked(file: Path) -> bool:
    try:
        with FileLock(file, timeout=0):
            file.unlink(missing_ok=True)  # its process was killed
    except (Timeout, PermissionError):
        return True
    return False


def _size(folder: Path) -> int:
    size = 0
    for file in folder.rglob("*"):
        with suppress(OSError):  # another process has just renamed it
            size += file.stat().st_size if file.is_file() else 0
    return size


def _describe(kind: str, folder: Path) -> str:
    if kind == "compiled":
        return "steps that JAX has compiled"
    if kind in _LOCAL_KINDS:
        names = (folder / "files" if kind == "unpacked" else folder).glob("[!.]*")
        return min((path.name for path in names), default="(unfinished)")
    try:
        return str(json.loads((folder / "manifest.json").read_text("utf-8")).get("about", ""))
    except (OSError, ValueError, AttributeError):
        return "(unfinished)"
