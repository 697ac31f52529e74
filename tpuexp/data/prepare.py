"""Writes a source's examples to TFRecord shards in the cache, once."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from tpuexp.catalog.feature import Feature, Features, Stored, UnusableValue
from tpuexp.catalog.problem import Example, Part, Problem, Source
from tpuexp.data.cache import CacheEntry, building, digest_of
from tpuexp.data.records import encode_record
from tpuexp.data.shards import ID_KEY, Prepared, load_prepared, record_key, shards_entry
from tpuexp.errors import UserError
from tpuexp.events import Task, notify

_SKIPPED_KEPT = 1000
_SKIPPED_SHOWN = 5


def prepare_problem(problem: Problem, source: Source) -> Prepared:
    """The shards to train on. It says what they hold."""
    notify(f"Data: {source.description}")
    prepared = prepare(problem, source)
    if "train" not in prepared.splits or not prepared.splits["train"].labelled:
        raise UserError(f"There are no labelled examples to train on in {source.description}.")
    if "validation" not in prepared.splits or not prepared.splits["validation"].labelled:
        raise UserError(
            f"There are no labelled examples to validate on in {source.description}.",
            "Raise problem.validation_fraction, or add data: each class keeps one for training.",
        )
    counts = ", ".join(f"{count:,} {name}" for name, count in prepared.examples.items() if count)
    inputs, outputs = (
        ", ".join(feature.describe() for feature in features.values())
        for features in (prepared.features.inputs, prepared.features.outputs)
    )
    notify(f"Examples: {counts}; {inputs} to {outputs}")
    return prepared


def prepare(problem: Problem, source: Source) -> Prepared:
    settings = problem.to_config()
    del settings["metric"], settings["train_on_validation"]  # neither changes a shard
    versions = [entry.version for entry in (problem, *source.features.all.values())]
    key = digest_of(source.fingerprint, settings, source.features.to_config(), versions)
    prepared = load_prepared(key)
    if prepared is None:
        entry = shards_entry(key)
        with building(entry.folder):
            if load_prepared(key) is None:
                _write(entry, source)
        prepared = load_prepared(key)
        assert prepared is not None
    _report_skipped(prepared)
    return prepared


@dataclass
class _Shard:
    split: str
    file: str
    part: Part
    examples: int = 0
    labelled: bool = True
    digest: str = ""
    skipped: list[tuple[str, str]] = field(default_factory=list)
    summaries: dict[str, Any] = field(default_factory=dict)

    def write(self, entry: CacheEntry, features: Features, cancelled: threading.Event) -> None:
        self.digest = entry.write(self.file, self._records(features, cancelled))

    def _records(self, features: Features, cancelled: threading.Event) -> Iterator[bytes]:
        summarized = [
            name
            for name, feature in features.all.items()
            if self.split == "train" and type(feature).summarize is not Feature.summarize
        ]
        columns: dict[str, list[Stored]] = {name: [] for name in summarized}
        for example in self.part.read():
            if cancelled.is_set():
                raise CancelledError
            try:
                stored = _stored(example, features)
            except UnusableValue as reason:
                self.skipped.append((example.id, str(reason)))
                continue
            self.examples += 1
            self.labelled &= len(stored) == len(features.all)
            for name in columns.keys() & stored.keys():
                columns[name].append(stored[name])
            values = {record_key(name): value for name, value in stored.items()}
            yield encode_record({ID_KEY: example.id.encode(errors="backslashreplace"), **values})
        self.summaries = {name: features.all[name].summarize(columns[name]) for name in columns}


def _stored(example: Example, features: Features) -> dict[str, Stored]:
    return {
        name: feature.store(example.values[name])
        for name, feature in features.all.items()
        if name in features.inputs or name in example.values
    }


def _write(entry: CacheEntry, source: Source) -> None:
    entry.start()
    shards = [
        _Shard(split, f"{split}-{number:05d}.tfrecord", part)
        for split, parts in source.parts().items()
        for number, part in enumerate(parts)
    ]
    _write_in_parallel(entry, shards, source.features)

    by_split = defaultdict(list)
    for shard in shards:
        if shard.examples:
            by_split[shard.split].append(shard)
    splits = {
        name: {
            "files": [shard.file for shard in members],
            "examples": sum(shard.examples for shard in members),
            "labelled": all(shard.labelled for shard in members),
            "digest": digest_of([shard.digest for shard in members]),
        }
        for name, members in by_split.items()
    }
    features = _fitted(source.features, by_split["train"]).to_config()
    skipped = sorted(example for shard in shards for example in shard.skipped)
    content = {
        "features": features,
        "splits": splits,
        "digest": digest_of(features, {name: split["digest"] for name, split in splits.items()}),
        "skipped": len(skipped),
        "skipped_examples": skipped[:_SKIPPED_KEPT],
    }
    entry.commit(content)


def _write_in_parallel(entry: CacheEntry, shards: list[_Shard], features: Features) -> None:
    sizes = [shard.part.size for shard in shards]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    cancelled = threading.Event()
    # Threads are enough: decoding, resizing, hashing and writing all release the GIL.
    with Task("Preparing", total, "examples") as task, ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            pending = {pool.submit(shard.write, entry, features, cancelled) for shard in shards}
            while pending:
                ended, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                seen = sum(shard.examples + len(shard.skipped) for shard in shards)
                task.advance(seen - task.done)
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)


def _fitted(features: Features, train: list[_Shard]) -> Features:
    def fit(name: str, feature: Any) -> Any:
        return feature.fit([shard.summaries.get(name) for shard in train]) if train else feature

    return Features(
        inputs={name: fit(name, feature) for name, feature in features.inputs.items()},
        outputs={name: fit(name, feature) for name, feature in features.outputs.items()},
    )


def _report_skipped(prepared: Prepared) -> None:
    if not prepared.skipped:
        return
    shown = prepared.skipped_examples[:_SKIPPED_SHOWN]
    lines = [f"Skipped {prepared.skipped:,} unusable example{'s' * (prepared.skipped > 1)}:"]
    lines += [f"  {example}: {reason}" for example, reason in shown]
    if prepared.skipped > len(shown):
        manifest = shards_entry(prepared.key).folder / "manifest.json"
        lines.append(f"  and {prepared.skipped - len(shown):,} more; see {manifest}")
    notify("\n".join(lines), warning=True)
