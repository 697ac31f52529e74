"""Reads photos as people have them: any size, colour mode, bit depth and EXIF rotation."""

import contextlib
import errno
import io
import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tpuexp import UnusableValue, UserError
from tpuexp.typing import Array

MAX_PIXELS = 250_000_000  # More than a 200-megapixel phone camera makes.

# Pillow knows more formats, but it starts outside programs for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1")
_FILTER = Image.Resampling.BICUBIC

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")  # They are about metadata that we do not use.
with contextlib.suppress(ImportError):
    import pi_heif

    pi_heif.register_heif_opener()
Image.init()


def store_photo(
    value: bytes | Path | Array, size: int, channels: int, resize: str, *, as_pixels: bool = False
) -> bytes:
    """Return the pixels at `size`, or the file itself if it is a smaller JPEG of that size."""
    mode = "RGB" if channels == 3 else "L"
    if isinstance(value, np.ndarray):
        return _resize(_convert_mode(Image.fromarray(value), mode), size, resize).tobytes()
    content = _read_bytes(value)
    try:
        with _open(content) as image:
            is_ready = (image.format, image.mode, image.size) == ("JPEG", mode, (size, size))
            is_ready &= not as_pixels
            image.draft(None, (2 * size, 2 * size))  # A large JPEG decodes faster when reduced.
            image.load()
            is_upright = _orientation(image) == 1
            if is_ready and is_upright and _is_whole_jpeg(content, size * size * channels):
                return content
            if not is_upright:
                ImageOps.exif_transpose(image, in_place=True)
            return _resize(_convert_mode(image, mode), size, resize).tobytes()
    except Image.DecompressionBombError as error:
        raise UnusableValue(f"it has over {MAX_PIXELS:,} pixels") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnusableValue(f"it is damaged ({error})") from error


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


def _open(content: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN])
    except UnidentifiedImageError:
        if content[4:12] in _HEIF_BRANDS and "HEIF" not in Image.OPEN:
            raise UnusableValue("HEIC photos need the heif extra: pip install '.[heif]'") from None
        raise UnusableValue("it is not an image") from None
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (OSError, ValueError, SyntaxError):  # Broken metadata does not spoil the pixels.
        return 1


def _is_whole_jpeg(content: bytes, pixel_bytes: int) -> bool:
    # Pillow forgives a missing end marker, and TensorFlow may not.
    return len(content) < pixel_bytes and content.endswith(b"\xff\xd9")


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bit(image)  # Pillow's conversion would clip it to all white.
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode == "LAB":
        image = image.convert("RGB")
    return image.convert(mode)


def _to_eight_bit(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode.startswith("I;16") or image.format in ("PNG", "PPM"):
        white = 65535
    else:
        # 32-bit files do not say what white is: take the smallest usual range that holds them.
        usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        white = next((top for top in usual if values.max() <= top), values.max())
    return Image.fromarray(np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8))


def _resize(image: Image.Image, size: int, resize: str) -> Image.Image:
    if resize == "crop":
        return ImageOps.fit(image, (size, size), _FILTER)
    if resize == "stretch":
        return image.resize((size, size), _FILTER)
    width, height = (max(round(side * size / max(image.size)), 1) for side in image.size)
    canvas = Image.new(image.mode, (size, size))
    corner = (size - width) // 2, (size - height) // 2
    canvas.paste(image.resize((width, height), _FILTER), corner)
    return canvas
