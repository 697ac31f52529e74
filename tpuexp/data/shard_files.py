"""Writes one shard, and keeps the summaries that the features are then fitted to."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar, cast

import numpy as np
import pyarrow as pa

from tpuexp.catalog.feature import Feature, Features, OutputFeature
from tpuexp.catalog.problem import Source
from tpuexp.core.errors import UserError
from tpuexp.data.cache import CacheEntry, digest_of
from tpuexp.data.continuing import ContinuedSource
from tpuexp.data.duplicates import input_digests
from tpuexp.data.shards import WEIGHT_KEY, Shard, missing_key, record_key
from tpuexp.data.storing import encode_table, total_weight
from tpuexp.typing import JsonObject

Fitted = TypeVar("Fitted", bound=Feature)

_MAX_SKIPPED_LISTED = 1000


@dataclass
class Written:
    """What writing some parts produced. A part's receipt stores it, under these names."""

    shards: list[Shard] = field(default_factory=list)
    skipped: int = 0
    skipped_examples: list[tuple[str, str]] = field(default_factory=list)
    summaries: JsonObject = field(default_factory=dict)
    """The training split's summary of each feature."""
    scored: dict[str, JsonObject] = field(default_factory=dict)
    """For each other split, its summaries of the outputs that may have unseen labels."""

    def add(self, other: "Written", features: Mapping[str, Feature]) -> None:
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


def write_shard(
    entry: CacheEntry, features: Features, split: str, stem: str, table: pa.Table
) -> Written:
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
        return Written([shard], scored={split: summaries})
    return Written([shard], summaries=summaries)


def _with_labels(features: Features) -> dict[str, OutputFeature]:
    outputs = features.outputs.items()
    return {n: f for n, f in outputs if type(f).unseen_labels is not OutputFeature.unseen_labels}


def fit_feature(source: Source, summaries: JsonObject, name: str, feature: Fitted) -> Fitted:
    try:
        if isinstance(source, ContinuedSource):
            extend = type(feature).extend if name in summaries else Feature.extend
            return cast(Fitted, extend(feature, source.earlier.all[name], summaries.get(name)))
        return feature.fit(summaries[name]) if name in summaries else feature
    except UserError as error:
        error.args = (f"Cannot use {name}: {error.args[0]}", *error.args[1:])
        raise


def describe_split(shards: list[Shard]) -> JsonObject:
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
