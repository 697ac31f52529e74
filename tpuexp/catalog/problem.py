"""The contract of a problem: where examples come from, what they hold and how they are split."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tpuexp.catalog.entry import Entry
from tpuexp.catalog.feature import Features, InputFeature
from tpuexp.catalog.fields import Fraction, Seed
from tpuexp.catalog.splits import stratified_split
from tpuexp.errors import ConfigError, UserError

SPLITS = ("train", "validation", "test")
SPLIT_KEYS = ("split_seed", "validation_fraction", "test_fraction", "train_on_validation")


@dataclass(frozen=True)
class Example:
    """`values` has one value for each feature; an unlabelled example lacks the outputs."""

    id: str
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Part:
    """The examples of one shard. Parts are read in parallel, so `read` may run on any thread."""

    read: Callable[[], Iterable[Example]]
    size: int | None = None
    """How many examples to expect, for the progress bar."""


@dataclass(frozen=True)
class Source:
    description: str
    """Shown to the user, so that they always know which data is used."""
    fingerprint: str
    """Changes whenever the data does. It keys the cache, along with the problem's config."""
    features: Features
    parts: Callable[[], Mapping[str, Sequence[Part]]]
    """The parts of each split. It is not called when the cache already holds them."""
    metric: str | None = None
    """The default goal, where it is not the first output's."""


@dataclass(kw_only=True)
class Problem(Entry):
    kind = "problem"

    metric: str | None = None
    split_seed: Seed = 0
    validation_fraction: Fraction = 0.2
    test_fraction: Fraction = 0.0
    train_on_validation: bool = False

    def __post_init__(self) -> None:
        if self.validation_fraction + self.test_fraction >= 1:
            raise ConfigError(
                "problem.validation_fraction and problem.test_fraction leave nothing to train on.",
                "Together they must be below 1.",
                key="problem.validation_fraction",
            )

    @abstractmethod
    def open(self) -> Source:
        """Find the data, without TensorFlow."""

    def inputs(self) -> Mapping[str, InputFeature]:
        """The input types, for choosing and checking a model. Override it if `open` is slow."""
        return self.open().features.inputs

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        """New examples for a trained run, as a `test` split that has that run's features."""
        raise UserError(
            f"Problem {self.name} reads no data but its own.",
            "Leave the path out, or name a split with --split.",
        )

    def split(
        self, labels: Sequence[Hashable], *, validation: bool = True, test: bool = True
    ) -> dict[str, list[int]]:
        """The positions in each split, seeded and stratified. Turn off a split the data brings."""
        fractions = {
            "validation": self.validation_fraction if validation else 0.0,
            "test": self.test_fraction if test else 0.0,
        }
        return stratified_split(labels, fractions, self.split_seed)
