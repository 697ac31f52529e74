"""Resizes an image to a square. A large one is converted in strips, so it is never copied whole."""

from collections.abc import Callable

from PIL import Image

Box = tuple[int, int, int, int]
ReadBox = Callable[[Box], Image.Image]
"""Returns a part of an image, converted to the mode in which it is resized."""

_FILTER = Image.Resampling.BICUBIC
_STRIP_PIXELS = 4_000_000
_MIN_STRIP_WIDTH = 4096  # which is more than any result has, so a resized strip is smaller


def resize_to_square(
    read: ReadBox, source: tuple[int, int], size: int, resize: str, padding: float = 0
) -> Image.Image:
    """`source` is the image's width and height, and `resize` is crop, pad or stretch."""
    width, height = source
    kept = (min(source),) * 2 if resize == "crop" else source
    left, top = (width - kept[0]) / 2, (height - kept[1]) / 2
    across, down = (size, size)
    if resize == "pad":
        across, down = (max(round(side * size / max(source)), 1) for side in source)
    if width < _MIN_STRIP_WIDTH:
        image, right = read((0, 0, width, height)), left + kept[0]
    else:
        image, left, right = _narrowed(read, source, left, across), 0, across
    image = image.resize((across, down), _FILTER, (left, top, right, top + kept[1]))
    canvas = Image.new(image.mode, (size, size), padding)
    canvas.paste(image, ((size - across) // 2, (size - down) // 2))
    return canvas


def _narrowed(read: ReadBox, source: tuple[int, int], margin: float, across: int) -> Image.Image:
    """Resize the rows alone. Pillow does that first too, so the result has the same pixels."""
    width, height = source
    rows = max(_STRIP_PIXELS // width, 1)
    narrow = Image.new(read((0, 0, 1, 1)).mode, (across, height))
    for top in range(0, height, rows):
        strip = read((0, top, width, min(top + rows, height)))
        box = margin, 0, width - margin, strip.height
        narrow.paste(strip.resize((across, strip.height), _FILTER, box), (0, top))
    return narrow
