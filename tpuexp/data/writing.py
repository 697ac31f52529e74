"""Writes a source's parts to shards: in parallel, in flat memory, and resuming part by part."""

import os
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, wait
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from tpuexp.catalog.feature import Feature, Features, OutputFeature
from tpuexp.catalog.problem import Part, Source
from tpuexp.config.experiment import Experiment
from tpuexp.core import atomic
from tpuexp.core.context import thread_pool
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task, notify
from tpuexp.data.cache import CacheEntry, digest_of, is_url
from tpuexp.data.continuing import ContinuedSource
from tpuexp.data.duplicates import count_duplicates, input_digests, records_only_in_train
from tpuexp.data.mismatches import InputSampler
from tpuexp.data.prepare import DataContext, RemoteWriter, shards_key
from tpuexp.data.shards import WEIGHT_KEY, Shard, data_digest, missing_key, record_key, shards_entry
from tpuexp.data.storing import encode_table, stored_chunks, stored_table, total_weight
from tpuexp.typing import JsonObject

_MAX_SKIPPED_LISTED = 1000
_ROWS_PER_SHARD = 32_768
_BYTES_PER_SHARD = 48_000_000


@dataclass
class _Written:
    """What writing some parts produced. A part's receipt stores it, under these names."""

    shards: list[Shard] = field(default_factory=list)
    skipped: int = 0
    skipped_examples: list[tuple[str, str]] = field(default_factory=list)
    summaries: JsonObject = field(default_factory=dict)
    """The training split's summary of each feature."""
    scored: dict[str, JsonObject] = field(default_factory=dict)
    """For each other split, its summaries of the outputs that may have unseen labels."""

    def add(self, other: "_Written", features: Mapping[str, Feature]) -> None:
        self.shards += other.shards
        self.skipped += other.skipped
        room = _MAX_SKIPPED_LISTED - len(self.skipped_examples)
        self.skipped_examples += other.skipped_examples[:room]
        _merge(self.summaries, other.summaries, features)
        for split, summaries in other.scored.items():
            _merge(self.scored.setdefault(split, {}), summaries, features)


def _merge(summaries: JsonObject, others: JsonObject, features: Mapping[str, Feature]) -> None:
    for name, summary in others.items():
        if (known := summaries.get(name)) is not None:
            summary = features[name].merge(known, summary)
        summaries[name] = summary


class _PartWriter:
    def __init__(
        self,
        entry: CacheEntry,
        number: int,
        split: str,
        part: Part,
        features: Features,
        sampler: InputSampler,
    ):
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
        written, features = _Written(), self._features.all
        for split, table in self._shard_tables(written, cancelled):
            name = f"{self.name}-{len(written.shards):05d}"
            written.add(_write_shard(self._entry, self._features, split, name, table), features)
        files = [file for shard in written.shards for file in (shard["file"], shard["inputs"])]
        self._entry.write_receipt(self.name, files, vars(written))

    def receipt(self) -> _Written | None:
        content = self._entry.read_receipt(self.name)
        return None if content is None else _Written(**content)

    def _shard_tables(
        self, written: _Written, cancelled: threading.Event
    ) -> Iterator[tuple[str, pa.Table]]:
        """Yield a split and a table for each shard, and note skipped examples in `written`."""
        pending: dict[str, list[pa.Table]] = defaultdict(list)
        for chunk in stored_chunks(self._watch(self.part.read()), self._split, self._features):
            if cancelled.is_set():
                raise CancelledError
            self.rows += chunk.rows
            written.add(_Written(skipped=len(chunk.skipped), skipped_examples=chunk.skipped), {})
            for split, table in chunk.splits.items():
                tables = pending[split]
                if tables and tables[0].schema != table.schema:  # with labels, and without
                    yield split, pa.concat_tables(pending.pop(split))
                    tables = pending[split]
                tables.append(table)
                is_long = sum(map(len, tables)) >= _ROWS_PER_SHARD
                if is_long or sum(table.nbytes for table in tables) >= _BYTES_PER_SHARD:
                    yield split, pa.concat_tables(pending.pop(split))
        yield from ((split, pa.concat_tables(tables)) for split, tables in pending.items())


def _write_shard(
    entry: CacheEntry, features: Features, split: str, stem: str, table: pa.Table
) -> _Written:
    file, keys = f"{split}-{stem}.tfrecord", set(table.column_names)
    is_missing = {
        name: table[missing_key(name)].is_valid().to_numpy()
        for name in features.outputs
        if missing_key(name) in keys
    }
    inputs = file.replace(".tfrecord", ".inputs")
    entry.write(inputs, [input_digests(table, features.inputs)])
    shard: Shard = {
        "file": file,
        "inputs": inputs,
        "split": split,
        "digest": entry.write(file, encode_table(table)),
        "examples": len(table),
        "labelled": len(is_missing) == len(features.outputs),
        "blank_labels": {name: int(rows.sum()) for name, rows in is_missing.items()},
        "unlabelled": int(np.all(list(is_missing.values()), axis=0).sum()),
    }
    if WEIGHT_KEY in keys:
        shard["total_weight"] = total_weight(table)
    summaries = {}
    for name, feature in (features.all if split == "train" else _with_labels(features)).items():
        if record_key(name) in keys:
            stored = table[record_key(name)]
            stored = stored.filter(~is_missing[name]) if name in is_missing else stored
            if len(stored) and type(feature).summarize is not Feature.summarize:
                summaries[name] = feature.summarize(stored.combine_chunks())
    if split != "train":
        return _Written([shard], scored={split: summaries})
    return _Written([shard], summaries=summaries)


