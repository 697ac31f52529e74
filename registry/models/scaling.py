"""The layer that TabM and RealMLP add to Keras's own. Saved models refer to it by its name."""

import math
from collections.abc import Callable, Sequence

import keras
from keras import initializers, layers, ops

from tpuexp.typing import JsonObject, Tensor

Initializer = Callable[[tuple[int, ...]], Tensor]


@keras.saving.register_keras_serializable("tpuexp")
class LearnedScale(layers.Layer):  # type: ignore[misc]
    """Multiplies by learned factors of this `shape`, which broadcast, and may add a bias.

    The factors are stored divided by `speed`, so Adam moves them that many times as fast. The
    weights are stored flat, because the train step decays only matrices.
    """

    def __init__(
        self,
        shape: Sequence[int],
        *,
        speed: float = 1.0,
        use_bias: bool = False,
        initializer: Initializer = ops.ones,
        bias_initializer: Initializer = ops.zeros,
        **options: object,
    ) -> None:
        super().__init__(**options)
        self.shape, self.speed, self.use_bias = tuple(shape), speed, use_bias
        self.gamma = self._flat_weight("gamma", lambda size: initializer(size) / speed)
        if use_bias:
            self.beta = self._flat_weight("beta", bias_initializer)
        self.built = True

    def _flat_weight(self, name: str, initializer: Initializer) -> Tensor:
        def values(shape: tuple[int, ...], dtype: str) -> Tensor:
            return ops.cast(initializer(shape), dtype)

        return self.add_weight(shape=(math.prod(self.shape),), initializer=values, name=name)

    def call(self, inputs: Tensor) -> Tensor:
        scaled = inputs * ops.reshape(self.gamma * self.speed, self.shape)
        return scaled + ops.reshape(self.beta, self.shape) if self.use_bias else scaled

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (input_shape[0], *self.shape)

    def get_config(self) -> JsonObject:
        """The initializers are left out, since a loaded layer gets the saved weights."""
        own = {"shape": self.shape, "speed": self.speed, "use_bias": self.use_bias}
        return {**super().get_config(), **own}


def random_signs(shape: tuple[int, ...]) -> Tensor:
    return ops.sign(initializers.RandomNormal()(shape))
