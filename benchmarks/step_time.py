"""The time of one train step. The choice that `trainer.xla=auto` makes rests on it.

    python benchmarks/step_time.py [KEY=VALUE ...]
    python benchmarks/step_time.py --arrays trainer=jax [KEY=VALUE ...]

The first times the step with and without XLA, fed by `tf.data`. The second feeds the JAX step one
batch of random arrays again and again, and so runs on a machine that has no TensorFlow.
"""

import itertools
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from tpuexp.catalog.feature import Feature, Features
from tpuexp.config.composition import compose_run
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import HParams
from tpuexp.config.hydra_app import create_hydra
from tpuexp.config.overrides import Overrides
from tpuexp.data.prepare import prepare
from tpuexp.data.shards import Prepared
from tpuexp.data.sources import resolve_auto
from tpuexp.training import runtime
from tpuexp.training.schedules import step_hparams
from tpuexp.typing import Array, Batch

if TYPE_CHECKING:
    from tpuexp.training.compiled_model import CompiledModel
    from tpuexp.training.engines.base import BatchSource, Engine

SECONDS = 3


@dataclass
class RandomBatches:
    """One batch with the shapes of these features. Its values do not change a step's time."""

    features: Features
    batch_size: int
    examples: int = 0
    steps_per_epoch: int = 1

    def dataset(
        self, seed: int, first_step: int = 0, share: tuple[int, int] = (0, 1)
    ) -> Iterator[Batch]:
        random, size = np.random.default_rng(seed), self.batch_size

        def values(feature: Feature) -> Array:
            return random.integers(0, 2, (size, *feature.shape)).astype(feature.dtype)

        batch = Batch(
            inputs={name: values(f) for name, f in self.features.inputs.items()},
            targets={name: values(f) for name, f in self.features.outputs.items()},
            weights={name: np.full(size, 1 / size, np.float32) for name in self.features.outputs},
        )
        return itertools.repeat(batch)


def prepared_experiment(arguments: list[str]) -> tuple[Experiment, Prepared]:
    experiment = resolve_auto(
        compose_run(create_hydra().config_loader, Overrides.parse(arguments))
    ).experiment
    experiment.model.fetch()
    prepared = prepare(experiment)
    return experiment.sized(prepared.examples), prepared


def ready_model(arguments: list[str]) -> tuple[Experiment, "CompiledModel"]:
    experiment, prepared = prepared_experiment(arguments)
    hardware = runtime.connect(experiment.trainer)
    from tpuexp.training.session import Session

    return experiment, Session(hardware).start_stage(experiment, prepared)


def seconds_per_step(
    engine: "Engine", stream: Iterator[Batch], hparams: HParams, steps: int
) -> float:
    rows = step_hparams(replace(hparams, learning_rate=1e-5), steps, 0, steps)
    began = time.perf_counter()
    engine.train(stream, rows)
    return (time.perf_counter() - began) / steps


def report(label: str, engine: "Engine", batches: "BatchSource", hparams: HParams) -> None:
    stream = engine.stream(batches, 0, 0)
    first = seconds_per_step(engine, stream, hparams, 1)  # which traces and compiles
    steps = max(int(SECONDS / seconds_per_step(engine, stream, hparams, 3)), 3)
    later = seconds_per_step(engine, stream, hparams, steps)
    print(f"{label}: first step {first:.1f} s, then {1000 * later:.1f} ms a step")


def report_from_arrays(arguments: list[str]) -> None:
    experiment, prepared = prepared_experiment(arguments)
    trainer, hparams, features = experiment.trainer, experiment.hparams, prepared.features
    runtime.select_backend(trainer.environment())
    hardware = runtime.open_devices(trainer)
    if not hardware.jax_devices:
        sys.exit("--arrays needs trainer=jax.")
    from tpuexp.network.network import Network, NetworkSpec
    from tpuexp.training.engines.factory import create_engine
    from tpuexp.training.objective import Objective

    spec = NetworkSpec(
        experiment.model, features, hparams.unfreeze, hparams.train_batch_norm, hardware.precision
    )
    network = Network(spec, experiment.seed)
    network.set_dropout(hparams.dropout)
    engine = create_engine(Objective(network.parts, features), hardware, trainer.accumulate)
    engine.start(hparams.create_optimizer())
    report(
        hardware.description, engine, RandomBatches(features, hparams.examples_per_step), hparams
    )


if __name__ == "__main__":
    overrides = [argument for argument in sys.argv[1:] if argument != "--arrays"]
    if "--arrays" in sys.argv:
        report_from_arrays(overrides)
    else:
        for xla in ("false", "true"):
            experiment, model = ready_model([*overrides, f"trainer.xla={xla}"])
            report(f"xla={xla}", model.engine, model.loaders.training(), experiment.hparams)
