"""Fetches a table or a query's result from BigQuery, by parallel streams of Arrow batches."""

import os
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import copy_context
from functools import partial

import google.auth
import grpc
import pyarrow as pa
from google.api_core import exceptions, retry
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.cloud import bigquery
from google.cloud.bigquery_storage_v1 import BigQueryReadClient, types
from google.cloud.bigquery_storage_v1.reader import ReadRowsStream
from google.cloud.bigquery_storage_v1.services.big_query_read.transports import (
    BigQueryReadGrpcTransport,
)
from requests import RequestException

from tpuexp import UserError, notify

from .queries import READ_ONLY, Query, bigquery_names
from .spool import Spool

RETRY_SECONDS = 120.0  # the clients' own defaults wait for up to a day
_STREAMS = 8
_STORED = ("TABLE", "SNAPSHOT", "CLONE")  # the Storage Read API reads no views or external tables
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_DAYS_A_MONTH, _SECONDS_A_DAY = 30, 86_400


def fetch(query: Query, spool: Spool) -> None:
    project, table_name = bigquery_names(query.url)
    try:
        client, reader = _clients(project, is_billed=table_name is None)
        with closing(client), closing(reader.transport):
            if table_name is None:
                _read_query(client, reader, query, query.statement.strip(), spool)
            else:
                _read_table(client, reader, query, table_name, spool)
    except GoogleAuthError as error:
        advice = "Sign in with `gcloud auth application-default login`."
        raise query.failure(_reason(error), advice) from error
    except (exceptions.RetryError, RequestException) as error:
        # The client has retried already, and starting over would bill the query again.
        lost = query.lost(_reason(getattr(error, "cause", None) or error))
        raise UserError(*lost.args) from error
    except exceptions.GoogleAPIError as error:
        raise query.failure(_reason(error)) from error


def _clients(project: str, *, is_billed: bool) -> tuple[bigquery.Client, BigQueryReadClient]:
    """A table may be another's, such as a public one. The user's own project then pays."""
    if rest_host := os.environ.get("BIGQUERY_EMULATOR_HOST"):
        host = os.environ.get("BIGQUERY_STORAGE_EMULATOR_HOST") or rest_host.rpartition("//")[2]
        channel = grpc.insecure_channel(host, [("grpc.max_receive_message_length", -1)])
        reader = BigQueryReadClient(transport=BigQueryReadGrpcTransport(channel=channel))
        return bigquery.Client(project, AnonymousCredentials()), reader
    credentials, own_project = google.auth.default(_SCOPES)
    payer = project if is_billed else own_project or project
    return bigquery.Client(payer, credentials), BigQueryReadClient(credentials=credentials)


def _read_table(
    client: bigquery.Client, reader: BigQueryReadClient, query: Query, name: str, spool: Spool
) -> None:
    table = client.get_table(name, retry=_rest_retry())
    columns = [field.name for field in table.schema]
    used = query.selection.among(columns)
    spool.was_read = {column: column in used for column in columns}
    if table.table_type not in _STORED:
        sql = f"SELECT {', '.join(map(_quoted, used))} FROM {_quoted(name)}"
        _read_query(client, reader, query, sql, spool)
        return
    notify(f"Reading {len(used):,} of the table's {len(columns):,} columns.")
    _read_streams(reader, client.project, table.reference, used, _STREAMS, spool)
    if spool.rows < (table.num_rows or 0):
        spool.warnings.append(
            f"{query.url} has {table.num_rows:,} rows, and BigQuery sent {spool.rows:,}. "
            "A row access policy hides the others, or they were deleted meanwhile."
        )


def _read_query(
    client: bigquery.Client, reader: BigQueryReadClient, query: Query, sql: str, spool: Spool
) -> None:
    config = bigquery.QueryJobConfig(dry_run=True, use_query_cache=False)
    plan = client.query(sql, config, retry=_rest_retry(), job_retry=None)
    # BigQuery has no read-only connection, so its own parser says what the statement is.
    if plan.statement_type != "SELECT":
        raise query.failure(f"it is a statement of the type {plan.statement_type}", READ_ONLY)
    size = plan.total_bytes_processed or 0
    notify(f"BigQuery's dry run: the query will process {size:,} bytes ({size / 2**30:,.2f} GiB).")
    job = client.query(sql, retry=_rest_retry(), job_retry=None)
    spool.cancel = partial(job.cancel, retry=None, timeout=5)
    expected = job.result(retry=_rest_retry(), job_retry=None).total_rows
    # Only a single stream keeps the order of the result.
    streams = 1 if query.has_order_by and query.order != "unused" else _STREAMS
    _read_streams(reader, client.project, job.destination, [], streams, spool)
    if expected is not None and spool.rows != expected:
        raise query.failure(
            f"BigQuery sent {spool.rows:,} of its {expected:,} rows",
            "No rows were kept. The same command tries again.",
        )


def _read_streams(
    reader: BigQueryReadClient,
    payer: str,
    table: bigquery.TableReference,
    columns: list[str],
    count: int,
    spool: Spool,
) -> None:
    """Read the columns, or all if none are named. The client resumes a stream at its offset."""
    patience = retry.Retry(
        retry.if_exception_type(exceptions.ServiceUnavailable), timeout=RETRY_SECONDS
    )
    wanted = types.ReadSession(
        table=table.to_bqstorage(),
        data_format=types.DataFormat.ARROW,
        read_options=types.ReadSession.TableReadOptions(selected_fields=columns),
    )
    session = reader.create_read_session(
        parent=f"projects/{payer}", read_session=wanted, max_stream_count=count, retry=patience
    )
    if not session.streams:  # the table is empty
        return
    schema = pa.ipc.read_schema(pa.py_buffer(session.arrow_schema.serialized_schema))

    def read(stream: types.ReadStream) -> None:
        _read_stream(reader.read_rows(stream.name, retry=patience), schema, spool)

    spool.cancel = reader.transport.close
    # The channel closes before the pool does, so that one failure ends all threads.
    with ThreadPoolExecutor(len(session.streams)) as pool, closing(reader.transport):
        futures = [pool.submit(copy_context().run, read, stream) for stream in session.streams]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()


def _read_stream(messages: ReadRowsStream, schema: pa.Schema, spool: Spool) -> None:
    for message in messages:
        if content := message.arrow_record_batch.serialized_record_batch:
            batch = pa.ipc.read_record_batch(pa.py_buffer(content), schema)
            spool.write(schema.names, list(map(_storable, batch.columns)))


def _storable(values: pa.Array) -> pa.Array:
    """Turn intervals, which Parquet cannot hold, into seconds."""
    if values.type != pa.month_day_nano_interval():
        return values
    seconds = [
        span and (span.months * _DAYS_A_MONTH + span.days) * _SECONDS_A_DAY + span.nanoseconds / 1e9
        for span in values.to_pylist()
    ]
    return pa.array(seconds, pa.float64())


def _rest_retry() -> retry.Retry:
    return bigquery.DEFAULT_RETRY.with_timeout(RETRY_SECONDS)


def _quoted(name: str) -> str:
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


def _reason(error: BaseException) -> str:
    """Return BigQuery's own words, without the request that the client puts before them."""
    details = getattr(error, "errors", None)
    message = details[0].get("message") if details and isinstance(details[0], dict) else None
    return (str(message or error).strip().splitlines() or [type(error).__name__])[0]
