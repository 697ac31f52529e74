"""Keeps a store in step with a local folder, so that whatever moment it shows can be resumed."""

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
        """Results and studies vouch for the other files, so they are read first and sent last."""
        before = self._stamps()
        with tempfile.TemporaryDirectory(prefix="tpuexp-") as scratch:
            vouchers = {}
            for position, name in enumerate(filter(_vouches, self._changed(before))):
                with suppress(FileNotFoundError):
                    vouchers[name] = _copy(self._folder / name, Path(scratch, str(position)))
            now = self._stamps()
            files = {n: self._folder / n for n in self._changed(now) if not _vouches(n)} | vouchers
            for name in sorted(files, key=self._turn):
                self._withdraw_best_result(name)
                try:
                    self._store.upload(files[name], name)
                except UserError:
                    if files[name].exists():
                        raise
                    return  # it gave way to a newer file, which the next push has
                self._stored[name] = (before if name in vouchers else now)[name]
        for name in self._stored.keys() - before.keys() - now.keys():
            self._remove(name)

    def _changed(self, stamps: dict[str, Stamp]) -> list[str]:
        return [name for name, stamp in stamps.items() if self._stored.get(name) != stamp]

    def _turn(self, name: str) -> tuple[int, int, bool]:
        path = PurePosixPath(name)
        # A manifest marks a folder as ours, and trials without any study cannot be resumed.
        is_first_study = path.name == _STUDY and name not in self._stored
        if path.name in ("manifest.json", "config.yaml") or is_first_study:
            return 0, len(path.parts), path.name != "manifest.json"
        return 1 + _vouches(name), -len(path.parts), path.name == _RESULT

    def _withdraw_best_result(self, name: str) -> None:
        """`best/` is replaced a file at a time, and must not pass for whole meanwhile."""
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
            subfolders[:] = filter(is_kept, subfolders)
            for file in (Path(folder, name) for name in filter(is_kept, files)):
                with suppress(FileNotFoundError):
                    status = file.stat()
                    name = file.relative_to(self._folder).as_posix()
                    stamps[name] = (status.st_ino, status.st_size, status.st_mtime_ns)
        return stamps


def is_kept(part: str) -> bool:
    """Locks, unfinished files and SQLite's journal mean nothing on another machine."""
    return not part.startswith((".", f"{_STUDY}-"))


def _vouches(name: str) -> bool:
    return PurePosixPath(name).name in (_STUDY, _RESULT)


def _copy(file: Path, copy: Path) -> Path:
    if file.name != _STUDY:
        return shutil.copyfile(file, copy)
    # A plain copy could catch a transaction halfway.
    with closing(_connect(file)) as study, closing(sqlite3.connect(copy)) as snapshot:
        study.backup(snapshot)
    return copy


def _connect(study: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{study.as_uri()}?mode=ro", uri=True, timeout=60)


def _drop_unknown_trials(study: Path) -> None:
    """A kill can leave a trial stored ahead of its study, whose number then goes to another."""
    # A damaged study is reported by the sweep that opens it.
    with suppress(sqlite3.Error), closing(_connect(study)) as connection:
        known = {str(number) for (number,) in connection.execute("SELECT number FROM trials")}
        for trial in study.parent.glob("trials/*"):
            if trial.name.isdigit() and trial.name not in known:
                atomic.remove(trial)
