"""Reads the rows of an Arrow file (also called Feather), or of a saved Arrow stream."""

from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa

from ..blocks import RowBatch, check_width
from .scan import FileScan, Layout
from .streams import open_seekable
from .typed import convert_batch, rows_per_batch

_FILE, _STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


def detect_layouts(scan: FileScan, start: bytes) -> list[Layout]:
    return [Layout("arrow")] if start.startswith((_FILE, _STREAM)) else []


def read_batches(scan: FileScan, layout: Layout) -> Iterator[RowBatch]:
    with open_seekable(scan) as file:
        done = 0
        for stored in _stored_batches(file):
            check_width(stored.num_columns, scan.name)
            stored.validate(full=True)  # Arrow trusts a file's offsets, and a bad one would crash
            row_bytes = stored.get_total_buffer_size() // max(len(stored), 1)
            size = rows_per_batch(row_bytes, stored.num_columns)
            for start in range(0, len(stored), size):
                yield convert_batch(stored.slice(start, size), done + start, scan)
            done, scan.position = done + len(stored), file.tell()


def _stored_batches(file: IO[bytes]) -> Iterable[pa.RecordBatch]:
    is_stream = file.read(len(_STREAM)) == _STREAM
    file.seek(0)
    if is_stream:
        stream: Iterable[pa.RecordBatch] = pa.ipc.open_stream(file)
        return stream
    reader = pa.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))
