from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from annotated_types import Ge

from tpuexp import ConfigError, Graph, Names, register

from ..floats import (
    as_float_list,
    as_floats,
    packed,
    rounded,
    spelled,
    standardized,
    standardized_rows,
    unpacked,
)
from ..scalar.regression import Regression
from ..statistics import deviations, merged_moments, moments_of
from .steps import Encoder, Steps, count_lengths, covering, cut_note, merged_lengths, share_cut

_LONGEST_DEFAULT = 2048
_LONGEST_DENSE = 512


@dataclass(kw_only=True)
class _Series:
    length: Annotated[int, Ge(1)] | None = None
    cut: float = 0.0

    def describe(self) -> str:
        return f"{self.length} step{'s' * (self.length != 1)}{cut_note(self.cut)}"

    def ordered(self, numbers: Any) -> Any:
        return numbers

    def store(self, value: Any) -> bytes:
        return bytes(self.ordered(as_float_list(value)).astype("<f8").tobytes())

    def store_all(self, values: Any) -> Any:
        size = getattr(getattr(values, "type", None), "list_size", None)
        if not size or values.null_count:
            return None
        return packed(self.ordered(as_floats(values.flatten()).reshape(-1, size)))

    def summarize(self, stored: Any) -> list[Any]:
        """Moments of the values and their swings, the lengths, and the sums for `persistence`."""
        import pyarrow.compute as pc

        rows = unpacked(stored)
        swings = rows - np.array(moments_of(rows.T)[1])[:, None]
        lengths = count_lengths(pc.binary_length(stored).to_numpy() // 8)
        products = np.zeros(2)
        if rows.shape[1] > 2:
            latest = rows[:, :2] - np.array(moments_of(rows[:, 1:].T)[1])[:, None]
            latest = latest[~np.isnan(latest).any(axis=1)]
            products = latest[:, 1] @ latest
        moments = moments_of(np.column_stack([rows.ravel(), swings.ravel()]))
        return [moments, lengths, products.tolist()]

    def merge(self, summary: list[Any], other: list[Any]) -> list[Any]:
        products = np.add(summary[2], other[2]).tolist()
        return [
            merged_moments(summary[0], other[0]),
            merged_lengths(summary[1], other[1]),
            products,
        ]

    def with_length(self, lengths: dict[str, int]) -> Self:
        length = self.length or min(covering(lengths, 0.999), _LONGEST_DEFAULT)
        return replace(self, length=length, cut=share_cut(lengths, length))


@register("timeseries")
class TimeseriesInput(_Series, Steps):
    """Numbers in order of time, with blanks allowed. A long one loses its oldest."""

    raw_type = "numbers"
    fitted_keys = ("mean", "deviation", "swing", "persistence", "cut", "is_even")
    network_keys = (*Steps.network_keys, "relative")

    encoder: Literal["auto", "dense"] | Encoder = "auto"
    relative: bool = False
    """Whether the model sees only how a series moves about its own mean, and not that mean."""
    mean: float = 0.0
    deviation: float = 1.0
    swing: float = 1.0
    """The deviation within a series, as a share of that of all values."""
    persistence: float = 0.0
    """How much of a series' last distance from its mean is left a step later."""
    is_even: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length or 1, 2)

    def ordered(self, numbers: Any) -> Any:
        """The latest first, so that it has the same place in a series of any length."""
        return numbers[..., ::-1]

    def shown(self, stored: Any) -> str:
        latest_first = np.frombuffer(stored, "<f8")
        return "... " * (len(latest_first) > 24) + spelled(latest_first[:24][::-1])

    def fit(self, summary: list[Any]) -> Self:
        moments, lengths, (shared, own) = summary
        overall, within = deviations(moments)
        fitted = replace(self, mean=moments[1][0], deviation=overall, is_even=len(lengths) == 1)
        fitted = replace(fitted, persistence=min(max(shared / own, 0.0), 1.5) if own else 0.0)
        return replace(fitted.with_length(lengths), swing=min(within / overall, 1.0))

    def parse(self, stored: Any) -> Any:
        return standardized(stored, self.shape[0], self.mean, self.deviation)

    def parse_raw(self, raw: Any) -> Any:
        import tensorflow as tf

        filled = tf.pad(raw[:, ::-1], [[0, 0], [0, self.shape[0]]], constant_values=np.nan)
        return standardized_rows(filled[:, : self.shape[0]], self.mean, self.deviation)

    def raw_of(self, stored: Any) -> Any:
        return np.frombuffer(stored, "<f8")[::-1]

    def explain(self) -> str:
        return (
            "For each of the last `length` steps, the latest first: [(number - `mean`) / "
            "`deviation`, 1]. A blank, and each step that a short series lacks, is [0, 0]."
        )

    def level_and_moves(self, value: Any) -> tuple[Any, Any]:
        """A series' mean, and its distances from it in units of `swing`."""
        from keras import ops

        numbers, known = value[:, :, 0], value[:, :, 1]
        count = ops.maximum(ops.sum(known, axis=1, keepdims=True), 1)
        level = ops.sum(numbers, axis=1, keepdims=True) / count
        return level, (numbers - level) * known / self.swing

    def embedded(self, value: Any, width: int) -> tuple[Any, Any]:
        from keras import layers, ops

        known = value[:, :, 1]
        places = ops.cumsum(ops.ones_like(known), axis=1)
        # Without its age, pooling could not tell the latest steps from the others.
        steps = ops.stack([self._numbers(value), known, 1 / places], axis=-1)
        last = ops.maximum(ops.max(places * known, axis=1, keepdims=True), 1)
        return layers.Dense(width, "gelu")(steps), ops.cast(places <= last, "float32")

    def encode(self, value: Any, graph: Graph) -> Any:
        if self.encoder not in ("auto", "dense"):
            return self.encoded_by(self.encoder, value, graph)
        if self.encoder == "dense" or (self.is_even and self.shape[0] <= _LONGEST_DENSE):
            return self._numbers(value)
        return self.encoded_by("cnn", value, graph)

    def _numbers(self, value: Any) -> Any:
        from ..scalar.number_encoders import soft_clipped

        return soft_clipped(self.level_and_moves(value)[1] if self.relative else value[:, :, 0])


