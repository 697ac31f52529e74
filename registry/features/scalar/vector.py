"""The type `vector`, as an input and as an output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self

import numpy as np
from annotated_types import Ge

from tpuexp import Graph, InputFeature, UnusableValue, register
from tpuexp.typing import Array, Tensor

from ...lazy import layers, tf
from .. import floats
from .. import statistics as stats
from ..statistics import Moments
from .number import ColumnMoments, Regression, soft_clip


@dataclass(kw_only=True)
class _Vector(ColumnMoments):
    size: Annotated[int, Ge(1)] | None = None
    """By default, the size of the longest list in the training split."""
    means: list[float] = field(default_factory=lambda: [0.0])
    deviations: list[float] = field(default_factory=lambda: [1.0])

    def describe(self) -> str:
        return f"{self.size} numbers"

    def store(self, value: object) -> bytes:
        numbers = floats.as_float_list(value)
        if self.size and len(numbers) not in (0, self.size):
            raise UnusableValue(f"it has {len(numbers)} numbers, not {self.size}")
        return bytes(numbers.astype("<f8").tobytes())

    def shown(self, stored: bytes) -> str:
        return floats.format_numbers(np.frombuffer(stored, "<f8"))

    def fit(self, summary: Moments) -> Self:
        means, deviations = summary[1], stats.standard_deviations(summary)
        return replace(self, size=len(means), means=means, deviations=deviations)


@register("vector")
class VectorInput(_Vector, InputFeature):
    """A fixed number of numbers, each standardized. A missing one is replaced by the mean."""

    stored_as = "string"
    raw_type = "numbers"
    fitted_keys = ("means", "deviations")
    network_keys = ("encoder", "width")

    encoder: Literal["standard", "dense"] = "standard"
    width: Annotated[int, Ge(1)] = 64

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size or 1,)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        rows = floats.parse_rows(stored, self.shape[0])
        return floats.standardize(rows, self.means, self.deviations)[..., 0]

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        rows = tf.ensure_shape(raw, [None, *self.shape])
        return floats.standardize(rows, self.means, self.deviations)[..., 0]

    def raw_of(self, stored: bytes) -> Array:
        numbers = np.frombuffer(stored, "<f8")[: self.shape[0]]
        return np.pad(numbers, (0, self.shape[0] - len(numbers)), constant_values=np.nan)

    def explain(self) -> str:
        return "(numbers - `means`) / `deviations`, with 0 for a missing value."

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        value = soft_clip(value)
        return layers.Dense(self.width, "relu")(value) if self.encoder == "dense" else value


@register("vector")
class Vector(_Vector, Regression):
    """A fixed number of numbers, predicted with spaces between them."""

    def decode(self, scores: Array) -> Sequence[str]:
        rows = floats.round_to_float32(self.in_data_units(scores), min(self.deviations)).tolist()
        return [" ".join(map(str, row)) for row in rows]
