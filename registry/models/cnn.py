"""`model=cnn`."""

from typing import Annotated

from annotated_types import Ge

from tpuexp import Features, Graph, Model, register
from tpuexp.typing import Tensor

from ..lazy import layers
from .inputs import inputs_of_type, with_other_inputs

_MIN_SIDE = 4  # Pooling stops at this size.
_MAX_WIDTH_FACTOR = 8


@register("cnn")
class Cnn(Model):
    """A small convolutional network with BatchNorm, trained from scratch."""

    needs = ("image",)

    width: Annotated[int, Ge(1)] = 16
    """The number of filters in the first stage. It doubles in each later one."""
    depth: Annotated[int, Ge(1)] | None = None
    """The number of stages. By default, as many as the image size allows."""

    def build(self, graph: Graph) -> Tensor:
        names = inputs_of_type(graph.features, "image")
        return with_other_inputs(graph, {name: self._tower(graph.inputs[name]) for name in names})

    def default_hparams(self, features: Features) -> str:
        return "from_scratch"

    def _tower(self, image: Tensor) -> Tensor:
        halvings = max(image.shape[1] // _MIN_SIDE, 1).bit_length() - 1
        hidden = layers.Rescaling(1 / 127.5, offset=-1)(image)
        for stage in range(self.depth or max(halvings + 1, 2)):
            if stage and hidden.shape[1] >= 2 * _MIN_SIDE:
                hidden = layers.MaxPooling2D()(hidden)
            filters = self.width * min(2**stage, _MAX_WIDTH_FACTOR)
            hidden = layers.Conv2D(filters, 3, padding="same", use_bias=False)(hidden)
            # Keras's momentum of 0.99 lags so far behind a short run that validation suffers.
            hidden = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(hidden))
        if hidden.shape[1] >= 2 * _MIN_SIDE:
            return layers.GlobalAveragePooling2D()(hidden)
        return layers.Flatten()(hidden)
