"""Reads the full values of an image that has more than 8 bits a channel."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFile

from tpuexp.typing import Array

from . import depth
from .augmentation import LUMA
from .resizing import Box, resize_to_square

_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")
_OPAQUE = 255, 255


@dataclass
class _Channel:
    """Reads one channel as floats, and notes the range of what it has read."""

    values: Callable[[Box], Array]
    lowest: float = np.inf
    highest: float = -np.inf

    def read(self, box: Box) -> Image.Image:
        values = self.values(box).astype(np.float32)
        is_known = np.isfinite(values)
        low = float(values.min(initial=np.inf, where=is_known))
        high = float(values.max(initial=-np.inf, where=is_known))
        self.lowest, self.highest = min(self.lowest, low), max(self.highest, high)
        # Resizing would spread a NaN over its neighbours.
        return Image.fromarray(np.where(is_known, values, np.float32(low if low <= high else 0)))


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def is_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Ask before the image is loaded, which drops the lower byte of each value."""
    return bool(image.tile) and all(_DEEP_COLOUR.fullmatch(_raw_mode(t.args)) for t in image.tile)


def select_low_bytes(image: ImageFile.ImageFile) -> None:
    """Have Pillow load the byte that it would drop, by naming the other byte order."""
    mode = _raw_mode(image.tile[0].args)
    if mode.startswith("LA"):  # Pillow has one order for it. Read as RGBA, the low grey is green.
        other = "RGBA"
    else:
        is_big_endian = mode.endswith("B") or (mode.endswith("N") and not np.little_endian)
        other = mode[:-1] + ("L" if is_big_endian else "B")
    image.tile = [
        tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        for tile in image.tile
    ]
    image.info["low_bytes"] = (1, 1, 1) if mode.startswith("LA") else (0, 1, 2)


def is_opaque(image: Image.Image) -> bool:
    return image.mode != "RGBA" or image.getextrema()[-1] == _OPAQUE


def own_white(image: Image.Image, highest: float) -> float:
    """Return the value of white, as far as one file can tell."""
    if not is_deep_grey(image) or image.mode.startswith("I;16") or image.format in ("PNG", "PPM"):
        return depth.SIXTEEN_BIT_WHITE
    # 32-bit files do not say what white is: take the smallest usual range that holds them.
    usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
    return next((top for top in usual if highest <= top), highest)


def store_deep(
    image: Image.Image, low_bytes: Image.Image | None, size: int, channels: int, resize: str
) -> bytes:
    """A colour image comes in two, since Pillow holds only 8 bits of each of its channels."""

    def channel(number: int) -> _Channel:
        def values(box: Box) -> Array:
            if low_bytes is None:
                return np.asarray(image.crop(box))
            low = low_bytes.crop(box).getchannel(low_bytes.info["low_bytes"][number])
            high = np.asarray(image.crop(box).getchannel(number), np.uint16)
            return np.asarray(high << 8 | np.asarray(low))

        return _Channel(values)

    own = [channel(number) for number in range(1 if low_bytes is None else 3)]
    planes = [resize_to_square(each.read, image.size, size, resize, np.nan) for each in own]
    pixels = np.stack([np.asarray(plane) for plane in planes], axis=-1)
    if channels < len(own):
        pixels = (pixels * LUMA).sum(axis=-1)
    lowest, highest = min(each.lowest for each in own), max(each.highest for each in own)
    if lowest > highest:
        raise ValueError("no pixel is a number")
    # The range that the model sees: resizing evens out a hot pixel, but overshoots at an edge.
    low, high = np.clip([np.nanmin(pixels), np.nanmax(pixels)], lowest, highest)
    return depth.pack(pixels, low, high, own_white(image, highest))


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
