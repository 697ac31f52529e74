import math
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from annotated_types import Interval

from tpuexp import Graph, InputFeature, register

Resize = Literal["crop", "pad", "stretch"]
ImageSize = Annotated[int, Interval(ge=4, le=2048)]

DEFAULT_SIZE = 224
_ENCODED_SIDE = 32


@register("image")
class Image(InputFeature):
    """A square image of values from 0 to 255. A blank is an even grey."""

    stored_as = "string"
    is_picture = True
    raw_type = "file"

    size: ImageSize = DEFAULT_SIZE
    channels: Literal[1, 3] = 3
    resize: Resize = "crop"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size, self.size, self.channels)

    def describe(self) -> str:
        return f"{self.size}×{self.size} {'colour' if self.channels == 3 else 'grey'} images"

    def store(self, value: Any) -> bytes:
        """From a path, a file's bytes or an array. Either pixels or a shorter JPEG are kept."""
        from .decoding import stored_photo

        if value is None:
            return b"\x80" * math.prod(self.shape)
        return stored_photo(value, self.size, self.channels, self.resize)

    def parse(self, stored: Any) -> Any:
        import tensorflow as tf

        return tf.cast(self._decoded(stored), tf.float32)

    def _decoded(self, stored: Any) -> Any:
        import tensorflow as tf

        def from_pixels(pixels: Any) -> Any:
            return tf.reshape(tf.io.decode_raw(pixels, tf.uint8), [-1, *self.shape])

        def from_either(one: Any) -> Any:
            image = tf.cond(
                tf.strings.length(one) == length,
                lambda: from_pixels(one)[0],
                # Pillow's method, so that a photo gives the same pixels on either path.
                lambda: tf.io.decode_jpeg(one, self.channels, dct_method="INTEGER_ACCURATE"),
            )
            return tf.ensure_shape(image, self.shape)

        length = math.prod(self.shape)
        return tf.cond(
            tf.reduce_all(tf.strings.length(stored) == length),
            lambda: from_pixels(stored),
            lambda: tf.map_fn(from_either, stored, fn_output_signature=tf.uint8),
        )

    def parse_raw(self, raw: Any) -> Any:
        from .decoding_ops import pixels_of

        return pixels_of(raw, self.size, self.channels, self.resize)

    def raw_of(self, stored: Any) -> Any:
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

    def shown(self, stored: Any) -> Any:
        import numpy as np

        from .decoding import stored_photo

        if len(stored) != math.prod(self.shape):
            stored = stored_photo(stored, self.size, self.channels, self.resize, as_pixels=True)
        return np.frombuffer(stored, np.uint8).reshape(self.shape)

    def encode(self, value: Any, graph: Graph) -> Any:
        """The pixels, averaged down to at most 32 a side."""
        from keras import layers

        if self.size > _ENCODED_SIDE:
            window = math.ceil(self.size / _ENCODED_SIDE)
            value = layers.AveragePooling2D(window, padding="same")(value)
        return layers.Flatten()(layers.Rescaling(1 / 127.5, offset=-1)(value))

    def resized(self, side: int) -> Self:
        return replace(self, size=side)

    def augment(self, values: Any, settings: Any, seed: Any) -> Any:
        from .augmentation import augment

        return augment(values, settings, seed)

    def mix(self, values: Any, others: Any, settings: Any, seed: Any) -> Any:
        from .augmentation import mix

        return mix(values, others, settings, seed)

    def step_transform(self) -> Any:
        from .in_step import ImagesInStep

        replaced = ("parse", "augment", "mix")
        if any(getattr(type(self), name) is not getattr(Image, name) for name in replaced):
            return None  # a subclass has its own
        return ImagesInStep(self.size, self._decoded)
