"""Images of more than 8 bits a channel share one scale."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from commands import prepared, result_of, rows_of, tpuexp
from made_tables import stored
from samples import encoded, ids_of, images
from servers import b64, serving

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def in_colour(values):
    """A 16-bit RGB PNG, which Pillow cannot write."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    rows = b"".join(b"\0" + np.repeat(row, 3).astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", *values.shape[::-1], 16, 2, 0, 0, 0)
    parts = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def grey(dtype, kind):
    return lambda values: encoded(Image.fromarray(values.astype(dtype)), kind)


PNG = grey("uint16", "PNG")


def ramps(encode, low, high, each=5, folder="scans"):
    """Bright images span the range, and dim ones its lowest fifth."""
    for name, share in (("bright", 1), ("dim", 0.2)):
        Path(folder, name).mkdir(parents=True)
        for number in range(each):
            values = low + (high - low) * share * np.roll(RAMP, number)
            Path(folder, name, f"{number}.png").write_bytes(encode(values))
    return images(folder)


def pixels_by_id(data):
    feature, found = data.features.inputs["image"], {}
    for split in data.splits.values():
        found |= dict(zip(ids_of(split), map(feature.shown, stored(split, "image")), strict=True))
    return {name: pixels[..., 0].astype(int) for name, pixels in found.items()}


@pytest.mark.parametrize(
    ("encode", "low", "high"),
    [
        (PNG, 0, 1023),
        (PNG, 30_000, 30_510),
        (in_colour, 0, 1023),
        (grey("uint16", "TIFF"), 0, 4095),
        (grey(">u2", "TIFF"), 0, 4095),
        (grey("int32", "TIFF"), -1000, 3000),
        (grey("float32", "TIFF"), 0, 3),
        (grey("float32", "TIFF"), 0, 0.001),
    ],
)
def test_the_range_of_the_data_set_becomes_black_to_white(encode, low, high):
    pixels = pixels_by_id(prepared(*ramps(encode, low, high)))
    np.testing.assert_allclose(pixels["bright/0.png"], 255 * RAMP, atol=1)
    np.testing.assert_allclose(pixels["dim/0.png"], 51 * RAMP, atol=1)


def test_a_saturated_image_does_not_flatten_the_others():
    arguments = ramps(PNG, 0, 1023, each=15)
    for name in ("bright", "dim"):
        Path(f"scans/{name}/14.png").write_bytes(PNG(RAMP * (65535 if name == "dim" else 1023)))
    data = prepared(*arguments)
    assert "dim/14.png" in ids_of(data.splits["train"])
    assert len(np.unique(pixels_by_id(data)["bright/0.png"])) > 120


def test_the_levels_can_be_chosen_and_a_stored_run_keeps_its_scale():
    arguments = ramps(PNG, 0, 1023)
    chosen = pixels_by_id(prepared(*arguments, "problem.features.image.levels=[0,511.5]"))
    np.testing.assert_allclose(chosen["bright/0.png"], np.minimum(510 * RAMP, 255), atol=1)
    tpuexp("prepare", *arguments, "problem.features.image.levels=[9,1]").refused("levels")
    old = prepared(*arguments, "problem.data_rules=1")
    assert pixels_by_id(old)["bright/0.png"].max() == 4
    assert list(old.features.inputs["image"].to_config()) == ["name", "size", "channels", "resize"]


@pytest.mark.parametrize(("resize", "channels"), [("crop", 3), ("pad", 1)])
def test_training_reports_and_a_savedmodel_see_the_same_pixels(resize, channels):
    import tensorflow as tf

    keys = f"problem.resize={resize}", f"problem.features.image.channels={channels}"
    feature = prepared(*ramps(PNG, 600, 1000), *keys).features.inputs["image"]
    values = np.random.default_rng(0).integers(500, 1100, (21, 33))
    files = [PNG(values), in_colour(values), grey("uint8", "PNG")(values // 5)]
    kept = list(map(feature.store, files))
    wanted = np.array(list(map(feature.shown, kept)))
    assert np.ptp(wanted[0]) > 150
    np.testing.assert_allclose(feature.parse(tf.constant(kept)), wanted, atol=1)
    raw = tf.function(feature.parse_raw, autograph=False)(tf.constant(files))
    np.testing.assert_allclose(raw, wanted, atol=2)


@pytest.mark.slow
@pytest.mark.forks
def test_a_faint_difference_is_learned_and_scaled_alike_in_predict_serve_and_an_export():
    import tensorflow as tf

    random = np.random.default_rng(0)
    for folder, each in (("scans", 20), ("new", 1)):
        for name, level in (("dark", 400), ("light", 620)):  # both round to 2 of 255
            Path(folder, name).mkdir(parents=True)
            for number in range(each):
                values = level + random.integers(-10, 11, (8, 8))
                values[0, 0] = 1023 if folder == "scans" else level  # so the new files reach less
                Path(folder, name, f"{number}.png").write_bytes(PNG(values))
    tpuexp(*images("scans", 8), "model=linear", "hparams.epochs=30", "out=run").succeeded()
    assert result_of("run")["value"] == 1
    tpuexp("predict", "run", "new", "--probabilities", "-o", "p.csv").succeeded()
    assert [row["label"] for row in rows_of("p.csv")] == ["dark", "light"]
    wanted = [float(row["probability_light"]) for row in rows_of("p.csv")]
    files = [Path("new", name, "0.png").read_bytes() for name in ("dark", "light")]
    with serving("run") as server:
        served = [row["probabilities"][1] for row in server.predict(list(map(b64, files)))]
    tpuexp("export", "run", "--format", "savedmodel", "-o", "model").succeeded()
    exported = tf.saved_model.load("model").signatures["serving_default"](image=tf.constant(files))
    assert served == pytest.approx(wanted, abs=1e-3)
    assert exported["probabilities"].numpy()[:, 1] == pytest.approx(wanted, abs=1e-3)
    ramps(PNG, 0, 4095, folder="later")
    fine_tuning = prepared(*images("later", 8), "model=linear", "hparams.initial_weights=run")
    assert fine_tuning.features.inputs["image"].levels == [0, 1023]
