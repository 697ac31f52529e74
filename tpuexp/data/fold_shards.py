"""Writes the shards of cross-validation. Each example is stored once, among those of its fold.

Folds can be balanced only once all examples are known. So these are first pooled in Arrow files.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.feather

from tpuexp.catalog.feature import Features, OutputFeature
from tpuexp.catalog.problem import Example, Problem, Rows, Source
from tpuexp.core.errors import ConfigError
from tpuexp.core.events import notify
from tpuexp.data.cache import CacheEntry
from tpuexp.data.continuing import ContinuedSource
from tpuexp.data.duplicates import count_duplicates, input_digests, read_digests
from tpuexp.data.folds import ALWAYS_TRAINED, LEFT_OUT, assign_folds, without_duplicates
from tpuexp.data.shard_files import Written, describe_split, fit_feature, write_shard
from tpuexp.data.shards import POSITIONS_FILE, Shard, data_digest, record_key
from tpuexp.data.storing import FOLD_KEYS
from tpuexp.typing import Array, JsonObject

_CLASS_TYPES = ("category", "binary")


def pooled(items: Iterable[Example | Rows], split: str) -> tuple[Iterator[Example | Rows], str]:
    """Return a part's examples and its split, with validation counted as training."""

    def relabel(item: Example | Rows) -> Example | Rows:
        if isinstance(item, Example) or item.splits is None:
            return item
        splits = np.asarray(item.splits)
        return replace(item, splits=np.where(splits == "validation", "train", splits))

    return map(relabel, items), "train" if split == "validation" else split


def write_pool(
    entry: CacheEntry, features: Features, split: str, stem: str, table: pa.Table
) -> Written:
    """Keep a table until its rows' folds are known. This takes the place of `write_shard`."""
    file, inputs = f"pool-{stem}.arrow", f"pool-{stem}.inputs"
    with entry.writing(file) as path:
        pa.feather.write_feather(table, path)
    entry.write(inputs, [input_digests(table, features.inputs)])
    shard = Shard(
        file=file,
        inputs=inputs,
        split=split,
        digest="",
        examples=len(table),
        labelled=True,
        blank_labels={},
        unlabelled=0,
    )
    return Written([shard])


def without_fold_keys(table: pa.Table) -> pa.Table:
    return table.drop_columns([key for key in FOLD_KEYS if key in table.column_names])


