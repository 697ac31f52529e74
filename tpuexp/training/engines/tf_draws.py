"""Gives each member of a pack the random numbers that it would draw in a run of its own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import keras
import tensorflow as tf
from tensorflow.python.ops import gen_stateless_random_ops_v2 as random_ops
from tensorflow.python.ops.parallel_for import pfor

from tpuexp.catalog.trainer import Hardware
from tpuexp.network.network import TunableDropout
from tpuexp.typing import Tensor

_MANTISSA_BITS = 23
_UNIFORM_OPS = "StatelessRandomUniformV2", "StatelessRandomUniformFullIntV2"


@contextmanager
def drawing_as_alone(model: keras.Model, hardware: Hardware, *, xla: bool) -> Iterator[None]:
    """Trace a pack's step within this."""
    with ExitStack() as stack:
        # A member has its whole batch on one replica, so its layers have nothing to exchange.
        stack.enter_context(patch.object(tf.distribute, "get_replica_context", lambda: None))
        for layer in model._flatten_layers():
            if isinstance(layer, TunableDropout) and hardware.replicas > 1:
                draw = partial(_draw_as_replicas, layer.seeds, hardware.replicas)
                stack.enter_context(patch.object(layer, "draw", draw))
        if xla and not hardware.xla:
            uniform = partial(_uniform_as_without_xla, random_ops.stateless_random_uniform_v2)
            stack.enter_context(patch.object(random_ops, "stateless_random_uniform_v2", uniform))
        if hardware.kind == "cpu":
            converters = dict.fromkeys(_UNIFORM_OPS, _one_op_for_each_member)
            stack.enter_context(patch.dict(pfor._pfor_converter_registry, converters))
        yield


def _one_op_for_each_member(call: "pfor._PforInput") -> object:
    """`vectorized_map` would make a loop, which copies all the members' numbers in each turn."""
    members = int(tf.get_static_value(call.pfor.loop_len_vector)[0])
    graph, attributes = tf.compat.v1.get_default_graph(), call.op.node_def.attr
    drawn = []
    for member in range(members):
        inputs = [given.t[member] if given.is_stacked else given.t for given in call.inputs]
        drawn.append(graph.create_op(call.op_type, inputs, attrs=attributes).outputs[0])
    return pfor.wrap(tf.stack(drawn))


def _draw_as_replicas(
    seeds: keras.random.SeedGenerator, replicas: int, shape: tuple[int, ...]
) -> Tensor:
    """Alone, a run has its batch divided among the replicas, and each has a seed of its own."""
    first, share = seeds.next(), (shape[0] // replicas, *shape[1:])
    own = (tf.cast(tf.add(first, [n, 0]) % (tf.int32.max - 1), tf.int32) for n in range(replicas))
    return tf.concat([tf.random.stateless_uniform(share, seed) for seed in own], axis=0)


def _uniform_as_without_xla(
    stock: Callable[..., Tensor], shape: Tensor, *, dtype: tf.DType, **options: object
) -> Tensor:
    """Both draw the same bits, but XLA keeps the highest, and TensorFlow the lowest."""
    if dtype != tf.float32:
        return stock(shape, dtype=dtype, **options)
    bits = random_ops.stateless_random_uniform_full_int_v2(shape, dtype=tf.int32, **options)
    lowest = tf.bitwise.bitwise_and(bits, 2**_MANTISSA_BITS - 1)
    return tf.cast(lowest, tf.float32) / 2**_MANTISSA_BITS
