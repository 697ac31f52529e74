"""Chooses the engine for the hardware. Each is imported only when it is chosen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import keras

from tpuexp.catalog.trainer import Hardware
from tpuexp.training.engines.base import Engine, FirstCalls, Runner
from tpuexp.training.objective import Objective
from tpuexp.typing import Tensor

if TYPE_CHECKING:
    from tpuexp.training.engines.multi_worker import CommandChannel


def create_engine(
    objective: Objective,
    hardware: Hardware,
    micro_batches: int = 1,
    channel: CommandChannel | None = None,
) -> Engine:
    """With a `channel`, this process is the chief of several workers."""
    if hardware.jax_devices:
        from tpuexp.training.engines.jax_engine import JaxEngine

        return JaxEngine(objective, hardware, micro_batches)
    import tensorflow as tf

    from tpuexp.training.engines.multi_worker import ChiefEngine
    from tpuexp.training.engines.parameter_server import ParameterServerEngine
    from tpuexp.training.engines.tf_engine import TensorFlowEngine

    if isinstance(hardware.strategy, tf.distribute.ParameterServerStrategy):
        return ParameterServerEngine(objective, hardware, micro_batches)
    if channel:
        return ChiefEngine(objective, hardware, micro_batches, channel)
    return TensorFlowEngine(objective, hardware, micro_batches)


def create_runner(
    function: Runner,
    hardware: Hardware,
    variables: Sequence[keras.Variable],
    input_signature: Sequence[object] | None = None,
) -> Runner:
    """Compile a function of a batch that reads `variables` and changes none, for all replicas.

    On several hosts, each gives its share of a batch and gets the results of the whole.
    TensorFlow's `input_signature` can leave the batch size open.
    """
    compiled: Runner
    if hardware.jax_devices:
        from tpuexp.training.engines.jax_engine import JaxRunner

        compiled = JaxRunner(function, hardware, variables)
    else:
        from tpuexp.training.engines.tf_engine import tensorflow_runner

        compiled = tensorflow_runner(function, hardware, input_signature)
    first_calls = FirstCalls()

    def run(batch: Tensor) -> Tensor:
        tensors = keras.tree.flatten(batch)
        with first_calls.timed(len(tensors), tuple(tensors[0].shape)):
            return compiled(batch)

    return run
