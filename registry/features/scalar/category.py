"""The type `category`, as an input and as an output."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from annotated_types import Ge

from tpuexp import (
    Graph,
    InputFeature,
    Mismatch,
    OutputFeature,
    UnusableValue,
    UserError,
    register,
)
from tpuexp.typing import Array, JsonObject, Tensor

from ...lazy import keras, layers, ops, pa, tf
from ..mismatches import unseen_values
from ..vocabulary import (
    UNSEEN_LOSS,
    Counts,
    as_text,
    as_texts,
    canonical,
    count_values,
    describe_values,
    group_counts,
    look_up,
    merge_counts,
    most_common,
    natural_order,
    positions_of,
    unknown_counts,
)
from .wide import MANY_COLUMNS, look_up_all, one_hot_all

if TYPE_CHECKING:
    from tpuexp.config.hparams import HParams

FEW_VALUES = 32
_FEWEST_EMBEDDED = 2 * FEW_VALUES
_EMBEDDING_PENALTY = 30.0  # on the squared weights, beside the sum of all examples' losses
_MAX_CLASSES = 50_000
_TINY = 1e-30  # keeps the logarithm of a probability finite


@dataclass(kw_only=True)
class Categorical:
    """Stores values as text, since the classes are known only once all training data is read."""

    stored_as: ClassVar[Literal["string", "int64", "float32"]] = "string"

    def store(self, value: object) -> bytes:
        return as_text(value).encode()

    def store_all(self, values: pa.Array) -> pa.Array | None:
        return as_texts(values)

    def shown(self, stored: bytes) -> str:
        return as_text(stored)

    def summarize(self, stored: pa.Array) -> Counts:
        return count_values(stored)

    def merge(self, summary: Counts, other: Counts) -> Counts:
        return merge_counts(summary, other)


@register("category")
class CategoryInput(Categorical, InputFeature):
    """One of a set of values. Rare and unseen ones share an id; a missing one has its own."""

    shape = ()
    dtype = "int32"
    raw_type = "text"
    fitted_keys = ("values", "added", "count", "data_rules")
    network_keys = ("encoder", "width")

    encoder: Literal["auto", "one_hot", "embedding"] = "auto"
    """How a value is encoded. `auto` embeds a column that has many values."""
    width: Annotated[int, Ge(1)] = 16
    """The size of the embedding."""
    min_count: Annotated[int, Ge(1)] | None = None
    """Values that are rarer than this count as unseen."""
    max_values: Annotated[int, Ge(1)] = 20_000
    """The most values that are told apart."""
    values: list[str] = field(default_factory=list)
    added: int = 0
    """How many of the last values `extend` has added."""
    count: int = 0
    """The training examples, against which the embedding's penalty is weighed. 0 is no penalty."""
    data_rules: int = 1
    """The problem's `data_rules`. Under 1, an embedding has no penalty and no rare values."""

    @property
    def id_count(self) -> int:
        return len(self.values) + 1

    @property
    def first_id_count(self) -> int:
        """The ids that it had when it was first fitted, on which a network's structure depends."""
        return self.id_count - self.added

    def to_config(self) -> JsonObject:
        config = super().to_config()
        for key, default in {"added": 0, "count": 0, "data_rules": 1}.items():
            config = without_default(config, key, default)
        return config

    def _under_data_rules(self, rules: int) -> Self:
        return replace(self, data_rules=rules)

    def describe(self) -> str:
        return describe_values(self.values, "value")

    def fit(self, summary: Counts) -> Self:
        counts = group_counts(summary, canonical)
        values = most_common(counts, self._min_count(counts), self.max_values)
        if self.data_rules == 1 or len(values) < _FEWEST_EMBEDDED:
            return replace(self, values=values)
        # The penalty draws a rare value towards the unseen one, so none needs to be left out.
        values = most_common(counts, self.min_count or 1, self.max_values)
        return replace(self, values=values, count=sum(counts.values()))

    def extend(self, earlier: Self, summary: Counts) -> Self:
        counts, room = group_counts(summary, canonical), self.max_values - len(earlier.values)
        unknown = unknown_counts(counts, positions_of(earlier.values))
        new = most_common(unknown, self._min_count(counts), max(room, 0))
        return replace(self, values=earlier.values + new, added=earlier.added + len(new))

    def _min_count(self, counts: Counts) -> int:
        """Leaving the rarest out also trains the id that unseen values will get."""
        return self.min_count or (1 if len(counts) <= FEW_VALUES else 3)

    def mismatches(self, values: Sequence[object]) -> Iterator[Mismatch]:
        # `values` has the commonest first, so the place of the missing one bounds its share.
        usual = 1 / (self.values.index("") + 1) if "" in self.values else 0.0
        yield Mismatch(Mismatch.MISSING, list(map(as_text, values)).count("") / len(values), usual)
        yield unseen_values(values, self.values)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return look_up(stored, positions_of(self.values, first=1), default=0)

    @classmethod
    def parse_all(cls, features: Sequence[Self], stored: tf.Tensor) -> tf.Tensor:
        return look_up_all(stored, [positions_of(f.values, first=1) for f in features])

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        return self.parse(raw)

    def union(self, other: Self) -> Self | None:
        known = set(self.values)
        joined = replace(self, values=self.values + [v for v in other.values if v not in known])
        # Each spelling must still lead to the id that it had, in both.
        for own in (self, other):
            ids, wanted = own._ids_of(joined), positions_of(own.values, first=1)
            spellings = positions_of(joined.values, first=1).items()
            if any(ids[position] != wanted.get(text, 0) for text, position in spellings):
                return None
        return joined

    def _ids_of(self, other: Self) -> list[int]:
        """Return its own id for each id of the other."""
        positions = positions_of(self.values, first=1)
        return [0, *(positions.get(value, 0) for value in other.values)]

    @classmethod
    def convert_all(cls, values: Sequence[tuple[Self, Self, Tensor]]) -> list[Tensor]:
        tables = [own._ids_of(union) for own, union, _ in values]
        starts = np.cumsum([0, *map(len, tables[:-1])], dtype=np.int32)
        # Keras would add a vector as a bias, which LiteRT cannot do with whole numbers.
        places = ops.subtract(ops.stack([value for *_, value in values], axis=1), -starts)
        converted = ops.take(np.concatenate(tables, dtype=np.int32), places, axis=0)
        return list(ops.unstack(converted, len(values), axis=1))

    def explain(self) -> str:
        return (
            "Its position in `values`, counted from 1, or 0 if it is not there. "
            'A missing value is looked up as "".'
        )

    @property
    def _is_embedded(self) -> bool:
        has_many_values = self.first_id_count > _FEWEST_EMBEDDED
        return self.encoder == "embedding" or (self.encoder == "auto" and has_many_values)

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        if self._is_embedded:
            # Adam moves a rare value as far as a common one, and weight decay does not undo that.
            l2 = keras.regularizers.L2(_EMBEDDING_PENALTY / self.count) if self.count else None
            return layers.Embedding(self.id_count, self.width, embeddings_regularizer=l2)(value)
        # An unseen value is all zeros, which no untrained weight can turn into noise.
        return ops.one_hot(value - 1, max(len(self.values), 1), dtype="float32")

    @classmethod
    def encode_all(cls, values: Sequence[tuple[Self, Tensor]], graph: Graph) -> list[Tensor]:
        """Many one-hot columns in a row share their ops, and give the same vector."""
        vectors = []
        for is_embedded, group in groupby(values, lambda pair: pair[0]._is_embedded):
            features, ids = zip(*group, strict=True)
            if is_embedded or len(ids) < MANY_COLUMNS:
                vectors += [f.encode(own, graph) for f, own in zip(features, ids, strict=True)]
            else:
                vectors.append(one_hot_all(ids, [max(len(f.values), 1) for f in features]))
        return vectors


