"""Measures the score, size and speed of a run's saved model."""

import zlib

import numpy as np

from tpuexp.catalog.trainer import Hardware
from tpuexp.deploy.placement import needs_float32
from tpuexp.runs.run_folder import RunFolder


def measure_run(run: RunFolder, metric: str, hardware: Hardware) -> dict[str, float]:
    from tpuexp.network.blocks import layer_calls
    from tpuexp.network.saved import load_model
    from tpuexp.training.costs import flops_per_weight, latency_ms

    result = run.read_result()
    assert result
    float32 = needs_float32(run, hardware)
    with hardware.scope():
        model = load_model(run.model_file, run.experiment().model, run.features(), float32=float32)
    nonzero = {id(weight): int(np.count_nonzero(weight.numpy())) for weight in model.weights}
    uses = [pair for call in layer_calls(model) for pair in flops_per_weight(call)]
    return {
        "score": result.metrics["validation"][metric],
        "parameters": int(model.count_params()),
        "nonzero_parameters": sum(nonzero.values()),
        "flops": sum(each * int(np.prod(weight.shape)) for weight, each in uses),
        "nonzero_flops": sum(each * nonzero[id(weight)] for weight, each in uses),
        "compressed_bytes": len(zlib.compress(run.model_file.read_bytes(), 9)),
        "latency_ms": latency_ms(model, hardware),
    }
