"""Finds examples whose inputs are in the training split and in another, by 64-bit digests."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp.data.cache import CacheEntry
from tpuexp.data.records import read_tfrecord
from tpuexp.data.shards import record_key

Shard = dict[str, Any]

_MOST_COMPARED = 1_000_000  # of a split, to count them: memory stays flat


def input_digests(table: Any, inputs: Iterable[str]) -> bytes:
    def as_bytes(column: Any) -> Any:
        return column if pa.types.is_binary(column.type) else column.cast("string").cast("binary")

    columns = [as_bytes(table[record_key(name)]) for name in inputs]
    rows = pc.binary_join_element_wise(*columns, b"\0\xff") if columns[1:] else columns[0]
    pieces = (rows.slice(start, 256).to_pylist() for start in range(0, len(rows), 256))
    return b"".join(hashlib.sha256(row).digest()[:8] for piece in pieces for row in piece)


def count_duplicates(entry: CacheEntry, shards: Sequence[Shard]) -> dict[str, dict[str, int]]:
    """For each scored split: how many were compared, differ among themselves, and are in train."""
    counts = {}
    for name in dict.fromkeys(shard["split"] for shard in shards if _is_scored(shard)):
        own = _digests_of(entry, [s for s in shards if s["split"] == name], _MOST_COMPARED)
        distinct, repeats = np.unique(own, return_counts=True)
        is_in_train = np.zeros(len(distinct), bool)
        for shard in (shard for shard in shards if shard["split"] == "train" and len(own)):
            places, is_found = _found(_digests_of(entry, [shard]), distinct)
            is_in_train[places[is_found]] = True
        in_train = int(repeats[is_in_train].sum())
        counts[name] = {"compared": len(own), "distinct": len(distinct), "in_train": in_train}
    return counts


def own_records(entry: CacheEntry, shards: Sequence[Shard]) -> Iterator[list[Any]]:
    """For each training shard, the records whose inputs no scored split has."""
    others = np.unique(_digests_of(entry, list(filter(_is_scored, shards))))
    for shard in shards:
        if shard["split"] == "train":
            is_own = ~_found(_digests_of(entry, [shard]), others)[1]
            yield list(compress(read_tfrecord(entry.folder / shard["file"]), is_own))


def _is_scored(shard: Shard) -> bool:
    has_labels = shard["labelled"] and shard["unlabelled"] < shard["examples"]
    return bool(shard["split"] != "train" and has_labels)


def _digests_of(entry: CacheEntry, shards: Sequence[Shard], most: float = np.inf) -> Any:
    content = bytearray()
    for shard in shards:
        if "inputs" in shard and len(content) < 8 * most:
            content += (entry.folder / shard["inputs"]).read_bytes()
    return np.frombuffer(content, np.uint64)


def _found(digests: Any, ordered: Any) -> tuple[Any, Any]:
    places = np.minimum(ordered.searchsorted(digests), len(ordered) - 1)
    return places, ordered[places] == digests
