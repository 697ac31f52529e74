"""The input type `image`."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from annotated_types import Interval

from tpuexp import Graph, InputFeature, register
from tpuexp.typing import Array, Tensor

from ...lazy import layers, tf
from . import augmentation
from .augmentation import ImagesInStep
from .decoding_ops import decode_photos

Resize = Literal["crop", "pad", "stretch"]
ImageSize = Annotated[int, Interval(ge=4, le=2048)]

DEFAULT_SIZE = 224
_MAX_ENCODED_SIDE = 32


@register("image")
class Image(InputFeature):
    """A square image of values from 0 to 255. A missing one is plain grey."""

    stored_as = "string"
    is_picture = True
    raw_type = "file"
    augment = staticmethod(augmentation.augment)
    mix = staticmethod(augmentation.mix)

    size: ImageSize = DEFAULT_SIZE
    channels: Literal[1, 3] = 3
    resize: Resize = "crop"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size, self.size, self.channels)

    def describe(self) -> str:
        return f"{self.size}×{self.size} {'colour' if self.channels == 3 else 'grey'} images"

    def store(self, value: bytes | Path | Array | None) -> bytes:
        """It takes a path, a file's bytes or an array, and keeps the pixels or a smaller JPEG."""
        from .decoding import store_photo

        if value is None:
            return b"\x80" * math.prod(self.shape)
        return store_photo(value, self.size, self.channels, self.resize)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._decode(stored), tf.float32)

    def _decode(self, stored: tf.Tensor) -> tf.Tensor:
        def from_pixels(pixels: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.io.decode_raw(pixels, tf.uint8), [-1, *self.shape])

        def from_either(one: tf.Tensor) -> tf.Tensor:
            image = tf.cond(
                tf.strings.length(one) == length,
                lambda: from_pixels(one)[0],
                # This is Pillow's method, so that a photo gives the same pixels on either path.
                lambda: tf.io.decode_jpeg(one, self.channels, dct_method="INTEGER_ACCURATE"),
            )
            return tf.ensure_shape(image, self.shape)

        length = math.prod(self.shape)
        return tf.cond(
            tf.reduce_all(tf.strings.length(stored) == length),
            lambda: from_pixels(stored),
            lambda: tf.map_fn(from_either, stored, fn_output_signature=tf.uint8),
        )

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        return decode_photos(raw, self.size, self.channels, self.resize)

    def raw_of(self, stored: bytes) -> bytes:
        from .decoding import as_png

        return as_png(self.shown(stored)) if len(stored) == math.prod(self.shape) else stored

    def explain(self) -> str:
        fitting = {
            "crop": "cut the largest square from its middle and resize that",
            "pad": "resize its longer side and centre it on black, to come",
            "stretch": "stretch it",
        }
        return (
            "Turn the photo upright by its EXIF orientation, lay it on white if it is transparent, "
            f"convert it to {'RGB' if self.channels == 3 else 'grey'}, and {fitting[self.resize]} "
            f"to {self.size} by {self.size} pixels with an antialiased bicubic filter. Give rows, "
            "columns and channels, from 0 to 255: the model scales them itself."
        )

    def shown(self, stored: bytes) -> Array:
        from .decoding import store_photo

        if len(stored) != math.prod(self.shape):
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
