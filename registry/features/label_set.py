from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from annotated_types import Ge, Interval

from tpuexp import Graph, InputFeature, OutputFeature, Scorer, UserError, register

from .category import Metrics
from .spellings import natural_order
from .tokenized import Tokenized
from .tokens import FIRST, UNKNOWN, joined, split_items, token_numbers
from .vocabulary import listed


@dataclass(kw_only=True)
class _Set(Tokenized):
    """Parsed to a 1 for each member, and last the number of members that training never saw."""

    stored_as: ClassVar[Literal["string", "int64", "float32"]] = "string"
    fitted_keys: ClassVar[tuple[str, ...]] = ("vocabulary",)

    separator: str = "space"
    max_tokens: Annotated[int, Ge(1)] = 5000

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.vocabulary) + 1,)

    def describe(self) -> str:
        return listed(self.vocabulary, "member")

    def store_all(self, values: Any) -> Any:
        return split_items(values, self.separator)

    def written(self, tokens: list[str]) -> str:
        return joined(sorted(set(tokens), key=natural_order), self.separator)

    def parse(self, stored: Any) -> Any:
        import tensorflow as tf

        numbers = token_numbers(stored, self.vocabulary)
        places = tf.stack([tf.cast(numbers.value_rowids(), tf.int32), numbers.values], axis=1)
        shape = [tf.shape(stored)[0], FIRST + len(self.vocabulary)]
        counts = tf.scatter_nd(places, tf.ones_like(numbers.values, tf.float32), shape)
        return tf.concat([tf.minimum(counts[:, FIRST:], 1), counts[:, UNKNOWN, None]], axis=1)


@register("set")
class SetInput(_Set, InputFeature):
    """Any number of members, in no order. Those that training never saw are passed over."""

    raw_type = "items"
    network_keys = ("encoder", "width")

    encoder: Literal["multi_hot", "embedding"] = "multi_hot"
    width: Annotated[int, Ge(1)] = 32

    def parse_raw(self, raw: Any) -> Any:
        from . import token_ops

        return self.parse(token_ops.split_items(raw, self.separator))

    def explain(self) -> str:
        return "For each of `vocabulary`, 1 if it is a member and else 0; and then one more 0."

    def encode(self, value: Any, graph: Graph) -> Any:
        from keras import layers

        members = value[:, :-1] if self.vocabulary else value * 0
        if self.encoder == "embedding":
            return layers.Dense(self.width, use_bias=False)(members)
        return members


@register("set")
class Set(_Set, OutputFeature):
    """Any number of labels at once. A blank cell is the empty set."""

    metrics: ClassVar[Metrics] = dict.fromkeys(
        ("micro_f1", "macro_f1", "jaccard", "accuracy"), "maximize"
    )
    network_keys = ("threshold",)

    threshold: Annotated[float, Interval(gt=0, lt=1)] = 0.5

    def fit(self, summary: list[Any]) -> Self:
        if not (labels := super().fit(summary).vocabulary):
            raise UserError("the training split has no labels in it.")
        return replace(self, vocabulary=sorted(labels, key=natural_order))

    def head(self, representation: Any, graph: Graph) -> Any:
        from keras import layers

        return layers.Dense(len(self.vocabulary), dtype="float32")(representation)

    def activate(self, scores: Any) -> Any:
        from keras import layers

        return layers.Activation("sigmoid", dtype="float32")(scores)

    def scores_of(self, activated: Any) -> Any:
        shares = np.clip(activated.astype(np.float64), 1e-38, 1 - 1e-8)
        return np.log(shares / (1 - shares)).astype(np.float32)

    def decode_in_graph(self, scores: Any) -> Any:
        import tensorflow as tf

        from . import token_ops

        positions = tf.broadcast_to(tf.range(len(self.vocabulary)), tf.shape(scores))
        return token_ops.joined(self.vocabulary, positions, scores > self._bar, self.separator)

    def explain(self) -> str:
        return "The labels are those of `vocabulary` whose probability is above `threshold`."

    def loss(self, targets: Any, scores: Any, label_smoothing: Any) -> Any:
        from keras import ops

        smoothed = targets[:, :-1] * (1 - label_smoothing) + label_smoothing / 2
        return ops.mean(ops.binary_crossentropy(smoothed, scores, from_logits=True), axis=-1)

    def scorer(self) -> Scorer:
        return _SetScores(self._bar)

    def decode(self, scores: Any) -> Sequence[Any]:
        chosen = ([self.vocabulary[at] for at in np.flatnonzero(row)] for row in scores > self._bar)
        return [joined(labels, self.separator) for labels in chosen]

    def probabilities(self, scores: Any) -> Mapping[str, Sequence[float]]:
        columns = np.exp(-np.logaddexp(0, -scores.astype(np.float64))).T.tolist()
        return {f"probability_{n}": p for n, p in zip(self.vocabulary, columns, strict=True)}

    @property
    def _bar(self) -> float:
        return float(np.log(self.threshold / (1 - self.threshold)))


class _SetScores:
    """A label that training never saw is a miss. `accuracy` is of whole sets."""

    def __init__(self, bar: float) -> None:
        self._bar = bar
        self._right: Any = 0
        self._occurrences: Any = 0
        self._examples, self._exact, self._overlap = 0, 0, 0.0

    def update(self, targets: Any, scores: Any) -> None:
        actual = targets.astype(np.int64)
        predicted = np.pad(scores > self._bar, ((0, 0), (0, 1))).astype(np.int64)
        both, either = actual * predicted, np.maximum(actual, predicted).sum(axis=1)
        self._right += both.sum(axis=0)
        self._occurrences += (actual + predicted).sum(axis=0)
        self._examples += len(actual)
        self._exact += int(np.sum(both.sum(axis=1) == either))
        self._overlap += float(np.where(either, both.sum(axis=1) / np.maximum(either, 1), 1).sum())

    def result(self) -> dict[str, float]:
        occurs = self._occurrences > 0
        right, occurrences = 2 * self._right[occurs], self._occurrences[occurs]
        return {
            "micro_f1": float(right.sum() / occurrences.sum()) if occurs.any() else 1.0,
            "macro_f1": float(np.mean(right / occurrences)) if occurs.any() else 1.0,
            "jaccard": self._overlap / self._examples,
            "accuracy": self._exact / self._examples,
        }
