"""Writes a source's parts to shards: in parallel, in flat memory, and resuming part by part."""

import os
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, wait
from dataclasses import replace
from functools import partial

import pyarrow as pa

from tpuexp.catalog.feature import Features
from tpuexp.catalog.problem import Part, Problem, Source
from tpuexp.config.experiment import Experiment
from tpuexp.core import atomic
from tpuexp.core.context import thread_pool
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task, notify
from tpuexp.data.cache import CacheEntry, is_url
from tpuexp.data.duplicates import count_duplicates, records_only_in_train
from tpuexp.data.fold_shards import FoldShards, pooled, without_fold_keys, write_pool
from tpuexp.data.mismatches import InputSampler
from tpuexp.data.prepare import DataContext, RemoteWriter, shards_key
from tpuexp.data.shard_files import Written, describe_split, fit_feature, write_shard
from tpuexp.data.shards import data_digest, held_out_key, shards_entry
from tpuexp.data.storing import stored_chunks, stored_table
from tpuexp.typing import JsonObject

_ROWS_PER_SHARD = 32_768
_BYTES_PER_SHARD = 48_000_000


class _PartWriter:
    def __init__(
        self,
        entry: CacheEntry,
        number: int,
        split: str,
        part: Part,
        features: Features,
        sampler: InputSampler,
        has_folds: bool,
    ):
        self._has_folds = has_folds
        self._watch = partial(sampler.watch, split=split, part=number)
        self._entry, self._split, self._features = entry, split, features
        self.name, self.part = f"{number:05d}", part
        self.rows = 0
        self.was_done = False

    def write(self, cancelled: threading.Event) -> None:
        if (earlier := self.receipt()) is not None:
            self.rows = earlier.skipped + sum(shard["examples"] for shard in earlier.shards)
            self.was_done = True
            return
        written, features = Written(), self._features.all
        for split, table in self._shard_tables(written, cancelled):
            name = f"{self.name}-{len(written.shards):05d}"
            write = write_pool if self._is_pooled(split) else write_shard
            written.add(write(self._entry, self._features, split, name, table), features)
        files = [file for shard in written.shards for file in (shard["file"], shard["inputs"])]
        self._entry.write_receipt(self.name, files, vars(written))

    def receipt(self) -> Written | None:
        content = self._entry.read_receipt(self.name)
        return None if content is None else Written(**content)

    def _is_pooled(self, split: str) -> bool:
        return self._has_folds and split == "train"

    def _shard_tables(
        self, written: Written, cancelled: threading.Event
    ) -> Iterator[tuple[str, pa.Table]]:
        """Yield a split and a table for each shard, and note skipped examples in `written`."""
        pending: dict[str, list[pa.Table]] = defaultdict(list)
        items, part_split = self._watch(self.part.read()), self._split
        if self._has_folds:
            items, part_split = pooled(items, part_split)
        for chunk in stored_chunks(items, part_split, self._features):
            if cancelled.is_set():
                raise CancelledError
            self.rows += chunk.rows
            written.add(Written(skipped=len(chunk.skipped), skipped_examples=chunk.skipped), {})
            for split, table in chunk.splits.items():
                if not self._is_pooled(split):
                    table = without_fold_keys(table)
                tables = pending[split]
                if tables and tables[0].schema != table.schema:  # with labels, and without
                    yield split, pa.concat_tables(pending.pop(split))
                    tables = pending[split]
                tables.append(table)
                is_long = sum(map(len, tables)) >= _ROWS_PER_SHARD
                if is_long or sum(table.nbytes for table in tables) >= _BYTES_PER_SHARD:
                    yield split, pa.concat_tables(pending.pop(split))
        yield from ((split, pa.concat_tables(tables)) for split, tables in pending.items())


def _without_duplicates(entry: CacheEntry, features: Features, written: Written) -> Written:
    """Rewrite the training split without the inputs that scored splits have. Those stay whole."""
    if not any(split["in_train"] for split in count_duplicates(entry, written.shards).values()):
        return written
    others = [shard for shard in written.shards if shard["split"] != "train"]
    kept = replace(written, shards=others, summaries={})
    for number, records in enumerate(records_only_in_train(entry, written.shards)):
        if records:
            table = stored_table(records, features)
            shard = write_shard(entry, features, "train", f"kept-{number:05d}", table)
            kept.add(shard, features.all)
    dropped = sum(s["examples"] for s in written.shards) - sum(s["examples"] for s in kept.shards)
    notify(f"Dropped {dropped:,} training examples whose inputs are in another split too.")
    return kept


