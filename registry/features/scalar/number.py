from collections.abc import Sequence
from dataclasses import field, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from annotated_types import Ge, Gt, Interval

from tpuexp import Graph, InputFeature, UnusableValue, register

from ..floats import as_floats, packed, rounded, unpacked
from ..statistics import (
    Moments,
    deviations,
    landmarks,
    merged_moments,
    merged_sketch,
    moments_of,
    quantiles,
    sketch_of,
)
from .regression import Regression

_MOST_BINS = 128


@register("number")
class NumberInput(InputFeature):
    """A number. The model gets it centred and scaled, with 1 beside it; a blank is two zeros."""

    stored_as = "string"
    raw_type = "number"
    fitted_keys = ("median", "scale", "edges", "count", "blanks")
    network_keys = ("encoder", "bins", "width", "frequency")

    encoder: Literal["piecewise", "periodic", "standard"] = "piecewise"
    bins: Annotated[int, Interval(ge=1, le=_MOST_BINS)] | None = None
    width: Annotated[int, Ge(1)] = 12
    frequency: Annotated[float, Gt(0)] = 1.0
    median: float = 0.0
    scale: float = 1.0
    edges: list[float] = field(default_factory=list)
    count: int = 0
    blanks: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (2,)

    def describe(self) -> str:
        span = f"{self.edges[0]:,.7g} to {self.edges[-1]:,.7g}" if self.edges else "no values"
        return span + f", {self.blanks:,} blank" * bool(self.blanks)

    def store(self, value: Any) -> bytes:
        return _stored_alone(self, value)

    def store_all(self, values: Any) -> Any:
        if (numbers := _as_column(values)) is None:
            return None
        return packed(np.column_stack([np.nan_to_num(numbers), ~np.isnan(numbers)]))

    def shown(self, stored: Any) -> str:
        number, is_known = np.frombuffer(stored, "<f8")
        return f"{number:.12g}" if is_known else ""

    def summarize(self, stored: Any) -> list[Any]:
        numbers, is_known = unpacked(stored).T
        return [sketch_of(numbers[is_known > 0]), int(np.sum(is_known == 0))]

    def merge(self, summary: list[Any], other: list[Any]) -> list[Any]:
        return [merged_sketch(summary[0], other[0]), summary[1] + other[1]]

    def fit(self, summary: list[Any]) -> Self:
        sketch, blanks = summary
        if not sketch[0]:
            return replace(self, blanks=blanks)
        low, median, high = quantiles(sketch, [0.25, 0.5, 0.75])
        edges = landmarks(sketch, _MOST_BINS + 1)
        # Where most values are one and the same, the spread of the others.
        scale = high - low or float(np.median(np.abs(np.array(edges) - median))) or 1.0
        count = round(sum(sketch[1]))
        return replace(self, median=median, scale=scale, edges=edges, count=count, blanks=blanks)

    def parse(self, stored: Any) -> Any:
        import tensorflow as tf

        return tf.cast(tf.io.decode_raw(stored, tf.float64) @ self._scaling, tf.float32)

    def parse_raw(self, raw: Any) -> Any:
        import tensorflow as tf

        is_known = tf.math.is_finite(raw)
        pairs = tf.stack([tf.where(is_known, raw, 0), tf.cast(is_known, tf.float64)], axis=1)
        return tf.cast(pairs @ self._scaling, tf.float32)

    def raw_of(self, stored: Any) -> float:
        number, is_known = np.frombuffer(stored, "<f8")
        return float(number if is_known else np.nan)

    def explain(self) -> str:
        return "[(number - `median`) / `scale`, 1], or [0, 0] for a blank."

    @property
    def _scaling(self) -> Any:
        return np.array([[1 / self.scale, 0], [-self.median / self.scale, 1]])

    def encode(self, value: Any, graph: Graph) -> Any:
        from keras import layers

        vectors = self.encode_all([(self, value)], graph)
        return vectors[0] if len(vectors) == 1 else layers.Concatenate()(vectors)

    @classmethod
    def encode_all(cls, values: Sequence[tuple[Self, Any]], graph: Graph) -> list[Any]:
        from .number_encoders import encode_numbers

        columns = sum(isinstance(feature, cls) for feature in graph.features.inputs.values())
        return encode_numbers(values, columns)


@register("number")
class Number(Regression):
    """A number, predicted in the data's own units."""

    def describe(self) -> str:
        return f"mean {self.means[0]:,.6g}, deviation {self.deviations[0]:,.6g}"

    def store(self, value: Any) -> bytes:
        return _stored_alone(self, value)

    def store_all(self, values: Any) -> Any:
        return None if (numbers := _as_column(values)) is None else packed(numbers[:, None])

    def summarize(self, stored: Any) -> Moments:
        return moments_of(unpacked(stored))

    def merge(self, summary: Moments, other: Moments) -> Moments:
        return merged_moments(summary, other)

    def fit(self, summary: Moments) -> Self:
        return replace(self, means=summary[1], deviations=deviations(summary))

    def decode(self, scores: Any) -> Sequence[Any]:
        return list(map(float, rounded(self.in_own_units(scores)[:, 0], self.deviations[0])))


def _as_column(values: Any) -> Any:
    try:
        numbers = as_floats(values)
    except (TypeError, ValueError):
        return None
    return numbers if numbers.ndim == 1 else None


def _stored_alone(feature: NumberInput | Number, value: Any) -> bytes:
    if (stored := feature.store_all([value])) is None:
        raise UnusableValue(f"{str(value)[:40]!r} is not a number")
    return bytes(stored[0].as_py())
