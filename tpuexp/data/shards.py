"""Describes prepared data: what the shards hold, and where they are."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NotRequired, TypedDict

from tpuexp.catalog.feature import Features, Settings, features_from_config
from tpuexp.catalog.problem import SPLITS, Problem, Source
from tpuexp.data.cache import CacheEntry, digest_of
from tpuexp.runs.run_folder import RunFolder
from tpuexp.typing import JsonObject

ID_KEY = "id"
WEIGHT_KEY = "weight"  # the bytes of a float64, so that no scale of weights loses digits
POSITIONS_FILE = "positions"
"""With folds, the file with each validation example's position in the data, as 64-bit integers."""
SHUFFLE_VALUES = 256_000_000
_NOT_OF_HELD_OUT = ("metric", "features", "train_on_validation", "drop_duplicates")
_NOT_OF_TARGETS = ("loss_config", "metric_configs", "weight", "transform")
MAX_SHUFFLE_BUFFER = 50_000

Share = tuple[int, int]
"""A host's part of each batch: (i, n) is the i-th of n equal parts."""


def rows_of(share: Share, batch_size: int) -> slice:
    host, hosts = share
    size = batch_size // hosts
    return slice(host * size, (host + 1) * size)


def record_key(feature_name: str) -> str:
    return f"values/{feature_name}"


def missing_key(output_name: str) -> str:
    """Return the key that a record has only if its label for that output is missing."""
    return f"blank/{output_name}"


class Shard(TypedDict):
    """One TFRecord file of a cache entry, as its receipt stores it."""

    file: str
    inputs: str  # the file with a digest of each example's inputs
    split: str
    digest: str
    examples: int
    labelled: bool
    blank_labels: dict[str, int]
    unlabelled: int
    total_weight: NotRequired[float]


class FoldSize(NamedTuple):
    """The part of a split that belongs to one fold."""

    files: int
    examples: int
    digest: str
    total_weight: float | None


@dataclass(frozen=True)
class Split:
    """The shards of one split: train, validation or test."""

    features: Features
    files: tuple[str, ...]
    examples: int
    labelled: bool
    digest: str
    shuffle_buffer: int
    """It is fixed here, so that a copy with a frozen network's output is read in the same order."""
    missing_labels: Mapping[str, int]
    """How many examples lack a label, for each output where some do."""
    unlabelled: int
    """How many examples lack every output, in a test split that has labels for others."""
    image_size: int | None = None
    """Larger images are reduced to this size as they are read."""
    unseen_labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The labels that training never saw, for each output that has some here."""
    total_weight: float | None = None
    """The sum of the examples' weights, if they have any."""
    fold_sizes: Sequence[FoldSize] = ()

    @property
    def folds(self) -> list["Split"]:
        """Its examples fold by fold, if it is made of folds."""
        folds, start = [], 0
        for count, examples, digest, weight in self.fold_sizes:
            files, start = self.files[start : start + count], start + count
            own = replace(self, files=files, examples=examples, digest=digest, total_weight=weight)
            folds.append(replace(own, fold_sizes=()))
        return folds

    def joined(self, other: "Split") -> "Split":
        return replace(
            self,
            total_weight=self.total_weight and self.total_weight + (other.total_weight or 0),
            files=self.files + other.files,
            examples=self.examples + other.examples,
            digest=self.digest + other.digest,
            missing_labels=Counter(self.missing_labels) + Counter(other.missing_labels),
        )


