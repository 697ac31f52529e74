"""Fetches a query's rows from PostgreSQL, through ADBC, which streams them with COPY."""

import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, unquote

import adbc_driver_postgresql.dbapi
import pyarrow as pa
from adbc_driver_manager import Error
from adbc_driver_manager.dbapi import Connection, Cursor
from adbc_driver_postgresql import StatementOptions

from .queries import DATABASES, READ_ONLY, Query, quoted
from .spool import Spool

_BATCH_BYTES = 2 << 20
# Without keepalives, a server that has vanished is waited for over two hours.
_DEFAULTS = "connect_timeout=10&keepalives_idle=30&keepalives_interval=10&keepalives_count=3"
_NATIVE = ("bool", "int2", "int4", "int8", "float4", "float8", "bytea", "time")
# The driver gives most other types as their bytes on the wire, so the server converts them.
_CONVERSIONS = {
    **{name: "{0}" for native in _NATIVE for name in (native, f"_{native}")},
    **dict.fromkeys(("date", "timestamp", "timestamptz"), "CASE WHEN isfinite({0}) THEN {0} END"),
    "interval": "extract(epoch FROM {0})::float8",
    "money": "{0}::numeric::float8",
    "numeric": "NULLIF({0}, 'NaN')::text",
    "_numeric": "{0}::float8[]",
}
_DRIVER_WORDS = re.compile(
    r"^[A-Z_]+: |\[libpq\] |Failed to [\w ]+: |could not begin COPY: |Execution error \S+ |ERROR: +"
)
_PASSWORD = re.compile(r"password=[^&\s\"]*")


def fetch(query: Query, spool: Spool) -> None:
    try:
        connection = adbc_driver_postgresql.dbapi.connect(_address(query))
    except Error as error:
        reason = _reason(error)
        if "server closed the connection" in reason or "the database system is" in reason:
            raise query.lost(reason) from None
        advice = ["Give the password in PGPASSWORD or ~/.pgpass."] if "password" in reason else []
        raise query.failure(reason, *advice) from None
    try:
        with connection.cursor() as cursor:
            spool.cancel = cursor.adbc_cancel
            for names, batch in _batches(cursor, query, spool):
                spool.write(names, batch.columns)
    except (Error, OSError, pa.ArrowInvalid) as error:
        if isinstance(error, OSError) and error.errno:  # of the disk, and not of the driver
            raise
        reason = _reason(error)
        if not _is_alive(connection):
            raise query.lost(reason) from None
        may_write = re.search(
            "syntax error|read-only|data-modifying|multiple commands|INTO", reason
        )
        raise query.failure(reason, *[READ_ONLY] if may_write else []) from None
    finally:
        with suppress(Error):
            connection.close()


def _batches(
    cursor: Cursor, query: Query, spool: Spool
) -> Iterator[tuple[list[str], pa.RecordBatch]]:
    cursor.adbc_statement.set_sql_query("SET TRANSACTION READ ONLY")
    cursor.adbc_statement.execute_update()
    enums = cursor.execute("SELECT typname::text FROM pg_type WHERE typtype = 'e'").fetchall()
    schema = cursor.adbc_execute_schema(f"SELECT * FROM ({query.statement}) AS result")
    if not len(schema):
        raise query.failure("it selects no columns")
    types = [field.metadata[b"POSTGRESQL:type"].decode() for field in schema]
    spool.numerals = [index for index, kind in enumerate(types) if kind == "numeric"]
    spool.categories = [index for index, kind in enumerate(types) if (kind,) in enums]
    aliases = [quoted(str(index)) for index in range(len(schema))]  # names may repeat
    values = [
        _CONVERSIONS.get(
            kind, "{0}::text[]" if pa.types.is_list(field.type) else "{0}::text"
        ).format(alias)
        for alias, kind, field in zip(aliases, types, schema, strict=True)
    ]
    size = {StatementOptions.BATCH_SIZE_HINT_BYTES.value: str(_BATCH_BYTES)}
    cursor.adbc_statement.set_options(**size)
    cursor.execute(
        f"SELECT {', '.join(values)} FROM ({query.statement}) AS result ({', '.join(aliases)})"
    )
    for batch in cursor.fetch_record_batch():
        yield schema.names, batch


def _address(query: Query) -> str:
    """Return the URL for libpq, for which the last of a repeated parameter counts."""
    place, _, own = DATABASES["postgres"].sub("postgresql://", query.url, count=1).partition("?")
    password = f"password={quote(unquote(query.password), safe='')}" if query.password else ""
    return f"{place}?{'&'.join(filter(None, (_DEFAULTS, own, password)))}"


def _is_alive(connection: Connection) -> bool:
    try:
        connection.rollback()
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1").fetchall()
    except (Error, OSError):
        return False
    return True


def _reason(error: Exception) -> str:
    """Return the server's own words. libpq quotes a URL that it cannot parse."""
    line = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return _PASSWORD.sub("password=...", _DRIVER_WORDS.sub("", line))
