"""Images a second of a train step: fed by its pipeline, and fed one constant batch.

python benchmarks/feeding.py [KEY=VALUE ...]
"""

import json
import sys
import time
from typing import Any

import numpy as np
from step_time import ready_bench

ROUNDS = 3
STEPS = 12

if __name__ == "__main__":
    experiment, bench = ready_bench(sys.argv[1:])
    import tensorflow as tf

    def seconds(stream: Any, steps: int) -> float:
        began = time.perf_counter()
        bench.engine.train(stream, experiment.hparams, 0, np.full(steps, 1e-5))
        return time.perf_counter() - began

    real = bench.engine.stream(bench.feed.training(), experiment.seed, 0)
    streams = {
        "pipeline": real,
        "constant": iter(tf.data.Dataset.from_tensors(next(real)).repeat()),
    }
    totals = dict.fromkeys(streams, 0.0)
    for _ in range(ROUNDS):  # in turn, so that a machine's drift falls on both
        for name, stream in streams.items():
            seconds(stream, 2)  # until the other's prefetching has come to rest
            totals[name] += seconds(stream, STEPS)
    images = ROUNDS * STEPS * experiment.hparams.batch_size
    print(json.dumps({name: images / total for name, total in totals.items()}))
