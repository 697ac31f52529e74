"""Decodes photos with TensorFlow's ops, for a SavedModel, as `decoding` does with Pillow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...lazy import tf
from . import depth
from .augmentation import LUMA

_REDUCTIONS = (1, 2, 4, 8)
_EXIF_BYTES = 70_000
_PNG_BIT_DEPTH_AT = 24
# The EXIF entry of the orientation, in each byte order, up to the byte that holds its value.
_ORIENTATION_ENTRIES = (b"\x01\x12\0\x03\0\0\0\x01\0", b"\x12\x01\x03\0\x01\0\0\0")


def decode_photos(
    files: tf.Tensor, size: int, channels: int, resize: str, levels: Sequence[float] | None
) -> tf.Tensor:
    def decode_one(content: tf.Tensor) -> tf.Tensor:
        def in_eight_bits() -> tf.Tensor:
            is_jpeg = tf.io.is_jpeg(content)
            image = tf.cond(
                is_jpeg, lambda: _decode_jpeg(content, size), lambda: _decode_on_white(content)
            )
            if channels == 1:
                image = tf.round(tf.reduce_sum(image * LUMA, axis=-1, keepdims=True))
            return _resize(image, size, resize, rounds=True)

        def in_sixteen_bits(levels: Sequence[float]) -> tf.Tensor:
            colour, alpha = _colour_and_alpha(tf.io.decode_png(content, 0, tf.uint16))
            if channels == 1:
                colour = tf.reduce_sum(colour * LUMA, axis=-1, keepdims=True)
            # Black comes off first, so that padding is black.
            resized = _resize(colour - levels[0], size, resize, rounds=False)
            is_opaque = tf.reduce_min(alpha) >= depth.SIXTEEN_BIT_WHITE - 255
            scaled = depth.scaled(resized, (0, levels[1] - levels[0]))
            return tf.cond(is_opaque, lambda: scaled, in_eight_bits)

        def decode() -> tf.Tensor:
            if not levels:
                return in_eight_bits()
            return tf.cond(_is_deep_png(content), partial(in_sixteen_bits, levels), in_eight_bits)

        grey = tf.fill([size, size, channels], 128.0)
        return tf.ensure_shape(tf.cond(content == "", lambda: grey, decode), grey.shape)

    unconverted = tf.autograph.experimental.do_not_convert(decode_one)
    return tf.map_fn(unconverted, files, fn_output_signature=tf.float32)


def _decode_jpeg(content: tf.Tensor, size: int) -> tf.Tensor:
    """A large JPEG is decoded at a fraction of its size, which changes its pixels a little."""
    side = tf.reduce_min(tf.io.extract_jpeg_shape(content)[:2])
    halvings = tf.reduce_sum(tf.cast(side // (2 * size) >= _REDUCTIONS[1:], tf.int32))
    decode = partial(tf.io.decode_jpeg, content, 3, dct_method="INTEGER_ACCURATE")
    image = tf.switch_case(halvings, [partial(decode, ratio=ratio) for ratio in _REDUCTIONS])
    return tf.cast(_upright(image, _orientation(content)), tf.float32)


def _orientation(content: tf.Tensor) -> tf.Tensor:
    start = tf.strings.substr(content, 0, _EXIF_BYTES)
    octets = tf.io.decode_raw(start, tf.uint8, fixed_length=_EXIF_BYTES + 16)
    found = []
    for entry in _ORIENTATION_ENTRIES:
        matches = [octets[at : at + _EXIF_BYTES] == octet for at, octet in enumerate(entry)]
        found.append(tf.gather(octets, tf.where(tf.reduce_all(matches, axis=0))[:, 0] + len(entry)))
    first = tf.cast(tf.concat([*found, [1]], axis=0)[0], tf.int32)
    return tf.where((first >= 1) & (first <= 8), first, 1)


def _upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def is_among(*numbers: int) -> tf.Tensor:
        return tf.reduce_any(orientation == numbers)

    turned = tf.cond(orientation >= 5, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    axes = tf.where([is_among(3, 4, 7, 8), is_among(2, 3, 6, 7)])[:, 0]
    return tf.reverse(turned, axes)


def _is_deep_png(content: tf.Tensor) -> tf.Tensor:
    start = tf.io.decode_raw(content, tf.uint8, fixed_length=_PNG_BIT_DEPTH_AT + 1)
    return tf.reduce_all(start[:4] == list(b"\x89PNG")) & (start[_PNG_BIT_DEPTH_AT] == 16)


def _decode_on_white(content: tf.Tensor) -> tf.Tensor:
    colour, alpha = _colour_and_alpha(tf.io.decode_image(content, 0, expand_animations=False))
    return tf.round(255 + (colour - 255) * alpha / 255)


def _colour_and_alpha(image: tf.Tensor) -> list[tf.Tensor]:
    # Which channels are red, green, blue and alpha. An opaque channel is appended to the image.
    orders = [[0, 0, 0, 1], [0, 0, 0, 1], [0, 1, 2, 3], [0, 1, 2, 3]]
    order, opaque = tf.gather(orders, tf.shape(image)[2] - 1), float(image.dtype.max)
    padded = tf.pad(tf.cast(image, tf.float32), [[0, 0], [0, 0], [0, 1]], constant_values=opaque)
    return list(tf.split(tf.gather(padded, order, axis=2), [3, 1], axis=2))


def _resize(image: tf.Tensor, size: int, resize: str, *, rounds: bool) -> tf.Tensor:
    sides = tf.cast(tf.shape(image)[:2], tf.float32)
    if resize == "crop":
        kept = tf.fill([2], tf.reduce_min(sides))
        return _resample(image, (sides - kept) / 2, kept, tf.constant([size, size]), rounds)
    wanted = tf.constant([size, size])
    if resize == "pad":
        wanted = tf.maximum(tf.cast(tf.round(sides * size / tf.reduce_max(sides)), tf.int32), 1)
    before = (size - wanted) // 2
    margins = tf.stack([before, size - wanted - before], axis=1)
    resized = _resample(image, tf.zeros(2), sides, wanted, rounds)
    return tf.pad(resized, tf.concat([margins, [[0, 0]]], axis=0))


def _resample(
    image: tf.Tensor, start: tf.Tensor, length: tf.Tensor, wanted: tf.Tensor, rounds: bool
) -> tf.Tensor:
    """Resample a box as Pillow does: the columns and then the rows. 8 bits round after each."""
    scale, images = tf.cast(wanted, tf.float32) / length, image[None]
    for is_resized in ([False, True], [True, False]):
        images = tf.raw_ops.ScaleAndTranslate(
            images=images,
            size=tf.where(is_resized, wanted, tf.shape(images)[1:3]),
            scale=tf.where(is_resized, scale, 1.0),
            translation=tf.where(is_resized, -start * scale, 0.0),
            kernel_type="keyscubic",
        )
        if rounds:
            images = tf.clip_by_value(tf.floor(images + 0.5), 0, 255)
    return images[0]
