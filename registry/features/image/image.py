"""The input type `image`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from annotated_types import Interval, Len

from tpuexp import ConfigError, Graph, InputFeature, Mismatch, register
from tpuexp.typing import Array, JsonObject, Tensor

from ...lazy import layers, pa, tf
from .. import statistics as stats
from ..statistics import Sketch
from . import augmentation, depth
from .augmentation import ImagesInStep
from .decoding_ops import decode_photos

Resize = Literal["crop", "pad", "stretch"]
ImageSize = Annotated[int, Interval(ge=4, le=2048)]

DEFAULT_SIZE = 224
_MAX_ENCODED_SIDE = 32

_Summary = tuple[Sketch, Sketch, int]  # The extremes of the deep images, and how many are not deep.


@register("image")
class Image(InputFeature):
    """A square image of values from 0 to 255. A missing one is plain grey."""

    stored_as = "string"
    is_picture = True
    raw_type = "file"
    fitted_keys = ("data_rules",)
    augment = staticmethod(augmentation.augment)
    mix = staticmethod(augmentation.mix)

    size: ImageSize = DEFAULT_SIZE
    """The side of the square, in pixels."""
    channels: Literal[1, 3] = 3
    """1 for grey, or 3 for colour."""
    resize: Resize = "crop"
    """How an image is made square."""
    levels: Annotated[list[float], Len(2, 2)] | None = None
    """The values of black and white in images of more than 8 bits. By default they are fitted."""
    data_rules: int = 1
    """The problem's `data_rules`. Under 1, each such image is reduced to 8 bits by itself."""

    def __post_init__(self) -> None:
        if self.levels and not -math.inf < self.levels[0] < self.levels[1] < math.inf:
            raise ConfigError(f"An image's levels are black and a higher white, not {self.levels}.")

    def _under_data_rules(self, rules: int) -> Self:
        return replace(self, data_rules=rules)

    @property
    def _keeps_depth(self) -> bool:
        return self.data_rules >= 2 or bool(self.levels)

    def to_config(self) -> JsonObject:
        """Leave out what version 0.1 lacked, so that the digest of its runs stays the same."""
        config = super().to_config()
        if not self._keeps_depth:
            del config["levels"], config["data_rules"]
        return config

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size, self.size, self.channels)

    def describe(self) -> str:
        text = f"{self.size}×{self.size} {'colour' if self.channels == 3 else 'grey'} images"
        if self.levels:
            text += f", with levels from {self.levels[0]:,.6g} to {self.levels[1]:,.6g}"
        return text

    def store(self, value: bytes | Path | Array | None) -> bytes:
        """It takes a path, a file's bytes or an array, and keeps the pixels or a smaller JPEG."""
        from .decoding import store_photo

        if value is None:
            return b"\x80" * math.prod(self.shape)
        return store_photo(
            value, self.size, self.channels, self.resize, keeps_depth=self._keeps_depth
        )

    def summarize(self, stored: pa.Array) -> _Summary:
        images = (image.as_buffer() for image in stored)
        deep = [image for image in images if len(image) > math.prod(self.shape)]
        return *depth.extremes_of(deep), len(stored) - len(deep)

    def merge(self, summary: _Summary, other: _Summary) -> _Summary:
        lows = stats.merge_sketches(summary[0], other[0])
        return lows, stats.merge_sketches(summary[1], other[1]), summary[2] + other[2]

    def fit(self, summary: _Summary) -> Self:
        lows, highs, eight_bit = summary
        fitted = self.levels or depth.fit_levels((lows, highs), is_all_deep=not eight_bit)
        return replace(self, levels=fitted)

    def mismatches(self, values: Sequence[object]) -> Iterable[Mismatch]:
        from .mismatches import photo_mismatches

        return photo_mismatches(values, self.size, self.channels, self.levels)

    def extend(self, earlier: Self, summary: _Summary) -> Self:
        """If the earlier run saw only 8-bit images, it has no levels to keep."""
        kept = replace(self, levels=self.levels or earlier.levels)
        return kept.fit(summary) if earlier._keeps_depth else kept

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._decode(stored), tf.float32)

    def _decode(self, stored: tf.Tensor) -> tf.Tensor:
        def from_pixels(pixels: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.io.decode_raw(pixels, tf.uint8), [-1, *self.shape])

        def from_jpeg(one: tf.Tensor) -> tf.Tensor:
            # This is Pillow's method, so that a photo gives the same pixels on either path.
            return tf.io.decode_jpeg(one, self.channels, dct_method="INTEGER_ACCURATE")

        def from_any(one: tf.Tensor) -> tf.Tensor:
            shorter_equal_longer = [
                lambda: from_jpeg(one),
                lambda: from_pixels(one)[0],
                lambda: depth.to_bytes_in_graph(one, self.levels, self.shape),
            ]
            form = tf.sign(tf.strings.length(one) - length) + 1
            return tf.ensure_shape(tf.switch_case(form, shorter_equal_longer), self.shape)

        length = math.prod(self.shape)
        return tf.cond(
            tf.reduce_all(tf.strings.length(stored) == length),
            lambda: from_pixels(stored),
            lambda: tf.map_fn(from_any, stored, fn_output_signature=tf.uint8),
        )

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        return decode_photos(raw, self.size, self.channels, self.resize, self.levels)

    def raw_of(self, stored: bytes) -> bytes:
        from .decoding import as_png

        return as_png(self.shown(stored)) if len(stored) >= math.prod(self.shape) else stored

    def explain(self) -> str:
        fitting = {
            "crop": "cut the largest square from its middle and resize that",
            "pad": "resize its longer side and centre it on black, to come",
            "stretch": "stretch it",
        }
        deep = " If it has more than 8 bits a channel, map its two `levels` to 0 and 255, and clip."
        return (
            "Turn the photo upright by its EXIF orientation, lay it on white if it is transparent, "
            f"convert it to {'RGB' if self.channels == 3 else 'grey'}, and {fitting[self.resize]} "
            f"to {self.size} by {self.size} pixels with an antialiased bicubic filter. Give rows, "
            "columns and channels, from 0 to 255: the model scales them itself."
        ) + (deep if self.levels else "")

    def shown(self, stored: bytes) -> Array:
        from .decoding import store_photo

        if len(stored) > math.prod(self.shape):
            return depth.to_bytes(stored, self.levels, self.shape)
        if len(stored) < math.prod(self.shape):
            stored = store_photo(stored, self.size, self.channels, self.resize, as_pixels=True)
        return np.frombuffer(stored, np.uint8).reshape(self.shape)

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        """Flatten the pixels, after averaging them down to at most 32 a side."""
        if self.size > _MAX_ENCODED_SIDE:
            window = math.ceil(self.size / _MAX_ENCODED_SIDE)
            value = layers.AveragePooling2D(window, padding="same")(value)
        return layers.Flatten()(layers.Rescaling(1 / 127.5, offset=-1)(value))

    def resized(self, side: int) -> Self:
        return replace(self, size=side)

    def step_transform(self) -> ImagesInStep:
        return ImagesInStep(self.size, self._decode)
