"""The contract of a problem: where examples come from, what they hold and how they are split."""

import hashlib
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

from annotated_types import Interval

from tpuexp.catalog.entry import Entry
from tpuexp.catalog.feature import Features
from tpuexp.catalog.fields import Fraction, Seed
from tpuexp.catalog.names import same_name, unescaped
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.typing import Folding, JsonObject, Tensor

SPLITS = ("train", "validation", "test")
SPLIT_KEYS = (
    *("split_seed", "validation_fraction", "test_fraction"),
    *("train_on_validation", "drop_duplicates", "data_rules", "folds"),
)
_SMALL_SPLIT = 20  # A split may grow to this many examples, so that it has every class.


@dataclass(frozen=True)
class Example:
    """One example, with a value for each feature. An unlabelled example lacks the outputs."""

    id: str
    values: Mapping[str, object]


@dataclass(frozen=True)
class Rows:
    """Many examples at once, which is faster. `ids` and each column are lists or arrays."""

    ids: Any
    columns: Mapping[str, Any]
    splits: Any = None
    """The split of each row, if the rows do not all belong to the split of their part."""
    fold_keys: Any = None
    """For `problem.folds`, a number for each row: its stratum, group or time, as `Source.folding`
    says. A label that covers a span of time has two, its first and its last."""


@dataclass(frozen=True)
class Part:
    """Examples that are read in one go. Parts are read in parallel, and resumed one by one."""

    read: Callable[[], Iterable[Example] | Iterable[Rows]]
    size: int | None = None
    """How many examples to expect, for the progress bar."""


@dataclass(frozen=True)
class Source:
    """What `Problem.open` returns: the features of the data, and how to read its examples."""

    description: str
    """It is shown to the user, so that they always know which data is used."""
    fingerprint: str
    """It must change whenever the data does. With the problem's config, it is the cache key."""
    features: Features
    parts: Callable[[], Mapping[str, Sequence[Part]]]
    """Returns the parts of each split. It is not called if the cache already holds them."""
    metric: str | None = None
    """The default metric to optimize, if that is not the first output's first metric."""
    remarks: Sequence[str] = ()
    warnings: Sequence[str] = ()
    """Remarks and warnings are shown once. `open` may run often, so it should print nothing."""
    folding: Folding = "stratified"
    """How `problem.folds` divides the examples. The default strata are the classes."""


@dataclass(kw_only=True)
class Problem(Entry):
    """A data set: where its examples come from, what they hold and how they are split."""

    kind = "problem"
    sweepable_keys: ClassVar[tuple[str, ...] | None] = None
    """The fields that do not change the validation examples. None stands for all that it adds."""
    reading_keys: ClassVar[tuple[str, ...]] = ()
    """The fields that say how a file is read, which `predict` and `evaluate` may change."""
    reads_any_file: ClassVar[bool] = True
    """Whether any file in a folder of its data is read, so that no command may write one there."""
    has_example_per_row: ClassVar[bool] = False
    """Whether each row of a table is one example, so that predictions can be put beside it."""
    infers_last: ClassVar[bool] = False
    """Whether its `infer` takes any path, so that `tpuexp init` must ask the others first."""

    metric: str | None = None
    """The validation metric that picks the best epoch. By default, the output's first."""
    split_seed: Seed = 0
    """Seeds the splits, which `seed` does not change."""
    validation_fraction: Fraction = 0.2
    """The fraction held out for validation, if the data has no such split."""
    test_fraction: Fraction = 0.0
    """The fraction held out for testing, if the data has no such split."""
    folds: Annotated[int, Interval(ge=2, le=20)] | None = None
    """Cross-validate over this many folds of the training and validation examples together."""
    train_on_validation: bool = False
    """Whether to train on the validation split too, for a final fit with marked scores."""
    drop_duplicates: bool = False
    """Whether to drop the training examples whose inputs are also in another split."""
    data_rules: Annotated[int, Interval(ge=1, le=2)] = 2
    """The version of the rules that read, type and split data. A stored run keeps its own."""
    features: dict[str, JsonObject] = field(default_factory=dict)
    """The type and the settings of each feature, by its name."""

    def __post_init__(self) -> None:
        given, self.features = self.features, {}
        for name, settings in given.items():
            self.features.setdefault(unescaped(name), {}).update(settings)
        if self.folds and self.train_on_validation:
            raise ConfigError(
                "problem.folds trains on every example, so it takes no train_on_validation.",
                "For one model on all of them, set problem.folds=null.",
                key="problem.train_on_validation",
            )
        if self.validation_fraction + self.test_fraction >= 1:
            raise ConfigError(
                "problem.validation_fraction and problem.test_fraction leave nothing to train on.",
                "Together they must be below 1.",
                key="problem.validation_fraction",
            )

    @abstractmethod
    def open(self) -> Source:
        """Find the data and describe it, without importing TensorFlow."""

    def declared(self) -> Features:
        """Return the features, to choose and check a model. Override it if `open` is slow."""
        return self.open().features

    def continuing(self, earlier: Features) -> Self:
        """Return the problem that reads its data as a run with these features did.

        It is opened instead when training starts from that run's weights. Override it if `open`
        guesses something, such as a column's type, that other data could change.
        """
        return self

    @classmethod
    def infer(cls, values: JsonObject) -> JsonObject | None:
        """Return a full config for `tpuexp init`, if `values["path"]` is its kind of data."""
        return None

    def _sample_values(self) -> dict[str, list[str]]:
        """Return some values of each column as text, which `tpuexp init` shows a glimpse of."""
        return {}

    def settings_by_feature(self, names: Sequence[str]) -> dict[str, JsonObject]:
        """Return the settings in `problem.features` by name, and refuse any not in `names`."""
        found: dict[str, JsonObject] = {}
        for given, settings in self.features.items():
            name = same_name(given, names)
            if name is None:
                error = ConfigError.unknown("feature", given, names, f"problem.features.{given}")
                if given.endswith(".loss"):
                    error.args += (f"A setting of a loss is written problem.features.{given}_KEY.",)
                raise error
            found.setdefault(name, {}).update(settings)
        return found

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        """Open new examples for a trained run, as a `test` split with that run's features."""
        raise UserError(
            f"Problem {self.name} reads no data but its own.",
            "Leave the path out, or name a split with --split.",
        )

    def _sample_submission(self, data: str | None) -> str | None:
        """Return new data, or else the test split's file, if it says how to write predictions."""
        return None

    def cleaned(self, features: Features, name: str, value: object) -> object:
        """Clean an input's value from a request, in the way that it cleans its own data."""
        return value

    def cleaned_in_graph(self, features: Features, name: str, raw: Tensor) -> Tensor:
        """Do what `cleaned` does for a batch in a SavedModel, before the input's `parse_raw`."""
        return raw

    def stratified(
        self, labels: Sequence[Hashable], *, validation: bool = True, test: bool = True
    ) -> dict[str, list[int]]:
        """Return each split's positions in `labels`. Turn off a split that the data has already."""
        fractions = {
            "validation": self.validation_fraction if validation else 0.0,
            "test": self.test_fraction if test else 0.0,
        }
        return stratified_split(labels, fractions, self.split_seed, with_rare=self.data_rules > 1)


