"""Loads a saved `Network.full_model`, without running any code from the file."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from zipfile import ZipFile

import keras

from tpuexp.catalog.feature import Features
from tpuexp.catalog.model import Model
from tpuexp.core.errors import UserError, disk_full, first_line
from tpuexp.network.network import (
    NetworkParts,
    custom_layers,
    input_layer_name,
    make_parts,
    scores_layer_name,
)
from tpuexp.runs.damage import check_model
from tpuexp.typing import JsonObject, Tensor

_CONFIG = "config.json"
_MIXED_POLICIES = ("mixed_bfloat16", "mixed_float16")
_HALF_PRECISION = (*_MIXED_POLICIES, "bfloat16", "float16")


def load_model(
    path: Path, model: Model, features: Features, *, float32: bool = False
) -> keras.Model:
    """Load a run's model. With `float32` it computes in float32, however it was trained."""
    check_model(path)  # Keras would say that the file is not found
    try:
        with in_float32(path) if float32 else nullcontext(path) as file:
            layers = custom_layers(model, features)
            loaded = keras.saving.load_model(file, layers, compile=False, safe_mode=True)
    except Exception as error:  # Keras, zipfile and h5py each raise their own types.
        raise disk_full(error) or UserError(f"Cannot load {path}: {first_line(error)}") from error
    for layer in loaded._flatten_layers():
        if getattr(layer, "use_cudnn", False):  # Keras does not save it, and XLA refuses cuDNN.
            layer.use_cudnn = False
    return loaded


def split_model(full_model: keras.Model, features: Features) -> NetworkParts:
    """Recover the models that give raw scores from a loaded model."""
    inputs, scores = inputs_and_scores(full_model, features)
    return make_parts(full_model, inputs, scores, features, dropout=lambda tensor: tensor)


def inputs_and_scores(
    full_model: keras.Model, features: Features
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return a loaded model's symbolic inputs and raw scores, by the names of its features."""
    layers = {layer.name: layer for layer in full_model.layers}
    inputs = {n: layers[input_layer_name(i, n)].output for i, n in enumerate(features.inputs)}
    scores = {name: layers[scores_layer_name(i)].input for i, name in enumerate(features.outputs)}
    return inputs, scores


@contextmanager
def in_float32(path: Path) -> Iterator[Path]:
    """Yield a `.keras` file with the same weights that computes in float32.

    Setting each layer's policy after loading would miss the casts between layers, and the
    constants that a layer rounds as it is built.
    """
    with ZipFile(path) as saved:
        config = saved.read(_CONFIG)
        if not any(f'"{policy}"'.encode() in config for policy in _MIXED_POLICIES):
            yield path
            return
        with tempfile.TemporaryDirectory(prefix="tpuexp-") as folder:
            with ZipFile(copy := Path(folder, path.name), "w") as target:
                target.writestr(_CONFIG, json.dumps(json.loads(config, object_hook=_to_float32)))
                for name in set(saved.namelist()) - {_CONFIG}:
                    with saved.open(name) as old, target.open(name, "w", force_zip64=True) as new:
                        shutil.copyfileobj(old, new)
            yield copy


def _to_float32(node: JsonObject) -> JsonObject:
    if node.get("dtype") in _HALF_PRECISION:
        node["dtype"] = "float32"
    is_policy = node.get("class_name") in ("DTypePolicy", "FloatDTypePolicy")
    if is_policy and node["config"].get("name") in _HALF_PRECISION:
        node["config"]["name"] = "float32"
    return node
