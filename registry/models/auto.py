from typing import Any

from tpuexp import Features, Graph, Model, register

from ..features.sequence.steps import Steps
from .recipes import is_generating

_SMALLEST_PHOTO = 96  # below this, ImageNet's features help little


@register("auto")
class Auto(Model):
    """Chosen from the data: efficientnet or cnn for images, transformer to write, else mlp."""

    @classmethod
    def delegate(cls, features: Features) -> str:
        inputs = features.inputs.values()
        sides = [feature.shape[0] for feature in inputs if feature.name == "image"]
        if sides:
            return "efficientnet" if len(sides) == 1 and sides[0] >= _SMALLEST_PHOTO else "cnn"
        has_steps = any(isinstance(feature, Steps) for feature in inputs)
        return "transformer" if has_steps and is_generating(features) else "mlp"

    def build(self, graph: Graph) -> Any:
        raise AssertionError("composition replaces model=auto with the model that it names")
