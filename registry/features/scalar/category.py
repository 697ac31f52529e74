from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from annotated_types import Ge

from tpuexp import Graph, InputFeature, OutputFeature, UnusableValue, UserError, register

from ..vocabulary import (
    Counts,
    as_text,
    as_texts,
    commonest,
    counted,
    grouped,
    listed,
    looked_up,
    merged,
    natural_order,
    plain,
    positions_of,
)

Metrics = Mapping[str, Literal["maximize", "minimize"]]

_FEW_VALUES = 32
_MOST_CLASSES = 50_000


@dataclass(kw_only=True)
class Counted:
    """Stored as text, since the classes are known only once the training split has been read."""

    stored_as: ClassVar[Literal["string", "int64", "float32"]] = "string"

    def store(self, value: Any) -> bytes:
        return as_text(value).encode()

    def store_all(self, values: Any) -> Any:
        return as_texts(values)

    def shown(self, stored: Any) -> str:
        return as_text(stored)

    def summarize(self, stored: Any) -> Counts:
        return counted(stored)

    def merge(self, summary: Counts, other: Counts) -> Counts:
        return merged(summary, other)


@register("category")
class CategoryInput(Counted, InputFeature):
    """One of a set of values. Rare and unseen ones share a place; a blank has its own."""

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
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def places(self) -> int:
        return len(self.values) + 1

    def describe(self) -> str:
        return listed(self.values, "value")

    def fit(self, summary: Counts) -> Self:
        counts = grouped(summary, plain)
        # Leaving the rarest out also trains the place that unseen values will get.
        min_count = self.min_count or (1 if len(counts) <= _FEW_VALUES else 3)
        return replace(self, values=commonest(counts, min_count, self.max_values))

    def parse(self, stored: Any) -> Any:
        return looked_up(stored, positions_of(self.values, first=1), default=0)

    def parse_raw(self, raw: Any) -> Any:
        return self.parse(raw)

    def explain(self) -> str:
        return 'Its position in `values`, counted from 1, or 0 if it is not there. A blank is "".'

    def encode(self, value: Any, graph: Graph) -> Any:
        from keras import layers, ops

        if self.encoder == "embedding" or (
            self.encoder == "auto" and self.places > 2 * _FEW_VALUES
        ):
            return layers.Embedding(self.places, self.width)(value)
        # An unseen value is all zeros, which no untrained weight can turn into noise.
        return ops.one_hot(value - 1, max(len(self.values), 1), dtype="float32")


@register("category")
class Category(Counted, OutputFeature):
    """One of a fixed set of classes."""

    metrics: ClassVar[Metrics] = dict.fromkeys(
        ("accuracy", "top5_accuracy", "macro_f1", "precision", "recall"), "maximize"
    )
    fitted_keys: ClassVar[tuple[str, ...]] = ("classes", "names", "counts", "is_closed")

    classes: list[str] | list[int] = field(default_factory=list)
    """As the data spells them, and so as predictions do. By default, the training split's."""
    names: list[str] = field(default_factory=list)
    """Another spelling of each, where the classes are numbers."""
    counts: list[int] = field(default_factory=list)
    """In the training split."""
    is_closed: bool = True
    """Whether the problem gave the classes. If not, an unseen one is scored, as a miss."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.classes),)

    @cached_property
    def positions(self) -> dict[str, int]:
        """The position of each class, under each of its spellings."""
        return positions_of(self.names) | positions_of(self.classes)

    def describe(self) -> str:
        return listed(self.names or self.classes, "class", "classes")

    def store_all(self, values: Any) -> Any:
        return None if self.classes and self.is_closed else as_texts(values)

    def store(self, value: Any) -> bytes:
        is_known = value is None or as_text(value) in self.positions
        if self.classes and self.is_closed and not is_known:
            raise UnusableValue(f"its class {value!r} is not one of the {len(self.classes)} known")
        return super().store(value)

    def fit(self, summary: Counts) -> Self:
        fitted = self
        if not self.classes:
            fitted = replace(self, classes=self.classes_of(summary), is_closed=False)
        counts = [0] * len(fitted.classes)
        for value, count in summary.items():
            if value in fitted.positions:
                counts[fitted.positions[value]] += count
        return replace(fitted, counts=counts)

    def classes_of(self, counts: Counts) -> list[str]:
        classes = sorted(grouped(counts, plain), key=natural_order)
        if not 1 < len(classes) <= _MOST_CLASSES:
            raise UserError(
                f"the training split has {listed(classes, 'class', 'classes')}.",
                f"A category needs from 2 to {_MOST_CLASSES:,}.",
            )
        return classes

    def parse(self, stored: Any) -> Any:
        import tensorflow as tf

        return tf.one_hot(looked_up(stored, self.positions, default=-1), len(self.classes))

    def head(self, representation: Any, graph: Graph) -> Any:
        from keras import layers

        return layers.Dense(len(self.classes), dtype="float32")(representation)

    def activate(self, scores: Any) -> Any:
        from keras import layers

        return layers.Softmax(dtype="float32")(scores)

    def scores_of(self, activated: Any) -> Any:
        return np.log(np.maximum(activated, np.finfo(np.float32).tiny))

    def decode_in_graph(self, scores: Any) -> Any:
        import tensorflow as tf

        classes = tf.constant(self.classes)
        return tf.gather(classes, tf.argmax(scores, axis=-1))

    def explain(self) -> str:
        return "One number for each of `classes`. The prediction is the class with the largest."

    def default_loss(self) -> str:
        return "cross_entropy"

    def class_counts(self) -> Sequence[tuple[str, int]]:
        return list(zip(map(str, self.names or self.classes), self.counts, strict=True))

    def class_names(self) -> Collection[str]:
        return [str(name) for name in (*self.classes, *self.names)]

    def class_weights(self, hparams: Any) -> Sequence[float] | None:
        if hparams.class_weights == "none":
            return None
        if hparams.class_weights == "balanced":
            mean = sum(self.counts) / sum(count > 0 for count in self.counts)
            return [mean / count if count else 1.0 for count in self.counts]
        weights = [1.0] * len(self.classes)
        for name in hparams.class_weights.keys() & self.class_names():
            weights[self.positions[name]] = hparams.class_weights[name]
        return weights

    def decode(self, scores: Any) -> Sequence[Any]:
        return [self.classes[position] for position in scores.argmax(axis=-1)]

    def probabilities(self, scores: Any) -> Mapping[str, Sequence[float]]:
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
        columns = (odds / odds.sum(axis=-1, keepdims=True)).T.tolist()
        return {f"probability_{c}": p for c, p in zip(self.classes, columns, strict=True)}
