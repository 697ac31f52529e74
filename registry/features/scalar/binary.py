"""The type `binary`, as an input and as an output."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from annotated_types import Interval

from tpuexp import (
    ConfigError,
    Graph,
    InputFeature,
    Mismatch,
    Names,
    UserError,
    register,
)
from tpuexp.typing import Array, JsonObject, Tensor

from ...lazy import layers, tf
from ..mismatches import unseen_values
from ..polarity import positive_of
from ..vocabulary import (
    Counts,
    as_boolean,
    binary_positions,
    canonical,
    describe_values,
    group_counts,
    look_up,
    most_common,
    natural_order,
    other_values,
    positions_of,
)
from .category import FEW_VALUES, Categorical, Category, without_default
from .wide import MANY_COLUMNS, look_up_all

_ThresholdMetric = Literal["f1", "macro_f1", "balanced_accuracy", "accuracy"]


@register("binary")
class BinaryInput(Categorical, InputFeature):
    """One of two values, given to the model as -1 or 1. A missing or other value is 0."""

    raw_type = "text"
    fitted_keys = ("values",)

    values: list[str] = field(default_factory=list)
    """The two values. Any more were added by `extend`, and each has a column of its own."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (1 + len(self.values[2:]),)

    def describe(self) -> str:
        return " or ".join(self.values)

    def fit(self, summary: Counts) -> Self:
        return replace(self, values=list(_two_values(summary)))

    def extend(self, earlier: Self, summary: Counts) -> Self:
        values = earlier.values
        if len(values) < 2:  # the model was only ever given zeros for it
            return replace(self, values=values)
        others = other_values(summary, ["", *binary_positions(*values[:2]), *values])
        unknown = group_counts({value: summary[value] for value in others}, str.casefold)
        return replace(self, values=values + most_common(unknown, 1, FEW_VALUES - len(values)))

    def mismatches(self, values: Sequence[object]) -> Iterator[Mismatch]:
        known = binary_positions(*self.values) if len(self.values) == 2 else self.values
        yield unseen_values(values, known)

    @property
    def _signs(self) -> dict[str, int]:
        positions = binary_positions(*self.values[:2]) if len(self.values) >= 2 else {}
        return {value: 2 * position - 1 for value, position in positions.items()}

    @classmethod
    def parse_all(cls, features: Sequence[Self], stored: tf.Tensor) -> tf.Tensor:
        if features[0].values[2:]:
            columns = zip(features, tf.unstack(stored, axis=1), strict=True)
            return tf.stack([feature.parse(column) for feature, column in columns], axis=1)
        return tf.cast(look_up_all(stored, [f._signs for f in features]), tf.float32)[..., None]

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        sign = tf.cast(look_up(stored, self._signs, default=0), tf.float32)[:, None]
        if not (added := self.values[2:]):
            return sign
        return tf.concat(
            [sign, tf.one_hot(look_up(stored, positions_of(added), -1), len(added))], 1
        )

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        return self.parse(raw)

    def explain(self) -> str:
        text = "[-1] for the first of `values`, [1] for the second, and [0] for anything else."
        return f"{text} Then 1 or 0 for each further one." if self.values[2:] else text

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        return value

    @classmethod
    def encode_all(cls, values: Sequence[tuple[Self, Tensor]], graph: Graph) -> list[Tensor]:
        signs = [value for _, value in values]
        return signs if len(signs) < MANY_COLUMNS else [layers.Concatenate()(signs)]


@register("binary")
class Binary(Category):
    """One of two classes, of which one is the positive."""

    metrics = dict.fromkeys(
        ("auc", "accuracy", "f1", "precision", "recall", "macro_f1"), "maximize"
    )
    fitted_keys = (*Category.fitted_keys, "data_rules", "chosen_threshold")
    network_keys = (*Category.network_keys, "threshold", "chosen_threshold")

    threshold: Annotated[float, Interval(gt=0, lt=1)] | _ThresholdMetric = 0.5
    """The probability above which it predicts the positive class, or a metric to choose it by."""
    chosen_threshold: float | None = None
    positive: Annotated[str, Names()] | bool | None = None
    """By default, the class whose name says so, or else the rarer one."""
    data_rules: int = 1
    """The problem's `data_rules`. Under 1, only words for true say which class is positive."""

    def _under_data_rules(self, rules: int) -> Self:
        return replace(self, data_rules=rules)

    def to_config(self) -> JsonObject:
        config = super().to_config()
        for key, default in {"data_rules": 1, "threshold": 0.5, "chosen_threshold": None}.items():
            config = without_default(config, key, default)
        return config

    @property
    def _calibration_method(self) -> Literal["platt"] | None:
        return "platt" if self.calibration else None

    @property
    def _threshold_metric(self) -> _ThresholdMetric | None:
        return self.threshold if isinstance(self.threshold, str) else None

    @property
    def _threshold(self) -> float:
        if isinstance(self.threshold, str):
            return self.chosen_threshold or 0.5
        return self.threshold

    def _with_threshold(self, threshold: float) -> Self:
        return replace(self, chosen_threshold=threshold)

    @property
    def _log_odds_threshold(self) -> float:
        return math.log(self._threshold / (1 - self._threshold))

    def predicted_classes(self, scores: Array) -> Array:
        log_odds = scores[:, 1].astype(np.float64) - scores[:, 0]
        return np.asarray(log_odds > self._log_odds_threshold, np.int64)

    def decode_in_graph(self, scores: tf.Tensor) -> tf.Tensor:
        is_positive = scores[:, 1] - scores[:, 0] > self._log_odds_threshold
        return tf.gather(tf.constant(self.classes), tf.cast(is_positive, tf.int32))

    def explain(self) -> str:
        return (
            "A probability for each of `classes`. The prediction is the second class if its "
            f"probability is above {self._threshold}, and else the first."
        )

    @cached_property
    def positions(self) -> dict[str, int]:
        return binary_positions(*map(str, self.classes))

    def describe(self) -> str:
        return f"{self.classes[0]} or {self.classes[1]} (the positive class)"

    def others(self, values: Iterable[str]) -> list[str]:
        """Return the values that are neither of its classes."""
        return other_values(values, self.positions)

    def extend(self, earlier: Self, summary: Counts) -> Self:
        if new := other_values(summary, earlier.positions) or earlier.classes[2:]:
            raise UserError(
                f"it is binary, but also has {describe_values(new, 'class', 'classes')}.",
                "Give it the type category, which keeps the earlier classes too.",
            )
        extended = replace(self, classes=earlier.classes, is_closed=False)._counted(summary)
        if self.positive is not None and extended.positions.get(str(self.positive)) != 1:
            raise UserError(f"the earlier run's positive class is {extended.classes[1]}.")
        return replace(extended, data_rules=getattr(earlier, "data_rules", 1))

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
        if {as_boolean(value) for value in classes} == {False, True}:
            return classes
        if self.data_rules > 1 and (named := positive_of(*classes)):
            return sorted(classes, key=lambda value: value == named)
        return sorted(classes, key=lambda value: -counts[value])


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
