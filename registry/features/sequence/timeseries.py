"""The type `timeseries`, as an input and as the output of a forecast."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import numpy as np
from annotated_types import Ge

from tpuexp import ConfigError, Features, Graph, Mismatch, Names, register
from tpuexp.typing import Array, Tensor

from ...lazy import layers, ops, pa, pc, tf
from .. import floats
from .. import statistics as stats
from ..mismatches import FAR_DEVIATIONS, number_lists, too_long
from ..scalar.number import soft_clip
from ..scalar.regression import Regression
from ..statistics import Lengths, Moments
from ..vocabulary import merge_counts
from .encoders import Encoder, SequentialInput

_MAX_DEFAULT_LENGTH = 2048
_MAX_DENSE_LENGTH = 512

# The moments of the values and of their distances from each series' mean, the lengths, and the
# numerator and denominator of `persistence`.
Summary = tuple[Moments, Lengths, list[float]]


@dataclass(kw_only=True)
class _Series:
    length: Annotated[int, Ge(1)] | None = None
    """The number of steps that a series is padded or cut to. By default, the data decides."""
    cut: float = 0.0

    def describe(self) -> str:
        steps = "1 step" if self.length == 1 else f"{self.length} steps"
        return steps + stats.truncation_note(self.cut)

    def _in_stored_order(self, numbers: Array) -> Array:
        return numbers

    def store(self, value: object) -> bytes:
        return bytes(self._in_stored_order(floats.as_float_list(value)).astype("<f8").tobytes())

    def store_all(self, values: pa.Array) -> pa.Array | None:
        size = getattr(getattr(values, "type", None), "list_size", None)
        if not size or values.null_count:
            return None
        rows = floats.as_floats(values.flatten()).reshape(-1, size)
        return floats.pack_rows(self._in_stored_order(rows))

    def summarize(self, stored: pa.Array) -> Summary:
        rows = floats.unpack_rows(stored)
        centred = rows - np.array(stats.moments_of(rows.T)[1])[:, None]
        lengths = stats.count_lengths(pc.binary_length(stored).to_numpy() // 8)
        products = [0.0, 0.0]
        if rows.shape[1] > 2:
            latest = rows[:, :2] - np.array(stats.moments_of(rows[:, 1:].T)[1])[:, None]
            latest = latest[~np.isnan(latest).any(axis=1)]
            products = [stats.portable_dot(latest[:, 1], column) for column in latest.T]
        moments = stats.moments_of(np.column_stack([rows.ravel(), centred.ravel()]))
        return moments, lengths, products

    def merge(self, summary: Summary, other: Summary) -> Summary:
        moments = stats.merge_moments(summary[0], other[0])
        return moments, merge_counts(summary[1], other[1]), np.add(summary[2], other[2]).tolist()

    def _with_length(self, lengths: Lengths) -> Self:
        length = self.length or min(stats.length_quantile(lengths, 0.999), _MAX_DEFAULT_LENGTH)
        return replace(self, length=length, cut=stats.truncated_share(lengths, length))


@register("timeseries")
class TimeseriesInput(_Series, SequentialInput):
    """Numbers in order of time, of which some may be missing. A long series loses its oldest."""

    raw_type = "numbers"
    fitted_keys = ("mean", "deviation", "swing", "persistence", "cut", "is_even")
    network_keys = (*SequentialInput.network_keys, "relative")

    encoder: Literal["auto", "dense"] | Encoder = "auto"
    """The network that reads the steps. `auto` is dense for short series of one length."""
    relative: bool = False
    """Whether the model sees only how a series moves about its own mean, and not that mean."""
    mean: float = 0.0
    deviation: float = 1.0
    swing: float = 1.0
    """The deviation within a series, as a share of that of all values."""
    persistence: float = 0.0
    """How much of a series' last distance from its mean is left a step later."""
    is_even: bool = True
    """Whether all training series have the same length."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length or 1, 2)

    def _in_stored_order(self, numbers: Array) -> Array:
        """The latest value comes first, so that it has the same position at any length."""
        return numbers[..., ::-1]

    def shown(self, stored: bytes) -> str:
        latest_first = np.frombuffer(stored, "<f8")
        text = floats.format_numbers(latest_first[:24][::-1])
        return f"... {text}" if len(latest_first) > 24 else text

    def fit(self, summary: Summary) -> Self:
        moments, lengths, (covariance, variance) = summary
        overall, within = stats.standard_deviations(moments)
        fitted = replace(self, mean=moments[1][0], deviation=overall, is_even=len(lengths) == 1)
        persistence = min(max(covariance / variance, 0.0), 1.5) if variance else 0.0
        fitted = replace(fitted, persistence=persistence)
        return replace(fitted._with_length(lengths), swing=min(within / overall, 1.0))

    def mismatches(self, values: Sequence[object]) -> Iterator[Mismatch]:
        rows, length = list(number_lists(values)), self.shape[0]
        yield too_long(list(map(len, rows)), length, "steps", self.cut)
        short = sum(0 < 2 * len(row) < length for row in rows) / len(rows)
        how = f"have under half of the {length} steps that are read"
        yield Mismatch(how, short, 0.0 if self.is_even else None)
        if not self.relative:  # otherwise the model follows any level
            limit = FAR_DEVIATIONS * self.deviation
            far = sum(2 * int(np.sum(np.abs(row - self.mean) > limit)) > len(row) for row in rows)
            yield Mismatch("are far outside the training range", far / len(rows), 0.0)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        rows = floats.parse_rows(stored, self.shape[0])
        return floats.standardize(rows, self.mean, self.deviation)

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        filled = tf.pad(raw[:, ::-1], [[0, 0], [0, self.shape[0]]], constant_values=np.nan)
        return floats.standardize(filled[:, : self.shape[0]], self.mean, self.deviation)

    def raw_of(self, stored: bytes) -> Array:
        return np.frombuffer(stored, "<f8")[::-1]

    def explain(self) -> str:
        return (
            "For each of the last `length` steps, the latest first: [(number - `mean`) / "
            "`deviation`, 1]. A missing value, or a step that a short series lacks, is [0, 0]."
        )

    def level_and_residuals(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return each series' mean, and its distances from it in units of `swing`."""
        numbers, known = value[:, :, 0], value[:, :, 1]
        count = ops.maximum(ops.sum(known, axis=1, keepdims=True), 1)
        level = ops.sum(numbers, axis=1, keepdims=True) / count
        return level, (numbers - level) * known / self.swing

    def embed(self, value: Tensor, width: int) -> tuple[Tensor, Tensor]:
        known = value[:, :, 1]
        ages = ops.cumsum(ops.ones_like(known), axis=1)
        # Without its age, pooling could not tell the latest steps from the others.
        steps = ops.stack([self._numbers(value), known, 1 / ages], axis=-1)
        last = ops.maximum(ops.max(ages * known, axis=1, keepdims=True), 1)
        return layers.Dense(width, "gelu")(steps), ops.cast(ages <= last, "float32")

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        if self.encoder not in ("auto", "dense"):
            return self.encode_with(self.encoder, value, graph)
        if self.encoder == "dense" or (self.is_even and self.shape[0] <= _MAX_DENSE_LENGTH):
            return self._numbers(value)
        return self.encode_with("cnn", value, graph)

    def _numbers(self, value: Tensor) -> Tensor:
        return soft_clip(self.level_and_residuals(value)[1] if self.relative else value[:, :, 0])


