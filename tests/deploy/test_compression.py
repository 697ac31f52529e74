import json
from pathlib import Path

import numpy as np
import pytest

from tpuexp.core.errors import UserError

from commands import QUICK, have_same_weights, history_of, model_of, result_of, tpuexp
from samples import on_backbone


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense") / "run"
    tpuexp("model=cnn", "model.depth=3", "hparams.epochs=6", f"out={folder}").succeeded()
    return folder


def compress(run, method, *options, to="small"):
    return tpuexp("compress", run, "--method", method, *options, "-o", to)


def record_of(folder):
    return json.loads(Path(folder, "compression.json").read_text())


def filters_of(folder):
    return [layer.filters for layer in model_of(folder).layers if hasattr(layer, "filters")]


def residual(extra=None):
    import keras
    from keras import layers

    def unit(tensor, filters, name):
        return layers.BatchNormalization(name=f"{name}_norm")(
            layers.Conv2D(filters, 3, padding="same", name=name)(tensor)
        )

    keras.utils.set_random_seed(0)
    pixels, other = keras.Input((4, 4, 3)), keras.Input((2,))
    stem = layers.ReLU()(unit(pixels, 6, "stem"))
    inner = layers.DepthwiseConv2D(3, padding="same")(layers.ReLU()(unit(stem, 5, "inner")))
    hidden = layers.ReLU()(stem + unit(inner, 6, "outer"))
    hidden = extra(hidden) if extra else hidden
    joined = layers.Concatenate()([other, layers.Flatten()(layers.MaxPooling2D()(hidden))])
    return keras.Model([pixels, other], layers.Dense(3)(joined))


@pytest.mark.slow
def test_pruning_writes_an_ordinary_run_with_exact_zeros(dense):
    printed = compress(dense, "prune", "hparams.epochs=4").succeeded().out
    kernels = [w.numpy().ravel() for w in model_of("small").weights if w.name == "kernel"]
    assert np.mean(np.concatenate(kernels) == 0) == pytest.approx(0.8, abs=1e-3)
    before, after = (record_of("small")[key] for key in ("before", "after"))
    assert (before["score"], after["score"]) == (
        result_of(dense)["value"],
        result_of("small")["value"],
    )
    assert after["score"] > 0.95
    assert after["compressed_bytes"] < before["compressed_bytes"] / 2
    # Three convolutions at 8, 4 and 4 pixels a side, and the head.
    assert before["flops"] == 2 * (9 * (64 * 16 + 16 * 16 * 32 + 16 * 32 * 64) + 16 * 64 * 10)
    assert all(word in printed for word in ("parameters", "FLOPs", "compressed size", "latency"))
    assert "nothing is trained" in compress(dense, "prune", "hparams.epochs=4").succeeded().out
    compress(dense, "prune", "--sparsity", "0.5").refused("sparsity: 0.8 there, 0.5 now")


@pytest.mark.slow
def test_morphnet_narrows_unevenly_to_the_budget_and_its_config_repeats_it(dense):
    compress(dense, "morphnet", "--budget", "0.3", "hparams.epochs=10").succeeded()
    before, after = (record_of("small")[key] for key in ("before", "after"))
    assert 0.27 < after["flops"] / before["flops"] <= 0.3
    assert after["score"] > 0.95
    evenly = "--budget", "0.3", "--strength", "0", "hparams.epochs=1"
    compress(dense, "morphnet", *evenly, to="even").succeeded()
    assert np.ptp(np.divide(filters_of("even"), filters_of(dense))) < 0.07
    assert np.ptp(np.divide(filters_of("small"), filters_of(dense))) > 0.1
    tpuexp("experiment=small/config.yaml", "out=again").succeeded()
    assert have_same_weights("small", "again")


@pytest.mark.slow
def test_a_pretrained_residual_backbone_with_stages_and_flips_is_narrowed(photos, backbone):
    tpuexp(*on_backbone(photos, backbone)[:-2], "out=run").succeeded()
    compress("run", "morphnet", "--cost", "parameters", "hparams.epochs=8").succeeded()
    assert result_of("small")["parameters"] <= result_of("run")["parameters"] / 2
    tpuexp("export", "small", "--format", "savedmodel", "-o", "exported").succeeded()


