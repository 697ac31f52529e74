"""A stage's batches: from the shards, or from the cached output of the network's frozen part."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import FLIPS
from tpuexp.config.stages import Stage
from tpuexp.core.context import timed
from tpuexp.core.events import notify
from tpuexp.data.batches import EvaluationBatches, FlippedBatches, TrainingBatches
from tpuexp.data.shards import Prepared, Split
from tpuexp.data.views import View, count_views
from tpuexp.training.engines.hosts import Hosts
from tpuexp.training.engines.runners import transforms_in_step
from tpuexp.training.frozen_outputs import FrozenOutputs

Kept = TypeVar("Kept")
_PIPELINES_KEPT = 10


class Pipelines:
    """The few that were used last, since making one traces its functions."""

    def __init__(self) -> None:
        self._kept: dict[str, Any] = {}

    def get(self, kind: Callable[..., Kept], split: Split, *settings: Any) -> Kept:
        key = repr((kind, split.files, split.image_size, settings))
        with timed("tracing"):
            kept: Kept = self._kept.pop(key, None) or kind(split, *settings)
        self._kept[key] = kept
        if len(self._kept) > _PIPELINES_KEPT:
            del self._kept[next(iter(self._kept))]
        return kept


class DataLoaders:
    def __init__(
        self,
        experiment: Experiment,
        stage: Stage,
        prepared: Prepared,
        frozen: FrozenOutputs | None,
        pipelines: Pipelines,
        hardware: Hardware,
    ) -> None:
        self._in_step, self._hosts = transforms_in_step(hardware), Hosts.of(hardware)
        # A TensorFlow replica mixes its own examples, and one alone would have no partner.
        is_lone = stage.hparams.batch_size == hardware.replicas and not hardware.jax_devices
        self._trains_in_step = self._in_step and not (is_lone and stage.hparams.augment.mixes)
        self._hparams, self._frozen, self._pipelines = stage.hparams, frozen, pipelines
        self._splits = {
            name: replace(split, image_size=stage.image_size)
            for name, split in prepared.splits.items()
            if split.labelled
        }
        self._trained_on = ["train", *["validation"] * experiment.problem.train_on_validation]
        self._scored = ["validation", *["test"] * (stage.is_last and "test" in self._splits)]
        self._views = count_views(stage.hparams)
        if frozen and (obstacle := self._obstacle(frozen, experiment.trainer.cache_gb)):
            notify(f"The frozen blocks run in every step, to the same result: {obstacle}.")
            self._frozen = None

    @property
    def is_cached(self) -> bool:
        return self._frozen is not None

    def training(self) -> TrainingBatches:
        hparams = self._hparams
        copies = [
            reduce(Split.joined, (self._split(name, view) for name in self._trained_on))
            for view in (self._training_views() if self._frozen else [View()])
        ]
        weights = {n: f.class_weights(hparams) for n, f in copies[0].features.outputs.items()}
        settings = hparams.batch_size, hparams.augment, weights, self._views
        files = [copy.files for copy in copies]
        return self._pipelines.get(
            TrainingBatches, copies[0], *settings, files, self._trains_in_step
        )

    def evaluation(self, name: str) -> FlippedBatches:
        size, where = self._hparams.batch_size, (self._in_step, self._hosts.share)
        return FlippedBatches(
            [
                self._pipelines.get(EvaluationBatches, self._split(name, view), size, view, *where)
                for view in map(View, FLIPS[self._hparams.test_flips])
            ]
        )

    def _obstacle(self, frozen: FrozenOutputs, budget_gb: float) -> str:
        augment = self._hparams.augment
        if augment.mixes and frozen.varies_with_augmentation:
            return "mixup and cutmix differ from batch to batch"
        if augment.is_on and frozen.varies_with_augmentation and not self._views:
            return "hparams.augment.views is fresh"
        wanted = [
            (self._splits[n], view) for n in self._trained_on for view in self._training_views()
        ]
        flips = FLIPS[self._hparams.test_flips]
        wanted += [(self._splits[name], View(axes)) for name in self._scored for axes in flips]
        own = frozen.obstacle(wanted, budget_gb)
        if not self._hosts.any(bool(own)):
            return ""
        return own or "another host has no room for their output"

    def _training_views(self) -> list[View]:
        augmentation = self._hparams.augment.of_one_example
        return [View((), augmentation, number) for number in range(self._views or 0)] or [View()]

    def _split(self, name: str, view: View) -> Split:
        if not self._frozen:
            return self._splits[name]
        label = name + ", flipped" * bool(view.flipped)
        label += f", view {view.number + 1} of {self._views}" * bool(view.augmentation)
        return self._frozen.of(self._splits[name], view, label)
