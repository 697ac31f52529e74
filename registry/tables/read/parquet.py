"""Reads the rows of a Parquet file."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..blocks import BLOCK_BYTES, BLOCK_ROWS, SPACE, Rows, check_lengths, stripped
from ..formatting import spelled_array
from .header import column_names
from .layout import check_width
from .streams import Visit, open_seekable

_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())


def parquet_rows(visit: Visit) -> Iterator[Rows]:
    with open_seekable(visit) as file:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        check_width(parquet.metadata.num_columns, visit.name)
        done = 0
        for batch in parquet.iter_batches(_batch_rows(parquet.metadata), use_threads=False):
            yield _rows(batch, done, visit)
            done, visit.position = done + len(batch), file.tell()


def _batch_rows(metadata: pq.FileMetaData) -> int:
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    row_bytes = max((group.total_byte_size // (group.num_rows or 1) for group in groups), default=0)
    return int(
        np.clip(BLOCK_BYTES // 4 // (row_bytes + 8 * metadata.num_columns + 1), 1, BLOCK_ROWS)
    )


def _rows(batch: pa.RecordBatch, done: int, visit: Visit) -> Rows:
    names, columns = [], []
    for field, values in zip(batch.schema, batch.columns, strict=True):
        if field.name.startswith("__index_level_") and batch.num_columns > 1:  # pandas' row labels
            continue
        for name, cells in _columns(field.name.strip(SPACE), values):
            if cells.type == pa.string():
                check_lengths(cells, lambda row: f"row {done + row + 1} of {visit.name}")
            names.append(name)
            columns.append(cells)
    return Rows(pa.table(columns, names=column_names(names)), np.arange(len(batch)) + done + 1)


def _columns(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    kind = values.type
    if pa.types.is_dictionary(kind):
        yield from _columns(name, values.dictionary_decode())
    elif pa.types.is_struct(kind):
        fields = dict(zip((field.name for field in kind), values.flatten(), strict=True))
        if "bytes" in fields and fields["bytes"].type in _BINARY:  # a Hugging Face photo or sound
            yield from _columns(name, fields["bytes"])
        else:
            for part, inner in fields.items():
                yield from _columns(f"{name}.{part}", inner)
    elif kind in _BINARY or pa.types.is_fixed_size_binary(kind):
        yield name, values.cast(pa.binary())
    else:
        yield name, stripped(spelled_array(values))
