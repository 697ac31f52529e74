"""The input type `audio`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from typing import Annotated, Self

import numpy as np
from annotated_types import Ge, Interval

from tpuexp import Graph, Mismatch, register
from tpuexp.typing import Array, Tensor

from ...lazy import layers, ops, pa, tf
from .. import statistics as stats
from ..mismatches import too_long
from ..sequence.encoders import Encoder, SequentialInput
from ..statistics import Lengths, Moments
from ..vocabulary import merge_counts

_DEFAULT_RATE = 16_000
_FRAME_RATE = 100
_MAX_DEFAULT_SECONDS = 30.0
_MAX_STEPS = 256

_Summary = tuple[Moments, Lengths]


@register("audio")
class Audio(SequentialInput):
    """A recording, as a log-mel spectrogram of 100 frames a second."""

    raw_type = "file"
    fitted_keys = ("means", "deviations", "cut")

    encoder: Encoder = "cnn"
    """The network that reads the frames."""
    width: Annotated[int, Ge(1)] = 96
    depth: Annotated[int, Ge(1)] = 3
    sample_rate: Annotated[int, Interval(ge=1000, le=192_000)] = _DEFAULT_RATE
    """The rate that recordings are resampled to, in hertz."""
    bands: Annotated[int, Interval(ge=4, le=256)] = 40
    """The number of mel bands."""
    seconds: Annotated[float, Interval(ge=0.05, le=3600)] | None = None
    """The length that recordings are padded or cut to. By default it fits nearly all."""
    means: list[float] = field(default_factory=list)
    deviations: list[float] = field(default_factory=list)
    cut: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        """The last of each frame's values is 1, and 0 for padding."""
        return (round((self.seconds or _MAX_DEFAULT_SECONDS) * _FRAME_RATE), self.bands + 1)

    def describe(self) -> str:
        note = stats.truncation_note(self.cut)
        return f"up to {self.seconds:g} s at {self.sample_rate:,} Hz{note}"

    def store(self, value: object) -> bytes:
        from .spectrogram import spectrogram

        if value is None:
            return b""
        # Read more than is kept, so that the peak does not change once `seconds` is fitted.
        seconds = max(self.seconds or 0, _MAX_DEFAULT_SECONDS) + 1
        frames = spectrogram(value, self.sample_rate, self.bands, seconds, _FRAME_RATE)
        return bytes(frames.astype("<f2").tobytes())

    def explain(self) -> str:
        return (
            "Mix to mono at `sample_rate` and subtract the mean. Every 10 ms, centre a periodic "
            "Hann window of 25 ms, and take the power of an FFT of the least power of two that "
            "holds the window twice. Sum it in `bands` triangles of height 1 spaced evenly "
            "on the HTK mel scale, from the FFT's first frequency above 0 to its last. A frame is "
            "(ln(power / the recording's largest + 1e-7) - `means`) / `deviations`, and then 1. "
            "Cut the frames to fit, or add frames of zeros."
        )

    def shown(self, stored: bytes) -> str | Array:
        """Return the spectrogram as pixels, with low pitches at the bottom."""
        frames = np.frombuffer(stored, "<f2").reshape(-1, self.bands)[: self.shape[0]]
        if not len(frames):
            return ""
        levels = frames.T[::-1].astype(np.float32) - frames.min()
        return np.asarray(255 * levels / (levels.max() or 1), np.uint8)

    def summarize(self, stored: pa.Array) -> _Summary:
        clips = [np.frombuffer(clip, "<f2").reshape(-1, self.bands) for clip in stored.to_pylist()]
        frames = np.concatenate(clips).astype(np.float64)
        return stats.moments_of(frames), stats.count_lengths([len(clip) for clip in clips])

    def merge(self, summary: _Summary, other: _Summary) -> _Summary:
        return stats.merge_moments(summary[0], other[0]), merge_counts(summary[1], other[1])

    def fit(self, summary: _Summary) -> Self:
        moments, lengths = summary
        usual = max(stats.length_quantile(lengths, 0.99) / _FRAME_RATE, 0.05)
        seconds = self.seconds or min(usual, _MAX_DEFAULT_SECONDS)
        fitted = replace(self, seconds=seconds, means=moments[1])
        cut = stats.truncated_share(lengths, fitted.shape[0])
        return replace(fitted, deviations=stats.standard_deviations(moments), cut=cut)

    def mismatches(self, values: Sequence[object]) -> Iterator[Mismatch]:
        from .spectrogram import header_of

        files = (value for value in values if not isinstance(value, list | np.ndarray | None))
        headers, own = list(filter(None, map(header_of, files))), self.sample_rate
        lower = [rate for rate, _ in headers if rate < own]
        higher = [rate for rate, _ in headers if rate > own]
        # Below the default, `sample_rate` is the highest that the training data had.
        usually_higher = 0.0 if own < _DEFAULT_RATE else None
        for side, rates, usual in (("below", lower, 0.0), ("above", higher, usually_higher)):
            how = f"have a sample rate {side} {own:,} Hz"
            example = f"{rates[0]:,} Hz" if rates else ""
            yield Mismatch(how, len(rates) / len(values), usual, example, is_systematic=True)
        if headers and self.seconds:
            yield too_long([seconds for _, seconds in headers], self.seconds, "seconds", self.cut)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        count, size = self.shape[0], 2 * self.bands
        # TensorFlow pads what it decodes only for some types, of which float16 is none.
        values = tf.bitcast(tf.io.decode_raw(stored, tf.int16, fixed_length=count * size), tf.half)
        frames = tf.reshape(tf.cast(values, tf.float32), [-1, count, self.bands])
        real = tf.sequence_mask(tf.strings.length(stored) // size, count, tf.float32)[..., None]
        return tf.concat([(frames - self.means) / self.deviations * real, real], axis=-1)

    def embed(self, value: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """A step spans several frames, and more of them in a long recording."""
        stride = max(2, math.ceil(value.shape[1] / _MAX_STEPS))
        steps = layers.Conv1D(width, 2 * stride + 1, stride, "same", activation="relu")(value)
        real = value[:, ::stride, -1]
        is_first = ops.cumsum(ops.ones_like(real), axis=1) < 2  # A missing value keeps one step.
        return steps, ops.maximum(real, ops.cast(is_first, "float32"))

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        return self.encode_with(self.encoder, value, graph)


def rate_for(recordings: Sequence[object]) -> int:
    """Return the default sample rate, or the highest of a few recordings if that is lower."""
    from .spectrogram import header_of

    headers = filter(None, map(header_of, recordings[:: len(recordings) // 32 + 1]))
    rates = (rate for rate, _ in headers)
    return max(min(max(rates, default=_DEFAULT_RATE), _DEFAULT_RATE), 1000)
