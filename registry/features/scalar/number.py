"""The type `number`, as an input and as an output.

The encoders `piecewise` and `periodic` follow Gorishniy, Rubachev and Babenko, "On Embeddings for
Numerical Features in Tabular Deep Learning" (2022).
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from typing import Annotated, Literal, Self

import numpy as np
from annotated_types import Ge, Gt, Interval

from tpuexp import (
    Graph,
    InputFeature,
    Mismatch,
    UnusableValue,
    register,
)
from tpuexp.typing import Array, JsonObject, Tensor

from ...lazy import keras, layers, ops, pa, tf
from .. import statistics as stats
from ..floats import as_floats, pack_rows, round_to_float32, unpack_rows
from ..statistics import Sketch
from .category import without_default
from .regression import ColumnRegression

_MAX_BINS = 128

_Summary = tuple[Sketch, int]  # The known values, and how many are missing.
_DEFAULT_BINS = 64
_EXAMPLES_PER_BIN = 100
_FIRST_BINS, _EXAMPLES_PER_FIRST_BIN = 16, 30  # with fewer bins, a curve is too coarse
_MAX_TOTAL_BINS = 2048
_FREQUENCIES = 24
_RANGE_MARGIN = 0.1


@register("number")
class NumberInput(InputFeature):
    """A number, which the model gets centred and scaled, with a flag that says if it is known."""

    stored_as = "string"
    shape = (2,)
    raw_type = "number"
    fitted_keys = ("median", "scale", "edges", "count", "blanks", "data_rules")
    network_keys = ("encoder", "bins", "width", "frequency")

    encoder: Literal["piecewise", "periodic", "standard"] = "piecewise"
    """Whether the scaled number also gets quantile bins, or learned sine waves."""
    bins: Annotated[int, Interval(ge=1, le=_MAX_BINS)] | None = None
    """The number of bins of `piecewise`. By default it follows the number of rows."""
    width: Annotated[int, Ge(1)] = 12
    """The size of the column's own layer, with `piecewise` or `periodic`."""
    frequency: Annotated[float, Gt(0)] = 1.0
    """The scale of the first frequencies of `periodic`."""
    median: float = 0.0
    scale: float = 1.0
    edges: list[float] = field(default_factory=list)
    count: int = 0
    blanks: int = 0
    """The number of missing training values. The name is part of the data digest."""
    data_rules: int = 1
    """The problem's `data_rules`. Under 1, a small table gets fewer bins."""

    def to_config(self) -> JsonObject:
        """`asdict` copies a list one number at a time, which takes seconds in a wide table."""
        config = InputFeature.to_config(replace(self, edges=[])) | {"edges": list(self.edges)}
        return without_default(config, "data_rules", 1)

    def _under_data_rules(self, rules: int) -> Self:
        return replace(self, data_rules=rules)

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
        return stats.sketch_of(numbers[is_known > 0]), int(np.sum(is_known == 0))

    def merge(self, summary: _Summary, other: _Summary) -> _Summary:
        return stats.merge_sketches(summary[0], other[0]), summary[1] + other[1]

    def fit(self, summary: _Summary) -> Self:
        sketch, missing = summary
        if not sketch[0]:
            return replace(self, blanks=missing)
        low, median, high = stats.quantiles(sketch, [0.25, 0.5, 0.75])
        edges = stats.bin_edges(sketch, _MAX_BINS + 1)
        # If most values are the same, the quartiles are too. The spread of the others serves then.
        scale = high - low or float(np.median(np.abs(np.array(edges) - median))) or 1.0
        count = round(sum(sketch[1]))
        return replace(self, median=median, scale=scale, edges=edges, count=count, blanks=missing)

    def mismatches(self, values: Sequence[object]) -> Iterator[Mismatch]:
        if (numbers := _as_column(values)) is None or not self.edges:
            return
        usual = self.blanks / (self.blanks + self.count)
        yield Mismatch(Mismatch.MISSING, float(np.isnan(numbers).mean()), usual)
        low, high = self.edges[0], self.edges[-1]
        margin = _RANGE_MARGIN * (high - low)
        far = numbers[(numbers < low - margin) | (numbers > high + margin)]
        how = f"are outside the training range of {low:,.7g} to {high:,.7g}"
        yield Mismatch(how, len(far) / len(numbers), 0.0, f"{far[0]:,.7g}" if len(far) else "")

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.io.decode_raw(stored, tf.float64) @ self._scaling, tf.float32)

    @classmethod
    def parse_all(cls, features: Sequence[Self], stored: tf.Tensor) -> tf.Tensor:
        pairs = tf.io.decode_raw(stored, tf.float64)
        scalings = np.array([feature._scaling for feature in features])
        return tf.cast(tf.einsum("bci,cio->bco", pairs, scalings), tf.float32)

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        is_known = tf.math.is_finite(raw)
        pairs = tf.stack([tf.where(is_known, raw, 0), tf.cast(is_known, tf.float64)], axis=1)
        return tf.cast(pairs @ self._scaling, tf.float32)

    @property
    def _scaling(self) -> Array:
        """The matrix that centres and scales a pair of (number, known) in one op."""
        return np.array([[1 / self.scale, 0], [-self.median / self.scale, 1]])

    def union(self, other: Self) -> Self:
        return self

    @classmethod
    def convert_all(cls, values: Sequence[tuple[Self, Self, Tensor]]) -> list[Tensor]:
        # Not a matrix product, which a TPU would round to bfloat16.
        scales = [[union.scale / own.scale, 1] for own, union, _ in values]
        shifts = [[(union.median - own.median) / own.scale, 0] for own, union, _ in values]
        pairs = ops.stack([value for *_, value in values], axis=1)
        converted = pairs * np.array(scales, "f4") + pairs[:, :, 1:] * np.array(shifts, "f4")
        return list(ops.unstack(converted, len(values), axis=1))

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
        """Columns with the same settings go through the same few layers."""
        groups: dict[str, list[tuple[NumberInput, Tensor]]] = defaultdict(list)
        for feature, value in values:
            groups[repr(feature.network_settings())].append((feature, value))
        columns = sum(isinstance(f, NumberInput) for f in graph.features.inputs.values())
        return [vector for group in groups.values() for vector in encode_group(group, columns)]