@pytest.mark.slow
def test_a_frozen_backbone_is_pruned_at_a_low_rate_and_no_longer_than_its_head_needed(
    photos, backbone
):
    recipe = "hparams=linear_probe", "hparams.epochs=9", "hparams.goal=0.1"
    tpuexp(*on_backbone(photos, backbone)[:-2], *recipe, "out=run").succeeded()
    assert result_of("run")["best_epoch"] < 3
    compress("run", "prune").succeeded()
    assert result_of("small")["epochs"] <= 3
    assert max(epoch["learning_rate"] for epoch in history_of("small")) <= 0.0002
    compress("run", "prune", "hparams.learning_rate=0.1", to="bold").succeeded()
    assert history_of("bold")[0]["learning_rate"] > 0.01


def test_dead_channels_go_and_new_ones_come_without_changing_what_the_network_computes():
    import keras

    from tpuexp.deploy.compression.channels import Channels
    from tpuexp.network.blocks import weights_in_order
    from tpuexp.network.narrowing import convolutions, with_widths

    model, random = residual(), np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(
            random.uniform(0.1, 0.3, weight.shape)
            * random.choice([1, 1, -1], weight.shape) ** (weight.name != "moving_variance")
        )
    for name in ("stem_norm", "outer_norm"):
        for weight in model.get_layer(name).trainable_weights:
            weight.assign(weight.numpy() * [1, 0, 1, 1, 0, 1])
    channels = Channels(model)
    shared, inner = channels.groups
    assert (len(shared.scales), len(inner.scales)) == (2, 1)
    kept = {shared: [0, 2, 3, 5], inner: [0, 1, 2, 3, 4, -1, -1]}
    widths = {group: len(own) for group, own in kept.items()}
    conv_widths = [channels.width_of(layer, widths) for layer in convolutions(model)]
    narrow = keras.Model(model.inputs, with_widths(model.inputs, model.output, conv_widths))
    for old, new in zip(weights_in_order(model), weights_in_order(narrow), strict=True):
        new.assign(channels.resized(old, old.numpy(), new.numpy(), kept))
    assert (conv_widths, channels.cost(widths, "parameters")) == ([4, 7, 4], narrow.count_params())
    given = [random.normal(size=(3, 4, 4, 3)), random.normal(size=(3, 2))]
    np.testing.assert_allclose(narrow(given), model(given), atol=1e-5)


def test_another_kind_of_network_is_refused_by_its_layer():
    from keras import layers

    from tpuexp.deploy.compression.channels import Channels

    for extra in (
        lambda x: layers.Multiply(name="culprit")([x, x]),
        lambda x: layers.Concatenate(name="culprit")([x, x]),
        layers.Conv2D(4, 1, name="culprit"),
        layers.Conv2D(4, 1, groups=2, name="culprit"),
        layers.LayerNormalization(name="culprit"),
    ):
        with pytest.raises(UserError, match="layer culprit"):
            Channels(residual(extra))


@pytest.mark.slow
def test_usage_errors_are_explained_and_leave_nothing(dense, quick_run):
    compress(quick_run, "morphnet").refused("(Dense)", "--method prune")
    compress(dense, "morphnet", "--sparsity", "0.5").refused("--method prune")
    compress(dense, "prune", "--sparsity", "80").refused("0.999")
    compress(dense, "prune", "model.width=4").refused("model.width")
    compress(dense, "prune", "hparams.epochs=1,2").refused("hparams.epochs")
    compress(dense, "prune", "--pattern", "two_of_four", "--sparsity", "0.7").refused("0.5")
    assert not Path("small").exists()
    compress(dense, "prune", to=quick_run).refused("another run")
    tpuexp(*QUICK, f"hparams.initial_weights={dense}/model.keras").refused("does not fit")
