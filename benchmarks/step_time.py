"""The time of one train step with and without XLA, which is what `trainer.xla=auto` rests on.

python benchmarks/step_time.py [KEY=VALUE ...]
"""

import sys
import time
from typing import TYPE_CHECKING

import numpy as np

from tpuexp.config.composition import compose_run
from tpuexp.config.experiment import Experiment
from tpuexp.config.hydra_app import create_hydra
from tpuexp.config.overrides import Overrides
from tpuexp.data.prepare import prepare
from tpuexp.data.shards import Prepared
from tpuexp.data.sources import resolve_auto
from tpuexp.training import runtime

if TYPE_CHECKING:
    from tpuexp.training.compiled_model import CompiledModel

SECONDS = 3


def prepared_experiment(arguments: list[str]) -> tuple[Experiment, Prepared]:
    experiment = resolve_auto(
        compose_run(create_hydra().config_loader, Overrides.parse(arguments))
    ).experiment
    experiment.model.fetch()
    prepared = prepare(experiment)
    return experiment, prepared


def ready_bench(arguments: list[str]) -> tuple[Experiment, "CompiledModel"]:
    experiment, prepared = prepared_experiment(arguments)
    hardware = runtime.connect(experiment.trainer)
    from tpuexp.training.session import Session

    return experiment, Session(hardware).bench_for(experiment, prepared)


def measure(arguments: list[str]) -> tuple[float, float]:
    """The seconds of the first step, which traces and compiles, and of each later one."""
    experiment, bench = ready_bench(arguments)
    stream = bench.engine.stream(bench.feed.training(), experiment.seed, 0)

    def timed(steps: int) -> float:
        began = time.perf_counter()
        bench.engine.train(stream, experiment.hparams, 0, np.full(steps, 1e-4))
        return (time.perf_counter() - began) / steps

    first = timed(1)
    return first, timed(max(int(SECONDS / timed(3)), 3))


if __name__ == "__main__":
    for xla in ("false", "true"):
        first, later = measure([*sys.argv[1:], f"trainer.xla={xla}"])
        print(f"xla={xla}: first step {first:.1f} s, then {1000 * later:.1f} ms a step")
