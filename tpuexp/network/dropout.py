"""Dropout whose rate can change without a new trace."""

from typing import Any

import keras
from keras import ops

from tpuexp.typing import Tensor


class TunableDropout(keras.layers.Layer):  # type: ignore[misc]
    """Stands in for stock dropout while training. A saved model never holds one."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = self.add_weight(
            shape=(), initializer="zeros", trainable=False, autocast=False, name="rate"
        )
        self.seeds = keras.random.SeedGenerator()
        self.supports_masking = True

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training:
            return inputs
        draws = keras.random.uniform(ops.shape(inputs), dtype="float32", seed=self.seeds)
        scale = ops.cast(draws >= self.rate, "float32") / (1 - self.rate)
        return inputs * ops.cast(scale, inputs.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
