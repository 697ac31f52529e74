from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from annotated_types import Ge

from tpuexp import Graph, InputFeature, UnusableValue, register

from ..floats import as_float_list, rounded, spelled, standardized, standardized_rows, unpacked
from ..statistics import Moments, deviations, merged_moments, moments_of
from .regression import Regression


@dataclass(kw_only=True)
class _Vector:
    size: Annotated[int, Ge(1)] | None = None
    """By default, the longest in the training split."""
    means: list[float] = field(default_factory=lambda: [0.0])
    deviations: list[float] = field(default_factory=lambda: [1.0])

    def describe(self) -> str:
        return f"{self.size} numbers"

    def store(self, value: Any) -> bytes:
        numbers = as_float_list(value)
        if self.size and len(numbers) not in (0, self.size):
            raise UnusableValue(f"it has {len(numbers)} numbers, not {self.size}")
        return bytes(numbers.astype("<f8").tobytes())

    def shown(self, stored: Any) -> str:
        return spelled(np.frombuffer(stored, "<f8"))

    def summarize(self, stored: Any) -> Moments:
        return moments_of(unpacked(stored))

    def merge(self, summary: Moments, other: Moments) -> Moments:
        return merged_moments(summary, other)

    def fit(self, summary: Moments) -> Self:
        means = summary[1]
        return replace(self, size=len(means), means=means, deviations=deviations(summary))


@register("vector")
class VectorInput(_Vector, InputFeature):
    """A fixed number of numbers, each standardised. A blank stands for the mean."""

    stored_as = "string"
    raw_type = "numbers"
    fitted_keys = ("means", "deviations")
    network_keys = ("encoder", "width")

    encoder: Literal["standard", "dense"] = "standard"
    width: Annotated[int, Ge(1)] = 64

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size or 1,)

    def parse(self, stored: Any) -> Any:
        return standardized(stored, self.shape[0], self.means, self.deviations)[..., 0]

    def parse_raw(self, raw: Any) -> Any:
        import tensorflow as tf

        rows = tf.ensure_shape(raw, [None, *self.shape])
        return standardized_rows(rows, self.means, self.deviations)[..., 0]

    def raw_of(self, stored: Any) -> Any:
        numbers = np.frombuffer(stored, "<f8")[: self.shape[0]]
        return np.pad(numbers, (0, self.shape[0] - len(numbers)), constant_values=np.nan)

    def explain(self) -> str:
        return "(numbers - `means`) / `deviations`, with 0 for a blank."

    def encode(self, value: Any, graph: Graph) -> Any:
        from keras import layers

        from .number_encoders import soft_clipped

        value = soft_clipped(value)
        return layers.Dense(self.width, "relu")(value) if self.encoder == "dense" else value


@register("vector")
class Vector(_Vector, Regression):
    """A fixed number of numbers, predicted with spaces between them."""

    def decode(self, scores: Any) -> Sequence[Any]:
        rows = rounded(self.in_own_units(scores), min(self.deviations)).tolist()
        return [" ".join(map(str, row)) for row in rows]
