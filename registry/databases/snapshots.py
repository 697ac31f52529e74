"""Runs a query into a Parquet file in the cache, or finds the one that is there."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tpuexp import Task, UserError, cached_query, install_command, notify
from tpuexp.typing import JsonObject

from .ordering import chunks, in_canonical_order
from .queries import ConnectionLost, Query, columns_named, sqlite_file
from .spool import Spool

RETRY_SECONDS = (1.0, 5.0)
_VERSION = 1
# These fill in what a URL leaves out, and so decide which rows a query gives.
_POSTGRES_VARIABLES = ("PGHOST", "PGPORT", "PGDATABASE", "PGUSER", "PGSERVICE", "PGOPTIONS")
_REFRESH = "To refresh, set problem.snapshot to a new name, or run `tpuexp cache queries --clear`."


@dataclass(frozen=True)
class QuerySnapshot:
    query: Query
    file: Path
    remarks: list[str]
    warnings: list[str]
    is_ordered: bool
    """Whether the rows are in the order of the query's ORDER BY."""
    was_read: dict[str, bool]

    def left_behind(self, name: str) -> bool:
        """Tell whether the config's name is that of a column that was not fetched."""
        columns = columns_named(name, list(self.was_read))
        return bool(columns) and not any(map(self.was_read.get, columns))


def cached_snapshot(query: Query, name: str | None) -> QuerySnapshot:
    """Return the query's snapshot of this name, running the query only if there is none."""
    key = [*_key(query), None if query.selection.is_everything else asdict(query.selection), name]
    about = query.label if query.sql is None else f"{query.url}: {_shortened(query.sql)}"
    file, facts = cached_query(key, partial(_write_snapshot, query), about=about)
    rows = f"{facts['rows']:,} rows of {query.label}"
    remark = f"The {rows} were fetched at {facts['time']}, and are read from the cache. {_REFRESH}"
    warnings = list(facts["warnings"])
    if facts["file_version"] != _file_version(query):
        warnings.append(f"{query.url} has changed since its rows were cached. {_REFRESH}")
    return QuerySnapshot(query, file, [remark], warnings, facts["is_ordered"], facts["was_read"])


def fresh_snapshot(query: Query) -> QuerySnapshot:
    """Run a query for new data. It is never split, so its rows stay in the order that they came."""
    write = partial(_write_snapshot, query, may_sort=False)
    file, facts = cached_query(_key(query), write, fresh=True)
    what = query.url if query.sql is None else f"`{_shortened(query.sql)}`"
    remarks = [f"Fetched the current rows of {what}."]
    return QuerySnapshot(query, file, remarks, facts["warnings"], facts["is_ordered"], {})


def _key(query: Query) -> list[object]:
    variables = _POSTGRES_VARIABLES if query.database == "postgres" else ()
    order = query.order if query.has_order_by else None
    return [_VERSION, query.url, query.sql, order, [os.environ.get(name) for name in variables]]


def _shortened(sql: str, limit: int = 80) -> str:
    line = " ".join(sql.split())
    return line if len(line) <= limit else f"{line[:limit]}..."


def _file_version(query: Query) -> list[int]:
    """Return what shows that an SQLite file has changed. A server would have to be asked."""
    version: list[int] = []
    if query.database == "sqlite":
        path = sqlite_file(query.url)
        for file in (path, Path(f"{path}-wal")):
            with suppress(OSError):
                status = file.stat()
                version += [status.st_size, status.st_mtime_ns] if status.st_size else []
    return version


def _write_snapshot(query: Query, file: Path, *, may_sort: bool = True) -> JsonObject:
    began, file_version = datetime.now(UTC), _file_version(query)
    # Beside the snapshot and named like it, so that the cache removes what a killed process left.
    with tempfile.TemporaryDirectory(prefix=file.name, dir=file.parent) as scratch:
        spool = _fetch(query, Path(scratch, "rows"))
        if not spool.rows:
            raise UserError(f"There are no rows in {query.label}.")
        tables, is_ordered = spool.tables(), _keeps_order(query, spool.schema)
        if may_sort and not is_ordered:
            tables = in_canonical_order(tables, Path(scratch), spool.serial)
        with Task("Caching", spool.rows, "rows") as task:
            _write_parquet(file, (_with_categories(t, spool) for t in chunks(tables)), task)
    pa.default_memory_pool().release_unused()
    return {
        "time": f"{began:%Y-%m-%d %H:%M} UTC",
        "file_version": file_version,
        "rows": spool.rows,
        "warnings": spool.warnings,
        "is_ordered": is_ordered,
        "was_read": spool.was_read,
    }


def _write_parquet(file: Path, tables: Iterator[pa.Table], task: Task) -> None:
    first = next(tables)
    with file.open("wb") as sink, pq.ParquetWriter(sink, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
            task.advance(len(table))


def _fetch(query: Query, file: Path) -> Spool:
    """Fetch all rows. After a lost connection it starts over, since a query cannot be resumed."""
    fetch, waits = _client(query.database), list(RETRY_SECONDS)
    notify(f"Fetching the rows of {query.label}")
    while True:
        try:
            with Task("Fetching", unit="rows") as task, Spool(file, task) as spool:
                _interruptibly(partial(fetch, query, spool), spool)
                return spool
        except ConnectionLost as error:
            if not waits:
                raise
            notify(f"{error.args[0]} Trying again.", warning=True)
            time.sleep(waits.pop(0))


def _interruptibly(fetch: Callable[[], None], spool: Spool) -> None:
    """Fetch in another thread. In the main one, ADBC would take Ctrl-C for itself, or ignore it."""
    result: Future[None] = Future()

    def run() -> None:
        try:
            fetch()
            result.set_result(None)
        except BaseException as error:
            result.set_exception(error)

    # A daemon, since SQLite's driver cannot be stopped, and the process must not wait for it.
    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    try:
        while not wait([result], timeout=0.1).done:
            pass
    except KeyboardInterrupt:
        with suppress(Exception):  # each client has errors of its own
            if spool.cancel:
                spool.cancel()
        raise
    result.result()


def _client(database: str) -> Callable[[Query, Spool], None]:
    try:
        fetch: Callable[[Query, Spool], None] = import_module(f".{database}", __package__).fetch
    except ImportError as error:
        raise UserError(
            f"Reading this database needs the {database} extra: {str(error).splitlines()[0]}.",
            f"To install it: {install_command(database)}",
        ) from error
    return fetch


def _keeps_order(query: Query, schema: pa.Schema) -> bool:
    """Keep the order of an ORDER BY only if the problem uses it, since it leaves ties to chance."""
    is_dated = any(pa.types.is_date(kind) or pa.types.is_timestamp(kind) for kind in schema.types)
    is_used = query.order == "used" or (query.order == "used_unless_dated" and not is_dated)
    return is_used and query.has_order_by


def _with_categories(table: pa.Table, spool: Spool) -> pa.Table:
    for index in spool.categories:
        table = table.set_column(index, table.column_names[index], table[index].dictionary_encode())
    return table