def _with_labels(features: Features) -> dict[str, OutputFeature]:
    outputs = features.outputs.items()
    return {n: f for n, f in outputs if type(f).unseen_labels is not OutputFeature.unseen_labels}


def _without_duplicates(entry: CacheEntry, features: Features, written: _Written) -> _Written:
    """Rewrite the training split without the inputs that scored splits have. Those stay whole."""
    if not any(split["in_train"] for split in count_duplicates(entry, written.shards).values()):
        return written
    others = [shard for shard in written.shards if shard["split"] != "train"]
    kept = replace(written, shards=others, summaries={})
    for number, records in enumerate(records_only_in_train(entry, written.shards)):
        if records:
            table = stored_table(records, features)
            shard = _write_shard(entry, features, "train", f"kept-{number:05d}", table)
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
    writers = _writers(shards_entry(key), source, InputSampler(source.features))
    _write_in_parallel([writers[number] for number in numbers])


def write_shards(
    entry: CacheEntry, source: Source, remote: RemoteWriter | None, *, drop_duplicates: bool
) -> None:
    """Write every part, fit the features to the training split, and commit the entry."""
    entry.start()
    sampler = InputSampler(source.features)
    writers = _writers(entry, source, sampler)
    if remote:
        _write_remotely(entry, writers, remote)
    else:
        _write_in_parallel(writers)
    if done := sum(writer.was_done for writer in writers):
        notify(f"Resumed: {done:,} of {len(writers):,} parts had been prepared already.")

    written, by_name = _Written(), source.features.all
    for writer in writers:  # from disk for flat memory, and in order for a repeatable result
        receipt = writer.receipt()
        assert receipt is not None
        written.add(receipt, by_name)
    if drop_duplicates:
        written = _without_duplicates(entry, source.features, written)
    fitted = source.features.mapped(partial(_fit, source, written.summaries))
    names = dict.fromkeys(shard["split"] for shard in written.shards)
    splits = {
        name: _describe_split([s for s in written.shards if s["split"] == name]) for name in names
    }
    for name, summaries in written.scored.items():
        unseen = {o: list(fitted.outputs[o].unseen_labels(s)) for o, s in summaries.items()}
        splits[name]["unseen_labels"] = {output: own for output, own in unseen.items() if own}
    digests = {name: split["digest"] for name, split in splits.items()}
    content = {
        "features": fitted.to_config(),
        "splits": splits,
        "digest": data_digest(fitted, digests),
        "duplicates": count_duplicates(entry, written.shards),
        "samples": sampler.measure(fitted),
        "skipped": written.skipped,
        "skipped_examples": written.skipped_examples,
    }
    entry.commit(content, source.description)


def _writers(entry: CacheEntry, source: Source, sampler: InputSampler) -> list[_PartWriter]:
    parts = [(split, part) for split, members in source.parts().items() for part in members]
    return [
        _PartWriter(entry, n, split, part, source.features, sampler)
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


def _fit(source: Source, summaries: JsonObject, name: str, feature: Feature) -> Feature:
    try:
        if isinstance(source, ContinuedSource):
            extend = type(feature).extend if name in summaries else Feature.extend
            return extend(feature, source.earlier.all[name], summaries.get(name))
        return feature.fit(summaries[name]) if name in summaries else feature
    except UserError as error:
        error.args = (f"Cannot use {name}: {error.args[0]}", *error.args[1:])
        raise


def _describe_split(shards: list[Shard]) -> JsonObject:
    examples = sum(shard["examples"] for shard in shards)
    unlabelled = sum(shard["unlabelled"] for shard in shards)
    return {
        "files": [shard["file"] for shard in shards],
        "examples": examples,
        "labelled": all(shard["labelled"] for shard in shards) and unlabelled < examples,
        "digest": digest_of([shard["digest"] for shard in shards]),
        "blank_labels": dict(sum((Counter(s["blank_labels"]) for s in shards), Counter[str]())),
        "unlabelled": unlabelled,
        "total_weight": _total_weight(shards) if unlabelled < examples else None,
    }


def _total_weight(shards: list[Shard]) -> float | None:
    if not all("total_weight" in shard for shard in shards):
        return None
    total = sum(shard["total_weight"] for shard in shards)
    if not 0 < total < np.inf:
        raise UserError(
            f"The weights of the {shards[0]['split']} split's rows add up to {total:g}.",
            "Check problem.sample_weight: each split needs rows that weigh more than 0.",
        )
    return total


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
