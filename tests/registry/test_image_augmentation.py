import numpy as np
import pytest
import tensorflow as tf

from tpuexp.config.hparams import Augmentation
from tpuexp.registry.features.image.augmentation import augment, mix

SEED = tf.constant([1, 2])
ROWS, COLUMNS = np.mgrid[:32, :32].astype("float32")
# Each pixel holds its own place, so the result shows where it was taken from.
PLACES = np.stack([ROWS, COLUMNS, 0 * ROWS], axis=-1)


def augmented(image, **settings):
    return augment(tf.constant(np.stack([image] * 200)), Augmentation(**settings), SEED).numpy()


@pytest.mark.parametrize(
    ("flip", "corners"),
    [
        ("horizontal", {(0, 0), (0, 31)}),
        ("vertical", {(0, 0), (31, 0)}),
        ("both", {(0, 0), (0, 31), (31, 0), (31, 31)}),
    ],
)
def test_flips(flip, corners):
    assert {tuple(image[0, 0, :2]) for image in augmented(PLACES, flip=flip)} == corners


def test_a_crop_keeps_at_least_its_share_of_the_area_and_moves_about():
    results = augmented(PLACES, crop=0.5)
    spans = (results[:, 28, 28, :2] - results[:, 3, 3, :2]) / 25
    areas = spans.prod(axis=1)
    assert 0.499 < areas.min() < 0.55 and 0.95 < areas.max() < 1.001
    assert spans.max() < 1.001
    assert results[:, 16, 16, :2].std(axis=0).min() > 1


def test_rotation_stays_within_its_degrees_either_way():
    results = augmented(PLACES, rotation=30)
    step = results[:, 16, 20, :2] - results[:, 16, 12, :2]
    degrees = np.degrees(np.arctan2(step[:, 0], step[:, 1]))
    assert -30.01 < degrees.min() < -27 and 27 < degrees.max() < 30.01


def test_colour_changes_stay_in_range():
    grey = augmented(np.full((8, 8, 1), 100, "float32"), color=0.3).mean(axis=(1, 2, 3))
    assert 69.9 < grey.min() < 75 and 125 < grey.max() < 130.1
    red = augmented(np.full((8, 8, 3), (250, 5, 5), "float32"), color=0.5)
    assert (red.min(), red.max()) == (0, 255) and red[..., 1].max() > 30


@pytest.mark.parametrize(
    "settings", [{"mixup": 0.4}, {"cutmix": 1.0}, {"mixup": 1e-3, "cutmix": 2}]
)
def test_the_share_is_how_much_of_the_image_is_left(settings):
    ones = tf.ones([200, 16, 16, 3])
    mixed, share = mix(ones, 0 * ones, Augmentation(**settings), SEED)
    np.testing.assert_allclose(
        mixed.numpy().mean(axis=(1, 2, 3)), share, atol=1e-5, equal_nan=False
    )
    assert np.std(share) > 0.1
