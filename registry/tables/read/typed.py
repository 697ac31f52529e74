"""Makes batches of rows from the record batches of a typed file, and records each column's type."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ..blocks import BLOCK_BYTES, BLOCK_ROWS, SPACE, RowBatch, clean_text
from ..column_types import is_list, plain_type
from ..formatting import format_array
from ..names import unique_names
from .scan import FileScan

_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())


def rows_per_batch(row_bytes: int, columns: int) -> int:
    """Return how many rows fill about a quarter of a block, so that memory stays flat."""
    return int(np.clip(BLOCK_BYTES // 4 // (row_bytes + 8 * columns + 1), 1, BLOCK_ROWS))


def convert_batch(batch: pa.RecordBatch, done: int, scan: FileScan) -> RowBatch:
    """Convert a batch that has `done` rows before it."""

    def locate(row: int) -> str:
        return f"row {done + row + 1} of {scan.name}"

    fields = [
        part
        for name, values in zip(batch.schema.names, batch.columns, strict=True)
        if not name.startswith("__index_level_") or batch.num_columns == 1  # pandas' row labels
        for part in _flatten(name.strip(SPACE), values)
    ]
    columns = dict(zip(unique_names([n for n, _ in fields]), (v for _, v in fields), strict=True))
    is_typed = scan.options.data_rules >= 2
    if is_typed and not scan.types:
        scan.types = {name: plain_type(values.type) for name, values in columns.items()}
    cells = {n: clean_text(_as_cells(values, is_typed), locate) for n, values in columns.items()}
    return RowBatch(pa.table(cells), np.arange(len(batch)) + done + 1)


def _flatten(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yield a column, or one column for each field if it is a struct."""
    if not pa.types.is_struct(values.type):
        yield name, values
        return
    fields = dict(zip((field.name for field in values.type), values.flatten(), strict=True))
    if "bytes" in fields and fields["bytes"].type in _BINARY:  # a Hugging Face photo or sound
        yield name, fields["bytes"]
    else:
        for part, inner in fields.items():
            yield from _flatten(f"{name}.{part}", inner)


def _as_cells(values: pa.Array, is_typed: bool) -> pa.Array:
    kind = values.type
    if pa.types.is_dictionary(kind):  # Arrow cannot take from Polars' string views
        return _as_cells(values.dictionary, is_typed).take(values.indices)
    if kind in _BINARY or pa.types.is_fixed_size_binary(kind):
        return values.cast(pa.binary())
    if kind == pa.float16():  # Arrow computes little with these
        return values.cast(pa.float32())
    if pa.types.is_primitive(kind):
        return values
    if is_typed and is_list(kind):
        # As text, these would be words and no longer numbers.
        if pa.types.is_boolean(kind.value_type):
            values = values.cast(pa.large_list(pa.int8()))
        elif pa.types.is_decimal(kind.value_type):
            values = values.cast(pa.large_list(pa.float64()))
    return format_array(values)  # text, decimals, and lists as JSON
