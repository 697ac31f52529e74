"""Reads a saved `Network.whole`, and runs no code that the file brings."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import keras

from tpuexp.catalog.feature import Features
from tpuexp.catalog.model import Model
from tpuexp.core.errors import ConfigError, UserError, disk_full, first_line
from tpuexp.network.blocks import weights_in_order
from tpuexp.network.network import (
    Network,
    Views,
    input_layer,
    own_layers,
    scores_layer,
    scoring_models,
)
from tpuexp.network.widening import in_float32
from tpuexp.typing import Array


def load_whole(path: Path, model: Model, features: Features, *, float32: bool = False) -> Any:
    """With `float32`, it computes in that, whatever precision it was trained in."""
    layers = {layer.__name__: layer for layer in own_layers(model, features)}
    try:
        with in_float32(path) if float32 else nullcontext(path) as file:
            whole = keras.saving.load_model(file, layers, compile=False, safe_mode=True)
    except Exception as error:  # Keras, zipfile and h5py each have their own
        raise disk_full(error) or UserError(f"Cannot load {path}: {first_line(error)}") from error
    for layer in whole._flatten_layers():
        if getattr(layer, "use_cudnn", False):  # Keras does not save it, and XLA refuses cuDNN
            layer.use_cudnn = False
    return whole


def views_of(whole: Any, features: Features) -> Views:
    layers = {layer.name: layer for layer in whole.layers}
    inputs = [layers[input_layer(*pair)].output for pair in enumerate(features.inputs)]
    scores = {name: layers[scores_layer(i)].input for i, name in enumerate(features.outputs)}
    return Views({}, *scoring_models(inputs, scores, features, lambda tensor: tensor))


def weights_for(network: Network, path: Path) -> list[Array]:
    """The file's, in the order of `network.whole.weights`."""
    saved = weights_in_order(load_whole(path, network.blueprint.model, network.features))
    own = weights_in_order(network.whole)
    pairs = list(zip(own, saved, strict=False))
    odd = [f"{o.path} is {o.shape} here, {s.shape} there" for o, s in pairs if o.shape != s.shape]
    if odd or len(own) != len(saved):
        why = odd[0] if odd else f"it has {len(saved)} arrays of weights, not {len(own)}"
        raise ConfigError(
            f"{path} does not fit this network: {why}.",
            "hparams.initial_weights takes that of a run with the same model and features.",
            key="hparams.initial_weights",
        )
    values = {id(weight): other.numpy() for weight, other in pairs}
    return [values[id(weight)] for weight in network.whole.weights]