@register("number")
class Number(ColumnRegression):
    """A number, predicted in the data's own units."""

    def describe(self) -> str:
        moments = f"mean {self.means[0]:,.6g}, deviation {self.deviations[0]:,.6g}"
        return f"its log1p has {moments}" if self.is_logged else moments

    def store(self, value: object) -> bytes:
        return _one_number(value).astype("<f8").tobytes()

    def store_all(self, values: pa.Array) -> pa.Array | None:
        numbers = _as_column(values)
        return None if numbers is None else pack_rows(numbers[:, None])

    def decode(self, scores: Array) -> Sequence[float]:
        numbers = round_to_float32(self.predictions(scores)[:, 0], self.deviations[0])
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


def soft_clip(values: Tensor) -> Tensor:
    """Squash values into -3 to 3, so that no outlier swamps the network. Small ones stay."""
    values = ops.clip(values, -1e9, 1e9)
    return values * ops.rsqrt(1 + ops.square(values / 3))


def encode_group(group: list[tuple[NumberInput, Tensor]], columns: int) -> list[Tensor]:
    """Return the vectors of these inputs. `columns` counts the whole problem's number inputs."""
    features = [feature for feature, _ in group]
    pairs = ops.stack([value for _, value in group], axis=1)
    numbers = ops.clip(pairs[:, :, :1], -1e9, 1e9)
    parts = [soft_clip(numbers)]
    if any(feature.blanks for feature in features):
        # Flag missing values only where training had some. Elsewhere the weights are untrained.
        had_missing = [[float(feature.blanks > 0)] for feature in features]
        parts.append(layers.Rescaling(had_missing)(1 - pairs[:, :, 1:]))
    if features[0].encoder == "piecewise":
        parts.append(_embed(_piecewise(numbers, features, columns), features[0].width))
    elif features[0].encoder == "periodic":
        parts.append(_embed(_periodic(parts[0], features[0].frequency), features[0].width))
    return [layers.Flatten()(part) for part in parts]


def _piecewise(numbers: Tensor, features: list[NumberInput], columns: int) -> Tensor:
    """Return, for each bin, how far through it the number is, from -0.5 to 0.5."""
    edges = [_edges(feature, columns) for feature in features]
    slopes, offsets = np.zeros((2, len(features), max(max(map(len, edges)) - 1, 1)))
    for row, own in enumerate(edges):
        widths = np.diff(own)
        slopes[row, : len(widths)] = 1 / widths
        offsets[row, : len(widths)] = -own[:-1] / widths - 0.5
    numbers = ops.repeat(numbers, slopes.shape[1], axis=2)
    progress = layers.Rescaling(slopes.tolist(), offsets.tolist(), dtype="float32")(numbers)
    return ops.clip(progress, -0.5, 0.5)


def _edges(feature: NumberInput, columns: int) -> Array:
    filled = feature.count // _EXAMPLES_PER_BIN
    if feature.data_rules > 1:
        filled = max(filled, min(feature.count // _EXAMPLES_PER_FIRST_BIN, _FIRST_BINS))
    bins = feature.bins or max(min(_DEFAULT_BINS, filled, _MAX_TOTAL_BINS // columns), 2)
    edges = (np.array(feature.edges or [0.0]) - feature.median) / feature.scale
    chosen = np.linspace(0, len(edges) - 1, bins + 1).round().astype(int)
    return np.unique(np.clip(edges[chosen], -1e9, 1e9).round(6).astype(np.float32)).astype(float)


def _periodic(numbers: Tensor, frequency: float) -> Tensor:
    """Return sines and cosines with learned frequencies."""
    angles = _dense_per_column(numbers, _FREQUENCIES, 2 * math.pi * frequency)
    return layers.Concatenate()([ops.sin(angles), ops.cos(angles)])


def _embed(encodings: Tensor, width: int) -> Tensor:
    return _dense_per_column(encodings, width, encodings.shape[2] ** -0.5, "relu")


def _dense_per_column(
    values: Tensor, width: int, stddev: float, activation: str | None = None
) -> Tensor:
    initializer = keras.initializers.RandomNormal(stddev=stddev)
    shape = (values.shape[1], width)
    dense = layers.EinsumDense("bci,cio->bco", shape, activation, kernel_initializer=initializer)
    return dense(values)
