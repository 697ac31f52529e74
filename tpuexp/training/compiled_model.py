"""One network with its compiled steps and input pipelines, which stages and trials reuse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import keras
import numpy as np

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import Flips
from tpuexp.config.stages import Stage
from tpuexp.core.events import Task, notify
from tpuexp.data.shards import Prepared
from tpuexp.network.network import Network, NetworkSpec
from tpuexp.training.callbacks.weight_pruning import prunable_weights
from tpuexp.training.costs import latency_ms
from tpuexp.training.data_loaders import DataLoaders, PipelineCache
from tpuexp.training.engines.base import Engine
from tpuexp.training.engines.factory import create_engine
from tpuexp.training.frozen_outputs import FrozenOutputs
from tpuexp.training.objective import Objective
from tpuexp.typing import Array

if TYPE_CHECKING:
    from tpuexp.training.engines.multi_worker import CommandChannel
    from tpuexp.training.packs.stack import Stack


class CompiledModel:
    # `reset` sets these three for each stage.
    loaders: DataLoaders
    objective: Objective
    engine: Engine

    def __init__(
        self, spec: NetworkSpec, seed: int, hardware: Hardware, channel: CommandChannel | None
    ) -> None:
        self._hardware, self._channel = hardware, channel
        with Task("Building the model"), hardware.scope():
            self.network = network = Network(spec, seed)
        notify(f"Model: {spec.model.name}, {network.describe()}")
        self._remember_initial_weights(network, seed)
        self._current_frozen = self._initial_frozen
        self._frozen_outputs = FrozenOutputs(network, hardware) if network.frozen else None
        self._engines: dict[tuple[bool, int, frozenset[int]], Engine] = {}
        self._pipelines = PipelineCache()
        self.stacks: dict[str, Stack | None] = {}
        """The compiled steps of its packs. None records that its runs train one at a time."""
        self._latency_ms: dict[Flips, float] = {}

    def reset(
        self, experiment: Experiment, stage: Stage, prepared: Prepared, weights: Sequence[Array]
    ) -> None:
        """Get ready to train a stage, from the full model's `weights` or else from the seed's."""
        network, hparams = self.network, stage.hparams
        if experiment.seed != self._seed:
            # Only the initializers know a seed's weights, so a twin is built but never compiled.
            self._remember_initial_weights(Network(network.spec, experiment.seed), experiment.seed)
        given = dict(zip(map(id, network.full_model.weights), weights, strict=False))
        self._set_frozen(_override(network.frozen_weights, self._initial_frozen, given))
        self.loaders = DataLoaders(
            experiment, stage, prepared, self._frozen_outputs, self._pipelines, self._hardware
        )
        pruned: frozenset[int] = frozenset()
        if hparams.prune.is_on:
            pruned = frozenset(prunable_weights(network.train_model, hparams.prune.pattern))
        # If their outputs are cached, the frozen parts are no longer part of the step.
        parts = replace(network.parts, frozen={}) if self.loaders.is_cached else network.parts
        self.objective = Objective(parts, network.features, pruned)
        micro_batches = experiment.trainer.accumulate
        key = self.loaders.is_cached, micro_batches, pruned
        if key not in self._engines:
            engine = create_engine(self.objective, self._hardware, micro_batches, self._channel)
            self._engines[key] = engine
        self.engine = self._engines[key]
        self.engine.set_weights(_override(network.train_model.variables, self._initial, given))
        self.engine.start(hparams.create_optimizer(), averages=hparams.averages_weights)
        network.set_dropout(hparams.dropout)

    def latency_ms(self, flips: Flips) -> float:
        if flips not in self._latency_ms:
            model = self.network.inference_model(flips)
            self._latency_ms[flips] = latency_ms(model, self._hardware)
        return self._latency_ms[flips]

    def _remember_initial_weights(self, network: Network, seed: int) -> None:
        self._seed = seed
        self._initial = [np.array(v.numpy()) for v in network.train_model.variables]
        self._initial_frozen = [np.array(v.numpy()) for v in network.frozen_weights]

    def _set_frozen(self, values: list[Array]) -> None:
        pairs = zip(values, self._current_frozen, strict=True)
        if self._frozen_outputs and not all(a is b or np.array_equal(a, b) for a, b in pairs):
            for variable, value in zip(self.network.frozen_weights, values, strict=True):
                variable.assign(value)
            self._current_frozen = values
            self._frozen_outputs.update_digest()


def _override(
    variables: Sequence[keras.Variable], defaults: Sequence[Array], given: dict[int, Array]
) -> list[Array]:
    return [given.get(id(v), default) for v, default in zip(variables, defaults, strict=True)]
