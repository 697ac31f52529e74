"""Local stand-ins for run and sweep folders at a URL, so that all other code sees a disk."""

import atexit
import hashlib
import sqlite3
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tpuexp.core import atomic, interrupts
from tpuexp.core.errors import UserError, first_line
from tpuexp.core.events import notify
from tpuexp.runs.remote.mirror import Mirror, is_kept
from tpuexp.runs.remote.store import Store

PUSH_SECONDS = 5.0

_MANIFEST = "manifest.json"
_FAILURES = (UserError, OSError, sqlite3.Error)
_urls: dict[str, str] = {}


def with_urls(text: str) -> str:
    """The text with each stand-in named by its URL, which is all that the user knows."""
    for folder, url in tuple(_urls.items()):
        text = text.replace(folder, url)
    return text


@contextmanager
def staged(url: str, ours: Collection[str]) -> Iterator[Path]:
    """A folder with what `url` holds of the top-level names `ours`. Changes go back to it."""
    store = Store(url)
    with _only_writer(store.url):
        folder = _stand_in(store)
        mirror = Mirror(store, folder)
        names = _stored_names(store, ours)
        if _MANIFEST in names:
            mirror.pull(names)
        else:  # someone else's files: their names are enough for the folder to be refused
            for name in names:
                (folder / name.partition("/")[0]).touch()
            mirror.pull([])
        _check_writable(store, folder)
        with _pushing(mirror, folder):
            yield folder


def fetched(url: str, ours: Collection[str], without: Collection[str]) -> Path:
    """A copy to read from, less the folders named in `without`."""
    store = Store(url)
    names = _stored_names(store, set(ours) - set(without))
    folder = _stand_in(store)
    for name in names if _MANIFEST in names else ():
        if set(name.split("/")).isdisjoint(without):
            store.download(name, folder / name)
    return folder


def _stored_names(store: Store, ours: Collection[str]) -> list[str]:
    return [name for name in store.names({_MANIFEST, *ours}) if all(map(is_kept, name.split("/")))]


def _stand_in(store: Store) -> Path:
    # Always a new one, so that the store is the only truth. Results are read from it until exit.
    folder = Path(tempfile.mkdtemp(prefix="tpuexp-"))
    _urls[str(folder)] = store.url
    return folder


@atexit.register
def _remove_stand_ins() -> None:
    for folder in _urls:
        atomic.remove(Path(folder))


@contextmanager
def _only_writer(url: str) -> Iterator[None]:
    """On this machine. A store has no lock that its holder's death would release."""
    digest = hashlib.sha256(f"{Path.home()} {url}".encode()).hexdigest()[:16]
    lock = FileLock(Path(tempfile.gettempdir(), f"tpuexp-{digest}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"Another tpuexp is writing to {url}.", "Wait for it, or choose another out=."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _check_writable(store: Store, folder: Path) -> None:
    probe = folder / ".partial-probe"
    probe.write_text("Can tpuexp write here?\n")
    store.upload(probe, probe.name)
    store.remove(probe.name)
    probe.unlink()


@contextmanager
def _pushing(mirror: Mirror, folder: Path) -> Iterator[None]:
    ended = threading.Event()

    def push_until_ended() -> None:
        while not ended.wait(PUSH_SECONDS):
            try:
                mirror.push()
            except _FAILURES as error:
                notify(f"{first_line(error)} (training goes on, and so do tries)", warning=True)

    thread = threading.Thread(target=push_until_ended, daemon=True)
    thread.start()
    try:
        yield
    finally:
        with interrupts.deferred():
            ended.set()
            thread.join()
            try:
                mirror.push()
            except _FAILURES as error:
                url = _urls.pop(str(folder))  # which also keeps the folder at exit
                raise UserError(
                    first_line(error), f"The files are kept in {folder}. Copy them to {url}."
                ) from error
