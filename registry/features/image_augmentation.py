"""Random changes to a batch of square images, each drawn anew for every image."""

import math
from typing import Any

import tensorflow as tf

Tensor = Any

_LUMA = (0.299, 0.587, 0.114)
_MOST_STRETCH = math.log(4 / 3)


def augment(images: Tensor, settings: Any, seed: Tensor) -> Tensor:
    draws = tf.unstack(tf.random.stateless_uniform([10, images.shape[0]], seed))
    if settings.flip in ("horizontal", "both"):
        images = tf.where(_each(draws[0]) < 0.5, tf.reverse(images, [2]), images)
    if settings.flip in ("vertical", "both"):
        images = tf.where(_each(draws[1]) < 0.5, tf.reverse(images, [1]), images)
    if settings.crop or settings.rotation:
        images = _crop_and_rotate(images, settings.crop, settings.rotation, draws[2:7])
    if settings.color:
        images = _recolor(images, settings.color, draws[7:])
    return images


def mix(images: Tensor, others: Tensor, settings: Any, seed: Tensor) -> tuple[Tensor, Tensor]:
    """Mixup or cutmix, and each image's share in the result. With both on, each gets half."""
    seeds = tf.unstack(tf.random.split(seed, 4))
    count = images.shape[0]
    results = []
    if settings.mixup:
        share = _beta(settings.mixup, count, seeds[0])
        results.append((_each(share) * images + _each(1 - share) * others, share))
    if settings.cutmix:
        patch = _patch(1 - _beta(settings.cutmix, count, seeds[1]), images.shape[1], seeds[2])
        share = 1 - tf.reduce_mean(tf.cast(patch, tf.float32), axis=[1, 2, 3])
        results.append((tf.where(patch, others, images), share))
    if len(results) == 1:
        return results[0]
    (blended, blended_share), (patched, patched_share) = results
    heads = tf.random.stateless_uniform([count], seeds[3]) < 0.5
    return tf.where(_each(heads), blended, patched), tf.where(heads, blended_share, patched_share)


def _crop_and_rotate(images: Tensor, crop: float, degrees: float, draws: list[Tensor]) -> Tensor:
    """One resampling does both, which is faster and blurs less than two."""
    area_draw, stretch_draw, across, down, turn = draws
    side = images.shape[1]
    area = 1 - crop * area_draw
    # No more stretched than still fits inside the image.
    stretch = tf.exp(_either_way(stretch_draw) * tf.minimum(_MOST_STRETCH, -tf.math.log(area)))
    width, height = tf.sqrt(area * stretch), tf.sqrt(area / stretch)
    angle = _either_way(turn) * math.radians(degrees)
    middle = (side - 1) / 2
    x = middle + _either_way(across) * (1 - width) * side / 2
    y = middle + _either_way(down) * (1 - height) * side / 2

    xx, xy = tf.cos(angle) * width, -tf.sin(angle) * height
    yx, yy = tf.sin(angle) * width, tf.cos(angle) * height
    zero = tf.zeros_like(angle)
    to_source = [xx, xy, x - (xx + xy) * middle, yx, yy, y - (yx + yy) * middle, zero, zero]
    moved = tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.stack(to_source, axis=1),
        output_shape=[side, side],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="REFLECT",
    )
    return tf.ensure_shape(moved, images.shape)


def _recolor(images: Tensor, strength: float, draws: list[Tensor]) -> Tensor:
    brightness, contrast, saturation = (_each(1 + strength * _either_way(d)) for d in draws)
    if images.shape[-1] == 3:
        grey = tf.reduce_sum(images * _LUMA, axis=-1, keepdims=True)
        images = grey + saturation * (images - grey)
    mean = tf.reduce_mean(images, axis=[1, 2, 3], keepdims=True)
    return tf.clip_by_value(brightness * (mean + contrast * (images - mean)), 0, 255)


def _patch(area: Tensor, side: int, seed: Tensor) -> Tensor:
    """A mask of one square for each image, cut off where it crosses the edge."""
    centres = tf.random.stateless_uniform([2, area.shape[0], 1], seed) * side
    pixels = tf.range(side, dtype=tf.float32) + 0.5
    rows, columns = tf.unstack(tf.abs(pixels - centres) < tf.sqrt(area)[:, None] * side / 2)
    return rows[:, :, None, None] & columns[:, None, :, None]


def _beta(alpha: float, count: int, seed: Tensor) -> Tensor:
    first, second = tf.unstack(tf.random.stateless_gamma([2, count], seed, alpha, dtype=tf.float64))
    return tf.cast(first / (first + second), tf.float32)


def _either_way(draw: Tensor) -> Tensor:
    return 2 * draw - 1


def _each(values: Tensor) -> Tensor:
    return values[:, None, None, None]
