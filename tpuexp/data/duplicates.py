"""Finds examples whose inputs are in the training split and in another, by 64-bit digests."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tpuexp.data.cache import CacheEntry
from tpuexp.data.records import Record, read_tfrecord
from tpuexp.data.shards import Shard, record_key

Digests = NDArray[np.uint64]

_MAX_COMPARED = 1_000_000  # examples of a split, when counting; this keeps memory flat


def input_digests(table: pa.Table, inputs: Iterable[str]) -> bytes:
    """Return 8 bytes for each row, which identify its inputs."""

    def as_bytes(column: pa.ChunkedArray) -> pa.ChunkedArray:
        return column if pa.types.is_binary(column.type) else column.cast("string").cast("binary")

    columns = [as_bytes(table[record_key(name)]) for name in inputs]
    rows = pc.binary_join_element_wise(*columns, b"\0\xff") if len(columns) > 1 else columns[0]
    chunks = (rows.slice(start, 256).to_pylist() for start in range(0, len(rows), 256))
    return b"".join(hashlib.sha256(row).digest()[:8] for chunk in chunks for row in chunk)


def count_duplicates(entry: CacheEntry, shards: Sequence[Shard]) -> dict[str, dict[str, int]]:
    """Count each scored split's examples: those compared, the distinct ones, and those in train."""
    counts = {}
    for name in dict.fromkeys(shard["split"] for shard in shards if _is_scored(shard)):
        own = read_digests(entry, [s for s in shards if s["split"] == name], _MAX_COMPARED)
        distinct, repeats = np.unique(own, return_counts=True)
        is_in_train = np.zeros(len(distinct), bool)
        for shard in shards:
            if shard["split"] == "train" and len(own):
                positions, is_found = _search(distinct, read_digests(entry, [shard]))
                is_in_train[positions[is_found]] = True
        in_train = int(repeats[is_in_train].sum())
        counts[name] = {"compared": len(own), "distinct": len(distinct), "in_train": in_train}
    return counts


def records_only_in_train(entry: CacheEntry, shards: Sequence[Shard]) -> Iterator[list[Record]]:
    """Yield, for each training shard, the records whose inputs no scored split has."""
    scored = np.unique(read_digests(entry, filter(_is_scored, shards)))
    for shard in shards:
        if shard["split"] == "train":
            _, is_found = _search(scored, read_digests(entry, [shard]))
            yield list(compress(read_tfrecord(entry.folder / shard["file"]), ~is_found))


def _is_scored(shard: Shard) -> bool:
    has_labels = shard["labelled"] and shard["unlabelled"] < shard["examples"]
    return shard["split"] != "train" and has_labels


def read_digests(entry: CacheEntry, shards: Iterable[Shard], limit: float = np.inf) -> Digests:
    content = bytearray()
    for shard in shards:
        if "inputs" in shard and len(content) < 8 * limit:
            content += (entry.folder / shard["inputs"]).read_bytes()
    return np.frombuffer(content, np.uint64)


def _search(ordered: Digests, wanted: Digests) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return where each wanted digest would be among the ordered ones, and whether it is there."""
    positions = np.minimum(ordered.searchsorted(wanted), len(ordered) - 1)
    return positions, ordered[positions] == wanted
