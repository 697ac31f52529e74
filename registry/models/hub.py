"""`model=hub`: a pretrained backbone from Hugging Face, loaded by keras-hub."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

from tpuexp import (
    ConfigError,
    Features,
    Graph,
    InputFeature,
    Location,
    Memory,
    Model,
    notify,
    register,
)
from tpuexp.typing import Tensor

from ..features.sequence.encoders import pool_steps
from ..features.sequence.pretrained_text import PretrainedText
from ..features.sequence.pretrained_tokens import PretrainedTokens
from ..features.sequence.tagging import Tokens
from ..features.sequence.text import TextInput
from ..lazy import keras, layers, ops
from .backbones import standardizing
from .hub_presets import EXAMPLES, Preset, import_extra, open_preset
from .inputs import has_tags, inputs_of_type, with_other_inputs
from .tagger import tagged_input


@register("hub")
class Hub(Model):
    """A pretrained image or text backbone, by its hf:// name. It needs the hub extra."""

    needs: ClassVar[tuple[str, ...]] = ("image", "text", "tokens")

    preset: Annotated[str, Location()]
    """The backbone's hf:// name, or its folder."""

    def default_hparams(self, features: Features) -> str:
        return "fine_tune_transformer" if has_tags(features) else "linear_probe"

    def fetch(self) -> None:
        open_preset(self.preset)

    def adapt(self, inputs: Mapping[str, InputFeature]) -> Mapping[str, InputFeature]:
        preset = open_preset(self.preset)
        types = ("image",) if preset.input_type == "image" else ("text", "tokens")
        if all(feature.base_type not in types for feature in inputs.values()):
            other = "text" if preset.input_type == "image" else "image"
            raise ConfigError(
                f"{self.preset} is for {preset.input_type} inputs, and this problem has none.",
                f"For its {other}, try model.preset={EXAMPLES[other]}.",
                key="model.preset",
            )
        if preset.input_type == "image":
            return inputs
        return {name: _for_tokenizer(preset, feature) for name, feature in inputs.items()}

    def _is_vision_transformer(self) -> bool:
        return open_preset(self.preset).family in ("vit", "dinov2")

    def keras_layers(self) -> Sequence[type]:
        import_extra("keras_hub")  # This registers its layers with Keras.
        return ()

    def build(self, graph: Graph) -> Tensor:
        preset = open_preset(self.preset)
        backbone, vectors = _load_backbone(preset), {}
        is_text = preset.input_type == "text"
        for name in inputs_of_type(graph.features, PretrainedText.name if is_text else "image"):
            value = graph.inputs[name]
            if is_text:
                network = _text_network(preset, backbone, value.shape[1])
            else:
                network = _image_network(preset, backbone)
                value = _scale_pixels(preset, backbone, value)
            vectors[name] = graph.backbone(network, value, pretrained=True)
        if inputs_of_type(graph.features, PretrainedTokens.name):
            name = tagged_input(graph.features, PretrainedTokens.name)
            network = _tagging_network(backbone, graph.inputs[name].shape[1])
            graph.memory = _by_token(graph.backbone(network, graph.inputs[name], pretrained=True))
            vectors[name] = pool_steps(graph.memory.states, graph.memory.mask)
        return with_other_inputs(graph, vectors)


@register("dinov2")
class DinoV2(Hub):
    """DINOv2, the best backbone for photos, and a slow one. It needs the hub extra."""

    needs = ("image",)

    preset: Annotated[str, Location()] = "hf://facebook/dinov2-small"


def _for_tokenizer(preset: Preset, feature: InputFeature) -> InputFeature:
    if isinstance(feature, TextInput):
        return PretrainedText.for_tokenizer(preset.tokenizer, preset.positions, feature.length)
    if isinstance(feature, Tokens):
        return PretrainedTokens.for_tokenizer(preset.tokenizer, preset.positions, feature)
    return feature


def _load_backbone(preset: Preset) -> keras.Model:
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


def _encode(backbone: keras.Model, ids: Tensor, mask: Tensor) -> Tensor:
    """Return the last states, with the mask as one more column. It is 0 for padding."""
    embedded = backbone.embeddings_dropout.output
    sources = keras.utils.get_source_inputs(embedded)
    given = [ops.maximum(ids, 0) if "token" in source.name else ids * 0 for source in sources]
    states = keras.Model(sources, embedded)(given)
    for block in backbone.transformer_layers:
        states = block(states, padding_mask=ops.minimum(mask, 1))
        # The mask travels with the states, so that one tensor is all that a frozen part gives.
        both = layers.Concatenate()([states, ops.cast(ops.expand_dims(mask, -1), states.dtype)])
        states, mask = _states_and_mask(both)
    return both


def _states_and_mask(both: Tensor) -> tuple[Tensor, Tensor]:
    return both[:, :, :-1], ops.cast(both[:, :, -1], "int32")


def _tagging_network(backbone: keras.Model, length: int) -> keras.Model:
    """Its mask is 2 for the first subword of a token."""
    marked = keras.Input((length,), dtype="int32")
    mask = ops.cast(marked >= 0, "int32") * (1 + marked % 2)
    return keras.Model(marked, _encode(backbone, marked // 2, mask))


def _by_token(both: Tensor) -> Memory:
    """Pick each token's first subword, by a product with zeros and ones, which suits a TPU."""
    states, mask = _states_and_mask(both)
    is_first = ops.cast(ops.equal(mask, 2), "int32")
    numbers = ops.expand_dims(ops.cumsum(is_first, axis=1) * is_first, 1)
    wanted = ops.expand_dims(ops.cumsum(ops.ones_like(mask[:, 2:]), axis=1), -1)
    picks = ops.cast(ops.equal(numbers, wanted), states.dtype)
    states = layers.LayerNormalization(center=False, scale=False)(ops.matmul(picks, states))
    return Memory(states, ops.sum(picks, axis=-1))


def _text_network(preset: Preset, backbone: keras.Model, length: int) -> keras.Model:
    ids = keras.Input((length,), dtype="int32")
    states, mask = _states_and_mask(_encode(backbone, ids, ops.cast(ids >= 0, "int32")))
    if preset.pools_first_token:
        pooled = states[:, 0]
    else:
        weights = ops.cast(ops.expand_dims(mask, -1), states.dtype)
        pooled = ops.sum(states * weights, axis=1) / ops.sum(weights, axis=1)
    # Backbones differ much in the scale of their output, and one learning rate serves them all.
    return keras.Model(ids, layers.LayerNormalization(center=False, scale=False)(pooled))


def _image_network(preset: Preset, backbone: keras.Model) -> keras.Model:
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


def _scale_pixels(preset: Preset, backbone: keras.Model, image: Tensor) -> Tensor:
    side = backbone.inputs[0].shape[1]
    if side not in (None, image.shape[1]):
        notify(f"Images are resized from {image.shape[1]} to {side} pixels for the backbone.")
        image = layers.Resizing(side, side)(image)
    if image.shape[-1] == 1:
        image = layers.Concatenate()([image] * 3)
    return layers.Rescaling(*standardizing(*preset.pixel_statistics))(image)
