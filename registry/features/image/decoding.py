"""Reads photos as people have them: any size, colour mode, bit depth and EXIF rotation."""

import errno
import io
import threading
import warnings
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from tpuexp import UnusableValue, UserError, install_command
from tpuexp.typing import Array

from .deep_decoding import (
    is_deep_colour,
    is_deep_grey,
    is_opaque,
    own_white,
    select_low_bytes,
    store_deep,
)
from .resizing import Box, resize_to_square

MAX_PIXELS = 250_000_000  # More than a 200-megapixel phone camera makes.

# Pillow knows more formats, but it starts outside programs for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1")
_HUGE_PIXELS = 50_000_000
_ONE_HUGE_IMAGE = threading.Lock()  # Each takes up to a gigabyte, and every core decodes at once.

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")  # They are about metadata that we do not use.
with suppress(ImportError):
    import pi_heif

    pi_heif.register_heif_opener()
Image.init()


def store_photo(
    value: bytes | Path | Array,
    size: int,
    channels: int,
    resize: str,
    *,
    as_pixels: bool = False,
    keeps_depth: bool = False,
) -> bytes:
    """Return the pixels at `size`, or the file itself if it is a smaller JPEG of that size.

    With `keeps_depth`, an image of more than 8 bits a channel is packed as `depth` describes.
    """
    mode = "RGB" if channels == 3 else "L"

    def pixels_of(image: Image.Image, low_bytes: Image.Image | None = None) -> bytes:
        if keeps_depth and (low_bytes or is_deep_grey(image)):
            return store_deep(image, low_bytes, size, channels, resize)
        if is_deep_grey(image):
            image = _to_eight_bit(image)  # Pillow's conversion would clip it to all white.
        return resize_to_square(partial(_in_mode, image, mode), image.size, size, resize).tobytes()

    if isinstance(value, np.ndarray):
        return pixels_of(Image.fromarray(value))
    content = _read_bytes(value)
    try:
        with ExitStack() as stack:
            image = _open(content)
            is_ready = (image.format, image.mode, image.size) == ("JPEG", mode, (size, size))
            is_ready &= not as_pixels
            image.draft(None, (2 * size, 2 * size))  # A large JPEG decodes faster when reduced.
            if image.width * image.height > _HUGE_PIXELS:
                stack.enter_context(_ONE_HUGE_IMAGE)
            stack.callback(image.close)
            has_low_bytes = keeps_depth and is_deep_colour(image)
            was_upright = _load_upright(image)
            if is_ready and was_upright and _is_whole_jpeg(content, size * size * channels):
                return content
            if not (has_low_bytes and is_opaque(image)):
                return pixels_of(image)
            low_bytes = stack.enter_context(closing(_open(content)))
            select_low_bytes(low_bytes)
            _load_upright(low_bytes)
            return pixels_of(image, low_bytes)
    except Image.DecompressionBombError as error:
        raise UnusableValue(f"it has over {MAX_PIXELS:,} pixels") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnusableValue(f"it is damaged ({error})") from error


def open_photo(value: bytes | Path) -> ImageFile.ImageFile:
    """Return a photo whose header has been read, and whose pixels have not."""
    return _open(_read_bytes(value))


def as_png(pixels: Array) -> bytes:
    file = io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.save(file, "PNG", compress_level=0)
    return file.getvalue()


def _read_bytes(value: bytes | Path) -> bytes:
    try:
        content = value if isinstance(value, bytes) else value.read_bytes()
    except OSError as error:
        # Any other error may be temporary, and must not be cached as a skipped photo.
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP):
            raise UserError(f"Cannot read {value!s}: {error.strerror or error}.") from error
        raise UnusableValue(f"it cannot be read ({error.strerror})") from error
    if not content:
        raise UnusableValue("the file is empty")
    return content


def _open(content: bytes) -> ImageFile.ImageFile:
    try:
        image = Image.open(io.BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN])
    except UnidentifiedImageError:
        if content[4:12] in _HEIF_BRANDS and "HEIF" not in Image.OPEN:
            command = install_command("heif")
            raise UnusableValue(f"HEIC photos need the heif extra: {command}") from None
        raise UnusableValue("it is not an image") from None
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _load_upright(image: Image.Image) -> bool:
    """Return whether it was upright already."""
    image.load()
    is_upright = _orientation(image) == 1
    if not is_upright:
        ImageOps.exif_transpose(image, in_place=True)
    return is_upright


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (OSError, ValueError, SyntaxError):  # Broken metadata does not spoil the pixels.
        return 1


def _is_whole_jpeg(content: bytes, pixel_bytes: int) -> bool:
    # Pillow forgives a missing end marker, and TensorFlow may not.
    return len(content) < pixel_bytes and content.endswith(b"\xff\xd9")


def _in_mode(whole: Image.Image, mode: str, box: Box) -> Image.Image:
    image = whole if box == (0, 0, *whole.size) else whole.crop(box)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode == "LAB":
        image = image.convert("RGB")
    return image.convert(mode)


def _to_eight_bit(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = own_white(image, values.max())
    return Image.fromarray(np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8))
