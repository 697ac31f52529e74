"""Sets Keras's global seed and dtype policy while a network's layers are created."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

import keras
from keras.src.initializers import random_initializers

from tpuexp.catalog.trainer import Precision
from tpuexp.typing import Tensor

_lock = threading.RLock()


@contextmanager
def building_layers(seed: int, precision: Precision) -> Iterator[None]:
    """Create layers with this seed and precision, in one thread at a time.

    A seed gives the same initial weights on every backend, since all of them take TensorFlow's
    random numbers. Only where TensorFlow is not installed does JAX draw its own.
    """
    with _lock:
        keras.utils.set_random_seed(seed)  # This also imports TensorFlow, if it is installed.
        policy, source = keras.config.dtype_policy(), random_initializers.random
        keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
        if keras.backend.backend() != "tensorflow" and (tf := sys.modules.get("tensorflow")):
            # Keras has no setting for where its initializers draw from.
            random_initializers.random = _TensorFlowRandom(tf.random)
        try:
            yield
        finally:
            random_initializers.random = source
            keras.config.set_dtype_policy(policy)


def apply_dtype_policy(network: keras.Model) -> None:
    """Give the current mixed-precision policy to a network that was saved in float32."""
    if (policy := keras.config.dtype_policy()).name != "float32":
        for layer in network._flatten_layers():
            if layer.dtype_policy.name == "float32":
                layer.dtype_policy = policy


class _TensorFlowRandom:
    """The functions that Keras's initializers call, with the results of its TensorFlow backend.

    NumPy could reproduce the uniform values, but the normal ones depend on the last bit of the C
    library's `logf` and `sincosf`.
    """

    make_default_seed = staticmethod(random_initializers.random.make_default_seed)
    SeedGenerator = keras.random.SeedGenerator

    def __init__(self, tf_random: ModuleType) -> None:
        self.normal = _adapt(tf_random.stateless_normal)
        self.truncated_normal = _adapt(tf_random.stateless_truncated_normal)
        self.uniform = _adapt(tf_random.stateless_uniform)


def _adapt(stateless_op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def draw(
        shape: Sequence[int],
        *,
        seed: "int | keras.random.SeedGenerator",
        dtype: str | None = None,
        **parameters: float,
    ) -> Tensor:
        pair = [seed, 0] if isinstance(seed, int) else keras.ops.convert_to_numpy(seed.next())
        values = stateless_op(shape, [int(part) % (2**31 - 2) for part in pair], **parameters)
        return keras.ops.convert_to_tensor(values.numpy(), dtype)

    return draw
