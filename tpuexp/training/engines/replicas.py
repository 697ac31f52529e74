"""What Keras's layers get wrong, with no error, on several `tf.distribute` replicas."""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tpuexp.typing import Tensor


def keep_replicas_in_step(model: Any) -> bool:
    """Give each replica its own random draws, and all the same statistics.

    Returns whether any layer then needs an exchange between replicas.
    """
    is_synchronized = False
    for layer in model._flatten_layers():
        for seeds in layer._seed_generators:
            seeds.next = partial(_next_seed, seeds)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            layer.synchronized = is_synchronized = True
    return is_synchronized


def _next_seed(seeds: Any, ordered: bool = True) -> Tensor:
    seed, context = type(seeds).next(seeds, ordered), tf.distribute.get_replica_context()
    replica = context.replica_id_in_sync_group if context else 0
    return seed + tf.cast(replica, seed.dtype) * tf.constant([1, 0], seed.dtype)