@register("timeseries")
class Timeseries(_Series, Regression):
    """The next steps of a series, all at once, predicted with spaces between them."""

    is_series = True
    fitted_keys = (*Regression.fitted_keys, "cut")
    network_keys = (*Regression.network_keys, "continues")

    continues: Annotated[str, Names()] | None = None
    """A timeseries input, from whose level it starts. It can then follow a trend anywhere."""

    def fit(self, summary: list[Any]) -> Self:
        moments, lengths, _ = summary
        fitted = self.with_length(lengths)
        steps = fitted.length or 1
        return replace(
            fitted, means=moments[1][:1] * steps, deviations=deviations(moments)[:1] * steps
        )

    def head(self, representation: Any, graph: Graph) -> Any:
        from keras import layers

        if self.continues is None:
            return super().head(representation, graph)
        past = graph.features.inputs.get(self.continues)
        if not isinstance(past, TimeseriesInput):
            series = (n for n, f in graph.features.inputs.items() if f.name == "timeseries")
            raise ConfigError.unknown("timeseries input", self.continues, series)
        level, moves = past.level_and_moves(graph.inputs[self.continues])
        # The moves reach the head directly, so that a linear forecast is the least it can learn.
        both = layers.Concatenate()([representation, moves])
        change = layers.Dense(len(self.means), kernel_initializer="zeros", dtype="float32")(both)
        scale, offset = past.deviation, past.mean - self.means[0]
        in_own = layers.Rescaling(
            scale / self.deviations[0], offset / self.deviations[0], dtype="float32"
        )
        # Untrained, it is a fair forecast already: on a random walk, the last value.
        return in_own(level + (moves[:, :1] * past.persistence + change) * past.swing)

    def decode(self, scores: Any) -> Sequence[Any]:
        rows = rounded(self.in_own_units(scores), self.deviations[0]).tolist()
        return [row[0] if len(row) == 1 else " ".join(map(str, row)) for row in rows]
