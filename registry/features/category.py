from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from tpuexp import ConfigError, OutputFeature, Scorer, UnusableValue, register


@register("category")
class Category(OutputFeature):
    """One of a fixed set of classes."""

    stored_as = "int64"
    metrics: ClassVar[Mapping[str, Literal["maximize", "minimize"]]] = dict.fromkeys(
        ("accuracy", "top5_accuracy", "macro_f1", "precision", "recall"), "maximize"
    )

    classes: list[str] | list[int]
    """As the data spells them, and so as predictions do."""
    names: list[str] = field(default_factory=list)
    """Another spelling of each, where the classes are numbers."""
    counts: list[int] = field(default_factory=list)
    """In the training split."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.classes),)

    @cached_property
    def positions(self) -> dict[str, int]:
        """The position of each class, under each of its spellings."""
        return {
            str(c): i for spellings in (self.names, self.classes) for i, c in enumerate(spellings)
        }

    def describe(self) -> str:
        spellings = [str(name) for name in self.names or self.classes]
        first = ", ".join(spellings[:5]) + ", ..." * (len(spellings) > 5)
        return f"{len(spellings):,} classes ({first})"

    def store(self, value: Any) -> int:
        if str(value) not in self.positions:
            raise UnusableValue(f"its class {value!r} is not one of the {len(self.classes)} known")
        return self.positions[str(value)]

    def summarize(self, stored: Sequence[Any]) -> Counter[int]:
        return Counter(stored)

    def fit(self, summaries: Sequence[Counter[int]]) -> Self:
        total = sum(summaries, Counter[int]())
        return replace(self, counts=[total[position] for position in range(len(self.classes))])

    def parse(self, stored: Any) -> Any:
        import tensorflow as tf

        return tf.one_hot(stored, len(self.classes))

    def head(self, representation: Any) -> Any:
        from keras import layers

        return layers.Dense(len(self.classes), dtype="float32")(representation)

    def activate(self, scores: Any) -> Any:
        from keras import layers

        return layers.Softmax(dtype="float32")(scores)

    def loss(self, targets: Any, scores: Any, label_smoothing: Any) -> Any:
        from keras import ops

        smoothed = targets * (1 - label_smoothing) + label_smoothing / len(self.classes)
        return -ops.sum(smoothed * ops.log_softmax(scores), axis=-1)

    def class_weights(self, hparams: Any) -> Sequence[float] | None:
        if hparams.class_weights == "none":
            return None
        if hparams.class_weights == "balanced":
            mean = sum(self.counts) / sum(count > 0 for count in self.counts)
            return [mean / count if count else 1.0 for count in self.counts]
        weights = [1.0] * len(self.classes)
        for name, weight in hparams.class_weights.items():
            if name not in self.positions:
                raise ConfigError.unknown("class", name, self.positions, "hparams.class_weights")
            weights[self.positions[name]] = weight
        return weights

    def scorer(self) -> Scorer:
        from .class_scores import ClassScores

        return ClassScores(len(self.classes))

    def decode(self, scores: Any) -> Sequence[Any]:
        return [self.classes[position] for position in scores.argmax(axis=-1)]

    def probabilities(self, scores: Any) -> Mapping[str, Sequence[float]]:
        import numpy as np

        odds = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
        columns = (odds / odds.sum(axis=-1, keepdims=True)).T.tolist()
        return {f"probability_{c}": p for c, p in zip(self.classes, columns, strict=True)}
