"""Prepared data: what is in the shards, and where they are."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tpuexp.catalog.feature import Features, Settings, features_from_config
from tpuexp.catalog.problem import SPLITS
from tpuexp.data.cache import CacheEntry

ID_KEY = "id"
SHUFFLE_VALUES = 256_000_000
MOST_SHUFFLED = 50_000


def record_key(feature_name: str) -> str:
    return f"values/{feature_name}"


def missing_key(output_name: str) -> str:
    """A record has it only if that output's label is blank."""
    return f"blank/{output_name}"


@dataclass(frozen=True)
class Split:
    features: Features
    files: tuple[str, ...]
    examples: int
    labelled: bool
    digest: str
    shuffle_buffer: int
    """Fixed here, so that a copy with a frozen network's output is read in the same order."""
    blank_labels: Mapping[str, int]
    """For the outputs that some examples lack, how many do."""
    unlabelled: int
    """The examples that lack every output, in a test split that has labels for others."""
    image_size: int | None = None
    """Larger pictures are reduced to it as they are read."""

    def joined(self, other: "Split") -> "Split":
        return replace(
            self,
            files=self.files + other.files,
            examples=self.examples + other.examples,
            digest=self.digest + other.digest,
            blank_labels=Counter(self.blank_labels) + Counter(other.blank_labels),
        )


@dataclass(frozen=True)
class Prepared:
    key: str
    features: Features
    """With the statistics of the training split."""
    splits: Mapping[str, Split]
    """Those that have any example."""
    digest: str
    """Of the content alone, so it is the same for a copy of the data on another machine."""
    skipped: int
    skipped_examples: list[tuple[str, str]]
    """The first of the skipped examples: an id and a reason."""
    duplicates: Mapping[str, Mapping[str, int]]
    """For the other splits, how many examples have the inputs of a training example."""

    @property
    def examples(self) -> dict[str, int]:
        return {name: self.splits[name].examples if name in self.splits else 0 for name in SPLITS}

    def with_settings(self, settings: Settings) -> "Prepared":
        """Shards serve any encoder, so those settings come from the experiment."""
        features = self.features.with_settings(settings)
        splits = {name: replace(split, features=features) for name, split in self.splits.items()}
        return replace(self, features=features, splits=splits)


def values_per_example(features: Features) -> int:
    return max(sum(math.prod(feature.shape) for feature in features.all.values()), 1)


def shards_entry(key: str) -> CacheEntry:
    return CacheEntry("shards", key)


def load_prepared(key: str) -> Prepared | None:
    entry = shards_entry(key)
    content: dict[str, Any] | None = entry.read()
    if content is None:
        return None
    features = features_from_config(content["features"])
    values = values_per_example(features)
    splits = {
        name: Split(
            features=features,
            files=tuple(str(entry.folder / file) for file in split["files"]),
            examples=split["examples"],
            labelled=split["labelled"],
            digest=split["digest"],
            shuffle_buffer=min(max(SHUFFLE_VALUES // values, 256), MOST_SHUFFLED),
            blank_labels=split["blank_labels"],
            unlabelled=split["unlabelled"],
        )
        for name, split in content["splits"].items()
    }
    skipped = [(example, reason) for example, reason in content["skipped_examples"]]
    facts = content["digest"], content["skipped"], skipped, content.get("duplicates", {})
    return Prepared(key, features, splits, *facts)
