"""A cached or shared result is reused only by a run that would have computed the same."""

from contextlib import suppress
from pathlib import Path

import pytest

from commands import history_of, tpuexp, write
from samples import on_backbone

pytestmark = pytest.mark.slow


def backbone_of_one_half(half):
    import keras

    keras.utils.set_random_seed(0)
    pixels = keras.Input((None, None, 3))
    hidden = keras.layers.Conv2D(8, 3)(keras.layers.Rescaling(1 / 64, -2)(pixels))
    kept = keras.ops.split(hidden, 2, axis=-1)[half]
    keras.Model(pixels, keras.layers.ReLU()(kept), name="half").save(f"{half}.keras")
    return f"{half}.keras"


def test_backbones_that_use_other_outputs_of_one_layer_share_no_cache(photos, own_cache):
    def loss_of(half, *arguments):
        backbone, out = backbone_of_one_half(half), f"run{half}{len(arguments)}"
        recipe = ("hparams.epochs=1", "hparams.unfreeze=0", *arguments)
        tpuexp(*on_backbone(photos, backbone), *recipe, f"out={out}").succeeded()
        return history_of(out)[0]["validation"]["loss"]

    first, second = loss_of(0), loss_of(1)
    assert second == pytest.approx(loss_of(1, "trainer.cache_gb=0"), rel=1e-4)
    assert second != pytest.approx(first, rel=1e-4)


def test_a_stage_is_trained_again_with_other_micro_batches(request):
    with suppress(pytest.FixtureLookupError):  # so that this can be run on an older tpuexp
        request.getfixturevalue("worker_thread")
    write("mine.yaml", "model: linear\nhparams: {epochs: 1, stages: {first: {dropout: 0}}}")
    Path("stages").mkdir()

    def reuses_the_stage(trials, accumulate):
        # A sweep that ends removes its stages. Behind a link they stay, as after an interruption.
        Path("sweep").mkdir(exist_ok=True)
        Path("sweep/.stages").symlink_to(Path("stages").resolve())
        search = ("hparams.dropout=0.1,0.2,0.3", f"search.trials={trials}", "out=sweep", "-m")
        tpuexp("experiment=mine.yaml", f"trainer.accumulate={accumulate}", *search).succeeded()
        return "Another trial" in Path(f"sweep/trials/{trials - 1}/train.log").read_text()

    assert [reuses_the_stage(1, 1), reuses_the_stage(2, 2)] == [False, False]
    assert reuses_the_stage(3, 2)
