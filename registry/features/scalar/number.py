"""The type `number`, and the base class of every output that is made of numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from annotated_types import Ge, Gt, Interval

from tpuexp import Graph, InputFeature, OutputFeature, UnusableValue, register
from tpuexp.typing import Array, Tensor

from ...lazy import layers, pa, tf
from ..floats import as_floats, pack_rows, parse_rows, round_to_float32, standardize, unpack_rows
from ..statistics import (
    Moments,
    Sketch,
    bin_edges,
    merge_moments,
    merge_sketches,
    moments_of,
    quantiles,
    sketch_of,
    standard_deviations,
)

_MAX_BINS = 128

_Summary = tuple[Sketch, int]  # The known values, and how many are missing.


@register("number")
class NumberInput(InputFeature):
    """A number, which the model gets centred and scaled, with a flag that says if it is known."""

    stored_as = "string"
    raw_type = "number"
    fitted_keys = ("median", "scale", "edges", "count", "blanks")
    network_keys = ("encoder", "bins", "width", "frequency")

    encoder: Literal["piecewise", "periodic", "standard"] = "piecewise"
    bins: Annotated[int, Interval(ge=1, le=_MAX_BINS)] | None = None
    width: Annotated[int, Ge(1)] = 12
    frequency: Annotated[float, Gt(0)] = 1.0
    median: float = 0.0
    scale: float = 1.0
    edges: list[float] = field(default_factory=list)
    count: int = 0
    blanks: int = 0
    """The number of missing training values. The name is part of the data digest."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (2,)

    def describe(self) -> str:
        span = f"{self.edges[0]:,.7g} to {self.edges[-1]:,.7g}" if self.edges else "no values"
        return f"{span}, {self.blanks:,} missing" if self.blanks else span

    def store(self, value: object) -> bytes:
        return _with_known_flags(_one_number(value)).astype("<f8").tobytes()

    def store_all(self, values: pa.Array) -> pa.Array | None:
        numbers = _as_column(values)
        return None if numbers is None else pack_rows(_with_known_flags(numbers))

    def shown(self, stored: bytes) -> str:
        number, is_known = np.frombuffer(stored, "<f8")
        return f"{number:.12g}" if is_known else ""

    def summarize(self, stored: pa.Array) -> _Summary:
        numbers, is_known = unpack_rows(stored).T
        return sketch_of(numbers[is_known > 0]), int(np.sum(is_known == 0))

    def merge(self, summary: _Summary, other: _Summary) -> _Summary:
        return merge_sketches(summary[0], other[0]), summary[1] + other[1]

    def fit(self, summary: _Summary) -> Self:
        sketch, missing = summary
        if not sketch[0]:
            return replace(self, blanks=missing)
        low, median, high = quantiles(sketch, [0.25, 0.5, 0.75])
        edges = bin_edges(sketch, _MAX_BINS + 1)
        # If most values are the same, the quartiles are too. The spread of the others serves then.
        scale = high - low or float(np.median(np.abs(np.array(edges) - median))) or 1.0
        count = round(sum(sketch[1]))
        return replace(self, median=median, scale=scale, edges=edges, count=count, blanks=missing)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.io.decode_raw(stored, tf.float64) @ self._scaling, tf.float32)

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        is_known = tf.math.is_finite(raw)
        pairs = tf.stack([tf.where(is_known, raw, 0), tf.cast(is_known, tf.float64)], axis=1)
        return tf.cast(pairs @ self._scaling, tf.float32)

    @property
    def _scaling(self) -> Array:
        """The matrix that centres and scales a pair of (number, known) in one op."""
        return np.array([[1 / self.scale, 0], [-self.median / self.scale, 1]])

    def raw_of(self, stored: bytes) -> float:
        number, is_known = np.frombuffer(stored, "<f8")
        return float(number if is_known else np.nan)

    def explain(self) -> str:
        return "[(number - `median`) / `scale`, 1], or [0, 0] for a missing value."

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        vectors = NumberInput.encode_all([(self, value)], graph)
        return vectors[0] if len(vectors) == 1 else layers.Concatenate()(vectors)

    @classmethod
    def encode_all(cls, values: Sequence[tuple[Self, Tensor]], graph: Graph) -> list[Tensor]:
        from .number_encoders import encode_numbers

        columns = sum(isinstance(f, NumberInput) for f in graph.features.inputs.values())
        return encode_numbers(values, columns)


@dataclass(kw_only=True)
class Regression(OutputFeature):
    """The network predicts standardized values. Everything that a user sees is in data units."""

    stored_as = "string"
    metrics = {"rmse": "minimize", "mae": "minimize", "r2": "maximize"}  # noqa: RUF012
    fitted_keys: ClassVar[tuple[str, ...]] = ("means", "deviations")
    network_keys: ClassVar[tuple[str, ...]] = ("objective",)

    objective: Literal["squared", "absolute", "huber"] = "squared"
    means: list[float] = field(default_factory=lambda: [0.0])
    deviations: list[float] = field(default_factory=lambda: [1.0])

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.means), 2)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return standardize(parse_rows(stored, len(self.means)), self.means, self.deviations)

    def head(self, representation: Tensor, graph: Graph) -> Tensor:
        return layers.Dense(len(self.means), dtype="float32")(representation)

    def default_loss(self) -> str:
        return {"squared": "mse", "absolute": "mae", "huber": "huber"}[self.objective]

    def numbers(self, targets: Array, scores: Array) -> tuple[Array, Array]:
        truth = np.where(targets[..., 1] > 0, self.in_data_units(targets[..., 0]), np.nan)
        return truth, self.in_data_units(scores)

    def in_data_units(self, scores: Array) -> Array:
        return scores.astype(np.float64) * self.deviations + self.means

    def activate(self, scores: Tensor) -> Tensor:
        return layers.Rescaling(self.deviations, self.means, dtype="float32")(scores)

    def scores_of(self, activated: Array) -> Array:
        return ((activated.astype(np.float64) - self.means) / self.deviations).astype(np.float32)

    def explain(self) -> str:
        return "Values are in the data's own units. Scores are (value - `means`) / `deviations`."


@register("number")
class Number(Regression):
    """A number, predicted in the data's own units."""

    def describe(self) -> str:
        return f"mean {self.means[0]:,.6g}, deviation {self.deviations[0]:,.6g}"

    def store(self, value: object) -> bytes:
        return _one_number(value).astype("<f8").tobytes()

    def store_all(self, values: pa.Array) -> pa.Array | None:
        numbers = _as_column(values)
        return None if numbers is None else pack_rows(numbers[:, None])

    def summarize(self, stored: pa.Array) -> Moments:
        return moments_of(unpack_rows(stored))

    def merge(self, summary: Moments, other: Moments) -> Moments:
        return merge_moments(summary, other)

    def fit(self, summary: Moments) -> Self:
        return replace(self, means=summary[1], deviations=standard_deviations(summary))

    def decode(self, scores: Array) -> Sequence[float]:
        numbers = round_to_float32(self.in_data_units(scores)[:, 0], self.deviations[0])
        return list(map(float, numbers))


def _as_column(values: object) -> Array | None:
    try:
        numbers = as_floats(values)
    except (TypeError, ValueError):
        return None
    return numbers if numbers.ndim == 1 else None


def _one_number(value: object) -> Array:
    if (column := _as_column([value])) is None:
        raise UnusableValue(f"{str(value)[:40]!r} is not a number")
    return column


def _with_known_flags(numbers: Array) -> Array:
    return np.column_stack([np.nan_to_num(numbers), ~np.isnan(numbers)])
