"""Images a second that the host can send to an accelerator, with a step that does nothing.

taskset -c 0 python benchmarks/host_input.py [KEY=VALUE ...]

The batches are those of the last stage, as a TPU or GPU would get them.
"""

import json
import os
import sys
import time

from step_time import prepared_experiment

from tpuexp.training import runtime

SECONDS = 10

if __name__ == "__main__":
    experiment, prepared = prepared_experiment(sys.argv[1:])
    runtime.load_tensorflow()
    import tensorflow as tf

    from tpuexp.catalog.trainer import Hardware
    from tpuexp.training.data_loaders import DataLoaders, PipelineCache
    from tpuexp.training.engines.tf_replicas import stream_for

    hardware = Hardware("tpu", "nothing", tf.distribute.get_strategy(), xla=True)
    stage = experiment.stages[-1]
    batches = DataLoaders(experiment, stage, prepared, None, PipelineCache(), hardware).training()
    stream = stream_for(hardware, batches, experiment.seed, 0)
    for _ in range(batches.steps_per_epoch):  # which fills the shuffle buffer and the page cache
        batch = next(stream)

    began, cpu_began, images = time.perf_counter(), time.process_time(), 0
    while (seconds := time.perf_counter() - began) < SECONDS:
        next(stream)
        images += batches.batch_size
    figures = {
        "cores": len(os.sched_getaffinity(0)),
        "images_a_second": round(images / seconds),
        "images_a_cpu_second": round(images / (time.process_time() - cpu_began)),
        "bytes_an_image": sum(t.numpy().nbytes for t in tf.nest.flatten(batch))
        // batches.batch_size,
    }
    print(json.dumps(figures))
