import numpy as np
import pytest

from commands import composed, model_of, tpuexp
from samples import on_backbone

ONE_STEP = (
    *("hparams=linear_probe", "hparams.unfreeze=all", "hparams.epochs=1", "hparams.warmup=0"),
    *("hparams.batch_size=64", "hparams.weight_decay=0"),
)


@pytest.mark.slow
def test_each_block_moves_less_than_the_one_above_it_and_the_head_most(photos, backbone):
    import keras

    tpuexp(
        *on_backbone(photos, backbone), *ONE_STEP, "hparams.layer_decay=0.5", "out=run"
    ).succeeded()
    before, after = keras.saving.load_model(backbone), model_of("run")
    # Adam's first step is as long as its rate.
    steps = [
        np.abs(after.get_layer(layer.name).get_weights()[0] - layer.get_weights()[0]).max()
        for layer in before.layers
        if "Conv" in type(layer).__name__
    ]
    rates = sorted({round(step / 0.0002, 2) for step in steps}, reverse=True)
    assert len(rates) > 1 and rates == pytest.approx(0.5 ** np.arange(len(rates)), abs=0.01)
    assert steps[0] < steps[-1]


def test_a_run_of_the_first_release_keeps_one_rate(photos, backbone):
    arguments = *on_backbone(photos, backbone), *ONE_STEP, "problem.data_rules=1"
    hparams = composed(*arguments).experiment.hparams
    assert (hparams.max_backbone_rate, hparams.layer_decay) == (None, 1)
    assert composed(*arguments, "hparams.layer_decay=0.7").experiment.hparams.layer_decay == 0.7
