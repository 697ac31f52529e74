"""Reads the rows of a Parquet file."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..blocks import BLOCK_BYTES, BLOCK_ROWS, SPACE, RowBatch, check_width, clean_text
from ..formatting import format_array
from ..names import unique_names
from .scan import FileScan, Layout
from .streams import open_seekable

_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())


def detect_layouts(scan: FileScan, start: bytes) -> list[Layout]:
    return [Layout("parquet")] if start.startswith(b"PAR1\x15") else []


def read_batches(scan: FileScan, layout: Layout) -> Iterator[RowBatch]:
    with open_seekable(scan) as file:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        check_width(parquet.metadata.num_columns, scan.name)
        done = 0
        for batch in parquet.iter_batches(_batch_rows(parquet.metadata), use_threads=False):
            yield _convert_batch(batch, done, scan)
            done, scan.position = done + len(batch), file.tell()


def _batch_rows(metadata: pq.FileMetaData) -> int:
    """Return how many rows fill about a quarter of a block, so that memory stays flat."""
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    row_bytes = max((group.total_byte_size // (group.num_rows or 1) for group in groups), default=0)
    return int(
        np.clip(BLOCK_BYTES // 4 // (row_bytes + 8 * metadata.num_columns + 1), 1, BLOCK_ROWS)
    )


def _convert_batch(batch: pa.RecordBatch, done: int, scan: FileScan) -> RowBatch:
    names, columns = [], []
    for field, values in zip(batch.schema, batch.columns, strict=True):
        if field.name.startswith("__index_level_") and batch.num_columns > 1:  # pandas' row labels
            continue
        for name, cells in _flatten(field.name.strip(SPACE), values):
            names.append(name)
            columns.append(clean_text(cells, lambda row: f"row {done + row + 1} of {scan.name}"))
    return RowBatch(pa.table(columns, names=unique_names(names)), np.arange(len(batch)) + done + 1)


def _flatten(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yield a column, or one column for each field if it is a struct."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        yield from _flatten(name, values.dictionary_decode())
    elif pa.types.is_struct(kind):
        fields = dict(zip((field.name for field in kind), values.flatten(), strict=True))
        if "bytes" in fields and fields["bytes"].type in _BINARY:  # a Hugging Face photo or sound
            yield from _flatten(name, fields["bytes"])
        else:
            for part, inner in fields.items():
                yield from _flatten(f"{name}.{part}", inner)
    elif kind in _BINARY or pa.types.is_fixed_size_binary(kind):
        yield name, values.cast(pa.binary())
    elif kind == pa.float16():  # Arrow computes little with these
        yield name, values.cast(pa.float32())
    elif pa.types.is_primitive(kind):
        yield name, values
    else:  # text, lists and decimals
        yield name, format_array(values)
