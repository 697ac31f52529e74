"""Mirrors a local folder to a store, in an order that leaves the store resumable at any time."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.runs.remote.store import Store

_STUDY, _RESULT = "study.db", "result.json"

Stamp = tuple[int, int, int]


class Mirror:
    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder = store, folder
        self._stored: dict[str, Stamp] = {}
        """The files that came from the store or went to it. No other is ever removed there."""

    def pull(self, names: Iterable[str]) -> None:
        for name in names:
            self._store.download(name, self._folder / name)
        self._stored = self._stamps()
        for name in self._stored:
            if PurePosixPath(name).name == _STUDY:
                _drop_unknown_trials(self._folder / name)

    def push(self) -> None:
        """Upload what has changed, and then remove what is gone.

        A result or a study says that other files are complete, so it is read first and sent last.
        """
        before = self._stamps()
        for name in self._changed(before):  # now, so that this push also puts the result back
            self._withdraw_best_result(name)
        with tempfile.TemporaryDirectory(prefix="tpuexp-") as scratch:
            markers = {}
            for position, name in enumerate(filter(_is_commit_marker, self._changed(before))):
                with suppress(FileNotFoundError):
                    markers[name] = _snapshot(self._folder / name, Path(scratch, str(position)))
            now = self._stamps()
            others = [name for name in self._changed(now) if not _is_commit_marker(name)]
            files = {name: self._folder / name for name in others} | markers
            for name in sorted(files, key=self._upload_order):
                self._withdraw_best_result(name)
                try:
                    self._store.upload(files[name], name)
                except UserError:
                    if files[name].exists():
                        raise
                    return  # it gave way to a newer file, which the next push has
                self._stored[name] = (before if name in markers else now)[name]
        for name in self._stored.keys() - before.keys() - now.keys():
            self._remove(name)

    def _changed(self, stamps: dict[str, Stamp]) -> list[str]:
        return [name for name, stamp in stamps.items() if self._stored.get(name) != stamp]

    def _upload_order(self, name: str) -> tuple[int, int, bool]:
        """Sort manifests and configs first, outermost first, and commit markers last."""
        path = PurePosixPath(name)
        # A manifest marks a folder as ours, and trials without any study cannot be resumed.
        is_first_study = path.name == _STUDY and name not in self._stored
        if path.name in ("manifest.json", "config.yaml") or is_first_study:
            return 0, len(path.parts), path.name != "manifest.json"
        rank = 2 if _is_commit_marker(name) else 1
        return rank, -len(path.parts), path.name == _RESULT

    def _withdraw_best_result(self, name: str) -> None:
        """Remove `best/result.json` while the files beside it are replaced one at a time."""
        path = PurePosixPath(name)
        result = str(path.with_name(_RESULT))
        if path.parent.name == "best" and name != result and result in self._stored:
            self._remove(result)

    def _remove(self, name: str) -> None:
        self._store.remove(name)
        del self._stored[name]

    def _stamps(self) -> dict[str, Stamp]:
        stamps = {}
        for folder, subfolders, files in os.walk(self._folder):
            subfolders[:] = filter(is_synced, subfolders)
            for file in (Path(folder, name) for name in filter(is_synced, files)):
                with suppress(FileNotFoundError):
                    status = file.stat()
                    name = file.relative_to(self._folder).as_posix()
                    stamps[name] = (status.st_ino, status.st_size, status.st_mtime_ns)
        return stamps


def is_synced(part: str) -> bool:
    # Locks, unfinished files and SQLite's journal mean nothing on another machine.
    return not part.startswith((".", f"{_STUDY}-"))


def _is_commit_marker(name: str) -> bool:
    return PurePosixPath(name).name in (_STUDY, _RESULT)


def _snapshot(file: Path, copy: Path) -> Path:
    if file.name != _STUDY:
        return shutil.copyfile(file, copy)
    # A plain copy could catch a transaction halfway.
    with closing(_connect(file)) as study, closing(sqlite3.connect(copy)) as snapshot:
        study.backup(snapshot)
    return copy


def _connect(study: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{study.as_uri()}?mode=ro", uri=True, timeout=60)


def _drop_unknown_trials(study: Path) -> None:
    """Remove trials that were uploaded before the study knew them: their numbers get reused."""
    # A damaged study is reported by the sweep that opens it.
    with suppress(sqlite3.Error), closing(_connect(study)) as connection:
        known = {str(number) for (number,) in connection.execute("SELECT number FROM trials")}
        for trial in study.parent.glob("trials/*"):
            if trial.name.isdigit() and trial.name not in known:
                atomic.remove(trial)
