"""A SavedModel's own preprocessing against that of training."""

import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tpuexp.registry.features.image.image import Image as ImageFeature
from tpuexp.registry.features.scalar.date import Date, date_parts
from tpuexp.registry.features.sequence import tokens

from samples import encoded

# Combining marks are left out: two in a row are not put in their canonical order.
TEXTS = st.text(
    st.characters(exclude_categories=("Cs", "Mn", "Mc", "Me"))
    | st.sampled_from(" \n0123456789aÉ,\u00a0\x1fΣİ花\u00b4"),
    max_size=30,
)
ITEMS = st.lists(st.text("ab é,;[", min_size=1, max_size=4), max_size=4)
MOMENTS = st.tuples(
    st.datetimes(datetime.datetime(2, 1, 1), datetime.datetime(9998, 1, 1)),
    st.none() | st.integers(-800, 800),
    st.booleans(),
)


# An op costs about as much for a batch as for one value, so these tests draw few, large batches.
in_batches = settings(max_examples=5)


@in_batches
@given(st.lists(TEXTS, min_size=15, max_size=15))
@pytest.mark.parametrize("lowercase", [False, True])
def test_text_is_split_into_the_same_tokens(lowercase, texts):
    for by in ("words", "characters"):
        wanted = tokens.split_text(texts, by, reversible=False, lowercase=lowercase).to_pylist()
        found = tokens.split_text_in_graph(texts, by, lowercase=lowercase).numpy()
        assert [text.decode() for text in found] == wanted


@given(ITEMS, st.sampled_from([*tokens.SEPARATORS, "list", " -> "]), st.booleans())
def test_items_are_the_same(items, separator, as_list):
    text = repr(items) if as_list else tokens.join_items(items, separator)
    wanted = tokens.split_items([text], separator)[0].as_py()
    assert tokens.split_items_in_graph([text], separator).numpy()[0].decode() == wanted


@in_batches
@given(st.lists(MOMENTS, min_size=15, max_size=15))
def test_dates_are_the_same(moments):
    import tensorflow as tf

    texts = []
    for moment, offset, is_first in moments:
        zone = offset and datetime.timezone(datetime.timedelta(minutes=offset))
        moment = moment.replace(tzinfo=zone or None, day=1 if is_first else moment.day)
        texts += [moment.isoformat(), str(moment.date())]
    wanted = [np.frombuffer(Date().store(text)) for text in texts]
    np.testing.assert_allclose(date_parts(tf.constant(texts)), wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("text", ["31/12/2025", "2025-02-29", "2025-01-00", "2025-01-01T25:00"])
def test_another_date_is_refused(text):
    import tensorflow as tf

    with pytest.raises(tf.errors.InvalidArgumentError, match=text):
        Date().parse_raw(tf.constant(["", text]))


@pytest.mark.parametrize(("resize", "channels"), [("crop", 3), ("pad", 1), ("stretch", 3)])
def test_photos_give_the_same_pixels(resize, channels):
    import tensorflow as tf

    def picture(width, height, mode="RGB"):
        noise = np.random.default_rng(width).integers(0, 256, (6, 7, 4), np.uint8)
        return (
            Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR).convert(mode)
        )

    files = [
        encoded(picture(*size)) for size in ((16, 16), (9, 5), (37, 50), (150, 99), (600, 700))
    ]
    files += [encoded(picture(33, 21, mode), "PNG") for mode in ("RGB", "RGBA", "L", "LA", "P")]
    files += [encoded(picture(33, 21), kind) for kind in ("BMP", "GIF")]
    files += [encoded(picture(33, 21, "L"))]
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112], exif.endian = orientation, "<>"[orientation % 2]
        files.append(encoded(picture(40, 23), exif=exif))
    feature = ImageFeature(size=16, channels=channels, resize=resize)
    wanted = feature.parse(tf.constant([*map(feature.store, files), feature.store(None)]))
    found = tf.function(feature.parse_raw, autograph=False)(tf.constant([*files, b""]))
    assert np.abs(found - wanted).max(axis=(1, 2, 3)).tolist() == pytest.approx([0] * 22, abs=2)
