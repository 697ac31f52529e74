"""What must hold while a network's layers are made."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf

from tpuexp.catalog.trainer import Precision


@contextmanager
def building_layers(seed: int, precision: Precision) -> Iterator[None]:
    """A seed gives the same first weights on every backend."""
    keras.utils.set_random_seed(seed)
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        if keras.backend.backend() == "tensorflow":
            yield
        else:
            with patch("keras.src.initializers.random_initializers.random", _TensorFlowDraws):
                yield
    finally:
        keras.config.set_dtype_policy(before)


def take_current_precision(network: Any) -> None:
    """A network from a file brings the precision that it was saved with."""
    if (policy := keras.config.dtype_policy()).name != "float32":
        for layer in network._flatten_layers():
            if layer.dtype_policy.name == "float32":
                layer.dtype_policy = policy


class _TensorFlowDraws:
    """Stands in for the module from which Keras's initializers draw."""

    make_default_seed = staticmethod(keras.src.backend.random.make_default_seed)
    SeedGenerator = keras.random.SeedGenerator

    @staticmethod
    def normal(
        shape: Any, mean: float = 0.0, stddev: float = 1.0, dtype: Any = None, seed: int = 0
    ) -> Any:
        return _drawn(tf.random.stateless_normal, shape, seed, mean, stddev, dtype)

    @staticmethod
    def truncated_normal(
        shape: Any, mean: float = 0.0, stddev: float = 1.0, dtype: Any = None, seed: int = 0
    ) -> Any:
        return _drawn(tf.random.stateless_truncated_normal, shape, seed, mean, stddev, dtype)

    @staticmethod
    def uniform(
        shape: Any, minval: float = 0.0, maxval: float = 1.0, dtype: Any = None, seed: int = 0
    ) -> Any:
        return _drawn(tf.random.stateless_uniform, shape, seed, minval, maxval, dtype)


def _drawn(draw: Any, shape: Any, seed: Any, first: float, second: float, dtype: Any) -> Any:
    pair = [seed, 0] if isinstance(seed, int) else keras.ops.convert_to_numpy(seed.next()).tolist()
    values = draw(shape, [part % (2**31 - 2) for part in pair], first, second)
    return keras.ops.convert_to_tensor(values.numpy(), dtype)
