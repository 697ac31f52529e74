"""Rebuilds a keras-hub backbone as a chain of blocks, from one input to one vector."""

from __future__ import annotations

import inspect

from tpuexp import ConfigError, notify
from tpuexp.typing import Tensor

from ..lazy import keras, layers, ops
from .hub_presets import Preset, import_extra


def load_backbone(preset: Preset) -> keras.Model:
    backbones = import_extra("keras_hub").models.Backbone
    # DINOv2 is saved for a larger size than it is meant to be used at.
    side = preset.crop_side if preset.family == "dinov2" else None
    options = {"image_shape": (side, side, 3)} if side else {}
    try:
        return backbones.from_preset(str(preset.folder), **options)
    except Exception as error:  # Each converter, and safetensors, raises its own types.
        cause = str(error).strip().partition("\n")[0][:200]
        raise ConfigError(
            f"keras-hub cannot load {preset.name}.", f"Cause: {cause}", key="model.preset"
        ) from error


def text_network(preset: Preset, backbone: keras.Model, length: int) -> keras.Model:
    ids = keras.Input((length,), dtype="int32")
    mask = ops.cast(ids >= 0, "int32")
    embedded = backbone.embeddings_dropout.output
    sources = keras.utils.get_source_inputs(embedded)
    given = [ops.maximum(ids, 0) if "token" in source.name else ids * 0 for source in sources]
    states = keras.Model(sources, embedded)(given)
    for block in backbone.transformer_layers:
        states = block(states, padding_mask=mask)
        # The mask travels with the states, so that one tensor is all that a frozen part gives.
        both = layers.Concatenate()([states, ops.cast(ops.expand_dims(mask, -1), states.dtype)])
        states, mask = both[:, :, :-1], ops.cast(both[:, :, -1], "int32")
    if preset.pools_first_token:
        pooled = states[:, 0]
    else:
        weights = ops.cast(ops.expand_dims(mask, -1), states.dtype)
        pooled = ops.sum(states * weights, axis=1) / ops.sum(weights, axis=1)
    # Backbones differ much in the scale of their output, and one learning rate serves them all.
    return keras.Model(ids, layers.LayerNormalization(center=False, scale=False)(pooled))


def image_network(preset: Preset, backbone: keras.Model) -> keras.Model:
    """keras-hub holds all blocks of a vision Transformer in one layer, so this unpacks them."""
    if preset.family == "timm":
        return backbone
    if preset.family == "vit":
        encoder = backbone.get_layer("vit_encoder")
        embedding = backbone.get_layer("vit_patching_and_embedding")
        chain = [embedding, encoder.dropout, *encoder.encoder_layers, encoder.layer_norm]
        for layer in (embedding, *encoder.encoder_layers):
            _fix_config(layer)
    else:
        chain = [backbone.embeddings, *backbone.encoder.layers, backbone.layernorm]
    states = pixels = keras.Input(backbone.inputs[0].shape[1:])
    for layer in chain:
        states = layer(states)
    return keras.Model(pixels, states[:, 0])


def _fix_config(layer: keras.Layer) -> None:
    """ViT's layers save keys that their own constructors refuse, and so could not be loaded."""
    accepted = {"name", "trainable", "dtype", *inspect.signature(type(layer).__init__).parameters}
    get_config = layer.get_config
    layer.get_config = lambda: {key: v for key, v in get_config().items() if key in accepted}


def scale_pixels(preset: Preset, backbone: keras.Model, image: Tensor) -> Tensor:
    side = backbone.inputs[0].shape[1]
    if side not in (None, image.shape[1]):
        notify(f"Images are resized from {image.shape[1]} to {side} pixels for the backbone.")
        image = layers.Resizing(side, side)(image)
    if image.shape[-1] == 1:
        image = layers.Concatenate()([image] * 3)
    means, deviations = preset.pixel_statistics
    offsets = [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)]
    return layers.Rescaling([1 / (255 * deviation) for deviation in deviations], offsets)(image)