@dataclass(frozen=True)
class Prepared:
    """A problem's data as shards in the cache, with the features fitted to it."""

    key: str
    """The name of its cache entry."""
    features: Features
    """The features, with the statistics of the training split."""
    splits: Mapping[str, Split]
    """The splits that have any example, by name."""
    digest: str
    """A digest of the content alone, so a copy of the data on another machine has the same."""
    skipped: int
    """How many examples were unusable."""
    skipped_examples: list[tuple[str, str]]
    """The first of the unusable examples, each as an id and a reason."""
    duplicates: Mapping[str, Mapping[str, int]]
    """For each other split, counts of the examples that have a training example's inputs."""
    samples: Mapping[str, JsonObject] = field(default_factory=dict)
    """For each split, how a sample of its inputs differs from what the features were fitted to."""
    folds: Sequence["Prepared"] = ()
    """With `problem.folds`, each fold's own data. The splits above then cover all examples."""
    fold: int | None = None
    """If it is one fold's data, the position of that fold."""
    held_out: str | None = None
    """Its `held_out_key`. Shards that version 0.1 wrote have none."""

    @property
    def how_to_validate_more(self) -> str:
        return "Raise problem.validation_fraction" if self.fold is None else "Lower problem.folds"

    @property
    def examples(self) -> dict[str, int]:
        """The number of examples in each of the three splits."""
        return {name: self.splits[name].examples if name in self.splits else 0 for name in SPLITS}

    def with_settings(self, settings: Settings) -> "Prepared":
        """Return it with an experiment's network settings. The shards do not depend on those."""
        folds = [fold.with_settings(settings) for fold in self.folds]
        return replace(self.with_features(self.features.with_settings(settings)), folds=folds)

    def with_features(self, features: Features) -> "Prepared":
        """Return the same examples, to be parsed with other statistics."""
        splits = {name: replace(split, features=features) for name, split in self.splits.items()}
        return replace(self, features=features, splits=splits)

    def is_data_of(self, run: RunFolder) -> bool:
        """Whether the run was trained on this data.

        The digest covers the statistics, whose last digits may depend on the CPU that fitted them.
        So the digests may differ if the shards are equal and the statistics agree to nine digits.
        """
        recorded = run.manifest["data"]["digest"]
        if recorded == self.digest:
            return True
        digests = {name: split.digest for name, split in self.splits.items()}
        features = features_from_config(run.manifest["data"]["features"])
        has_same_shards = recorded == data_digest(features, digests)
        return has_same_shards and _rounded(features) == _rounded(self.features)


def data_digest(features: Features, split_digests: Mapping[str, str]) -> str:
    return digest_of(features.to_config(with_network=False), split_digests)


def held_out_key(problem: Problem, source: Source) -> str:
    """Return what problems share if they score the same examples, whichever inputs they use."""
    unrelated = (*_NOT_OF_HELD_OUT, *(problem.sweepable_keys or ()))
    settings = {key: value for key, value in problem.to_config().items() if key not in unrelated}
    outputs = source.features.to_config(with_network=False)["outputs"]
    targets = {
        name: {key: value for key, value in output.items() if key not in _NOT_OF_TARGETS}
        for name, output in outputs.items()
    }
    return digest_of(source.fingerprint, settings, targets)


def _rounded(features: Features) -> object:
    text = json.dumps(features.to_config(with_network=False))
    return json.loads(text, parse_float=lambda number: f"{float(number):.9g}")


def values_per_example(features: Features) -> int:
    return max(sum(math.prod(feature.shape) for feature in features.all.values()), 1)


def shards_entry(key: str) -> CacheEntry:
    return CacheEntry("shards", key)


def load_prepared(key: str) -> Prepared | None:
    """Return the prepared data under `key`, or None if the cache has no intact entry."""
    entry = shards_entry(key)
    content = entry.read()
    if content is None:
        return None
    folds = [
        replace(_prepared(entry, content | own), fold=position)
        for position, own in enumerate(content.get("folds", []))
    ]
    return replace(_prepared(entry, content), folds=folds)


def _prepared(entry: CacheEntry, content: JsonObject) -> Prepared:
    features = features_from_config(content["features"])
    values = values_per_example(features)
    splits = {
        name: Split(
            features=features,
            files=tuple(str(entry.folder / file) for file in split["files"]),
            examples=split["examples"],
            labelled=split["labelled"],
            digest=split["digest"],
            shuffle_buffer=min(max(SHUFFLE_VALUES // values, 256), MAX_SHUFFLE_BUFFER),
            missing_labels=split["blank_labels"],
            unlabelled=split["unlabelled"],
            unseen_labels=split.get("unseen_labels", {}),
            total_weight=split.get("total_weight"),
            fold_sizes=[FoldSize(*size) for size in split.get("fold_sizes", [])],
        )
        for name, split in content["splits"].items()
    }
    return Prepared(
        key=entry.key,
        features=features,
        splits=splits,
        digest=content["digest"],
        skipped=content["skipped"],
        skipped_examples=[(example, reason) for example, reason in content["skipped_examples"]],
        duplicates=content.get("duplicates", {}),
        samples=content.get("samples", {}),
        held_out=content.get("held_out"),
    )
