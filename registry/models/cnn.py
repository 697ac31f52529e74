from typing import Annotated, Any

from annotated_types import Ge

from tpuexp import Features, Graph, Model, register

from .mixed_inputs import inputs_of_type, with_other_inputs

_LAST_SIDE = 4  # halving stops here
_MOST_WIDENING = 8


@register("cnn")
class Cnn(Model):
    """A small convolutional network with BatchNorm, trained from scratch."""

    needs = ("image",)

    width: Annotated[int, Ge(1)] = 16  # filters in the first stage; they double in each later one
    depth: Annotated[int, Ge(1)] | None = None  # stages; by default, as the image size allows

    def build(self, graph: Graph) -> Any:
        names = inputs_of_type(graph, "image")
        return with_other_inputs(graph, {name: self._tower(graph.inputs[name]) for name in names})

    def default_hparams(self, features: Features) -> str:
        return "from_scratch"

    def _tower(self, image: Any) -> Any:
        from keras import layers

        halvings = max(image.shape[1] // _LAST_SIDE, 1).bit_length() - 1
        hidden = layers.Rescaling(1 / 127.5, offset=-1)(image)
        for stage in range(self.depth or max(halvings + 1, 2)):
            if stage and hidden.shape[1] >= 2 * _LAST_SIDE:
                hidden = layers.MaxPooling2D()(hidden)
            filters = self.width * min(2**stage, _MOST_WIDENING)
            hidden = layers.Conv2D(filters, 3, padding="same", use_bias=False)(hidden)
            # Keras's momentum of 0.99 lags so far behind a short run that validation suffers.
            hidden = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(hidden))
        if hidden.shape[1] >= 2 * _LAST_SIDE:
            return layers.GlobalAveragePooling2D()(hidden)
        return layers.Flatten()(hidden)
