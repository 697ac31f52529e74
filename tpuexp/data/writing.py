"""Writes a source's parts to shards: in parallel, in flat memory, and resuming part by part."""

import os
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tpuexp.catalog.feature import Feature, Features
from tpuexp.catalog.problem import Part, Source
from tpuexp.config.experiment import Experiment
from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task, notify
from tpuexp.data.cache import CacheEntry, digest_of, is_url
from tpuexp.data.duplicates import count_duplicates, input_digests, own_records
from tpuexp.data.prepare import WriteElsewhere, shards_key
from tpuexp.data.records import encode_records
from tpuexp.data.shards import missing_key, record_key, shards_entry
from tpuexp.data.sources import open_source
from tpuexp.data.storing import stored_pieces, stored_table

_SKIPPED_KEPT = 1000
_ROWS_A_SHARD = 32_768
_BYTES_A_SHARD = 48_000_000
_BYTES_ENCODED_AT_ONCE = 4_000_000


@dataclass
class _Written:
    """What has been made of one part, or of several."""

    shards: list[dict[str, Any]] = field(default_factory=list)
    skipped: int = 0
    skipped_examples: list[Any] = field(default_factory=list)
    summaries: dict[str, Any] = field(default_factory=dict)

    def add(self, other: "_Written", features: Mapping[str, Feature]) -> None:
        self.shards += other.shards
        self.skipped += other.skipped
        self.skipped_examples += other.skipped_examples[
            : _SKIPPED_KEPT - len(self.skipped_examples)
        ]
        for name, summary in other.summaries.items():
            known = self.summaries.get(name)
            self.summaries[name] = (
                summary if known is None else features[name].merge(known, summary)
            )


class _PartWriter:
    def __init__(self, entry: CacheEntry, number: int, split: str, part: Part, features: Features):
        self._entry, self._split, self._features = entry, split, features
        self.name, self.part = f"{number:05d}", part
        self.rows = 0
        self.was_done = False

    def write(self, cancelled: threading.Event) -> None:
        if (earlier := self.receipt()) is not None:
            self.rows = earlier.skipped + sum(shard["examples"] for shard in earlier.shards)
            self.was_done = True
            return
        written, features = _Written(), self._features.all
        for split, table in self._shard_tables(written, cancelled):
            name = f"{self.name}-{len(written.shards):05d}"
            written.add(_write_shard(self._entry, self._features, split, name, table), features)
        files = [shard[kind] for shard in written.shards for kind in ("file", "inputs")]
        self._entry.write_receipt(self.name, files, asdict(written))

    def receipt(self) -> _Written | None:
        content = self._entry.read_receipt(self.name)
        return None if content is None else _Written(**content)

    def _shard_tables(self, written: _Written, cancelled: threading.Event) -> Iterator[Any]:
        waiting: dict[str, list[Any]] = defaultdict(list)
        for piece in stored_pieces(self.part.read(), self._split, self._features):
            if cancelled.is_set():
                raise CancelledError
            self.rows += piece.rows
            written.add(_Written([], len(piece.skipped), piece.skipped), {})
            for split, table in piece.splits.items():
                tables = waiting[split]
                if tables and tables[0].schema != table.schema:  # with labels, and without
                    yield split, pa.concat_tables(waiting.pop(split))
                    tables = waiting[split]
                tables.append(table)
                is_long = sum(map(len, tables)) >= _ROWS_A_SHARD
                if is_long or sum(table.nbytes for table in tables) >= _BYTES_A_SHARD:
                    yield split, pa.concat_tables(waiting.pop(split))
        yield from ((split, pa.concat_tables(tables)) for split, tables in waiting.items())


def _write_shard(
    entry: CacheEntry, features: Features, split: str, stem: str, table: Any
) -> _Written:
    file, keys = f"{split}-{stem}.tfrecord", set(table.column_names)
    is_blank = {
        name: table[missing_key(name)].is_valid().to_numpy()
        for name in features.outputs
        if missing_key(name) in keys
    }
    inputs = file.replace(".tfrecord", ".inputs")
    entry.write(inputs, [input_digests(table, features.inputs)])
    shard = {
        "file": file,
        "inputs": inputs,
        "split": split,
        "digest": entry.write(file, _encoded(table)),
        "examples": len(table),
        "labelled": len(is_blank) == len(features.outputs),
        "blank_labels": {name: int(blank.sum()) for name, blank in is_blank.items()},
        "unlabelled": int(np.all(list(is_blank.values()), axis=0).sum()),
    }
    summaries = {}
    for name, feature in features.all.items() if split == "train" else ():
        if record_key(name) in keys:
            stored = table[record_key(name)]
            stored = stored.filter(~is_blank[name]) if name in is_blank else stored
            if len(stored) and type(feature).summarize is not Feature.summarize:
                summaries[name] = feature.summarize(stored.combine_chunks())
    return _Written([shard], summaries=summaries)


