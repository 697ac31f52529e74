"""Dropout whose rate can change without a new trace."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from tpuexp.catalog.feature import Tensor


class _ReplicaSeeds(keras.random.SeedGenerator):  # type: ignore[misc]
    """With a stock generator, every replica draws the same mask."""

    def __init__(self, replica_id: Callable[[], Any]) -> None:
        super().__init__()
        self._replica_id = replica_id

    def next(self, ordered: bool = True) -> Tensor:
        seed = super().next(ordered)
        return seed + ops.cast(self._replica_id(), seed.dtype) * ops.cast([1, 0], seed.dtype)


class TunableDropout(keras.layers.Layer):  # type: ignore[misc]
    """Stands in for stock dropout while training. A saved model never holds one."""

    def __init__(self, replica_id: Callable[[], Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = self.add_weight(
            shape=(), initializer="zeros", trainable=False, autocast=False, name="rate"
        )
        self.seeds = _ReplicaSeeds(replica_id)
        self.supports_masking = True

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training:
            return inputs
        draws = keras.random.uniform(ops.shape(inputs), dtype="float32", seed=self.seeds)
        scale = ops.cast(draws >= self.rate, "float32") / (1 - self.rate)
        return inputs * ops.cast(scale, inputs.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
