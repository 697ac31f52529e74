"""Where a model looked in the photos that it got wrong."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from tpuexp.network.saliency import Saliency

from commands import tpuexp
from samples import images, save

CORNERS = {"top left": (0, 0), "bottom right": (22, 22), "top right": (0, 22)}


def spotted(channel, corner, seed):
    pixels = np.random.default_rng(seed).integers(90, 110, (32, 32, 3), np.uint8)
    pixels[corner[0] : corner[0] + 10, corner[1] : corner[1] + 10, channel] = 255
    return Image.fromarray(pixels)


@pytest.mark.slow
@pytest.mark.reports
@pytest.mark.parametrize("more", [[], ["problem.folds=2", "hparams.test_flips=horizontal"]])
def test_the_map_of_a_mislabelled_photo_is_brightest_on_its_spot(more):
    corners = list(CORNERS.values())
    for channel, name in enumerate(("red", "green")):
        for number in range(45):
            split = "val" if number < 6 else "train"
            save(
                f"photos/{split}/{name}/{number}.png",
                spotted(channel, corners[number % 3], number),
                "PNG",
            )
    for place, corner in CORNERS.items():
        save(f"photos/val/red/{place}.png", spotted(1, corner, 0), "PNG")
    recipe = "model=cnn", "model.depth=1", "hparams.epochs=12", "hparams.batch_size=8"
    tpuexp(*images("photos", 32), *recipe, *more, "out=run").succeeded()
    assert Path("run/report.html").read_text().count('id="saliency"') == 1
    stored = json.loads(Path("run/explanation.json").read_text())["saliency"]
    told = tpuexp("explain", "run").succeeded().out
    for place in CORNERS:
        (line,) = (line for line in told.splitlines() if f"{place}.png" in line)
        assert line.split()[-3:] == ["green", *place.split()]
    again = json.loads(tpuexp("explain", "run", "--json").succeeded().out)["saliency"]
    assert [photo["id"] for photo in again] == [photo["id"] for photo in stored]
    np.testing.assert_allclose(again[0]["map"], stored[0]["map"], atol=0.01)


def test_a_transformers_map_shows_the_patch_that_it_attends_to():
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.attention = keras.layers.Attention()

        def call(self, patches):
            return self.attention([patches[:, :1] * 0 + 4, patches])

    pixels = keras.Input((8, 8, 2))
    patches = keras.layers.Reshape((16, 2))(keras.layers.AveragePooling2D(2)(pixels))
    with_class_token = keras.layers.ZeroPadding1D((1, 0))(patches)
    model = keras.Model([pixels], Block()(with_class_token)[:, 0])
    photo = np.full((1, 8, 8, 2), 0.1, np.float32)
    photo[0, 2:4, 6:8] = 1
    (found,) = Saliency(model, [0]).maps([keras.ops.array(photo)], [1], 4)
    assert np.argwhere(found > 0.5).tolist() == [[1, 3]]
