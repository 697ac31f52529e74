from collections.abc import Mapping
from typing import Any

from tpuexp import Graph, InputFeature, Model, register

_SMALLEST_PHOTO = 96  # below this, ImageNet's features help little


@register("auto")
class Auto(Model):
    """Chosen from the inputs: efficientnet for photos, cnn for small images, else mlp."""

    @classmethod
    def delegate(cls, inputs: Mapping[str, InputFeature]) -> str:
        first, *others = inputs.values()
        if first.name != "image" or others:
            return "mlp"
        return "efficientnet" if first.shape[0] >= _SMALLEST_PHOTO else "cnn"

    def build(self, graph: Graph) -> Any:
        raise AssertionError("composition replaces model=auto with the model that it names")
