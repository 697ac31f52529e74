"""Reads the rows of a Parquet file."""

import base64
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from ..blocks import RowBatch, check_width
from .scan import FileScan, Layout
from .streams import open_seekable
from .typed import convert_batch, rows_per_batch


def detect_layouts(scan: FileScan, start: bytes) -> list[Layout]:
    return [Layout("parquet")] if start.startswith(b"PAR1\x15") else []


def read_batches(scan: FileScan, layout: Layout) -> Iterator[RowBatch]:
    with open_seekable(scan) as file:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        check_width(parquet.metadata.num_columns, scan.name)
        categorical, done = _categorical_columns(parquet), 0
        for batch in parquet.iter_batches(_batch_rows(parquet.metadata), use_threads=False):
            yield convert_batch(_with_categories(batch, categorical), done, scan)
            done, scan.position = done + len(batch), file.tell()


def _batch_rows(metadata: pq.FileMetaData) -> int:
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    row_bytes = max((group.total_byte_size // (group.num_rows or 1) for group in groups), default=0)
    return rows_per_batch(row_bytes, metadata.num_columns)


def _categorical_columns(parquet: pq.ParquetFile) -> dict[str, bool]:
    """Return whether each is ordered. Parquet has no such type, so it is only in the metadata."""
    if stored := (parquet.metadata.metadata or {}).get(b"ARROW:schema"):
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
        return {f.name: f.type.ordered for f in schema if pa.types.is_dictionary(f.type)}
    columns = (parquet.schema_arrow.pandas_metadata or {}).get("columns", [])
    return {c["name"]: False for c in columns if c.get("pandas_type") == "categorical"}


def _with_categories(batch: pa.RecordBatch, categorical: dict[str, bool]) -> pa.RecordBatch:
    """Arrow restores only the categories that are strings."""
    for index, field in enumerate(batch.schema):
        is_plain = pa.types.is_primitive(field.type) or pa.types.is_decimal(field.type)
        if field.name in categorical and is_plain and field.type != pa.float16():
            coded, ordered = batch.column(index).dictionary_encode(), categorical[field.name]
            values = pa.DictionaryArray.from_arrays(
                coded.indices, coded.dictionary, ordered=ordered
            )
            batch = batch.set_column(index, field.name, values)
    return batch
