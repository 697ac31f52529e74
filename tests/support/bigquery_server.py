"""A stand-in for BigQuery on loopback: the REST and gRPC calls that Google's clients make to read.

It runs no SQL. A query is answered from `queries`, unless it only selects columns of a table.
"""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import grpc
import numpy as np
import pyarrow as pa
from google.cloud.bigquery_storage_v1 import types


@dataclass
class StandIn:
    tables: dict = field(default_factory=dict)
    """Arrow tables, by PROJECT.DATASET.TABLE."""
    views: set = field(default_factory=set)
    queries: dict = field(default_factory=dict)
    rows_a_message: int = 25
    seed: int = 0
    """It decides which rows go to which of several streams."""
    fault: object = None
    """Called with a stream's number and offset. It may return a status to end the stream with."""
    on_job: object = None
    variables: dict = field(default_factory=dict)
    """The environment in which tpuexp uses this server."""
    jobs: dict = field(default_factory=dict)
    """The jobs that ran, without the dry runs."""
    sessions: list = field(default_factory=list)
    reads: list = field(default_factory=list)
    """The number and the first offset of each stream that was asked for."""
    _streams: dict = field(default_factory=dict)

    def get(self, path):
        if match := re.fullmatch(r"projects/(.+)/datasets/(.+)/tables/(.+)", path):
            name = ".".join(match.groups())
            if name not in self.tables:
                return _error(404, "notFound", f"Not found: Table {name}")
            return 200, {
                "tableReference": _reference(name),
                "type": "VIEW" if name in self.views else "TABLE",
                "numRows": "0" if name in self.views else str(len(self.tables[name])),
                "schema": _schema(self.tables[name]),
            }
        _, project, kind, job_id = path.split("/")
        job, result = self.jobs[job_id], self.tables[f"{project}._results.{_plain(job_id)}"]
        facts = {"jobComplete": True, "totalRows": str(len(result)), "schema": _schema(result)}
        return 200, job if kind == "jobs" else {"jobReference": job["jobReference"], **facts}

    def insert_job(self, job):
        sql = job["configuration"]["query"]["query"]
        kind, result = sql.split()[0].upper(), self.queries.get(sql)
        if match := re.fullmatch(r"SELECT (`.+`) FROM `(.+)`", sql):
            result = self.tables[match[2]].select(re.findall(r"`(.+?)`", match[1]))
        if kind == "SELECT" and result is None:
            return _error(400, "invalidQuery", "Unrecognized name: nope at [1:8]")
        size = str(0 if result is None else result.nbytes)
        job["status"] = {"state": "DONE"}
        job["statistics"] = {"query": {"statementType": kind, "totalBytesProcessed": size}}
        if not job["configuration"].get("dryRun"):
            if self.on_job:
                self.on_job()
            project, job_id = job["jobReference"]["projectId"], job["jobReference"]["jobId"]
            name = f"{project}._results.{_plain(job_id)}"
            job["configuration"]["query"]["destinationTable"] = _reference(name)
            self.tables[name], self.jobs[job_id] = result, job
        return 200, job

    def create_read_session(self, request, context):
        self.sessions.append(request)
        wanted = request.read_session
        name = ".".join(wanted.table.split("/")[1::2])
        if name in self.views:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "non-table entities cannot be read")
        table, selected = self.tables[name], set(wanted.read_options.selected_fields)
        table = table.select([c for c in table.column_names if c in selected or not selected])
        count = min(request.max_stream_count, 3, len(table))
        random = np.random.default_rng(self.seed)
        order = random.permutation(len(table)) if count > 1 else np.arange(len(table))
        names = [f"sessions/{len(self.sessions)}/streams/{number}" for number in range(count)]
        self._streams |= {name: table.take(order[n::count]) for n, name in enumerate(names)}
        return types.ReadSession(
            arrow_schema={"serialized_schema": table.schema.serialize().to_pybytes()},
            streams=[{"name": name} for name in names],
        )

    def read_rows(self, request, context):
        number = int(request.read_stream.rpartition("/")[2])
        self.reads.append((number, request.offset))
        rows = self._streams[request.read_stream].combine_chunks()
        for offset in range(request.offset, len(rows), self.rows_a_message):
            status = self.fault and self.fault(number, offset)
            if status == grpc.StatusCode.OK:
                return
            if status:
                context.abort(status, "the stream broke")
            (batch,) = rows.slice(offset, self.rows_a_message).to_batches()
            content = {"serialized_record_batch": batch.serialize().to_pybytes()}
            yield types.ReadRowsResponse(arrow_record_batch=content, row_count=len(batch))


@contextmanager
def bigquery_stand_in():
    stand_in = StandIn()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path).removeprefix("/bigquery/v2/")
            self.answer(*stand_in.get(path))

        def do_POST(self):
            job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.answer(*stand_in.insert_job(job))

        def answer(self, status, content):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *arguments):
            pass

    methods = {
        "CreateReadSession": grpc.unary_unary_rpc_method_handler(
            stand_in.create_read_session,
            types.CreateReadSessionRequest.deserialize,
            types.ReadSession.serialize,
        ),
        "ReadRows": grpc.unary_stream_rpc_method_handler(
            stand_in.read_rows, types.ReadRowsRequest.deserialize, types.ReadRowsResponse.serialize
        ),
    }
    service = "google.cloud.bigquery.storage.v1.BigQueryRead"
    handler = grpc.method_handlers_generic_handler(service, methods)
    storage = grpc.server(ThreadPoolExecutor(8), [handler])
    storage_port = storage.add_insecure_port("127.0.0.1:0")
    storage.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as rest:
        threading.Thread(target=rest.serve_forever, args=(0.02,), daemon=True).start()
        stand_in.variables = {
            "BIGQUERY_EMULATOR_HOST": f"http://127.0.0.1:{rest.server_port}",
            "BIGQUERY_STORAGE_EMULATOR_HOST": f"127.0.0.1:{storage_port}",
        }
        try:
            yield stand_in
        finally:
            rest.shutdown()
            storage.stop(None).wait()


def _plain(job_id):
    return job_id.replace("-", "_")


def _reference(name):
    return dict(zip(("projectId", "datasetId", "tableId"), name.split("."), strict=True))


def _schema(table):
    """Only the names are read from it. The types come with the Arrow batches."""
    kinds = {pa.int64(): "INTEGER", pa.float64(): "FLOAT"}
    return {"fields": [{"name": f.name, "type": kinds.get(f.type, "STRING")} for f in table.schema]}


def _error(code, reason, message):
    errors = [{"reason": reason, "message": message}]
    return code, {"error": {"code": code, "message": message, "errors": errors}}
