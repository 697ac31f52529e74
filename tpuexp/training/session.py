"""What a process keeps from one trial to the next: a bench for each stage's network."""

import gc
from itertools import pairwise
from pathlib import Path

import keras

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment, check_batch_divides
from tpuexp.config.stages import Stage
from tpuexp.data.shards import Prepared
from tpuexp.errors import ConfigError
from tpuexp.events import notify
from tpuexp.training.bench import Bench
from tpuexp.training.engine import Arrays
from tpuexp.training.network import Blueprint
from tpuexp.training.saved import weights_for
from tpuexp.training.team import Orders, packed


class Session:
    def __init__(self, hardware: Hardware, orders: Orders | None = None) -> None:
        """With `orders`, this is the chief of several workers."""
        self.hardware, self._orders = hardware, orders
        precision = f", in {hardware.precision}" * (hardware.precision != "float32")
        notify(f"Device: {hardware.description}{', with XLA' * hardware.xla}{precision}")
        self._benches: list[Bench] = []

    def build(self, experiment: Experiment, prepared: Prepared, first: int = 0) -> None:
        """The networks of the stages from `first` on, so that a mistake shows before training."""
        if self._orders:
            self._orders.send("build", first)
        check_batch_divides(experiment, self.hardware.replicas)
        experiment.check_against(prepared.features)
        if experiment.hparams.conv_widths and not experiment.hparams.initial_weights:
            notify("With hparams.conv_widths alone, every convolution starts at random.")
        wanted = [self._blueprint(experiment, stage, prepared) for stage in experiment.stages]
        self._keep_only([b for b in self._benches if b.network.blueprint in wanted])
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
    ) -> Bench:
        """A network with the first weights of a stage, by default the last."""
        stage = stage or experiment.stages[-1]
        if self._orders:
            self._orders.send("stage", stage.number, packed(carried or []))
        bench = self._bench(experiment, stage, prepared)
        if (file := experiment.hparams.initial_weights) and not carried:
            carried = weights_for(bench.network, Path(file))
        bench.reset(experiment, stage, prepared, carried or [])
        return bench

    def discard(self) -> None:
        self._keep_only([])

    def _bench(self, experiment: Experiment, stage: Stage, prepared: Prepared) -> Bench:
        blueprint = self._blueprint(experiment, stage, prepared)
        for bench in self._benches:
            if bench.network.blueprint == blueprint:
                return bench
        with stage.naming_itself():
            self._benches.append(Bench(blueprint, experiment.seed, self.hardware, self._orders))
        return self._benches[-1]

    def _blueprint(self, experiment: Experiment, stage: Stage, prepared: Prepared) -> Blueprint:
        return Blueprint(
            experiment.model,
            prepared.features.at_size(stage.image_size),
            stage.hparams.unfreeze,
            stage.hparams.train_batch_norm,
            self.hardware.precision,
            tuple(experiment.hparams.conv_widths or ()),
        )

    def _keep_only(self, benches: list[Bench]) -> None:
        if len(benches) < len(self._benches):
            self._benches = benches
            keras.backend.clear_session(free_memory=False)
            gc.collect()


def _shapes(bench: Bench) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in bench.network.whole.weights]
