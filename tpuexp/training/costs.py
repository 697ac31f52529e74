"""What one example costs a network."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from tpuexp.catalog.trainer import Hardware
from tpuexp.network.blocks import LayerCall
from tpuexp.training.engines.hosts import Hosts
from tpuexp.training.engines.runners import runner

_CALLS = 30
_MOST_CALLS = 2000
_SECONDS_OF_CALLS = 0.3  # so that a quick model is not judged by a few milliseconds


def latency_ms(model: Any, hardware: Hardware) -> float:
    """On one example for each replica."""
    run = runner(lambda x: model(x, training=False), hardware, model.variables)
    hosts = Hosts.of(hardware).count
    inputs = keras.tree.map_structure(
        lambda x: keras.ops.zeros((hardware.replicas // hosts, *x.shape[1:]), x.dtype), model.input
    )
    # Several hosts must make equally many calls, so no clock may decide how many.
    return median_ms(lambda: run(inputs), _MOST_CALLS if hosts == 1 else _CALLS)


def median_ms(call: Callable[[], object], most_calls: int = _MOST_CALLS) -> float:
    ends: list[float] = []
    while len(ends) < _CALLS or (len(ends) < most_calls and ends[-1] - ends[0] < _SECONDS_OF_CALLS):
        call()
        ends.append(time.perf_counter())
    return 1000 * float(statistics.median(np.diff(ends)))


def flops_a_weight(step: LayerCall) -> Iterator[tuple[Any, int]]:
    """Each kernel of a step, and the multiplications and additions that one of its weights has."""
    layer = step.operation
    for weight in step.weights:
        if len(weight.shape) < 2 or weight.name in ("embeddings", "bias"):
            continue
        is_strided = "Conv" in step.kind and "Transpose" not in step.kind
        places = math.prod((step.outputs if is_strided else step.inputs)[0].shape[1:-1])
        if isinstance(layer, keras.layers.EinsumDense):
            given, kernel = layer.equation.partition("->")[0].split(",")
            if "." not in given:
                sizes = list(zip(given, step.inputs[0].shape, strict=True))[1:]
                places = math.prod(size for letter, size in sizes if letter not in kernel)
        yield weight, 2 * places
