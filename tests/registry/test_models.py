import importlib
import math
from typing import get_args

import keras
import numpy as np
import pytest

from tpuexp.catalog.lookup import entries, find
from tpuexp.config.keys import field_hints
from tpuexp.network.blocks import sorted_nodes
from tpuexp.network.network import Network, NetworkSpec
from tpuexp.registry.models.backbones import Backbone

from commands import composed, history_of, model_of, prepared, result_of, tpuexp
from samples import class_folders, images

BACKBONES = [name for name, model in entries("model").items() if issubclass(model, Backbone)]
PIXELS = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("float32")


def variants(name):
    hint = field_hints(find("model", name)).get("variant")
    return [find("model", name)(variant=v) for v in get_args(hint)] or [find("model", name)()]


def network(photos, *arguments):
    arguments = (*images(photos, 32), *arguments)
    experiment = composed(*arguments).experiment
    features = prepared(*arguments).features
    return Network(NetworkSpec(experiment.model, features, experiment.hparams.unfreeze, False), 0)


def reaching_first_convolution(model):
    calls = (
        node
        for node in sorted_nodes(model)
        if "Conv" in (kind := type(node.operation).__name__) or "Padding" in kind
    )
    return keras.Model(model.input, next(calls).input_tensors[0])(PIXELS).numpy()


# The other backbones take their step in the rehearsal.
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *sorted(
            entries("model").keys()
            - {"hub", "dinov2", "forecaster", "tagger", "boosted_trees", *BACKBONES}
        ),
        "mobilenet",
    ],
)
def test_every_model_trains_a_step_and_loads_again(name):
    random_weights = ["model.weights=none", "hparams.unfreeze=1"] * (name in BACKBONES)
    one_step = ("hparams.epochs=1", "hparams.batch_size=6")
    data = images(class_folders("photos", 3), 16)
    tpuexp(
        *data,
        f"model={name}",
        *random_weights,
        *one_step,
        "problem.validation_fraction=0.34",
        "out=run",
    ).succeeded()
    (epoch,) = history_of("run")
    assert epoch["step"] == 1 and math.isfinite(epoch["train"]["loss"])
    assert model_of("run").count_params() == result_of("run")["parameters"]


@pytest.mark.slow
def test_a_backbone_trains_as_a_whole(photos):
    arguments = (
        "model=mobilenet",
        "model.variant=v1",
        "model.weights=none",
        "hparams.epochs=1",
        "hparams.batch_size=24",
    )
    tpuexp(*images(photos, 32), *arguments, "out=run").succeeded()
    before = network(photos, *arguments).full_model.trainable_weights[0].numpy()
    assert not np.array_equal(before, model_of("run").trainable_weights[0].numpy())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", BACKBONES)
def test_a_variant_downloads_the_file_that_keras_looks_for(name, monkeypatch):
    def asked(fname=None, origin=None, **options):
        raise LookupError(fname, origin, options["cache_subdir"])

    monkeypatch.setattr("keras.src.utils.file_utils.get_file", asked)
    every = variants(name)
    for model in every[:: (len(every) + 1) // 2]:  # one of each family; the large ones build slowly
        with pytest.raises(LookupError) as caught:
            model._from_keras()
        url = model.application().url
        assert caught.value.args == (url.rpartition("/")[2], url, "models")
        keras.backend.clear_session()


@pytest.mark.parametrize(
    ("name", "variant", "module"),
    [
        ("mobilenet", "v2", "mobilenet_v2"),
        ("mobilenet", "v1", "mobilenet"),
        ("resnet", 50, "resnet"),
        ("resnet", "50v2", "resnet_v2"),
        ("densenet", 121, "densenet"),
    ],
)
def test_pixels_are_scaled_as_keras_says(photos, name, variant, module, monkeypatch):
    def one_layer(input_shape, **options):  # It stands in for a network that takes long to build.
        return keras.Sequential([keras.Input(input_shape), keras.layers.Conv2D(1, 1)])

    application = find("model", name)(variant=variant).application()
    monkeypatch.setattr(keras.applications, application.name, one_layer)
    built = network(photos, f"model={name}", f"model.variant={variant}", "model.weights=none")
    preprocess = importlib.import_module(f"keras.applications.{module}").preprocess_input
    found = reaching_first_convolution(built.full_model)
    np.testing.assert_allclose(found, preprocess(PIXELS.copy()), atol=1e-4)


@pytest.mark.slow
def test_two_models_on_one_problem_each_save_their_own_scaling(photos):
    for name, expected in (("efficientnet", PIXELS / 255), ("mobilenet", PIXELS / 127.5 - 1)):
        arguments = (f"model={name}", "model.weights=none", "hparams=linear_probe")
        tpuexp(*images(photos, 32), *arguments, "hparams.epochs=1", f"out={name}").succeeded()
        np.testing.assert_allclose(reaching_first_convolution(model_of(name)), expected, atol=1e-5)


@pytest.mark.slow
def test_a_weights_file_is_loaded_and_scaled_as_keras_scales_its_own_download(photos):
    original = keras.applications.EfficientNetB0(include_top=False, weights=None)
    mean, deviation = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    normalization = next(x for x in original.layers if type(x).__name__ == "Normalization")
    normalization.set_weights([mean, deviation, np.array(0)])  # as the published file has them
    original.save_weights("b0.weights.h5")
    built = network(photos, "model=efficientnet", "model.weights=b0.weights.h5")
    assert built.blocks == 16
    np.testing.assert_array_equal(
        built.full_model.get_layer("top_conv").kernel, original.get_layer("top_conv").kernel
    )
    expected = (PIXELS / 255 - mean) / deviation
    np.testing.assert_allclose(reaching_first_convolution(built.full_model), expected, atol=1e-4)
    ended = tpuexp("check", "model=mobilenet", "model.weights=b0.weights.h5")
    ended.refused("does not hold weights for MobileNetV2")


def test_a_saved_backbone_is_used_as_it_is(photos, backbone):
    built = network(photos, "model=resnet", f"model.weights={backbone}", "hparams.unfreeze=0")
    expected = keras.saving.load_model(backbone)(PIXELS).numpy().mean(axis=(1, 2))
    np.testing.assert_allclose(built.frozen["image"](PIXELS), expected, atol=1e-5)


@pytest.mark.slow
def test_grey_images_are_given_to_a_backbone_in_colour(backbone):
    tpuexp("model=resnet", f"model.weights={backbone}", "hparams.epochs=1", "out=run").succeeded()
    assert model_of("run").input.shape == (None, 8, 8, 1)


def test_a_saved_backbone_may_be_nested_of_a_fixed_size_and_unscaled(photos, notices):
    layers = keras.layers
    inner = keras.Sequential([keras.Input((20, 20, 3)), layers.Conv2D(4, 3), layers.Conv2D(4, 3)])
    pixels = keras.Input((20, 20, 3))
    keras.Model(pixels, layers.GlobalMaxPooling2D()(inner(pixels))).save("mine.keras")
    built = network(photos, "model=resnet", "model.weights=mine.keras", "hparams.unfreeze=0")
    assert built.frozen["image"](PIXELS).shape == (2, 4)
    assert any("model.scaling" in notice for notice in notices)


def test_a_file_that_is_no_backbone_is_refused(photos):
    (photos / "red/0.jpg").rename("photo.keras")
    tpuexp("check", "model=resnet", "model.weights=photo.keras").refused("is not a backbone")
