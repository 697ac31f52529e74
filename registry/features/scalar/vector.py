"""The type `vector`, as an input and as an output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self

import numpy as np
from annotated_types import Ge

from tpuexp import Graph, InputFeature, Mismatch, UnusableValue, register
from tpuexp.typing import Array, Tensor

from ...lazy import layers, pa, tf
from .. import floats
from .. import statistics as stats
from ..mismatches import FAR_DEVIATIONS, number_lists
from ..statistics import Moments
from .number import soft_clip
from .regression import ColumnRegression

_FAR_SHARE = 0.2  # of a vector's numbers


@dataclass(kw_only=True)
class _Vector:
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


@register("vector")
class VectorInput(_Vector, InputFeature):
    """A fixed number of numbers, each standardized. A missing one is replaced by the mean."""

    stored_as = "string"
    raw_type = "numbers"
    fitted_keys = ("means", "deviations")
    network_keys = ("encoder", "width")

    encoder: Literal["standard", "dense"] = "standard"
    """Whether the standardized numbers also pass through a dense layer."""
    width: Annotated[int, Ge(1)] = 64
    """The size of that layer."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size or 1,)

    def summarize(self, stored: pa.Array) -> Moments:
        return stats.moments_of(floats.unpack_rows(stored))

    def merge(self, summary: Moments, other: Moments) -> Moments:
        return stats.merge_moments(summary, other)

    def fit(self, summary: Moments) -> Self:
        means, deviations = summary[1], stats.standard_deviations(summary)
        return replace(self, size=len(means), means=means, deviations=deviations)

    def mismatches(self, values: Sequence[object]) -> Iterator[Mismatch]:
        rows = [row for row in number_lists(values) if len(row) == len(self.means)]
        distances = np.abs(np.reshape(rows, (-1, len(self.means))) - self.means) / self.deviations
        is_far = np.mean(distances > FAR_DEVIATIONS, axis=1) > _FAR_SHARE
        yield Mismatch("are far outside the training range", int(is_far.sum()) / len(values), 0.0)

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
class Vector(_Vector, ColumnRegression):
    """A fixed number of numbers, predicted with spaces between them."""

    def fit(self, summary: Moments) -> Self:
        return replace(super().fit(summary), size=len(summary[1]))

    def decode(self, scores: Array) -> Sequence[str]:
        return [" ".join(map(str, row)) for row in self._rounded(scores)]

    def decode_typed(self, scores: Array) -> Sequence[list[float]]:
        return self._rounded(scores)

    def _rounded(self, scores: Array) -> list[list[float]]:
        rows = floats.round_to_float32(self.predictions(scores), min(self.deviations))
        return list(rows.tolist())
