from pathlib import Path

import numpy as np
import pytest

from tpuexp.data.cache import hold
from tpuexp.data.holds import holding

from commands import history_of, start, tpuexp, wait_until, write
from samples import on_backbone, photo, save, small_backbone

pytestmark = pytest.mark.forks

VIEWS = "augment.flip=both augment.crop=0.4 augment.color=0.3 augment.views=2 test_flips=horizontal"


def hparams(text):
    return [f"hparams.{pair}" for pair in text.split()]


def entries_in(cache):
    return len(list(cache.glob("frozen*/*/manifest.json")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "entries"), [("unfreeze=0", 2), (f"unfreeze=1 batch_size=7 {VIEWS}", 4)]
)
def test_cached_and_uncached_training_agree(photos, backbone, own_cache, recipe, entries):
    arguments = (*on_backbone(photos, backbone), *hparams(recipe))
    told = tpuexp(*arguments, "trainer.cache_gb=1e-7", "out=uncached").succeeded().out
    assert "run in every step" in told and "trainer.cache_gb is 1e-07" in told
    assert entries_in(own_cache) == 0
    assert "run in every step" not in tpuexp(*arguments, "out=cached").succeeded().out
    assert entries_in(own_cache) == entries
    for cached, uncached in zip(history_of("cached"), history_of("uncached"), strict=True):
        assert cached["train"] == pytest.approx(uncached["train"], rel=1e-4)
        assert cached["validation"] == pytest.approx(uncached["validation"], rel=1e-4)


@pytest.mark.slow
def test_the_cache_is_hit_only_while_all_it_depends_on_holds(photos, own_cache):
    def added_by(*arguments, size=16):
        before = entries_in(own_cache)
        tpuexp(*on_backbone(photos, "b.keras", size), "hparams.epochs=1", *arguments).succeeded()
        return entries_in(own_cache) - before

    small_backbone("b.keras")
    assert added_by() == 2
    assert added_by("seed=1", "hparams.batch_size=7") == 0
    assert (
        added_by(size=20) == added_by("hparams.unfreeze=1") == added_by("model.scaling=unit") == 2
    )
    assert added_by("hparams.augment.crop=0.2") == added_by("hparams.augment.crop=0.3") == 1
    small_backbone("b.keras", seed=1)
    assert added_by() == 2
    save(photos / "red/0.jpg", photo("red", seed=77))
    assert added_by() == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "why"), [("augment.views=fresh", "is fresh"), ("augment.mixup=1", "mixup")]
)
def test_augmentation_that_never_repeats_is_not_cached(photos, backbone, own_cache, recipe, why):
    arguments = hparams(f"epochs=1 augment.flip=both {recipe}")
    assert why in tpuexp(*on_backbone(photos, backbone), *arguments).succeeded().out
    assert entries_in(own_cache) == 0


@pytest.mark.slow
def test_old_output_makes_room_for_new_and_the_cache_command_frees_it(photos, backbone, own_cache):
    assert "Nothing in" in tpuexp("cache").succeeded().out
    mine = write(own_cache / "downloads/holiday/mine.txt", "not tpuexp's")
    # Each of the 30 outputs has 8 × 8 × 8 floats: 61 kB.
    arguments = (*on_backbone(photos, backbone), *hparams("unfreeze=1 epochs=1"))
    arguments += ("trainer.cache_gb=0.0001",)
    tpuexp(*arguments, "out=run").succeeded()
    first = set(own_cache.glob("frozen*/*/manifest.json"))
    with holding():
        for manifest in first:
            hold(manifest.parent)
        assert "in use" in tpuexp(*arguments, "model.scaling=unit").succeeded().out
    assert "Caching" in tpuexp(*arguments, "model.scaling=unit").succeeded().out
    assert not all(manifest.exists() for manifest in first)
    shown = tpuexp("cache").succeeded().out
    assert "resnet with hparams.unfreeze=1" in shown and str(photos) in shown

    tpuexp("cache", "frozen", "--clear").succeeded()
    assert entries_in(own_cache) == 0 and "shards" in tpuexp("cache").out
    tpuexp("cache", "--clear").succeeded()
    assert "Nothing in" in tpuexp("cache").out and mine.exists()
    tpuexp("evaluate", "run").succeeded()
    tpuexp("cache", "frozn").refused("Did you mean frozen?")


def test_the_cache_is_not_cleared_under_a_running_command(own_cache):
    process = start("hparams.epochs=100000")
    try:
        wait_until(lambda: list(Path(own_cache).glob("shards*/*/manifest.json")), process)
        assert "running jobs are using" in tpuexp("cache", "--clear").succeeded().out
        assert list(own_cache.glob("shards*/*/manifest.json"))
    finally:
        process.kill()
        process.communicate()
    tpuexp("cache", "--clear").succeeded()
    assert not list(own_cache.glob("shards*/*"))


def test_folding_batch_norm_changes_no_output():
    import keras
    from keras import layers

    from tpuexp.network.folded import call_folded

    pixels = keras.Input((8, 8, 3))
    x = layers.BatchNormalization(scale=False)(layers.Conv2D(4, 3, strides=2)(pixels))
    x = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, use_bias=False)(x)
    x = layers.BatchNormalization(center=False)(x)
    shared = layers.Conv2D(8, 1)(x)  # neither this one nor the next can take a BatchNorm in
    x = layers.Add()([layers.BatchNormalization()(shared), shared])
    x = layers.BatchNormalization()(layers.Conv2D(2, 1, activation="relu")(x))
    model, random = keras.Model(pixels, layers.Dropout(0.5)(x)), np.random.default_rng(0)
    model.set_weights([random.uniform(0.1, 1, w.shape) for w in model.weights])
    batch = random.normal(size=(2, 8, 8, 3)).astype("float32")
    expected = model(batch, training=False)
    model.layers[2].call = model.layers[4].call = None  # so these two must have been folded
    np.testing.assert_allclose(call_folded(model, batch), expected, rtol=1e-4, atol=1e-4)
