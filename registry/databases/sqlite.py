"""Fetches a query's rows from an SQLite file, through ADBC.

SQLite types each value and not each column, and the driver goes by the first batch. So the result
goes to a temporary table first, where each column gets the type that holds all its values.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import adbc_driver_sqlite.dbapi
import pyarrow as pa
from adbc_driver_manager import Error
from adbc_driver_manager.dbapi import Cursor
from adbc_driver_sqlite import StatementOptions

from tpuexp import UserError

from .queries import READ_ONLY, Query, quoted, sqlite_file
from .spool import Spool

_BATCH_ROWS, _BATCH_BYTES = 4096, 2 << 20
_NUMBERS = {"bit", "integer", "real"}
_WAL_MODE = b"\x02\x02"  # bytes 18 and 19 of the file
_DAY = "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]"
_CLOCK = "[ T][01][0-9]:[0-5][0-9]:[0-5][0-9]", "[ T]2[0-3]:[0-5][0-9]:[0-5][0-9]"
# SQLite has no type for dates: its own functions store them as text of these forms.
_KIND_OF_VALUE = f"""CASE
    WHEN typeof(@) = 'integer' AND @ IN (0, 1) THEN 'bit'
    WHEN typeof(@) != 'text' THEN typeof(@)
    WHEN @ = '' THEN 'empty'
    WHEN @ NOT GLOB '{_DAY}*' OR date(substr(@, 1, 10), '+0 days') IS NOT substr(@, 1, 10)
        THEN 'text'
    WHEN length(@) = 10 THEN 'date'
    WHEN (substr(@, 11, 9) GLOB '{_CLOCK[0]}' OR substr(@, 11, 9) GLOB '{_CLOCK[1]}')
        AND (length(@) = 19 OR length(@) BETWEEN 21 AND 26 AND substr(@, 20, 1) = '.'
            AND substr(@, 21) NOT GLOB '*[^0-9]*') THEN 'datetime'
    ELSE 'text' END"""
_SAMPLES = {"INTEGER": "0", "REAL": "0.5", "TEXT": "'a'", "BLOB": "x'00'"}
_DRIVER_WORDS = re.compile(r"^[A-Z_]+: |\[SQLite\] |Failed to \w+ query( '.*)?: ")


@dataclass(frozen=True)
class _Column:
    name: str
    storage: str
    """The SQLite type that its values are cast to."""
    type: pa.DataType

    @property
    def expression(self) -> str:
        return f"CAST(NULLIF({quoted(self.name)}, '') AS {self.storage})"


def fetch(query: Query, spool: Spool) -> None:
    file = _file_of(query)
    # Even a reader of a WAL database makes files beside it, unless told that nobody is writing.
    is_idle = _header(query, file)[18:20] == _WAL_MODE and not Path(f"{file}-wal").exists()
    uri, modified = f"{file.as_uri()}?mode=ro&immutable={is_idle:d}", file.stat().st_mtime_ns
    try:
        connection = adbc_driver_sqlite.dbapi.connect(uri, autocommit=True)
        with connection, connection.cursor() as cursor:
            cursor.execute("PRAGMA busy_timeout = 30000").fetchall()
            # In a subquery, a statement cannot be ATTACH or VACUUM INTO, which write other files.
            cursor.execute(f"CREATE TEMP VIEW tpuexp_query AS SELECT * FROM ({query.statement})")
            cursor.execute("CREATE TEMP TABLE tpuexp_rows AS SELECT * FROM tpuexp_query")
            if is_idle and file.stat().st_mtime_ns != modified:
                raise query.lost("another program wrote to the file")
            _read(cursor, _columns(cursor, spool), spool)
    except (Error, pa.ArrowInvalid) as error:
        reason = _DRIVER_WORDS.sub("", str(error).splitlines()[0])
        raise query.failure(reason, *[READ_ONLY] if "syntax error" in reason else []) from None


def _file_of(query: Query) -> Path:
    file = sqlite_file(query.url)
    if not file.is_file():
        raise UserError(
            f"There is no file {file}.",
            "Write sqlite:///data.db for a relative path, and sqlite:////home/me/data.db for an "
            "absolute one.",
        )
    return file.resolve()


def _header(query: Query, file: Path) -> bytes:
    try:
        with file.open("rb") as content:
            return content.read(20)
    except OSError as error:
        raise query.failure(str(error.strerror)) from error


def _columns(cursor: Cursor, spool: Spool) -> list[_Column]:
    declared = cursor.execute("SELECT name, type FROM pragma_table_info('tpuexp_query')").fetchall()
    kinds = (_KIND_OF_VALUE.replace("@", quoted(name)) for name, _ in declared)
    listings = ", ".join(f"coalesce(group_concat(DISTINCT {kind}), 'null')" for kind in kinds)
    (found,) = cursor.execute(f"SELECT {listings} FROM tpuexp_rows").fetchall()
    columns = []
    for (name, declared_type), listing in zip(declared, found, strict=True):
        # An empty string is missing, as SQLite's own `.import` writes it.
        own = set(listing.split(",")) - {"null", "empty"}
        columns.append(_column(name, declared_type, own))
        if own & _NUMBERS and columns[-1].storage == "TEXT":
            spool.warnings.append(_mixed_warning(cursor, name))
    return columns


def _column(name: str, declared: str, kinds: set[str]) -> _Column:
    if "blob" in kinds:
        return _Column(name, "BLOB", pa.binary())
    if kinds == {"bit"} and "BOOL" in declared.upper():
        return _Column(name, "INTEGER", pa.bool_())
    if kinds and kinds <= {"bit", "integer"}:
        return _Column(name, "INTEGER", pa.int64())
    if kinds and kinds <= _NUMBERS:
        return _Column(name, "REAL", pa.float64())
    if kinds and kinds <= {"date", "datetime"}:
        return _Column(name, "TEXT", pa.timestamp("us") if "datetime" in kinds else pa.date32())
    return _Column(name, "TEXT", pa.string())


def _mixed_warning(cursor: Cursor, name: str) -> str:
    column = quoted(name)
    ((word,),) = cursor.execute(
        f"SELECT quote(substr({column}, 1, 40)) FROM tpuexp_rows "
        f"WHERE typeof({column}) = 'text' AND {column} != '' LIMIT 1"
    ).fetchall()
    return (
        f"The column {name} holds both numbers and text such as {word}, and is read as text. "
        f"If that text is a missing value, select NULLIF({column}, {word})."
    )


def _rows_per_batch(cursor: Cursor) -> int:
    """Rows may hold photos, so their size counts."""
    pragmas = (f"PRAGMA temp.{name}" for name in ("page_count", "page_size"))
    pages, page_bytes, rows = (
        cursor.execute(sql).fetchall()[0][0]
        for sql in (*pragmas, "SELECT count(*) FROM tpuexp_rows")
    )
    return int(max(min(_BATCH_BYTES * rows // (pages * page_bytes), _BATCH_ROWS), 1))


def _read(cursor: Cursor, columns: list[_Column], spool: Spool) -> None:
    # A made-up first row tells the driver each type, even of a column that starts with nulls.
    samples = ", ".join(_SAMPLES[column.storage] for column in columns)
    values = ", ".join(column.expression for column in columns)
    size = {StatementOptions.BATCH_ROWS.value: str(_rows_per_batch(cursor))}
    cursor.adbc_statement.set_options(**size)
    cursor.execute(f"SELECT {samples} UNION ALL SELECT {values} FROM tpuexp_rows")
    for number, batch in enumerate(cursor.fetch_record_batch()):
        rows = batch if number else batch.slice(1)
        arrays = [array.cast(c.type) for array, c in zip(rows.columns, columns, strict=True)]
        spool.write([column.name for column in columns], arrays)
