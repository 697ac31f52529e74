"""The type `set`, as an input and as the output of multi-label classification."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from annotated_types import Ge, Interval

from tpuexp import Graph, InputFeature, Mismatch, OutputFeature, UserError, register
from tpuexp.typing import Array, Tensor

from ...lazy import layers, ops, pa, tf
from ..mismatches import unknown_tokens
from ..vocabulary import UNSEEN_LOSS, describe_values, natural_order, unknown_counts
from .tokens import (
    FIRST,
    UNKNOWN,
    Separated,
    Tokenized,
    TokenSummary,
    join_items,
    join_tokens,
    split_items_in_graph,
)


@dataclass(kw_only=True)
class _Set(Separated, Tokenized):
    """Parses to a multi-hot vector, followed by the number of members that training never saw."""

    stored_as: ClassVar[Literal["string", "int64", "float32"]] = "string"
    fitted_keys: ClassVar[tuple[str, ...]] = ("vocabulary",)

    max_tokens: Annotated[int, Ge(1)] = 5000

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.vocabulary) + 1,)

    def describe(self) -> str:
        return describe_values(self.vocabulary, "member")

    def detokenize(self, tokens: list[str]) -> str:
        return join_items(sorted(set(tokens), key=natural_order), self.separator)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        ids = self.token_ids(stored)
        indices = tf.stack([tf.cast(ids.value_rowids(), tf.int32), ids.values], axis=1)
        shape = [tf.shape(stored)[0], FIRST + len(self.vocabulary)]
        counts = tf.scatter_nd(indices, tf.ones_like(ids.values, tf.float32), shape)
        return tf.concat([tf.minimum(counts[:, FIRST:], 1), counts[:, UNKNOWN, None]], axis=1)


@register("set")
class SetInput(_Set, InputFeature):
    """Any number of members, in no order. Those that training never saw are ignored."""

    raw_type = "items"
    network_keys = ("encoder", "width")

    encoder: Literal["multi_hot", "embedding"] = "multi_hot"
    """Whether each member is a flag of its own, or is embedded."""
    width: Annotated[int, Ge(1)] = 32
    """The size of the embedding."""

    def mismatches(self, values: Sequence[object]) -> Iterator[Mismatch]:
        rows = self.token_lists(values)
        yield Mismatch(Mismatch.MISSING, rows.count([]) / len(rows))
        yield unknown_tokens(rows, self.vocabulary)

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        return self.parse(split_items_in_graph(raw, self.separator))

    def explain(self) -> str:
        return "For each of `vocabulary`, 1 if it is a member and else 0; and then one more 0."

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        members = value[:, :-1] if self.vocabulary else value * 0
        if self.encoder == "embedding":
            return layers.Dense(self.width, use_bias=False)(members)
        return members


@register("set")
class Set(_Set, OutputFeature):
    """Any number of labels at once. An empty cell is the empty set."""

    metrics = dict.fromkeys(("micro_f1", "macro_f1", "jaccard", "accuracy"), "maximize")
    default_loss = "binary_cross_entropy"
    network_keys = ("threshold",)

    threshold: Annotated[float, Interval(gt=0, lt=1)] = 0.5
    """The probability above which a label is predicted."""

    def fit(self, summary: TokenSummary) -> Self:
        labels = super().fit(summary).vocabulary
        if not labels:
            raise UserError("the training split has no labels in it.")
        return replace(self, vocabulary=sorted(labels, key=natural_order))

    def head(self, representation: Tensor, graph: Graph) -> Tensor:
        return layers.Dense(len(self.vocabulary), dtype="float32")(representation)

    def unseen_loss(self, targets: Tensor, scores: Tensor) -> Tensor:
        return targets[:, -1] * (UNSEEN_LOSS / len(self.vocabulary))

    def unseen_labels(self, summary: TokenSummary) -> Sequence[str]:
        return list(unknown_counts(summary[0], set(self.vocabulary)))

    def activate(self, scores: Tensor) -> Tensor:
        return layers.Activation("sigmoid", dtype="float32")(scores)

    def before_averaging(self, scores: Tensor) -> Tensor:
        return ops.sigmoid(scores)

    def after_averaging(self, mean: Tensor) -> Tensor:
        return ops.log(mean + 1e-30) - ops.log(ops.maximum(1 - mean, 1e-7))

    def scores_of(self, activated: Array) -> Array:
        probabilities = np.clip(activated.astype(np.float64), 1e-38, 1 - 1e-8)
        return np.asarray(np.log(probabilities / (1 - probabilities)), np.float32)

    def decode_in_graph(self, scores: tf.Tensor) -> tf.Tensor:
        positions = tf.broadcast_to(tf.range(len(self.vocabulary)), tf.shape(scores))
        is_chosen = scores > self.logit_threshold
        return join_tokens(self.vocabulary, positions, is_chosen, self.separator)

    def explain(self) -> str:
        return "The labels are those of `vocabulary` whose probability is above `threshold`."

    def decode(self, scores: Array) -> Sequence[str]:
        chosen = (compress(self.vocabulary, row) for row in scores > self.logit_threshold)
        return [join_items(list(labels), self.separator) for labels in chosen]

    def decode_typed(self, scores: Array) -> pa.Array:
        chosen = [list(compress(self.vocabulary, row)) for row in scores > self.logit_threshold]
        return pa.array(chosen, pa.list_(pa.string()))

    def probabilities(self, scores: Array) -> Mapping[str, Sequence[float]]:
        columns = np.exp(-np.logaddexp(0, -scores.astype(np.float64))).T.tolist()
        return {f"probability_{n}": p for n, p in zip(self.vocabulary, columns, strict=True)}

    @property
    def _threshold(self) -> float:
        return self.threshold

    @property
    def logit_threshold(self) -> float:
        return float(np.log(self.threshold / (1 - self.threshold)))
