"""`model=hub`: a pretrained backbone from Hugging Face, loaded by keras-hub."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from tpuexp import ConfigError, Features, Graph, InputFeature, Location, Model, register
from tpuexp.typing import Tensor

from ..features.sequence.pretrained_text import PretrainedText
from ..features.sequence.text import TextInput
from .hub_networks import image_network, load_backbone, scale_pixels, text_network
from .hub_presets import EXAMPLES, import_extra, open_preset
from .inputs import inputs_of_type, with_other_inputs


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
        preset = open_preset(self.preset)
        if all(feature.base_type != preset.input_type for feature in inputs.values()):
            other = "text" if preset.input_type == "image" else "image"
            raise ConfigError(
                f"{self.preset} is for {preset.input_type} inputs, and this problem has none.",
                f"For its {other}, try model.preset={EXAMPLES[other]}.",
                key="model.preset",
            )
        return {
            name: PretrainedText.for_tokenizer(preset.tokenizer, preset.positions, feature.length)
            if preset.input_type == "text" and isinstance(feature, TextInput)
            else feature
            for name, feature in inputs.items()
        }

    def keras_layers(self) -> Sequence[type]:
        import_extra("keras_hub")  # This registers its layers with Keras.
        return ()

    def build(self, graph: Graph) -> Tensor:
        preset = open_preset(self.preset)
        backbone, vectors = load_backbone(preset), {}
        is_text = preset.input_type == "text"
        for name in inputs_of_type(graph.features, PretrainedText.name if is_text else "image"):
            value = graph.inputs[name]
            if is_text:
                network = text_network(preset, backbone, value.shape[1])
            else:
                network = image_network(preset, backbone)
                value = scale_pixels(preset, backbone, value)
            vectors[name] = graph.backbone(network, value, pretrained=True)
        return with_other_inputs(graph, vectors)
