"""Converts and augments uint8 images in the compiled step, on an accelerator.

The result is that of `augmentation`, in ops that XLA compiles for any device.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tpuexp.typing import Array, Tensor

from ...lazy import ops

if TYPE_CHECKING:
    from tpuexp.config.hparams import Augmentation


Drawn = dict[str, Tensor]

LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class ImagesInStep:
    side: int
    parse: Callable[[Tensor], Tensor]

    def draw(self, settings: Augmentation, uniform: Callable[[int], Tensor]) -> Drawn:
        from .augmentation import draw

        return draw(settings, self.side, uniform)

    def draw_mixing(self, settings: Augmentation, seed: Tensor, count: int) -> Drawn:
        from .augmentation import draw_mixing

        return draw_mixing(settings, self.side, seed, count)

    def apply(self, values: Tensor, drawn: Drawn) -> Tensor:
        images = ops.cast(values, "float32")
        if images.shape[1] != self.side:
            weights = ops.convert_to_tensor(_downscaling_weights(images.shape[1], self.side))
            images = ops.einsum("yr,brcd->bycd", weights, images)
            images = ops.einsum("xc,bycd->byxd", weights, images)
        if "flips" in drawn:
            for axis in (1, 2):
                is_flipped = per_image(drawn["flips"][:, axis - 1])
                images = ops.where(is_flipped, ops.flip(images, axis), images)
        if "crop" in drawn:
            images = _crop(images, drawn["crop"])
        if "turn" in drawn:
            images = _rotate(images, drawn["turn"])
        if "color" in drawn:
            images = _recolor(images, *(per_image(drawn["color"][:, n]) for n in range(3)))
        return images

    def mix(self, values: Tensor, others: Tensor, drawn: Drawn) -> Tensor:
        return blend_images(values, others, drawn)


def blend_images(images: Tensor, others: Tensor, drawn: Drawn) -> Tensor:
    """It uses only operators, so that it serves the input pipeline as well."""
    patch = drawn["rows"][:, :, None, None] * drawn["columns"][:, None, :, None]
    kept = per_image(drawn["blend"]) * (1 - patch)
    return kept * images + (1 - kept) * others


def per_image(values: Tensor) -> Tensor:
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


def _recolor(images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    if images.shape[-1] == 3:
        grey = ops.sum(images * np.array(LUMA, np.float32), axis=-1, keepdims=True)
        images = grey + saturation * (images - grey)
    mean = ops.mean(images, axis=(1, 2, 3), keepdims=True)
    return ops.clip(brightness * (mean + contrast * (images - mean)), 0, 255)
