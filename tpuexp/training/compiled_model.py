"""One network, with its traces and pipelines, made ready for one stage after another."""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import Flips
from tpuexp.config.stages import Stage
from tpuexp.core.events import Task, notify
from tpuexp.data.shards import Prepared
from tpuexp.network.network import Network, NetworkSpec
from tpuexp.training.callbacks.pruning import prunable
from tpuexp.training.costs import latency_ms
from tpuexp.training.data_loaders import DataLoaders, Pipelines
from tpuexp.training.engines.base import Arrays, Engine
from tpuexp.training.engines.multi_worker import ChiefEngine, CommandChannel
from tpuexp.training.engines.parameter_server import ServerEngine
from tpuexp.training.engines.tf_engine import TensorFlowEngine
from tpuexp.training.frozen_outputs import FrozenOutputs
from tpuexp.training.objective import Objective


class CompiledModel:
    engine: Engine
    feed: DataLoaders

    def __init__(
        self, spec: NetworkSpec, seed: int, hardware: Hardware, orders: CommandChannel | None
    ) -> None:
        self._hardware, self._orders = hardware, orders
        with Task("Building the model"), hardware.strategy.scope():
            self.network = network = Network(spec, seed)
        notify(f"Model: {spec.model.name}, {network.describe()}")
        self._seed, self._initial = seed, _values(network.train_model.variables)
        self._initial_frozen = self._frozen_now = _values(network.frozen_weights)
        self._frozen_outputs = FrozenOutputs(network, hardware) if network.frozen else None
        self._engines: dict[tuple[bool, int, frozenset[int]], Engine] = {}
        self._pruned: frozenset[int] = frozenset()
        self._pipelines = Pipelines()
        self._latency_ms: dict[Flips, float] = {}

    def reset(
        self, experiment: Experiment, stage: Stage, prepared: Prepared, carried: Arrays
    ) -> None:
        """To the seed's weights, or to those that the stage before has `carried` over."""
        network = self.network
        if experiment.seed != self._seed:
            # Only the initializers know a seed's weights, so a twin is built, and never traced.
            twin = Network(network.spec, experiment.seed)
            self._seed, self._initial = experiment.seed, _values(twin.train_model.variables)
            self._initial_frozen = _values(twin.frozen_weights)
        given = dict(zip(map(id, network.full_model.weights), carried, strict=False))
        self._set_frozen(_replaced(network.frozen_weights, self._initial_frozen, given))
        self.feed = DataLoaders(
            experiment, stage, prepared, self._frozen_outputs, self._pipelines, self._hardware
        )
        prune = stage.hparams.prune
        self._pruned = frozenset(
            prunable(network.train_model, prune.pattern) if prune.is_on else ()
        )
        kind = self.feed.is_cached, experiment.trainer.accumulate, self._pruned
        if kind not in self._engines:
            self._engines[kind] = self.engine_for(self.objective, experiment.trainer.accumulate)
        self.engine = self._engines[kind]
        self.engine.set_weights(_replaced(network.train_model.variables, self._initial, given))
        self.engine.set_slots(None)
        network.set_dropout(stage.hparams.dropout)

    def latency_ms(self, flips: Flips) -> float:
        if flips not in self._latency_ms:
            self._latency_ms[flips] = latency_ms(
                self.network.inference_model(flips), self._hardware
            )
        return self._latency_ms[flips]

    @property
    def objective(self) -> Objective:
        """Without the frozen parts, if their outputs are cached."""
        network = self.network
        parts = replace(network.parts, frozen={}) if self.feed.is_cached else network.parts
        return Objective(parts, network.features, self._pruned)

    def _set_frozen(self, values: Arrays) -> None:
        pairs = zip(values, self._frozen_now, strict=True)
        if self._frozen_outputs and not all(a is b or np.array_equal(a, b) for a, b in pairs):
            for variable, value in zip(self.network.frozen_weights, values, strict=True):
                variable.assign(value)
            self._frozen_now = values
            self._frozen_outputs.weights_changed()

    def engine_for(self, objective: Objective, pieces: int) -> Engine:
        hardware = self._hardware
        arguments = objective, hardware, pieces
        if hardware.jax_devices:
            from tpuexp.training.engines.jax_engine import JaxEngine

            return JaxEngine(*arguments)
        if isinstance(hardware.strategy, tf.distribute.ParameterServerStrategy):
            return ServerEngine(*arguments)
        return (
            ChiefEngine(*arguments, self._orders) if self._orders else TensorFlowEngine(*arguments)
        )


def _values(variables: list[Any]) -> Arrays:
    return [np.array(variable.numpy()) for variable in variables]


def _replaced(variables: list[Any], values: Arrays, given: dict[int, Any]) -> Arrays:
    return [given.get(id(v), value) for v, value in zip(variables, values, strict=True)]
