"""A stage's batches: from the shards, or from the cached output of the network's frozen part."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import TypeVar, cast

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import FLIPS
from tpuexp.config.stages import Stage
from tpuexp.core.context import timed
from tpuexp.core.events import notify
from tpuexp.data.batches import EvaluationBatches, FlippedBatches, TrainingBatches
from tpuexp.data.in_memory import InMemoryBatches, fits_in_memory
from tpuexp.data.shards import Prepared, Split
from tpuexp.data.views import View, count_views
from tpuexp.training.engines.base import transforms_in_step
from tpuexp.training.engines.hosts import Hosts
from tpuexp.training.frozen_outputs import FrozenOutputs

Pipeline = TypeVar("Pipeline")
_PIPELINES_KEPT = 10


class PipelineCache:
    """Keeps the most recently used `tf.data` pipelines, since making one traces its functions."""

    def __init__(self) -> None:
        self._pipelines: dict[str, object] = {}

    def get(self, kind: Callable[..., Pipeline], split: Split, *settings: object) -> Pipeline:
        key = repr((kind, split.files, split.image_size, settings))
        with timed("tracing"):
            pipeline = self._pipelines.pop(key, None) or kind(split, *settings)
        self._pipelines[key] = pipeline
        if len(self._pipelines) > _PIPELINES_KEPT:
            del self._pipelines[next(iter(self._pipelines))]
        return cast(Pipeline, pipeline)


class DataLoaders:
    def __init__(
        self,
        experiment: Experiment,
        stage: Stage,
        prepared: Prepared,
        frozen: FrozenOutputs | None,
        pipelines: PipelineCache,
        hardware: Hardware,
    ) -> None:
        self._in_step, self._hosts = transforms_in_step(hardware), Hosts.of(hardware)
        # A TensorFlow replica mixes its own examples, and one alone would have no partner.
        has_one_each = (
            stage.hparams.examples_per_step == hardware.replicas and not hardware.jax_devices
        )
        self._trains_in_step = self._in_step and not (has_one_each and stage.hparams.augment.mixes)
        # Scores do not depend on the batch size, and a CPU may convolve one example very slowly.
        self._scoring_batch_size = max(stage.hparams.examples_per_step, 2 * hardware.replicas)
        self._hparams, self._frozen, self._pipelines = stage.hparams, frozen, pipelines
        self._splits = {
            name: replace(split, image_size=stage.image_size)
            for name, split in prepared.splits.items()
            if split.labelled
        }
        self._train_splits, self._scored_splits = ["train"], ["validation"]
        if experiment.problem.train_on_validation:
            self._train_splits.append("validation")
        if stage.is_last and "test" in self._splits:
            self._scored_splits.append("test")
        # In memory the examples come in another order, which neither a stored run nor the choice
        # to cache frozen output may change.
        is_new = experiment.problem.data_rules > 1
        self._may_keep_in_memory = is_new and not (frozen or stage.hparams.augment.is_on)
        self._views = count_views(stage.hparams)
        if frozen and (reason := self._why_not_cached(frozen, experiment.trainer.cache_gb)):
            notify(f"The frozen blocks run in every step, to the same result: {reason}.")
            self._frozen = None

    @property
    def is_cached(self) -> bool:
        return self._frozen is not None

    def training(self) -> TrainingBatches | InMemoryBatches:
        hparams = self._hparams
        copies = [
            reduce(Split.joined, (self._split(name, view) for name in self._train_splits))
            for view in (self._training_views() if self._frozen else [View()])
        ]
        weights = {n: f.class_weights(hparams) for n, f in copies[0].features.outputs.items()}
        if self._may_keep_in_memory and fits_in_memory(copies[0]):
            return self._pipelines.get(
                InMemoryBatches, copies[0], hparams.examples_per_step, weights
            )
        settings = hparams.examples_per_step, hparams.augment, weights, self._views
        files = [copy.files for copy in copies]
        return self._pipelines.get(
            TrainingBatches, copies[0], *settings, files, self._trains_in_step
        )

    def evaluation(self, name: str) -> FlippedBatches:
        size, where = self._scoring_batch_size, (self._in_step, self._hosts.share)
        return FlippedBatches(
            [
                self._pipelines.get(EvaluationBatches, self._split(name, view), size, view, *where)
                for view in map(View, FLIPS[self._hparams.test_flips])
            ]
        )

    def _why_not_cached(self, frozen: FrozenOutputs, budget_gb: float) -> str:
        """Return why the frozen output cannot be cached. It is empty if it can be."""
        augment = self._hparams.augment
        if augment.mixes and frozen.varies_with_augmentation:
            return "mixup and cutmix differ from batch to batch"
        if augment.is_on and frozen.varies_with_augmentation and not self._views:
            return "hparams.augment.views is fresh"
        wanted = [
            (self._splits[n], view) for n in self._train_splits for view in self._training_views()
        ]
        flips = FLIPS[self._hparams.test_flips]
        wanted += [
            (self._splits[name], View(axes)) for name in self._scored_splits for axes in flips
        ]
        own = frozen.why_not_cached(wanted, budget_gb)
        if not self._hosts.any(bool(own)):
            return ""
        return own or "another host has no room for their output"

    def _training_views(self) -> list[View]:
        augmentation = self._hparams.augment.of_one_example
        return [View((), augmentation, number) for number in range(self._views or 0)] or [View()]

    def _split(self, name: str, view: View) -> Split:
        if not self._frozen:
            return self._splits[name]
        label = f"{name}, flipped" if view.flipped else name
        if view.augmentation:
            label += f", view {view.number + 1} of {self._views}"
        return self._frozen.cached_split(self._splits[name], view, label)
