"""The model `tabm`.

It follows Gorishniy, Kotelnikov and Babenko, "TabM: Advancing Tabular Deep Learning with
Parameter-Efficient Ensembling" (2025).
"""

from collections.abc import Sequence
from typing import Annotated

from annotated_types import Ge

from tpuexp import Features, Graph, Model, register
from tpuexp.typing import Tensor

from ..lazy import keras, layers, ops

_HEAD_SPEED = 8.0  # Factors near 1 must move faster than a kernel's small weights to matter.


@register("tabm")
class TabM(Model):
    """For tables: an ensemble of MLPs that train side by side in one network."""

    members: Annotated[int, Ge(2)] = 8
    """How many MLPs train side by side."""
    width: Annotated[int, Ge(1)] = 128
    """The units in each hidden layer."""
    depth: Annotated[int, Ge(1)] = 2
    """The number of hidden layers."""
    shared: bool = True
    """Whether the members share their kernels, and differ in scales and biases alone."""

    def default_hparams(self, features: Features) -> str:
        return "tabm"

    def default_search(self) -> str:
        return "tabm"

    def keras_layers(self) -> Sequence[type]:
        from .scaling import LearnedScale

        return [LearnedScale]

    def build(self, graph: Graph) -> Tensor:
        from .scaling import LearnedScale

        hidden = graph.encoded()
        for position in range(self.depth):
            if position:
                hidden = graph.dropout(hidden)
            layer = self._shared_layer if self.shared else self._separate_layers
            hidden = layers.ReLU()(layer(hidden))
        # The members share a head, and these factors let each read it in its own way.
        return LearnedScale((self.members, self.width), speed=_HEAD_SPEED)(hidden)

    def _shared_layer(self, hidden: Tensor) -> Tensor:
        """Scale each member's inputs and outputs, around one kernel (BatchEnsemble)."""
        from .scaling import LearnedScale, random_signs

        shape = (self.members, hidden.shape[-1])
        if len(hidden.shape) == 2:  # Only these first factors make the members differ at the start.
            hidden = LearnedScale(shape, initializer=random_signs)(ops.expand_dims(hidden, 1))
        else:
            hidden = LearnedScale(shape)(hidden)
        hidden = layers.Dense(self.width, use_bias=False)(hidden)
        return LearnedScale((self.members, self.width), use_bias=True)(hidden)

    def _separate_layers(self, hidden: Tensor) -> Tensor:
        """Give each member a dense layer of its own (TabM-packed)."""
        shape = (self.members, self.width)
        limit = (6 / (hidden.shape[-1] + self.width)) ** 0.5  # Glorot's, for one member
        uniform = keras.initializers.RandomUniform(-limit, limit)
        if len(hidden.shape) == 2:
            side_by_side = layers.Dense(self.members * self.width, kernel_initializer=uniform)
            return layers.Reshape(shape)(side_by_side(hidden))
        dense = layers.EinsumDense("bki,kio->bko", shape, None, "ko", kernel_initializer=uniform)
        return dense(hidden)