def _without_duplicates(entry: CacheEntry, features: Features, written: _Written) -> _Written:
    """The training split, written and summarised anew. Every other example is still scored."""
    counts = count_duplicates(entry, written.shards)
    kept = replace(
        written, shards=[s for s in written.shards if s["split"] != "train"], summaries={}
    )
    if not any(split["in_train"] for split in counts.values()):
        return written
    for number, records in enumerate(own_records(entry, written.shards)):
        if records:
            table = stored_table(records, features)
            kept.add(
                _write_shard(entry, features, "train", f"kept-{number:05d}", table), features.all
            )
    dropped = sum(s["examples"] for s in written.shards) - sum(s["examples"] for s in kept.shards)
    notify(f"Dropped {dropped:,} training examples whose inputs are in another split too.")
    return kept


def write_parts(config: Mapping[str, Any], key: str, numbers: Sequence[int]) -> None:
    """On a cluster's machine, write some parts of the entry `key`, which another one started."""
    experiment = Experiment.from_config(config)
    source = experiment.adapted(open_source(experiment.problem))
    if shards_key(experiment.problem, source) != key:
        raise UserError(
            f"{source.description} is not the same on {socket.gethostname()} as where you started.",
            "Keep the data in a folder that every machine shares, and leave it unchanged.",
        )
    writers = _writers(shards_entry(key), source)
    _write_in_parallel([writers[number] for number in numbers])


def write_shards(
    entry: CacheEntry, source: Source, elsewhere: WriteElsewhere | None, *, drop_duplicates: bool
) -> None:
    entry.start()
    writers = _writers(entry, source)
    if elsewhere:
        _write_elsewhere(entry, writers, elsewhere)
    else:
        _write_in_parallel(writers)
    if done := sum(writer.was_done for writer in writers):
        notify(f"Resumed: {done:,} of {len(writers):,} parts had been prepared already.")

    written, by_name = _Written(), source.features.all
    for writer in writers:  # from disk and in order, for flat memory and one result
        receipt = writer.receipt()
        assert receipt is not None
        written.add(receipt, by_name)
    if drop_duplicates:
        written = _without_duplicates(entry, source.features, written)
    fitted = source.features.mapped(partial(_fitted, written.summaries))
    names = dict.fromkeys(shard["split"] for shard in written.shards)
    splits = {name: _split([s for s in written.shards if s["split"] == name]) for name in names}
    digests = {name: split["digest"] for name, split in splits.items()}
    content = {
        "features": fitted.to_config(),
        "splits": splits,
        "digest": digest_of(fitted.to_config(with_network=False), digests),
        "duplicates": count_duplicates(entry, written.shards),
        "skipped": written.skipped,
        "skipped_examples": written.skipped_examples,
    }
    entry.commit(content, source.description)


def _writers(entry: CacheEntry, source: Source) -> list[_PartWriter]:
    parts = [(split, part) for split, members in source.parts().items() for part in members]
    return [_PartWriter(entry, n, *pair, source.features) for n, pair in enumerate(parts)]


def _write_elsewhere(
    entry: CacheEntry, writers: list[_PartWriter], elsewhere: WriteElsewhere
) -> None:
    for writer in writers:
        writer.was_done = writer.receipt() is not None
    if missing := [number for number, writer in enumerate(writers) if not writer.was_done]:
        elsewhere(entry, missing)
    if any(writers[number].receipt() is None for number in missing):
        raise UserError(
            f"The cluster's jobs wrote their parts, but {entry.folder} lacks some here.",
            "Every machine must share the cache. Once it does, the same command resumes.",
        )
    if not is_url(entry.folder):
        atomic.remove_partial(entry.folder)  # of a job that was lost


def _fitted(summaries: Mapping[str, Any], name: str, feature: Feature) -> Feature:
    try:
        return feature.fit(summaries[name]) if name in summaries else feature
    except UserError as error:
        error.args = (f"Cannot use {name}: {error.args[0]}", *error.args[1:])
        raise


def _encoded(table: Any) -> Iterator[bytes]:
    rows = max(len(table) * _BYTES_ENCODED_AT_ONCE // max(table.nbytes, 1), 1)
    for start in range(0, len(table), rows):
        part = table.slice(start, rows)
        columns = zip(part.column_names, part.columns, strict=True)
        yield encode_records({k: c.combine_chunks() for k, c in columns if c.null_count < len(c)})


def _split(shards: list[dict[str, Any]]) -> dict[str, Any]:
    examples = sum(shard["examples"] for shard in shards)
    unlabelled = sum(shard["unlabelled"] for shard in shards)
    return {
        "files": [shard["file"] for shard in shards],
        "examples": examples,
        "labelled": all(shard["labelled"] for shard in shards) and unlabelled < examples,
        "digest": digest_of([shard["digest"] for shard in shards]),
        "blank_labels": dict(sum((Counter(s["blank_labels"]) for s in shards), Counter[str]())),
        "unlabelled": unlabelled,
    }


def _write_in_parallel(writers: list[_PartWriter]) -> None:
    sizes = [writer.part.size for writer in writers]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    cancelled = threading.Event()
    # Threads are enough: Pillow, pyarrow, hashing and writing all release the GIL.
    with Task("Preparing", total, "examples") as task, ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            pending = {pool.submit(writer.write, cancelled) for writer in writers}
            while pending:
                ended, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                task.advance(sum(writer.rows for writer in writers) - task.done)
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)
