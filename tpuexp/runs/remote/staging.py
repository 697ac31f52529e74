"""Makes local copies of run and sweep folders at a URL, so that all other code sees a disk."""

import atexit
import hashlib
import sqlite3
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from pathlib import Path

from filelock import FileLock, Timeout

from tpuexp.core import atomic, interrupts
from tpuexp.core.errors import UserError, first_line
from tpuexp.core.events import notify
from tpuexp.runs.remote.mirror import Mirror, is_synced
from tpuexp.runs.remote.store import Store

PUSH_SECONDS = 5.0

_MANIFEST = "manifest.json"
_FAILURES = (UserError, OSError, sqlite3.Error)
_urls: dict[str, str] = {}


def with_urls(text: str) -> str:
    """Replace the path of each local copy by its URL, which is all that the user knows."""
    for folder, url in tuple(_urls.items()):
        text = text.replace(folder, url)
    return text


@contextmanager
def staged_folder(url: str, ours: Collection[str]) -> Iterator[Path]:
    """Yield a local copy of the top-level names `ours` at `url`, and upload its changes."""
    store = Store(url)
    with _writer_lock(store.url):
        folder = _new_local_copy(store)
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


def download_folder(url: str, ours: Collection[str], without: Collection[str]) -> Path:
    """Return a local copy to read from, which lacks the folders named in `without`."""
    store = Store(url)
    names = _stored_names(store, set(ours) - set(without))
    folder = _new_local_copy(store)
    if _MANIFEST in names:  # otherwise the files are not tpuexp's
        for name in names:
            if set(name.split("/")).isdisjoint(without):
                store.download(name, folder / name)
    return folder


def _stored_names(store: Store, ours: Collection[str]) -> list[str]:
    return [
        name for name in store.names({_MANIFEST, *ours}) if all(map(is_synced, name.split("/")))
    ]


def _new_local_copy(store: Store) -> Path:
    # It is always new, so that only the store holds state. Results are read from it until exit.
    folder = Path(tempfile.mkdtemp(prefix="tpuexp-"))
    _urls[str(folder)] = store.url
    return folder


@atexit.register
def _remove_local_copies() -> None:
    for folder in _urls:
        atomic.remove(Path(folder))


def _writer_lock(url: str) -> AbstractContextManager[object]:
    """Lock the URL on this machine only. A store has no lock that its holder's death releases."""
    digest = hashlib.sha256(f"{Path.home()} {url}".encode()).hexdigest()[:16]
    try:
        return FileLock(Path(tempfile.gettempdir(), f"tpuexp-{digest}.lock")).acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"Another tpuexp is writing to {url}.", "Wait for it, or choose another out=."
        ) from None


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
                notify(
                    f"{first_line(error)} (training continues; the upload is retried)", warning=True
                )

    thread = threading.Thread(target=copy_context().run, args=[push_until_ended], daemon=True)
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