class FoldShards:
    """Divides the pool into folds as it is created, and then describes each fold's data."""

    def __init__(self, entry: CacheEntry, source: Source, problem: Problem, read: Written) -> None:
        assert problem.folds
        self._entry, self._source, self._count = entry, source, problem.folds
        pool = [shard for shard in read.shards if shard["split"] == "train"]
        others = [shard for shard in read.shards if shard["split"] != "train"]
        folds = assign_folds(source.folding, self._keys(pool), self._count, problem.split_seed)
        if problem.drop_duplicates:
            folds = self._without_duplicates(folds, pool, others)
        self._folds = self._write(pool, folds)
        validated = np.flatnonzero(folds >= 0)
        positions = validated[np.argsort(folds[validated], kind="stable")]
        entry.write(POSITIONS_FILE, [positions.astype("<i8").tobytes()])
        for shard in pool:
            entry.remove(shard["file"])
            entry.remove(shard["inputs"])
        self.written = replace(read, shards=others)
        """Everything that was read, with all folds together as the training split."""
        for fold in self._folds.values():
            self.written.add(fold, source.features.all)

    def validation_split(self) -> JsonObject:
        return self._split(range(self._count))

    def describe(self, fitted: Features, splits: JsonObject) -> JsonObject:
        """Return what the manifest says of the folds, given what it says of all examples."""
        folds, duplicates = [], []
        for fold in range(self._count):
            is_by_time = self._source.folding == "time"
            trained = [n for n in self._folds if n < fold or (n > fold and not is_by_time)]
            features = self._fit(trained, fitted)
            own = splits | {"train": self._split(trained)}
            own["validation"] = describe_split(self._folds[fold].shards)
            digest = data_digest(features, {name: split["digest"] for name, split in own.items()})
            folds.append({"features": features.to_config(), "splits": own, "digest": digest})
            held_out: list[Shard] = [s | {"split": "validation"} for s in self._folds[fold].shards]
            duplicates.append(count_duplicates(self._entry, [*self._shards(trained), *held_out]))
        counts = [own["validation"] for own in duplicates]
        validation = {key: sum(own[key] for own in counts) for key in counts[0]}
        in_test = count_duplicates(self._entry, self.written.shards)
        return {"folds": folds, "duplicates": {"validation": validation, **in_test}}

    def _keys(self, pool: Sequence[Shard]) -> Array:
        """Return the pool's `Rows.fold_keys`. Without any, each class is a stratum."""
        name, output = next(iter(self._source.features.outputs.items()))
        keys, classes = [], dict[bytes, int]()
        for shard in pool:
            table = self._read(shard)
            if FOLD_KEYS[0] in table.column_names:
                keys.append(np.column_stack([table[key].to_numpy() for key in FOLD_KEYS]))
                continue
            strata = np.zeros(len(table))
            if output.is_one_of(_CLASS_TYPES) and record_key(name) in table.column_names:
                labels = table[record_key(name)].to_pylist()
                strata[:] = [classes.setdefault(label, len(classes)) for label in labels]
            keys.append(np.column_stack([strata, strata]))
        return np.concatenate(keys)

    def _without_duplicates(self, folds: Array, pool: list[Shard], others: list[Shard]) -> Array:
        scored = [s for s in others if s["labelled"] and s["unlabelled"] < s["examples"]]
        digests = (read_digests(self._entry, shards) for shards in (pool, scored))
        kept = without_duplicates(folds, *digests)
        if dropped := int(np.sum(kept != folds)):
            notify(f"Dropped {dropped:,} examples whose inputs are in another fold or split too.")
        if set(kept.tolist()) | {LEFT_OUT} != set(folds.tolist()) | {LEFT_OUT}:
            raise ConfigError(
                "problem.drop_duplicates leaves a fold without examples.", key="problem.folds"
            )
        return kept

    def _write(self, pool: Sequence[Shard], folds: Array) -> dict[int, Written]:
        features, start = self._source.features, 0
        numbers = range(ALWAYS_TRAINED if self._source.folding == "time" else 0, self._count)
        written = {fold: Written() for fold in numbers}
        for position, shard in enumerate(pool):
            table = without_fold_keys(self._read(shard))
            own, start = folds[start : start + len(table)], start + len(table)
            for fold in numbers:
                if len(rows := table.filter(own == fold)):
                    stem = f"fold{fold + 1}-{position:05d}"
                    new = write_shard(self._entry, features, "train", stem, rows)
                    written[fold].add(new, features.all)
        return written

    def _read(self, shard: Shard) -> pa.Table:
        with (self._entry.folder / shard["file"]).open("rb") as file:
            return pa.feather.read_table(file)

    def _fit(self, folds: Iterable[int], whole: Features) -> Features:
        """Fit the features to some folds. All folds get the same classes, in the same order."""
        total, source = Written(), self._source
        for fold in folds:
            total.add(self._folds[fold], whole.all)
        fit = partial(fit_feature, source, total.summaries)
        inputs = {name: fit(name, feature) for name, feature in source.features.inputs.items()}
        outputs = dict(whole.outputs)
        for name, output in whole.outputs.items():
            can_convert = type(output).convert_scores is not OutputFeature.convert_scores
            if can_convert and not isinstance(source, ContinuedSource):
                outputs[name] = fit(name, output)
        return replace(whole, inputs=inputs, outputs=outputs)

    def _shards(self, folds: Iterable[int]) -> list[Shard]:
        return [shard for fold in folds for shard in self._folds[fold].shards]

    def _split(self, folds: Sequence[int]) -> JsonObject:
        parts = [describe_split(self._folds[fold].shards) for fold in folds]
        sizes = [(len(p["files"]), p["examples"], p["digest"], p["total_weight"]) for p in parts]
        return describe_split(self._shards(folds)) | {"fold_sizes": sizes}
