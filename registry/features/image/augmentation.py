"""Draws random augmentations of square images, and applies them.

`augment` and `mix` apply them in the input pipeline. `ImagesInStep` gives the same result in the
compiled step on an accelerator, in ops that XLA compiles for any device.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tpuexp.typing import Array, Tensor

from ...lazy import ops, tf

if TYPE_CHECKING:
    from tpuexp.config.hparams import Augmentation

Drawn = dict[str, Tensor]

LUMA = (0.299, 0.587, 0.114)
_MAX_LOG_STRETCH = math.log(4 / 3)


def draw(settings: Augmentation, side: int, uniform: Callable[[int], tf.Tensor]) -> Drawn:
    """Draw how each image of a batch is varied. That takes a few numbers, and no pixels.

    `uniform(n)` gives n rows of random numbers, with a column for each image. In the result,
    `flips` says whether rows and columns are reversed. `crop`, or `turn` if it also rotates, is the
    affine map from a pixel of the result to the source. `color` has the factors of brightness,
    contrast and saturation.
    """
    draws, drawn = tf.unstack(uniform(10)), {}
    if settings.flip != "none":
        is_allowed = [settings.flip != "horizontal", settings.flip != "vertical"]
        drawn["flips"] = (tf.stack([draws[1], draws[0]], axis=1) < 0.5) & is_allowed
    if settings.crop or settings.rotation:
        to_source = _to_source(side, settings.crop, settings.rotation, draws[2:7])
        drawn["turn" if settings.rotation else "crop"] = to_source
    if settings.color:
        drawn["color"] = 1 + settings.color * _signed(tf.stack(draws[7:], axis=1))
    return drawn


def draw_mixing(settings: Augmentation, side: int, seed: tf.Tensor, count: int) -> Drawn:
    """Draw the parameters of mixup or cutmix. With both on, each gets half of the images.

    An image keeps `blend` of each pixel, but nothing where `rows` and `columns` cross. `share` is
    how much of it is left in all.
    """
    seeds = tf.unstack(tf.random.split(seed, 4))
    blend, rows, columns = tf.ones([count]), tf.zeros([count, side]), tf.zeros([count, side])
    if settings.mixup:
        blend = _beta(settings.mixup, count, seeds[0])
    if settings.cutmix:
        rows, columns = _patch(1 - _beta(settings.cutmix, count, seeds[1]), side, seeds[2])
    if settings.mixup and settings.cutmix:
        is_blended = tf.random.stateless_uniform([count], seeds[3]) < 0.5
        blend, rows = tf.where(is_blended, blend, 1.0), tf.where(is_blended[:, None], 0.0, rows)
    patched = tf.reduce_sum(rows, axis=1) * tf.reduce_sum(columns, axis=1) / side**2
    return {"blend": blend, "rows": rows, "columns": columns, "share": blend * (1 - patched)}


def _to_source(side: int, crop: float, degrees: float, draws: list[tf.Tensor]) -> tf.Tensor:
    """Return one affine map for the crop and the rotation: resampling twice would blur more."""
    area_draw, stretch_draw, across, down, turn = draws
    area = 1 - crop * area_draw
    # The crop is stretched only as far as it still fits inside the image.
    stretch = tf.exp(_signed(stretch_draw) * tf.minimum(_MAX_LOG_STRETCH, -tf.math.log(area)))
    width, height = tf.sqrt(area * stretch), tf.sqrt(area / stretch)
    angle = _signed(turn) * math.radians(degrees)
    middle = (side - 1) / 2
    x = middle + _signed(across) * (1 - width) * side / 2
    y = middle + _signed(down) * (1 - height) * side / 2

    xx, xy = tf.cos(angle) * width, -tf.sin(angle) * height
    yx, yy = tf.sin(angle) * width, tf.cos(angle) * height
    return tf.stack([xx, xy, x - (xx + xy) * middle, yx, yy, y - (yx + yy) * middle], axis=1)


def _patch(area: tf.Tensor, side: int, seed: tf.Tensor) -> list[tf.Tensor]:
    """Return the rows and the columns of one square for each image, clipped at the edges."""
    centres = tf.random.stateless_uniform([2, area.shape[0], 1], seed) * side
    pixels = tf.range(side, dtype=tf.float32) + 0.5
    is_inside = tf.abs(pixels - centres) < tf.sqrt(area)[:, None] * side / 2
    return list(tf.unstack(tf.cast(is_inside, tf.float32)))


def _beta(alpha: float, count: int, seed: tf.Tensor) -> tf.Tensor:
    first, second = tf.unstack(tf.random.stateless_gamma([2, count], seed, alpha, dtype=tf.float64))
    return tf.cast(first / (first + second), tf.float32)


def _signed(draw: tf.Tensor) -> tf.Tensor:
    return 2 * draw - 1


def augment(values: tf.Tensor, settings: Augmentation, seed: tf.Tensor) -> tf.Tensor:
    images, (count, side) = values, values.shape[:2]
    drawn = draw(settings, side, lambda rows: tf.random.stateless_uniform([rows, count], seed))
    for axis, name in ((2, "horizontal"), (1, "vertical")):
        if settings.flip in (name, "both"):
            is_flipped = _per_image(drawn["flips"][:, axis - 1])
            images = tf.where(is_flipped, tf.reverse(images, [axis]), images)
    if (to_source := drawn.get("turn", drawn.get("crop"))) is not None:
        images = _resample(images, to_source)
    if "color" in drawn:
        images = _recolor(images, drawn["color"])
    return images


def mix(
    values: tf.Tensor, others: tf.Tensor, settings: Augmentation, seed: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Apply mixup or cutmix, and also return each image's share in the result."""
    drawn = draw_mixing(settings, values.shape[1], seed, values.shape[0])
    return _blend_images(values, others, drawn), drawn["share"]


