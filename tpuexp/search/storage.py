"""Stores a study in SQLite or PostgreSQL, with locks that are released when their holder dies.

So a running trial whose lock is free has lost its process, and can be resumed at once. Optuna's
heartbeats would need a grace period to notice that.
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

import sqlalchemy
from filelock import FileLock, Timeout
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage

from tpuexp.core import atomic
from tpuexp.core.errors import UserError, disk_full, first_line, split_password
from tpuexp.core.extras import install_command

_BUSY_SECONDS = 120


class Storage(Protocol):
    optuna: RDBStorage

    def acquire(self, lock: str, *, wait: bool) -> bool: ...

    def release(self, lock: str) -> None: ...

    def close(self) -> None: ...

    @contextmanager
    def holding(self, lock: str) -> Iterator[None]:
        self.acquire(lock, wait=True)
        try:
            yield
        finally:
            self.release(lock)


@contextmanager
def sqlite_file(path: Path) -> Iterator[RDBStorage]:
    # Connect through a function, since not every path can be written as a URL.
    def connect() -> sqlite3.Connection:
        return sqlite3.connect(path, timeout=_BUSY_SECONDS)

    storage = RDBStorage("sqlite:///study.db", engine_kwargs={"creator": connect})
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


class SqliteStorage(Storage):
    def __init__(self, path: Path, lock_folder: Path) -> None:
        lock_folder.mkdir(exist_ok=True)
        self._lock_folder = lock_folder
        self._held: dict[str, FileLock] = {}
        with self.holding("tables"):
            if not path.exists():
                with atomic.replacing(path) as scratch, sqlite_file(scratch):
                    pass  # opening makes the tables, in many transactions
        self._connection = ExitStack()
        self.optuna = self._connection.enter_context(sqlite_file(path))

    def acquire(self, lock: str, *, wait: bool) -> bool:
        file_lock = FileLock(self._lock_folder / lock)
        try:
            file_lock.acquire(timeout=-1 if wait else 0, poll_interval=0.01)
        except Timeout:
            return False
        self._held[lock] = file_lock
        return True

    def release(self, lock: str) -> None:
        self._held.pop(lock).release()

    def close(self) -> None:
        for lock in list(self._held):
            self.release(lock)
        self._connection.close()


class PostgresStorage(Storage):
    def __init__(self, url: str, study_name: str) -> None:
        self._study_name = study_name
        public, password = split_password(url)
        connect_args: dict[str, object] = {"connect_timeout": 10}
        if password is not None:  # kept out of the address, which libraries print
            connect_args["password"] = unquote(password)
        address = "postgresql+psycopg://" + public.partition("://")[2]
        try:
            self._engine = sqlalchemy.create_engine(
                address, isolation_level="AUTOCOMMIT", connect_args=connect_args
            )
        except ImportError as error:
            raise UserError(
                "search.storage needs a PostgreSQL driver.",
                f"To install it: {install_command('postgres')}",
            ) from error
        except (ValueError, sqlalchemy.exc.ArgumentError):
            raise UserError(
                "search.storage is not a URL such as postgresql://user@host:5432/database."
            ) from None
        self._locks = self._engine.connect()
        # So that the server frees the locks of a machine that vanished within about a minute.
        for setting, value in (("idle", 30), ("interval", 10), ("count", 3)):
            self._locks.exec_driver_sql(f"SET tcp_keepalives_{setting} = {value}")
        self._call("pg_advisory_lock", "tpuexp tables")
        options = {"connect_args": connect_args, "pool_pre_ping": True}
        self.optuna = RDBStorage(address, engine_kwargs=options)
        self._call("pg_advisory_unlock", "tpuexp tables")

    def acquire(self, lock: str, *, wait: bool) -> bool:
        function = "pg_advisory_lock" if wait else "pg_try_advisory_lock"
        # The waiting function returns no value, and the other a bool.
        return self._call(function, f"{self._study_name} {lock}") is not False

    def release(self, lock: str) -> None:
        self._call("pg_advisory_unlock", f"{self._study_name} {lock}")

    def close(self) -> None:
        self.optuna.remove_session()
        self.optuna.engine.dispose()
        self._locks.close()
        self._engine.dispose()

    def _call(self, function: str, name: str) -> object:
        key = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)
        query = sqlalchemy.text(f"SELECT {function}(CAST(:key AS bigint))")
        return self._locks.execute(query, {"key": key}).scalar()


@contextmanager
def storage_errors(name: str) -> Iterator[None]:
    """Turn database errors into a `UserError` that shows no password."""
    try:
        yield
    except (sqlalchemy.exc.SQLAlchemyError, StorageInternalError) as error:
        cause = error.__cause__ if isinstance(error, StorageInternalError) else error
        reason = first_line(getattr(cause, "orig", None) or error)
        raise disk_full(error) or UserError(
            f"Cannot use the study in {split_password(name)[0]}: {reason}",
            "Finished trials are intact. Once that is fixed, the same command resumes.",
        ) from error
