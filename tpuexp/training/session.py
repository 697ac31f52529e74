"""What a process keeps from one trial to the next: a bench for each recent network."""

import gc
from itertools import pairwise
from pathlib import Path
from typing import Any

import keras

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment, check_batch_divides
from tpuexp.config.stages import Stage
from tpuexp.core.errors import ConfigError
from tpuexp.core.events import notify
from tpuexp.data.shards import Prepared
from tpuexp.network.network import NetworkSpec
from tpuexp.network.saved import load_initial_weights
from tpuexp.training.compiled_model import CompiledModel
from tpuexp.training.engines.base import Arrays
from tpuexp.training.engines.hosts import Hosts
from tpuexp.training.engines.multi_worker import CommandChannel, packed

# Of the networks that the current trial does not use. They hold their memory on the device.
_MOST_IDLE = 6
_MOST_IDLE_PARAMETERS = 100_000_000


class Session:
    def __init__(self, hardware: Hardware, orders: CommandChannel | None = None) -> None:
        """With `orders`, this is the chief of several workers."""
        self.hardware, self._orders = hardware, orders
        precision = f", in {hardware.precision}" * (hardware.precision != "float32")
        notify(f"Device: {hardware.description}{', with XLA' * hardware.xla}{precision}")
        self.hosts = Hosts.of(hardware)
        self._benches: list[CompiledModel] = []  # the last was used last
        self.has_idle_networks = False

    def build(self, experiment: Experiment, prepared: Prepared, first: int = 0) -> None:
        """The networks of the stages from `first` on, so that a mistake shows before training."""
        if self._orders:
            self._orders.send("build", first)
        check_batch_divides(experiment, self.hardware.replicas)
        experiment.check_against(prepared.features)
        if experiment.hparams.conv_widths and not experiment.hparams.initial_weights:
            notify("With hparams.conv_widths alone, every convolution starts at random.")
        wanted = [self._spec(experiment, stage, prepared) for stage in experiment.stages]
        self._make_room(wanted)
        built = [(s, self._bench(experiment, s, prepared)) for s in experiment.stages[first:]]
        for (stage, bench), (later, later_bench) in pairwise(built):
            if _shapes(bench) != _shapes(later_bench):
                raise ConfigError(
                    f"The weights of the stage {stage.name} do not fit the next: model "
                    f"{experiment.model.name} builds other layers for another image size.",
                    "Take a model that pools its last layer and has a set depth, or one size.",
                    key=(stage if stage.image_size else later).key("image_size"),
                )

    def bench_for(
        self,
        experiment: Experiment,
        prepared: Prepared,
        stage: Stage | None = None,
        carried: Arrays | None = None,
    ) -> CompiledModel:
        """A network with the first weights of a stage, by default the last."""
        stage = stage or experiment.stages[-1]
        if self._orders:
            self._orders.send("stage", stage.number, packed(carried or []))
        bench = self._bench(experiment, stage, prepared)
        if (file := experiment.hparams.initial_weights) and not carried:
            carried = load_initial_weights(bench.network, Path(file))
        bench.reset(experiment, stage, prepared, carried or [])
        return bench

    def layers(self) -> list[Any]:
        networks = (bench.network for bench in self._benches)
        models = (
            model for network in networks for model in (network.full_model, network.train_model)
        )
        return [layer for model in models for layer in model._flatten_layers()]

    def discard(self) -> None:
        self.has_idle_networks = False
        self._keep_only([])

    def _make_room(self, wanted: list[NetworkSpec]) -> None:
        """A sweep comes back to a few networks again and again, and each is compiled only once."""
        idle = [bench for bench in self._benches if bench.network.spec not in wanted]
        used = [bench for bench in self._benches if bench not in idle]
        del idle[:-_MOST_IDLE]
        while sum(bench.network.parameters for bench in idle) > _MOST_IDLE_PARAMETERS:
            del idle[0]
        self.has_idle_networks = bool(idle)
        self._keep_only(idle + used)

    def _bench(self, experiment: Experiment, stage: Stage, prepared: Prepared) -> CompiledModel:
        spec = self._spec(experiment, stage, prepared)
        for bench in self._benches:
            if bench.network.spec == spec:
                self._benches.remove(bench)
                self._benches.append(bench)
                return bench
        with stage.annotating_errors():
            self._benches.append(CompiledModel(spec, experiment.seed, self.hardware, self._orders))
        return self._benches[-1]

    def _spec(self, experiment: Experiment, stage: Stage, prepared: Prepared) -> NetworkSpec:
        return NetworkSpec(
            experiment.model,
            prepared.features.at_size(stage.image_size),
            stage.hparams.unfreeze,
            stage.hparams.train_batch_norm,
            self.hardware.precision,
            tuple(experiment.hparams.conv_widths or ()),
        )

    def _keep_only(self, benches: list[CompiledModel]) -> None:
        has_dropped, self._benches = len(benches) < len(self._benches), benches
        if has_dropped:
            keras.backend.clear_session(free_memory=False)
            gc.collect()


def _shapes(bench: CompiledModel) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in bench.network.full_model.weights]