def write_parts(config: JsonObject, key: str, numbers: Sequence[int]) -> None:
    """On a cluster's machine, write some parts of the entry `key`, which another one started."""
    experiment = Experiment.from_config(config)
    source = DataContext().adapted_source(experiment)
    if shards_key(experiment.problem, source) != key:
        raise UserError(
            f"{source.description} is not the same on {socket.gethostname()} as where you started.",
            "Keep the data in a folder that every machine shares, and leave it unchanged.",
        )
    writers = _writers(shards_entry(key), source, InputSampler(source.features), experiment.problem)
    _write_in_parallel([writers[number] for number in numbers])


def write_shards(
    entry: CacheEntry, source: Source, problem: Problem, remote: RemoteWriter | None
) -> None:
    """Write every part, fit the features to the training split, and commit the entry."""
    entry.start()
    sampler = InputSampler(source.features)
    writers = _writers(entry, source, sampler, problem)
    if remote:
        _write_remotely(entry, writers, remote)
    else:
        _write_in_parallel(writers)
    if done := sum(writer.was_done for writer in writers):
        notify(f"Resumed: {done:,} of {len(writers):,} parts had been prepared already.")

    written, by_name = Written(), source.features.all
    for writer in writers:  # from disk for flat memory, and in order for a repeatable result
        receipt = writer.receipt()
        assert receipt is not None
        written.add(receipt, by_name)
    folds = None
    if problem.folds and any(shard["split"] == "train" for shard in written.shards):
        folds = FoldShards(entry, source, problem, written)
        written = folds.written
    elif problem.drop_duplicates:
        written = _without_duplicates(entry, source.features, written)
    fitted = source.features.mapped(partial(fit_feature, source, written.summaries))
    names = dict.fromkeys(shard["split"] for shard in written.shards)
    splits = {
        name: describe_split([s for s in written.shards if s["split"] == name]) for name in names
    }
    for name, summaries in written.scored.items():
        unseen = {o: list(fitted.outputs[o].unseen_labels(s)) for o, s in summaries.items()}
        splits[name]["unseen_labels"] = {output: own for output, own in unseen.items() if own}
    if folds:
        splits["validation"] = folds.validation_split()
    digests = {name: split["digest"] for name, split in splits.items()}
    content = {
        "features": fitted.to_config(),
        "splits": splits,
        "digest": data_digest(fitted, digests),
        "held_out": held_out_key(problem, source),
        "duplicates": count_duplicates(entry, written.shards),
        "samples": sampler.measure(fitted),
        "skipped": written.skipped,
        "skipped_examples": written.skipped_examples,
    }
    if folds:
        content |= folds.describe(fitted, splits)
    entry.commit(content, source.description)


def _writers(
    entry: CacheEntry, source: Source, sampler: InputSampler, problem: Problem
) -> list[_PartWriter]:
    parts = [(split, part) for split, members in source.parts().items() for part in members]
    return [
        _PartWriter(entry, n, split, part, source.features, sampler, bool(problem.folds))
        for n, (split, part) in enumerate(parts)
    ]


def _write_remotely(entry: CacheEntry, writers: list[_PartWriter], remote: RemoteWriter) -> None:
    for writer in writers:
        writer.was_done = writer.receipt() is not None
    if missing := [number for number, writer in enumerate(writers) if not writer.was_done]:
        remote(entry, missing)
    if any(writers[number].receipt() is None for number in missing):
        raise UserError(
            f"The cluster's jobs wrote their parts, but {entry.folder} lacks some here.",
            "Every machine must share the cache. Once it does, the same command resumes.",
        )
    if not is_url(entry.folder):
        atomic.remove_partial(entry.folder)  # left by a job that was lost


def _write_in_parallel(writers: list[_PartWriter]) -> None:
    sizes = [writer.part.size for writer in writers]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    cancelled = threading.Event()
    # Threads are enough: Pillow, pyarrow, hashing and writing all release the GIL.
    with Task("Preparing", total, "examples") as task, thread_pool(os.cpu_count()) as pool:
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
