from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from tpuexp import ConfigError, Features, Graph, InputFeature, Location, Model, register

from ..features.sequence.pretrained_text import PretrainedText
from ..features.sequence.text import TextInput
from .hub_extra import imported
from .hub_presets import EXAMPLES, open_preset
from .mixed_inputs import inputs_of_type, with_other_inputs


@register("hub")
class Hub(Model):
    """A pretrained image or text backbone, by its hf:// name. It needs the hub extra."""

    needs = ("image", "text")

    preset: Annotated[str, Location()]

    def default_hparams(self, features: Features) -> str:
        return "linear_probe"

    def fetch(self) -> None:
        open_preset(self.preset)

    def adapt(self, inputs: Mapping[str, InputFeature]) -> Mapping[str, InputFeature]:
        preset, types = open_preset(self.preset), {feature.name for feature in inputs.values()}
        if preset.input_type not in types:
            other = "text" if preset.input_type == "image" else "image"
            raise ConfigError(
                f"{self.preset} is for {preset.input_type} inputs, and this problem has none.",
                f"For its {other}, try model.preset={EXAMPLES[other]}.",
                key="model.preset",
            )
        return {
            name: PretrainedText.of(preset.tokenizer, preset.positions, feature.length)
            if preset.input_type == "text" and isinstance(feature, TextInput)
            else feature
            for name, feature in inputs.items()
        }

    def keras_layers(self) -> Sequence[type]:
        imported("keras_hub")  # which registers its layers with Keras
        return ()

    def build(self, graph: Graph) -> Any:
        from .hub_networks import image_network, load_backbone, scaled_pixels, text_network

        preset = open_preset(self.preset)
        backbone, vectors = load_backbone(preset), {}
        is_text = preset.input_type == "text"
        for name in inputs_of_type(graph, PretrainedText.name if is_text else "image"):
            value = graph.inputs[name]
            if is_text:
                network = text_network(preset, backbone, value.shape[1])
            else:
                network = image_network(preset, backbone)
                value = scaled_pixels(preset, backbone, value)
            vectors[name] = graph.backbone(network, value, pretrained=True)
        return with_other_inputs(graph, vectors)