@register("category")
class Category(Categorical, OutputFeature):
    """One of a fixed set of classes."""

    metrics = dict.fromkeys(
        ("accuracy", "top5_accuracy", "macro_f1", "precision", "recall"), "maximize"
    )
    default_loss = "cross_entropy"
    fitted_keys: ClassVar[tuple[str, ...]] = ("classes", "names", "counts", "is_closed")
    network_keys: ClassVar[tuple[str, ...]] = ("calibration",)

    calibration: bool = False
    """Whether to rescale the scores so that the probabilities fit the held-out examples."""
    classes: list[str] | list[int] = field(default_factory=list)
    """The classes as the data and the predictions write them. By default, the training split's."""
    names: list[str] = field(default_factory=list)
    """A name for each class, where the classes are numbers."""
    counts: list[int] = field(default_factory=list)
    """The number of training examples of each class."""
    is_closed: bool = True
    """Whether the problem gave the classes. If not, an unseen class is scored as a miss."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.classes),)

    def to_config(self) -> JsonObject:
        return without_default(super().to_config(), "calibration", False)

    @property
    def _calibration_method(self) -> Literal["platt", "temperature"] | None:
        return "temperature" if self.calibration else None

    @cached_property
    def positions(self) -> dict[str, int]:
        """The position of each class, under each of its spellings."""
        return positions_of(self.names) | positions_of(self.classes)

    def describe(self) -> str:
        return describe_values(self.names or self.classes, "class", "classes")

    def store_all(self, values: pa.Array) -> pa.Array | None:
        return None if self.classes and self.is_closed else as_texts(values)

    def store(self, value: object) -> bytes:
        is_checked = self.classes and self.is_closed and value is not None
        if is_checked and as_text(value) not in self.positions:
            raise UnusableValue(f"its class {value!r} is not one of the {len(self.classes)} known")
        return super().store(value)

    def fit(self, summary: Counts) -> Self:
        fitted = self
        if not self.classes:
            fitted = replace(self, classes=self._find_classes(summary), is_closed=False)
        return fitted._counted(summary)

    def extend(self, earlier: Self, summary: Counts) -> Self:
        """The problem's own classes, if it has any, are added even if training lacks some."""
        found = self.classes or sorted(group_counts(summary, canonical), key=natural_order)
        known = replace(self, classes=earlier.classes, names=earlier.names).positions
        new = [value for value in found if str(value) not in known]
        classes: list[Any] = [*earlier.classes, *new]
        if len(set(map(type, classes))) > 1:
            classes = list(map(str, classes))
        if len(classes) > _MAX_CLASSES:
            raise UserError(f"it would have over {_MAX_CLASSES:,} classes.")
        names = self._extended_names(earlier, classes)
        fitted = replace(self, classes=classes, names=names, is_closed=bool(self.classes))
        return fitted._counted(summary)

    def _extended_names(self, earlier: Self, classes: Sequence[object]) -> list[str]:
        then, now = (dict(zip(map(str, f.classes), f.names, strict=False)) for f in (earlier, self))
        for number in sorted(then.keys() & now.keys()):
            if then[number] != now[number]:
                raise UserError(
                    f"its class {number} is {now[number]}, but {then[number]} in the earlier run."
                )
        names = now | then
        return [names.get(str(value), str(value)) for value in classes] if names else []

    def _counted(self, summary: Counts) -> Self:
        counts = [0] * len(self.classes)
        for value, count in summary.items():
            if value in self.positions:
                counts[self.positions[value]] += count
        return replace(self, counts=counts)

    def _find_classes(self, counts: Counts) -> list[str]:
        classes = sorted(group_counts(counts, canonical), key=natural_order)
        if not 1 < len(classes) <= _MAX_CLASSES:
            raise UserError(
                f"the training split has {describe_values(classes, 'class', 'classes')}.",
                f"A category needs from 2 to {_MAX_CLASSES:,}.",
            )
        return classes

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(look_up(stored, self.positions, default=-1), len(self.classes))

    def head(self, representation: Tensor, graph: Graph) -> Tensor:
        return layers.Dense(len(self.classes), dtype="float32")(representation)

    def unseen_loss(self, targets: Tensor, scores: Tensor) -> Tensor:
        """A class that training never saw has a target of zeros. It costs more than any other."""
        worst = ops.maximum(-ops.min(ops.log_softmax(scores), axis=-1), UNSEEN_LOSS)
        return ops.stop_gradient(ops.where(ops.max(targets, axis=-1) > 0, 0.0, worst))

    def unseen_labels(self, summary: Counts) -> Sequence[str]:
        return list(group_counts(unknown_counts(summary, self.positions), canonical))

    def class_names(self) -> Collection[str]:
        return [str(name) for name in (*self.classes, *self.names)]

    def class_weights(self, hparams: HParams) -> Sequence[float] | None:
        if hparams.class_weights == "none":
            return None
        if isinstance(hparams.class_weights, str):
            power = 1 if hparams.class_weights == "balanced" else 0.5
            # The weights of all training examples have a mean of 1.
            scale = sum(self.counts) / sum(count ** (1 - power) for count in self.counts if count)
            return [scale / count**power if count else 1.0 for count in self.counts]
        weights = [1.0] * len(self.classes)
        for name in hparams.class_weights.keys() & self.class_names():
            weights[self.positions[name]] = hparams.class_weights[name]
        return weights

    def class_counts(self) -> Sequence[tuple[str, int]]:
        return list(zip(map(str, self.names or self.classes), self.counts, strict=True))

    def decode(self, scores: Array) -> Sequence[object]:
        return [self.classes[position] for position in self.predicted_classes(scores)]

    def decode_typed(self, scores: Array) -> pa.Array:
        return pa.DictionaryArray.from_arrays(self.predicted_classes(scores), self.classes)

    def probabilities(self, scores: Array) -> Mapping[str, Sequence[float]]:
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
        columns = (odds / odds.sum(axis=-1, keepdims=True)).T.tolist()
        return {f"probability_{c}": p for c, p in zip(self.classes, columns, strict=True)}

    def activate(self, scores: Tensor) -> Tensor:
        return layers.Softmax(dtype="float32")(scores)

    def before_averaging(self, scores: Tensor) -> Tensor:
        return ops.softmax(scores)

    def after_averaging(self, mean: Tensor) -> Tensor:
        return ops.log(mean + _TINY)

    def scores_of(self, activated: Array) -> Array:
        return np.asarray(np.log(np.maximum(activated, np.finfo(np.float32).tiny)))

    def decode_in_graph(self, scores: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.constant(self.classes), tf.argmax(scores, axis=-1))

    def explain(self) -> str:
        return "One number for each of `classes`. The prediction is the class with the largest."


def without_default(config: JsonObject, key: str, default: object) -> JsonObject:
    """Leave out a field that earlier releases lacked, so that their data digests stay the same."""
    return {name: value for name, value in config.items() if name != key or value != default}
