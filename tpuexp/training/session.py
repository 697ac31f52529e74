"""What a process keeps from one trial to the next: its devices and its recent compiled models."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import keras

from tpuexp.catalog.learner import Learner
from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment, check_batch_divides
from tpuexp.config.stages import Stage
from tpuexp.core.errors import ConfigError
from tpuexp.core.events import notify
from tpuexp.data.shards import Prepared
from tpuexp.network.initial_weights import load_initial_weights
from tpuexp.network.network import NetworkSpec
from tpuexp.runs.earlier import earlier_model
from tpuexp.training.compiled_model import CompiledModel
from tpuexp.training.engines.hosts import Hosts
from tpuexp.typing import Array

if TYPE_CHECKING:
    from tpuexp.training.engines.multi_worker import CommandChannel
    from tpuexp.training.packs.pack import Pack

# Limits on the models that the current trial does not use, since they hold device memory.
_MAX_IDLE_MODELS = 6
_MAX_IDLE_PARAMETERS = 100_000_000


class Session:
    def __init__(self, hardware: Hardware, channel: CommandChannel | None = None) -> None:
        """With a `channel`, this process is the chief of several workers."""
        self.hardware, self._channel = hardware, channel
        self.hosts = Hosts.of(hardware)
        self.has_idle_models = False
        self.pack: Pack | None = None
        """While this is set, the runs take turns, and train together where they can."""
        self._models: list[CompiledModel] = []  # the most recently used is last
        self._last_initial: tuple[object, list[Array]] | None = None
        description = hardware.description
        if hardware.xla:
            description += ", with XLA"
        if hardware.precision != "float32":
            description += f", in {hardware.precision}"
        notify(f"Device: {description}")

    def build(self, experiment: Experiment, prepared: Prepared, first_stage: int = 0) -> None:
        """Build the network of every remaining stage, so that a mistake shows before training."""
        if isinstance(experiment.model, Learner):  # which has no network until it is fitted
            experiment.check_against(prepared.features)
            return
        if self._channel:
            self._channel.send("build", first_stage, prepared.fold)
        check_batch_divides(experiment, self.hardware.replicas)
        experiment.check_against(prepared.features)
        if experiment.hparams.conv_widths and not experiment.hparams.initial_weights:
            notify("With hparams.conv_widths alone, every convolution starts at random.")
        self._evict_idle([self._spec(experiment, stage, prepared) for stage in experiment.stages])
        built = [(s, self._model(experiment, s, prepared)) for s in experiment.stages[first_stage:]]
        for (stage, model), (next_stage, next_model) in pairwise(built):
            if _weight_shapes(model) != _weight_shapes(next_model):
                raise ConfigError(
                    f"The weights of the stage {stage.name} do not fit the next: model "
                    f"{experiment.model.name} builds other layers for another image size.",
                    "Take a model that pools its last layer and has a set depth, or one size.",
                    key=(stage if stage.image_size else next_stage).key("image_size"),
                )
        if not first_stage:
            self._initial(experiment, built[0][1])

    def start_stage(
        self,
        experiment: Experiment,
        prepared: Prepared,
        stage: Stage | None = None,
        weights: Sequence[Array] = (),
    ) -> CompiledModel:
        """Return a model that is ready to train a stage, by default the last.

        `weights` are those that the previous stage left.
        """
        stage = stage or experiment.stages[-1]
        if self._channel:
            self._channel.send("start_stage", stage.number, weights)
        model = self._model(experiment, stage, prepared)
        model.reset(experiment, stage, prepared, weights or self._initial(experiment, model))
        return model

    def built_model(self, experiment: Experiment, prepared: Prepared) -> CompiledModel:
        """Return the last stage's model, in whatever state the previous run has left it."""
        return self._model(experiment, experiment.stages[-1], prepared)

    def layers(self) -> list[keras.Layer]:
        layers = []
        for model in self._models:
            layers += model.network.full_model._flatten_layers()
            layers += model.network.train_model._flatten_layers()
        return layers

    def clear(self) -> None:
        self.has_idle_models = False
        self._keep_only([])

    def _initial(self, experiment: Experiment, model: CompiledModel) -> Sequence[Array]:
        """Return `hparams.initial_weights` for this model. A sweep's trials load them once."""
        if not experiment.hparams.initial_weights:
            return ()
        earlier = earlier_model(experiment.hparams.initial_weights)
        key = model.network.spec, earlier.file, earlier.file.stat().st_mtime_ns
        if self._last_initial is None or self._last_initial[0] != key:
            self._last_initial = key, load_initial_weights(model.network, earlier)
        return self._last_initial[1]

    def _evict_idle(self, needed: list[NetworkSpec]) -> None:
        """Keep a few unneeded models, since a sweep comes back to the same ones again and again."""
        in_use = [model for model in self._models if model.network.spec in needed]
        idle = [model for model in self._models if model not in in_use][-_MAX_IDLE_MODELS:]
        while sum(model.network.parameters for model in idle) > _MAX_IDLE_PARAMETERS:
            del idle[0]
        self.has_idle_models = bool(idle)
        self._keep_only(idle + in_use)

    def _model(self, experiment: Experiment, stage: Stage, prepared: Prepared) -> CompiledModel:
        spec = self._spec(experiment, stage, prepared)
        model = next((model for model in self._models if model.network.spec == spec), None)
        if model:
            self._models.remove(model)
        else:
            with stage.annotating_errors():
                model = CompiledModel(spec, experiment.seed, self.hardware, self._channel)
        self._models.append(model)
        return model

    def _spec(self, experiment: Experiment, stage: Stage, prepared: Prepared) -> NetworkSpec:
        return NetworkSpec(
            model=experiment.model,
            features=prepared.features.at_size(stage.image_size),
            unfreeze=stage.hparams.unfreeze,
            train_batch_norm=stage.hparams.train_batch_norm,
            precision=self.hardware.precision,
            conv_widths=tuple(experiment.hparams.conv_widths or ()),
        )

    def _keep_only(self, models: list[CompiledModel]) -> None:
        has_dropped, self._models = len(models) < len(self._models), models
        if has_dropped:
            keras.backend.clear_session(free_memory=False)
            gc.collect()


def _weight_shapes(model: CompiledModel) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in model.network.full_model.weights]
