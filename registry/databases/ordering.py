"""Puts rows in an order that depends only on their values, in flat memory.

A database returns rows in any order, and splits are drawn by position. So the rows are sorted by
a hash, with an external distribution sort. Here a table's last column is its sort key.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..problems.row_splits import hash_indices
from ..tables.blocks import as_array
from ..tables.formatting import format_array
from .spool import consume

CHUNK_BYTES = 8 << 20
_PARTS = 64
_KEY_BITS = 63
_ROWS_HASHED_AT_ONCE = 4096

Keys = NDArray[np.int64]
Tables = Iterable[pa.Table]


def in_canonical_order(tables: Tables, folder: Path, serial: range | None) -> Iterator[pa.Table]:
    """Yield the same rows in the same order, however they came. `folder` takes scratch files.

    `serial` has the values of the first column if that counts the rows. They are then sorted by
    it, as they would be in an exported file, and so it is recognized as an id.
    """
    hashed = (_with_keys(table, _row_hashes(table)) for table in tables)
    by_hash = _sorted(hashed, range(1 << _KEY_BITS), folder)
    if serial:
        keyed = (_with_keys(_rows(table), table[0].to_numpy()) for table in by_hash)
        return map(_rows, _sorted(keyed, serial, folder))
    return map(_rows, _sorted(_with_copies_apart(by_hash), range(1 << _KEY_BITS), folder))


def chunks(tables: Tables) -> Iterator[pa.Table]:
    """Join small tables into ones of about CHUNK_BYTES."""
    held, size = [], 0
    for table in tables:
        held.append(table)
        size += table.nbytes
        if size >= CHUNK_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)


def _row_hashes(table: pa.Table) -> Keys:
    digests = bytearray()
    for batch in table.to_batches(_ROWS_HASHED_AT_ONCE):
        cells = (format_array(column).cast(pa.binary()) for column in batch.columns)
        rows = pc.binary_join_element_wise(
            *cells, b"\xff\0", null_handling="replace", null_replacement="\0"
        )
        digests += b"".join(hashlib.sha256(row).digest()[:8] for row in rows.to_pylist())
    hashes: Keys = np.frombuffer(digests, "<i8") & ((1 << _KEY_BITS) - 1)
    return hashes


def _with_copies_apart(by_hash: Tables) -> Iterator[pa.Table]:
    """Give each copy of a row a key of its own, or training would see all copies in a row."""
    last_hash, copies_before = -1, 0
    for table in by_hash:
        hashes = _keys(table)
        copy = np.arange(len(hashes)) - hashes.searchsorted(hashes)
        copy[hashes == last_hash] += copies_before
        last_hash, copies_before = hashes[-1], copy[-1] + 1
        # Rows whose new keys collide keep the order of their hashes, since the sort is stable.
        keys = hash_indices(hashes ^ copy) * 2.0**_KEY_BITS
        yield _with_keys(_rows(table), keys)


def _sorted(tables: Tables, keys: range, folder: Path) -> Iterator[pa.Table]:
    """Sort stably by keys that lie in the given range."""
    pending = chunks(tables)
    first = list(islice(pending, 2))
    if len(first) < 2:
        yield from map(_sorted_in_memory, first)
    elif keys.start + 1 == keys.stop:
        yield from chain(first, pending)
    else:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            all_chunks = chain(iter(first), pending)
            del first  # so that the two chunks are freed once they are written
            for file, own_keys in _distribute(all_chunks, keys, Path(scratch)):
                yield from _sorted(consume(file), own_keys, folder)


def _distribute(tables: Tables, keys: range, folder: Path) -> list[tuple[Path, range]]:
    """Write the rows to a file for each part of the range. Return the files with their keys."""
    step = -((keys.start - keys.stop) // _PARTS)
    writers: dict[int, pa.ipc.RecordBatchStreamWriter] = {}
    ranges: dict[int, range] = {}
    with ExitStack() as stack:
        for table in map(_sorted_in_memory, tables):
            own = _keys(table)
            parts, starts = np.unique((own - keys.start) // step, return_index=True)
            for part, start, end in zip(
                parts.tolist(), starts, [*starts[1:], len(own)], strict=True
            ):
                if part not in writers:
                    file = stack.enter_context((folder / str(part)).open("wb"))
                    writers[part] = stack.enter_context(pa.ipc.new_stream(file, table.schema))
                writers[part].write_table(table.slice(start, end - start))
                # The keys that occur, so that many copies of one row are not distributed again.
                new = range(int(own[start]), int(own[end - 1]) + 1)
                old = ranges.get(part, new)
                ranges[part] = range(min(old.start, new.start), max(old.stop, new.stop))
    return [(folder / str(part), ranges[part]) for part in sorted(ranges)]


def _sorted_in_memory(table: pa.Table) -> pa.Table:
    return table.take(np.argsort(_keys(table), kind="stable"))


def _with_keys(table: pa.Table, keys: NDArray[np.generic]) -> pa.Table:
    return table.append_column("", pa.array(keys.astype(np.int64)))


def _keys(table: pa.Table) -> Keys:
    keys: Keys = as_array(table.columns[-1]).to_numpy()
    return keys


def _rows(table: pa.Table) -> pa.Table:
    return table.remove_column(table.num_columns - 1)