@register("timeseries")
class Timeseries(_Series, Regression):
    """The next steps of a series, all at once, predicted with spaces between them."""

    is_series = True
    fitted_keys = (*Regression.fitted_keys, "cut")
    network_keys = (*Regression.network_keys, "continues")

    continues: Annotated[str, Names()] | None = None
    """A timeseries input whose level the forecast starts from, so that it can follow any trend."""

    def fit(self, summary: Summary) -> Self:
        moments, lengths, _ = summary
        fitted = self._with_length(lengths)
        steps = fitted.length or 1
        mean, deviation = moments[1][0], stats.standard_deviations(moments)[0]
        return replace(fitted, means=[mean] * steps, deviations=[deviation] * steps)

    def head(self, representation: Tensor, graph: Graph) -> Tensor:
        if self.continues is None:
            return super().head(representation, graph)

        def change(residuals: Tensor) -> Tensor:
            # The residuals reach the head directly, so that it can always learn a linear forecast.
            both = layers.Concatenate()([representation, residuals])
            return layers.Dense(len(self.means), kernel_initializer="zeros", dtype="float32")(both)

        return self.continued(graph.features, graph.inputs, change)

    def continued(
        self, features: Features, inputs: Mapping[str, Tensor], change: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return the scores of a plain forecast, plus a `change` in the units of the residuals."""
        name = str(self.continues)
        past = features.inputs.get(name)
        if not isinstance(past, TimeseriesInput):
            series = (n for n, f in features.inputs.items() if f.base_type == "timeseries")
            raise ConfigError.unknown("timeseries input", name, series)
        level, residuals = past.level_and_residuals(inputs[name])
        added = change(residuals)
        scale, offset = past.deviation, past.mean - self.means[0]
        to_output_scale = layers.Rescaling(
            scale / self.deviations[0], offset / self.deviations[0], dtype="float32"
        )
        # Even untrained, this is a fair forecast: for a random walk, it is the last value.
        return to_output_scale(level + (residuals[:, :1] * past.persistence + added) * past.swing)

    def decode(self, scores: Array) -> Sequence[object]:
        return [
            row[0] if len(row) == 1 else " ".join(map(str, row))
            for row in self._by_step(scores)[""]
        ]

    def decode_typed(self, scores: Array) -> Sequence[object]:
        return [row[0] if len(row) == 1 else row for row in self._by_step(scores)[""]]

    def _by_step(self, scores: Array) -> Mapping[str, Sequence[Sequence[float]]]:
        return {
            "": floats.round_to_float32(self.in_data_units(scores), self.deviations[0]).tolist()
        }
