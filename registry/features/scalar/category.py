"""The types `category` and `binary`, as inputs and as outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

import numpy as np
from annotated_types import Ge

from tpuexp import (
    ConfigError,
    Graph,
    InputFeature,
    Names,
    OutputFeature,
    UnusableValue,
    UserError,
    register,
)
from tpuexp.typing import Array, Tensor

from ...lazy import layers, ops, pa, tf
from ..vocabulary import (
    Counts,
    as_boolean,
    as_text,
    as_texts,
    binary_positions,
    canonical,
    count_values,
    describe_values,
    group_counts,
    look_up,
    merge_counts,
    most_common,
    natural_order,
    positions_of,
)

if TYPE_CHECKING:
    from tpuexp.config.hparams import HParams

_FEW_VALUES = 32
_MAX_CLASSES = 50_000


@dataclass(kw_only=True)
class _Categorical:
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
class CategoryInput(_Categorical, InputFeature):
    """One of a set of values. Rare and unseen ones share an id; a missing one has its own."""

    shape = ()
    dtype = "int32"
    raw_type = "text"
    fitted_keys = ("values",)
    network_keys = ("encoder", "width")

    encoder: Literal["auto", "one_hot", "embedding"] = "auto"
    width: Annotated[int, Ge(1)] = 16
    min_count: Annotated[int, Ge(1)] | None = None
    max_values: Annotated[int, Ge(1)] = 20_000
    values: list[str] = field(default_factory=list)

    @property
    def id_count(self) -> int:
        return len(self.values) + 1

    def describe(self) -> str:
        return describe_values(self.values, "value")

    def fit(self, summary: Counts) -> Self:
        counts = group_counts(summary, canonical)
        # Leaving the rarest out also trains the id that unseen values will get.
        min_count = self.min_count or (1 if len(counts) <= _FEW_VALUES else 3)
        return replace(self, values=most_common(counts, min_count, self.max_values))

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return look_up(stored, positions_of(self.values, first=1), default=0)

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        return self.parse(raw)

    def explain(self) -> str:
        return (
            "Its position in `values`, counted from 1, or 0 if it is not there. "
            'A missing value is looked up as "".'
        )

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        has_many_values = self.id_count > 2 * _FEW_VALUES
        if self.encoder == "embedding" or (self.encoder == "auto" and has_many_values):
            return layers.Embedding(self.id_count, self.width)(value)
        # An unseen value is all zeros, which no untrained weight can turn into noise.
        return ops.one_hot(value - 1, max(len(self.values), 1), dtype="float32")


@register("category")
class Category(_Categorical, OutputFeature):
    """One of a fixed set of classes."""

    metrics = dict.fromkeys(
        ("accuracy", "top5_accuracy", "macro_f1", "precision", "recall"), "maximize"
    )
    default_loss = "cross_entropy"
    fitted_keys = ("classes", "names", "counts", "is_closed")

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
        counts = [0] * len(fitted.classes)
        for value, count in summary.items():
            if value in fitted.positions:
                counts[fitted.positions[value]] += count
        return replace(fitted, counts=counts)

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

    def class_names(self) -> Collection[str]:
        return [str(name) for name in (*self.classes, *self.names)]

    def class_weights(self, hparams: HParams) -> Sequence[float] | None:
        if hparams.class_weights == "none":
            return None
        if hparams.class_weights == "balanced":
            mean = sum(self.counts) / sum(count > 0 for count in self.counts)
            return [mean / count if count else 1.0 for count in self.counts]
        weights = [1.0] * len(self.classes)
        for name in hparams.class_weights.keys() & self.class_names():
            weights[self.positions[name]] = hparams.class_weights[name]
        return weights

    def class_counts(self) -> Sequence[tuple[str, int]]:
        return list(zip(map(str, self.names or self.classes), self.counts, strict=True))

    def decode(self, scores: Array) -> Sequence[object]:
        return [self.classes[position] for position in scores.argmax(axis=-1)]

    def probabilities(self, scores: Array) -> Mapping[str, Sequence[float]]:
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
        columns = (odds / odds.sum(axis=-1, keepdims=True)).T.tolist()
        return {f"probability_{c}": p for c, p in zip(self.classes, columns, strict=True)}

    def activate(self, scores: Tensor) -> Tensor:
        return layers.Softmax(dtype="float32")(scores)

    def scores_of(self, activated: Array) -> Array:
        return np.asarray(np.log(np.maximum(activated, np.finfo(np.float32).tiny)))

    def decode_in_graph(self, scores: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.constant(self.classes), tf.argmax(scores, axis=-1))

    def explain(self) -> str:
        return "One number for each of `classes`. The prediction is the class with the largest."


@register("binary")
class BinaryInput(_Categorical, InputFeature):
    """One of two values, given to the model as -1 or 1. A missing or other value is 0."""

    shape = (1,)
    raw_type = "text"
    fitted_keys = ("values",)

    values: list[str] = field(default_factory=list)

    def describe(self) -> str:
        return " or ".join(self.values)

    def fit(self, summary: Counts) -> Self:
        return replace(self, values=list(_two_values(summary)))

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        positions = binary_positions(*self.values) if len(self.values) == 2 else {}
        signs = {value: 2 * position - 1 for value, position in positions.items()}
        return tf.cast(look_up(stored, signs, default=0), tf.float32)[:, None]

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        return self.parse(raw)

    def explain(self) -> str:
        return "[-1] for the first of `values`, [1] for the second, and [0] for anything else."

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        return value


@register("binary")
class Binary(Category):
    """One of two classes, of which one is the positive."""

    metrics = dict.fromkeys(
        ("auc", "accuracy", "f1", "precision", "recall", "macro_f1"), "maximize"
    )

    positive: Annotated[str, Names()] | bool | None = None
    """By default, the class that means true, or else the rarer one."""

    @cached_property
    def positions(self) -> dict[str, int]:
        return binary_positions(*map(str, self.classes))

    def describe(self) -> str:
        return f"{self.classes[0]} or {self.classes[1]} (the positive class)"

    def _find_classes(self, counts: Counts) -> list[str]:
        counts = _two_values(counts)
        classes = list(counts)
        if len(classes) < 2:
            raise UserError(f"every training example has the class {classes[0]}.")
        if self.positive is not None:
            position = binary_positions(*classes).get(str(self.positive))
            if position is None:
                raise ConfigError.unknown("positive class", str(self.positive), classes)
            return classes if position else classes[::-1]
        is_boolean = {as_boolean(value) for value in classes} == {False, True}
        return classes if is_boolean else sorted(classes, key=lambda value: -counts[value])


def _two_values(counts: Counts) -> Counts:
    """Merge the spellings into at most two values with their counts, false before true."""
    counts = {value: count for value, count in counts.items() if value}
    if {as_boolean(value) for value in counts} == {False, True}:
        groups = group_counts(counts, as_boolean)
        return {value: groups[value] for value in sorted(groups, key=lambda v: bool(as_boolean(v)))}
    groups = group_counts(counts, canonical)
    if len(groups) > 2:
        groups = group_counts(groups, str.casefold)
    if len(groups) > 2:
        raise UserError(
            f"it is binary, but has {describe_values(list(groups), 'value')}.",
            "Give it the type category.",
        )
    return {value: groups[value] for value in sorted(groups, key=natural_order)}
