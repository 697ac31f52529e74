"""The model `realmlp`.

It follows Holzmüller, Grinsztajn and Steinwart, "Better by Default: Strong Pre-Tuned MLPs and
Boosted Trees on Tabular Data" (2024). The paper divides each layer's output by the root of its
inputs' number, 16, and trains at a high rate. Here the kernels and the rate are divided by 16
instead, which is the same to Adam, and leaves a rate that also suits heads and other encoders.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from annotated_types import Ge, Gt

from tpuexp import Features, Graph, Model, register
from tpuexp.typing import Tensor

from ..features.scalar.number import NumberInput, encode_group
from ..lazy import keras, layers, ops

_KERNEL_DEVIATION = 1 / 16
_INPUT_SCALE_SPEED = 50.0
_ACTIVATION_SPEED = 1.6
_FREQUENCIES = 16
_EMBEDDING_WIDTH = 3


@register("realmlp")
class RealMlp(Model):
    """For tables: an MLP with periodic embeddings, learned input scales and learned activations."""

    width: Annotated[int, Ge(1)] = 256
    """The units in each hidden layer."""
    depth: Annotated[int, Ge(1)] = 3
    """The number of hidden layers."""
    activation: Literal["auto", "selu", "mish", "silu", "relu"] = "auto"
    """`auto` is selu if any output has classes, and else mish."""
    frequency: Annotated[float, Gt(0)] = 0.1
    """The deviation of the first frequencies in the numbers' embeddings."""

    def default_hparams(self, features: Features) -> str:
        return "realmlp"

    def default_search(self) -> str:
        return "realmlp"

    def keras_layers(self) -> Sequence[type]:
        from .scaling import LearnedScale

        return [LearnedScale]

    def build(self, graph: Graph) -> Tensor:
        from .scaling import LearnedScale

        hidden = self._encoded(graph)
        gain = keras.initializers.Constant(hidden.shape[1] ** -0.5 / _KERNEL_DEVIATION)
        hidden = LearnedScale(hidden.shape[1:], speed=_INPUT_SCALE_SPEED, initializer=gain)(hidden)
        for position in range(self.depth):
            if position:
                hidden = graph.dropout(hidden)
            normal = keras.initializers.RandomNormal(stddev=_KERNEL_DEVIATION)
            hidden = layers.Dense(self.width, kernel_initializer=normal)(hidden)
            activated = layers.Activation(self._activation(graph.features))(hidden)
            # Each unit learns how much of the activation it takes, starting with all of it.
            hidden += LearnedScale([self.width], speed=_ACTIVATION_SPEED)(activated - hidden)
        return hidden

    def _activation(self, features: Features) -> str:
        if self.activation != "auto":
            return self.activation
        return "selu" if any(f.class_counts() for f in features.outputs.values()) else "mish"

    def _encoded(self, graph: Graph) -> Tensor:
        """Embed the numbers in the model's own way, and leave other inputs to their encoders."""
        numbers = {
            name: (replace(feature, encoder="standard"), graph.inputs[name])
            for name, feature in graph.features.inputs.items()
            if type(feature) is NumberInput
        }
        vectors = []
        if numbers:
            scaled, *flags = encode_group(list(numbers.values()), len(numbers))
            vectors += [scaled, *flags, self._periodic(scaled)]
        if others := [name for name in graph.inputs if name not in numbers]:
            vectors.append(graph.encoded(others))
        return vectors[0] if len(vectors) == 1 else layers.Concatenate()(vectors)

    def _periodic(self, numbers: Tensor) -> Tensor:
        """Return, for each column, a few linear combinations of learned cosines."""
        from .scaling import LearnedScale

        columns, initializers = numbers.shape[1], keras.initializers
        angles = LearnedScale(
            (columns, _FREQUENCIES),
            speed=2 * math.pi,
            use_bias=True,
            initializer=initializers.RandomNormal(stddev=2 * math.pi * self.frequency),
            bias_initializer=initializers.RandomUniform(-math.pi, math.pi),
        )(ops.expand_dims(numbers, 2))
        uniform = initializers.RandomUniform(-(_FREQUENCIES**-0.5), _FREQUENCIES**-0.5)
        shape = (columns, _EMBEDDING_WIDTH)
        dense = layers.EinsumDense("bci,cio->bco", shape, kernel_initializer=uniform)
        return layers.Flatten()(dense(ops.cos(angles)))
