"""Images a second of a train step: fed by its pipeline, and fed one constant batch.

python benchmarks/feeding.py [KEY=VALUE ...]
"""

import json
import sys
from collections.abc import Iterator

from step_time import ready_model, seconds_per_step

from tpuexp.typing import Batch

ROUNDS = 3
STEPS = 12

if __name__ == "__main__":
    experiment, model = ready_model(sys.argv[1:])
    import tensorflow as tf

    def seconds(stream: Iterator[Batch], steps: int) -> float:
        return steps * seconds_per_step(model.engine, stream, experiment.hparams, steps)

    real = model.engine.stream(model.loaders.training(), experiment.seed, 0)
    streams = {
        "pipeline": real,
        "constant": iter(tf.data.Dataset.from_tensors(next(real)).repeat()),
    }
    totals = dict.fromkeys(streams, 0.0)
    for _ in range(ROUNDS):  # in turn, so that a machine's drift falls on both
        for name, stream in streams.items():
            seconds(stream, 2)  # until the other's prefetching has come to rest
            totals[name] += seconds(stream, STEPS)
    images = ROUNDS * STEPS * experiment.hparams.examples_per_step
    print(json.dumps({name: images / total for name, total in totals.items()}))