def stratified_split(
    labels: Sequence[Hashable],
    fractions: Mapping[str, float],
    seed: int,
    *,
    with_rare: bool = False,
) -> dict[str, list[int]]:
    """Hold out each fraction of every class. The rest is `train`, which keeps every class.

    scikit-learn's splitter refuses a class of one, which real folders have. Held-out positions
    come sorted. Training positions come shuffled, as a shuffle buffer cannot undo a class order.
    `with_rare` gives each split one of every class that can spare one, as far as it has room.
    """
    shuffled = sorted(
        range(len(labels)), key=lambda position: _shuffle_key(seed, "split", position)
    )
    remaining: dict[Hashable, list[int]] = defaultdict(list)
    for position in shuffled:
        remaining[labels[position]].append(position)
    sizes = {label: len(members) for label, members in remaining.items()}

    held_out = {}
    for name, fraction in fractions.items():
        shares = {label: size * fraction for label, size in sizes.items()}
        spare = {label: len(members) - 1 for label, members in remaining.items()}
        counts = _apportion(shares, spare)
        if with_rare and fraction:
            _include_rare(counts, spare)
        held_out[name] = sorted(
            remaining[label].pop() for label, count in counts.items() for _ in range(count)
        )
    train = [position for members in remaining.values() for position in members]
    train.sort(key=lambda position: _shuffle_key(seed, "order", position))
    return {"train": train, **held_out}


def _include_rare(counts: dict[Hashable, int], spare: Mapping[Hashable, int]) -> None:
    """Give each class that has no place in a split one of the commonest class's places."""
    # A class gives at most half of its places, so that the split still looks like the data.
    offers = [(n - given, label) for label, n in counts.items() for given in range(n // 2)]
    donors = [label for _, label in sorted(offers, key=lambda offer: offer[0])]
    absent = [label for label, count in counts.items() if not count and spare[label]]
    for label in sorted(absent, key=lambda label: -spare[label]):
        if donors:
            counts[donors.pop()] -= 1
        elif sum(counts.values()) >= _SMALL_SPLIT:
            return
        counts[label] = 1


def _shuffle_key(seed: int, purpose: str, position: int) -> bytes:
    # It is a hash, since no library promises to keep its shuffle the same between versions.
    return hashlib.blake2b(f"{seed}:{purpose}:{position}".encode(), digest_size=8).digest()


def _apportion(
    shares: Mapping[Hashable, float], limits: Mapping[Hashable, int]
) -> dict[Hashable, int]:
    """Round each share up or down, by largest remainder, so that they add up to their total."""
    counts = {label: min(math.floor(share), limits[label]) for label, share in shares.items()}
    total = sum(shares.values())
    missing = (max(round(total), 1) if total else 0) - sum(counts.values())
    open_labels = [label for label in shares if counts[label] < min(limits[label], shares[label])]
    open_labels.sort(key=lambda label: counts[label] - shares[label])
    for label in open_labels[:missing]:
        counts[label] += 1
    return counts
