"""Measures how photos differ in size, colour and depth. Only deep grey ones are decoded for it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from PIL import Image

from tpuexp import Mismatch, UnusableValue

from .decoding import open_photo
from .deep_decoding import is_deep_colour, is_deep_grey

_SMALLER, _LARGER = 2, 4  # times the size that the model takes
_DARK, _BRIGHT = 1 / 16, 2  # times the white level


class _Photo(NamedTuple):
    side: int
    is_grey: bool
    is_deep: bool
    highest: float


def photo_mismatches(
    values: Sequence[object], size: int, channels: int, levels: Sequence[float] | None
) -> Iterator[Mismatch]:
    """The fields record none of these, so only a run that measured its own photos can warn."""
    files = (value for value in values if not isinstance(value, np.ndarray | None))
    photos = list(filter(None, (_inspect(cast("bytes | Path", file)) for file in files)))
    if not photos:
        return

    def share(flags: Iterable[bool]) -> float:
        return sum(flags) / len(photos)

    low, high = size // _SMALLER, size * _LARGER
    yield Mismatch(f"are under {low} pixels a side", share(photo.side < low for photo in photos))
    yield Mismatch(f"are over {high} pixels a side", share(photo.side > high for photo in photos))
    deep = share(photo.is_deep for photo in photos)
    yield Mismatch("have more than 8 bits a channel", deep, is_systematic=True)
    yield Mismatch("have only 8 bits a channel", 1 - deep, is_systematic=True)
    if channels == 3:
        grey = share(photo.is_grey for photo in photos)
        yield Mismatch("are grey", grey)
        yield Mismatch("are in colour", 1 - grey)
    if levels:
        black, white = levels
        reach = [(photo.highest - black) / (white - black) for photo in photos]
        how = f"do not suit the training levels of {black:,.6g} to {white:,.6g}"
        yield Mismatch(how, share(part < _DARK or part > _BRIGHT for part in reach))


def _inspect(file: bytes | Path) -> _Photo | None:
    try:
        with open_photo(file) as image:
            is_deep = is_deep_grey(image) or is_deep_colour(image)
            highest = float(np.asarray(image).max()) if is_deep_grey(image) else np.nan
            return _Photo(min(image.size), Image.getmodebase(image.mode) == "L", is_deep, highest)
    except (UnusableValue, OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None  # storing it says why
