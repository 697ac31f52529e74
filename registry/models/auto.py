"""`model=auto`, which only chooses another model."""

from tpuexp import Features, Graph, Model, register
from tpuexp.typing import Tensor

from ..features.sequence.encoders import SequentialInput
from .forecaster import forecasts_of
from .inputs import has_generated_output, has_tags

_MIN_PHOTO_SIDE = 96  # Below this, ImageNet's features help little.


@register("auto")
class Auto(Model):
    """Chosen from the data: efficientnet, cnn, forecaster, tagger, transformer or mlp."""

    @classmethod
    def delegate(cls, features: Features) -> str:
        inputs = features.inputs.values()
        sides = [feature.shape[0] for feature in inputs if feature.base_type == "image"]
        if sides:
            return "efficientnet" if len(sides) == 1 and sides[0] >= _MIN_PHOTO_SIDE else "cnn"
        if forecasts_of(features):
            return "forecaster"
        if has_tags(features):
            return "tagger"
        has_steps = any(isinstance(feature, SequentialInput) for feature in inputs)
        return "transformer" if has_steps and has_generated_output(features) else "mlp"

    def build(self, graph: Graph) -> Tensor:
        raise AssertionError("composition replaces model=auto with the model that it names")
