"""Measures what one example costs a network, in time and in floating-point operations."""

import math
import statistics
import time
from collections.abc import Callable, Iterator

import keras
import numpy as np

from tpuexp.catalog.trainer import Hardware
from tpuexp.network.blocks import LayerCall
from tpuexp.training.engines.factory import create_runner
from tpuexp.training.engines.hosts import Hosts
from tpuexp.typing import Tensor

_MIN_CALLS = 30
_MAX_CALLS = 2000
_MIN_SECONDS = 0.3  # so that a quick model is not judged by a few milliseconds


def latency_ms(model: keras.Model, hardware: Hardware) -> float:
    """Return the median time of a prediction, with one example on each replica."""

    def predict(inputs: Tensor) -> Tensor:
        if hardware.kind != "cpu" or hardware.jax_devices:
            return model(inputs, training=False)
        from tpuexp.training.engines.tf_convolutions import constant_kernels

        with constant_kernels(model):  # as `serve` and an export run it
            return model(inputs, training=False)

    run = create_runner(predict, hardware, model.variables)
    hosts = Hosts.of(hardware).count
    inputs = keras.tree.map_structure(
        lambda x: keras.ops.zeros((hardware.replicas // hosts, *x.shape[1:]), x.dtype), model.input
    )
    # Several hosts must make equally many calls, so no clock may decide how many.
    return median_ms(lambda: run(inputs), _MAX_CALLS if hosts == 1 else _MIN_CALLS)


def median_ms(call: Callable[[], object], max_calls: int = _MAX_CALLS) -> float:
    ends: list[float] = []
    while len(ends) < _MIN_CALLS or (len(ends) < max_calls and ends[-1] - ends[0] < _MIN_SECONDS):
        call()
        ends.append(time.perf_counter())
    return 1000 * float(statistics.median(np.diff(ends)))


def flops_per_weight(call: LayerCall) -> Iterator[tuple[keras.Variable, int]]:
    """Yield each kernel of a layer, with the operations that one of its weights takes part in."""
    layer = call.operation
    for weight in call.weights:
        if len(weight.shape) < 2 or weight.name in ("embeddings", "bias"):
            continue
        is_strided = "Conv" in call.kind and "Transpose" not in call.kind
        positions = math.prod((call.outputs if is_strided else call.inputs)[0].shape[1:-1])
        if isinstance(layer, keras.layers.EinsumDense):
            input_axes, kernel_axes = layer.equation.partition("->")[0].split(",")
            if "." not in input_axes:
                sizes = list(zip(input_axes, call.inputs[0].shape, strict=True))[1:]
                positions = math.prod(size for axis, size in sizes if axis not in kernel_axes)
        yield weight, 2 * positions  # one multiplication and one addition at each position
