"""What a process keeps from one trial to the next: the network, its traces and its pipelines."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment, check_batch_divides
from tpuexp.data.batches import EvaluationBatches, TrainingBatches
from tpuexp.data.shards import Prepared, Split
from tpuexp.events import Task, notify
from tpuexp.training.engine import Arrays, Engine
from tpuexp.training.frozen_outputs import FrozenOutputs, is_worth_caching
from tpuexp.training.network import Blueprint, Network
from tpuexp.training.objective import Objective
from tpuexp.training.runners import runner
from tpuexp.training.server_engine import ServerEngine
from tpuexp.training.team import ChiefEngine, Orders
from tpuexp.training.tf_engine import TensorFlowEngine

Kept = TypeVar("Kept")
_PIPELINES_KEPT = 6
_LATENCY_CALLS = 30


class Session:
    def __init__(self, hardware: Hardware, orders: Orders | None = None) -> None:
        """With `orders`, this is the chief of several workers."""
        self.hardware, self._orders = hardware, orders
        precision = f", in {hardware.precision}" * (hardware.precision != "float32")
        notify(f"Device: {hardware.description}{', with XLA' * hardware.xla}{precision}")
        self._bench: Bench | None = None

    def bench_for(self, experiment: Experiment, prepared: Prepared) -> "Bench":
        """A network with this experiment's initial weights. It is built only if it must be."""
        hparams = experiment.hparams
        check_batch_divides(experiment, self.hardware.replicas)
        experiment.check_against(prepared.features)
        blueprint = Blueprint(
            experiment.model,
            prepared.features,
            hparams.unfreeze,
            hparams.train_batch_norm,
            self.hardware.precision,
        )
        if self._bench is None or self._bench.network.blueprint != blueprint:
            self.discard()
            self._bench = Bench(blueprint, experiment.seed, self.hardware, self._orders)
        self._bench.reset(experiment, prepared)
        return self._bench

    def discard(self) -> None:
        if self._bench is not None:
            self._bench = None
            keras.backend.clear_session(free_memory=False)
            gc.collect()


class Bench:
    """One network, ready for a trial."""

    engine: Engine

    def __init__(
        self, blueprint: Blueprint, seed: int, hardware: Hardware, orders: Orders | None
    ) -> None:
        self._hardware, self._orders = hardware, orders
        with Task("Building the model"), hardware.strategy.scope():
            self.network = Network(blueprint, seed)
        notify(f"Model: {blueprint.model.name}, {self.network.describe()}")
        self._seed, self._initial = seed, _values(self.network.trained)
        self._engines: dict[tuple[bool, int], Engine] = {}
        self._frozen_outputs: FrozenOutputs | None = None
        self._pipelines: dict[Any, Any] = {}
        self._latency_ms: float | None = None

    def reset(self, experiment: Experiment, prepared: Prepared) -> None:
        self._experiment, self._prepared = experiment, prepared
        if experiment.seed != self._seed:
            self._reseed(experiment.seed)
        is_small = is_worth_caching(self.network, sum(prepared.examples.values()))
        self._is_cached = is_small and not experiment.hparams.augment.is_on
        kind = self._is_cached, experiment.trainer.accumulate
        if kind not in self._engines:
            self._engines = {kind: self._new_engine()}
        self.engine = self._engines[kind]
        self.engine.set_weights(self._initial)
        self.engine.set_slots(None)
        self.network.set_dropout(experiment.hparams.dropout)

    def training_batches(self) -> TrainingBatches:
        hparams = self._experiment.hparams
        split = self._split("train")
        if self._experiment.problem.train_on_validation:
            split = split.joined(self._split("validation"))
        weights = {n: f.class_weights(hparams) for n, f in split.features.outputs.items()}
        settings = (hparams.batch_size, hparams.augment, weights)
        return self._kept(repr((split.files, settings)), lambda: TrainingBatches(split, *settings))

    def evaluation_batches(self, name: str) -> EvaluationBatches:
        split, size = self._split(name), self._experiment.hparams.batch_size
        return self._kept((split.files, size), lambda: EvaluationBatches(split, size))

    def latency_ms(self) -> float:
        """The median time of the whole network on one example for each replica."""
        if self._latency_ms is None:
            whole, rows = self.network.whole, self._hardware.replicas
            run = runner(lambda x: whole(x, training=False), self._hardware, whole.variables)
            inputs = keras.tree.map_structure(
                lambda x: keras.ops.zeros((rows, *x.shape[1:]), x.dtype), whole.input
            )
            ends = []
            for _ in range(_LATENCY_CALLS):
                run(inputs)
                ends.append(time.perf_counter())
            self._latency_ms = 1000 * float(statistics.median(np.diff(ends)))
        return self._latency_ms

    @property
    def objective(self) -> Objective:
        """Without the frozen parts, if their outputs are cached."""
        network = self.network
        views = replace(network.views, frozen={}) if self._is_cached else network.views
        return Objective(views, network.features)

    def _new_engine(self) -> Engine:
        hardware, pieces = self._hardware, self._experiment.trainer.accumulate
        arguments = self.objective, hardware, pieces
        if hardware.jax_devices:
            from tpuexp.training.jax_engine import JaxEngine

            return JaxEngine(*arguments)
        if isinstance(hardware.strategy, tf.distribute.ParameterServerStrategy):
            return ServerEngine(*arguments)
        return (
            ChiefEngine(*arguments, self._orders) if self._orders else TensorFlowEngine(*arguments)
        )

    def _split(self, name: str) -> Split:
        split = self._prepared.splits[name]
        if not self._is_cached:
            return split
        if self._frozen_outputs is None:
            self._frozen_outputs = FrozenOutputs(self.network, self._hardware)
        return self._frozen_outputs.of(split, name)

    def _reseed(self, seed: int) -> None:
        # Only the initializers know a seed's weights, so a twin is built, and never traced.
        twin = Network(self.network.blueprint, seed)
        self._seed, self._initial = seed, _values(twin.trained)
        for name, part in self.network.frozen.items():
            part.set_weights(twin.frozen[name].get_weights())
        if self._frozen_outputs:
            self._frozen_outputs.weights_changed()

    def _kept(self, key: Any, make: Callable[[], Kept]) -> Kept:
        kept: Kept = self._pipelines.pop(key, None) or make()
        self._pipelines[key] = kept
        if len(self._pipelines) > _PIPELINES_KEPT:
            del self._pipelines[next(iter(self._pipelines))]
        return kept


def _values(model: Any) -> Arrays:
    return [np.array(variable.numpy()) for variable in model.variables]
