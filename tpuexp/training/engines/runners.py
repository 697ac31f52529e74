"""Runs a function of a batch on every replica at hand, and gathers the results on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpuexp.catalog.trainer import Hardware
from tpuexp.training.engines.base import FirstCalls

Function = Callable[[Any], Any]


def runner(
    function: Function, hardware: Hardware, variables: Sequence[Any], signature: Any = None
) -> Function:
    """`variables` are those that the function reads. `signature` may leave its batch size open.

    On several hosts, each gives its share of a batch and gets the results of the whole.
    """
    if hardware.jax_devices:
        from tpuexp.training.engines.jax_engine import JaxRunner

        return _timed(JaxRunner(function, hardware, variables))
    traced = compiled(function, needs_jit(hardware), signature)
    if hardware.kind == "tpu" or (hardware.replicas > 1 and not spans_processes(hardware)):
        traced = compiled(_on_replicas(traced, hardware.strategy), False)
    return _timed(lambda batch: tf.nest.map_structure(lambda part: part.numpy(), traced(batch)))


def spans_processes(hardware: Hardware) -> bool:
    """Then only the train steps are shared out, and the chief does the rest by itself."""
    kinds = tf.distribute.MultiWorkerMirroredStrategy, tf.distribute.ParameterServerStrategy
    return isinstance(hardware.strategy, kinds)


def transforms_in_step(hardware: Hardware) -> bool:
    """Whether images are converted and augmented in the step. A CPU is faster in tf.data."""
    return hardware.xla or hardware.kind != "cpu"


def needs_jit(hardware: Hardware) -> bool:
    return hardware.xla and hardware.kind != "tpu"  # TPUStrategy compiles whatever it runs


def compiled(function: Callable[..., Any], xla: bool, signature: Any = None) -> Any:
    # None, since a TPU refuses to call a function that is marked as never to be compiled.
    return tf.function(function, signature, jit_compile=xla or None, autograph=False)


def _timed(function: Function) -> Function:
    first_calls = FirstCalls()

    def run(batch: Any) -> Any:
        parts = tf.nest.flatten(batch)
        with first_calls.as_tracing(len(parts), tuple(parts[0].shape)):
            return function(batch)

    return run


def _on_replicas(function: Function, strategy: Any) -> Function:
    def run(batch: Any) -> Any:
        def share(context: Any) -> Any:
            count, own = context.num_replicas_in_sync, context.replica_id_in_sync_group
            return tf.nest.map_structure(lambda tensor: tf.split(tensor, count)[own], batch)

        shares = strategy.experimental_distribute_values_from_function(share)
        results = strategy.experimental_local_results(strategy.run(function, (shares,)))
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *results)

    return run