def _resample(images: tf.Tensor, to_source: tf.Tensor) -> tf.Tensor:
    moved = tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.pad(to_source, [[0, 0], [0, 2]]),
        output_shape=images.shape[1:3],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="REFLECT",
    )
    return tf.ensure_shape(moved, images.shape)


def _recolor(images: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    brightness, contrast, saturation = map(_per_image, tf.unstack(factors, axis=1))
    if images.shape[-1] == 3:
        grey = tf.reduce_sum(images * LUMA, axis=-1, keepdims=True)
        images = grey + saturation * (images - grey)
    mean = tf.reduce_mean(images, axis=[1, 2, 3], keepdims=True)
    return tf.clip_by_value(brightness * (mean + contrast * (images - mean)), 0, 255)


@dataclass(frozen=True)
class ImagesInStep:
    """The `StepTransform` of images, which reach the step as uint8."""

    side: int
    parse: Callable[[Tensor], Tensor]

    def draw(self, settings: Augmentation, uniform: Callable[[int], Tensor]) -> Drawn:
        return draw(settings, self.side, uniform)

    def draw_mixing(self, settings: Augmentation, seed: Tensor, count: int) -> Drawn:
        return draw_mixing(settings, self.side, seed, count)

    def apply(self, values: Tensor, drawn: Drawn) -> Tensor:
        images = ops.cast(values, "float32")
        if images.shape[1] != self.side:
            weights = ops.convert_to_tensor(_downscaling_weights(images.shape[1], self.side))
            images = ops.einsum("yr,brcd->bycd", weights, images)
            images = ops.einsum("xc,bycd->byxd", weights, images)
        if "flips" in drawn:
            for axis in (1, 2):
                is_flipped = _per_image(drawn["flips"][:, axis - 1])
                images = ops.where(is_flipped, ops.flip(images, axis), images)
        if "crop" in drawn:
            images = _crop(images, drawn["crop"])
        if "turn" in drawn:
            images = _rotate(images, drawn["turn"])
        if "color" in drawn:
            images = _recolor_in_step(images, drawn["color"])
        return images

    def mix(self, values: Tensor, others: Tensor, drawn: Drawn) -> Tensor:
        return _blend_images(values, others, drawn)


def _blend_images(images: Tensor, others: Tensor, drawn: Drawn) -> Tensor:
    """It uses only operators, so that it serves the input pipeline as well."""
    patch = drawn["rows"][:, :, None, None] * drawn["columns"][:, None, :, None]
    kept = _per_image(drawn["blend"]) * (1 - patch)
    return kept * images + (1 - kept) * others


def _per_image(values: Tensor) -> Tensor:
    """Reshape one value for each image so that it broadcasts over the pixels."""
    return values[:, None, None, None]


def _downscaling_weights(before: int, after: int) -> Array:
    """Return an antialiased bilinear filter: for each new pixel, the weight of each old one."""
    scale = before / after
    distances = np.abs(np.arange(before) + 0.5 - (np.arange(after)[:, None] + 0.5) * scale)
    weights = np.maximum(1 - distances / scale, 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _crop(images: Tensor, to_source: Tensor) -> Tensor:
    """Crop by two matrix products, which a TPU computes far faster than it gathers pixels."""
    side = images.shape[1]
    pixels = ops.arange(side, dtype="float32")

    def weights(scale: Tensor, offset: Tensor) -> Tensor:
        source = _reflect(scale[:, None] * pixels + offset[:, None], side)
        return ops.relu(1 - ops.abs(source[:, :, None] - pixels))

    images = ops.einsum("byr,brcd->bycd", weights(to_source[:, 4], to_source[:, 5]), images)
    return ops.einsum("bxc,bycd->byxd", weights(to_source[:, 0], to_source[:, 2]), images)


def _rotate(images: Tensor, to_source: Tensor) -> Tensor:
    count, side, _, channels = images.shape
    pixels = ops.arange(side, dtype="float32")
    xx, xy, x_offset, yx, yy, y_offset = (to_source[:, n, None, None] for n in range(6))
    x = _reflect(xx * pixels + xy * pixels[:, None] + x_offset, side)
    y = _reflect(yx * pixels + yy * pixels[:, None] + y_offset, side)
    left, top = ops.floor(x), ops.floor(y)

    # Each pixel carries its three neighbours, so that one gather fetches all four corners.
    pairs = ops.concatenate([images, ops.roll(images, -1, axis=2)], axis=3)
    fours = ops.concatenate([pairs, ops.roll(pairs, -1, axis=1)], axis=3)
    fours = ops.reshape(fours, (count, side * side, 4 * channels))
    indices = ops.cast(top, "int32") * side + ops.cast(left, "int32")
    corners = ops.vectorized_map(lambda pair: ops.take(pair[0], pair[1], axis=0), (fours, indices))

    top_left, top_right, bottom_left, bottom_right = ops.split(corners, 4, axis=3)
    across, down = (x - left)[..., None], (y - top)[..., None]
    upper = top_left + across * (top_right - top_left)
    lower = bottom_left + across * (bottom_right - bottom_left)
    return upper + down * (lower - upper)


def _reflect(position: Tensor, side: int) -> Tensor:
    folded = ops.mod(position + 0.5, 2.0 * side)
    return ops.clip(ops.minimum(folded, 2 * side - folded) - 0.5, 0, side - 1)


def _recolor_in_step(images: Tensor, factors: Tensor) -> Tensor:
    brightness, contrast, saturation = (_per_image(factors[:, n]) for n in range(3))
    if images.shape[-1] == 3:
        grey = ops.sum(images * np.array(LUMA, np.float32), axis=-1, keepdims=True)
        images = grey + saturation * (images - grey)
    mean = ops.mean(images, axis=(1, 2, 3), keepdims=True)
    return ops.clip(brightness * (mean + contrast * (images - mean)), 0, 255)
