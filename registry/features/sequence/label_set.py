from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from annotated_types import Ge, Interval

from tpuexp import Graph, InputFeature, OutputFeature, UserError, register

from ..scalar.category import Metrics
from ..vocabulary import listed, natural_order
from .tokens import FIRST, UNKNOWN, Tokenized, joined, split_items, token_numbers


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
        return token_ops.joined(
            self.vocabulary, positions, scores > self.logit_threshold, self.separator
        )

    def explain(self) -> str:
        return "The labels are those of `vocabulary` whose probability is above `threshold`."

    def default_loss(self) -> str:
        return "binary_cross_entropy"

    def decode(self, scores: Any) -> Sequence[Any]:
        chosen = (
            [self.vocabulary[at] for at in np.flatnonzero(row)]
            for row in scores > self.logit_threshold
        )
        return [joined(labels, self.separator) for labels in chosen]

    def probabilities(self, scores: Any) -> Mapping[str, Sequence[float]]:
        columns = np.exp(-np.logaddexp(0, -scores.astype(np.float64))).T.tolist()
        return {f"probability_{n}": p for n, p in zip(self.vocabulary, columns, strict=True)}

    @property
    def logit_threshold(self) -> float:
        return float(np.log(self.threshold / (1 - self.threshold)))
