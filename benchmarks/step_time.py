"""The time of one train step. The choice that `trainer.xla=auto` makes rests on it.

    python benchmarks/step_time.py [KEY=VALUE ...]
    python benchmarks/step_time.py --arrays [--packs] trainer=jax [KEY=VALUE ...]

The first times the step with and without XLA, fed by `tf.data`. The second feeds the JAX step one
batch of random arrays again and again, and so runs on a machine that has no TensorFlow. With
`--packs` it also times the step of packs of several sizes.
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
PACKS, PACK_STEPS = (1, 8, 64, 256), 32


@dataclass(eq=False)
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


def report_packs(engine: "Engine", batches: "BatchSource", hparams: HParams, replicas: int) -> None:
    from tpuexp.training.engines.stacked import Stacking
    from tpuexp.training.packs.batches import DeviceBatches, Stream
    from tpuexp.training.packs.stack import MemberState, Stack

    rows = step_hparams(replace(hparams, learning_rate=1e-5), PACK_STEPS, 0, PACK_STEPS)
    for width in (size * replicas for size in PACKS):
        stack = Stack.of(engine, Stacking(width, True, True), PACK_STEPS, replicas)
        stream, place = Stream(batches, 0, 0), stack.steps.place_shared
        given = DeviceBatches().training(stream, PACK_STEPS, PACK_STEPS, place)
        members, seconds = [MemberState.of(engine.copy_of_state())] * width, []
        for _ in range(4):
            began = time.perf_counter()
            members = [state for state, _ in stack.train(members, [given] * width, [rows] * width)]
            seconds.append(time.perf_counter() - began)
        later = 1000 * min(seconds[1:]) / PACK_STEPS
        print(f"a pack of {width}: first call {seconds[0]:.1f} s, then {later:.2f} ms a step")


def report_from_arrays(arguments: list[str], *, packs: bool) -> None:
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
    batches = RandomBatches(features, hparams.examples_per_step)
    report(hardware.description, engine, batches, hparams)
    if packs:
        report_packs(engine, batches, hparams, hardware.replicas)


if __name__ == "__main__":
    overrides = [argument for argument in sys.argv[1:] if not argument.startswith("--")]
    if "--arrays" in sys.argv:
        report_from_arrays(overrides, packs="--packs" in sys.argv)
    else:
        for xla in ("false", "true"):
            experiment, model = ready_model([*overrides, f"trainer.xla={xla}"])
            report(f"xla={xla}", model.engine, model.loaders.training(), experiment.hparams)
