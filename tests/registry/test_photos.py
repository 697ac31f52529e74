from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image

from tpuexp import UnusableValue
from tpuexp.registry.features.image import decoding, resizing
from tpuexp.registry.features.image.image import Image as ImageFeature

from samples import encoded, photo


def pixels(content, size=16, **settings):
    feature = ImageFeature(size=size, **settings)
    return feature.parse(tf.constant([feature.store(content)]))[0].numpy()


def flat(mode, value):
    return Image.new(mode, (30, 20), value)


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (flat("L", 90), "JPEG", (90, 90, 90)),
        (flat("1", 1), "PNG", (255, 255, 255)),
        (flat("RGBA", (200, 0, 0, 255)), "PNG", (200, 0, 0)),
        (flat("RGBA", (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (flat("LA", (0, 128)), "PNG", (127, 127, 127)),
        (flat("RGB", (204, 51, 0)).convert("P"), "GIF", (204, 51, 0)),
        (flat("CMYK", (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (flat("I;16", 100 * 257), "PNG", (100, 100, 100)),
        (flat("I;16", 100 * 257), "TIFF", (100, 100, 100)),
        (flat("I;16", 100 * 257), "PPM", (100, 100, 100)),
        (flat("I", 100 * 257), "TIFF", (100, 100, 100)),
        (flat("F", 0.4), "TIFF", (102, 102, 102)),
        (flat("RGB", (10, 120, 200)), "WEBP", (10, 120, 200)),
        (flat("RGB", (10, 120, 200)), "BMP", (10, 120, 200)),
        (Image.new("RGB", (1, 1), (5, 6, 7)), "PNG", (5, 6, 7)),
        (Image.new("RGB", (3000, 2), (5, 6, 7)), "PNG", (5, 6, 7)),
    ],
)
def test_every_mode_depth_and_shape_keeps_its_colour(image, kind, expected):
    np.testing.assert_allclose(pixels(encoded(image, kind)), np.full((16, 16, 3), expected), atol=4)


@pytest.mark.parametrize("side", [32, 400])
@pytest.mark.parametrize(
    ("orientation", "as_stored"),
    [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"), (2, "FLIP_LEFT_RIGHT")],
)
def test_exif_rotation_is_applied(orientation, as_stored, side):
    upright = Image.new("RGB", (side, side))
    upright.paste("white", (0, 0, side // 2, side // 2))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    result = pixels(encoded(upright.transpose(Image.Transpose[as_stored]), exif=exif), 32)
    assert result[:14, :14].min() > 200 and result[18:].max() < 60 and result[:, 18:].max() < 60


def test_a_jpeg_of_the_right_size_is_kept_and_decodes_as_pillow_does():
    Path("a.jpg").write_bytes(content := encoded(photo("red", size=(32, 32))))
    feature = ImageFeature(size=32)
    stored = [feature.store(content), feature.store(encoded(Image.open("a.jpg"), "PNG"))]
    assert stored[0] == content and len(stored[1]) == 32 * 32 * 3
    from_jpeg, from_pixels = feature.parse(tf.constant(stored)).numpy()
    np.testing.assert_allclose(from_jpeg, from_pixels, atol=1)


def test_the_three_ways_to_resize():
    wide = Image.new("L", (64, 32), 200)
    wide.paste(50, (0, 0, 12, 32))
    crop, pad, stretch = (
        pixels(encoded(wide, "PNG"), resize=r) for r in ("crop", "pad", "stretch")
    )
    assert crop.min() > 190
    assert (pad[0].max(), pad[8, 0, 0], stretch[0, 0, 0]) == (0, 50, 50)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(photo("red", size=(64, 64)))[:900], "damaged"),
        (encoded(photo("red", size=(64, 64)), "PNG")[:900], "damaged"),
    ],
)
def test_an_unusable_file_says_why(content, reason):
    with pytest.raises(UnusableValue, match=reason):
        pixels(content)


def test_too_many_pixels_are_refused(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100)
    with pytest.raises(UnusableValue, match="over 100 pixels"):
        pixels(encoded(photo("red")))


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
@pytest.mark.parametrize("size", [(61, 40), (40, 61)])
@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
def test_an_image_that_is_read_in_strips_has_the_same_pixels(mode, size, resize, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (*size, 4), np.uint8)
    image = Image.fromarray(noise.view(np.uint16)[..., 0] if mode == "I;16" else noise)
    content = encoded(image.convert(mode), "PNG")
    feature = ImageFeature(size=16, resize=resize, data_rules=2)
    whole = feature.store(content)
    monkeypatch.setattr(resizing, "_MIN_STRIP_WIDTH", 20)
    monkeypatch.setattr(resizing, "_STRIP_PIXELS", 400)
    assert feature.store(content) == whole
