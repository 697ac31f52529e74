"""Builds the steps that a JAX run would compile, from shapes alone: no example is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import FLIPS
from tpuexp.config.stages import Stage
from tpuexp.data.batches import EvaluationBatches, TrainingBatches
from tpuexp.data.shards import Prepared
from tpuexp.data.views import View, count_views
from tpuexp.network.step_inputs import transform_inputs
from tpuexp.preflight.uncompilable import BACKBONE, EVAL
from tpuexp.training.frozen_outputs import BATCH_PER_REPLICA
from tpuexp.training.session import Session
from tpuexp.typing import Inputs

Specs = dict[str, Any]
"""A batch with a `tf.TensorSpec` in place of each tensor."""


@dataclass(frozen=True)
class ForwardPass:
    """A function of a batch that changes no weights."""

    function: Callable[..., object]
    batch: Specs


class Steps:
    def __init__(
        self, hardware: Hardware, experiment: Experiment, prepared: Prepared, stage: Stage
    ) -> None:
        session = Session(hardware)
        session.build(experiment, prepared, stage.number)
        self.model = session.start_stage(experiment, prepared, stage)
        self._features, hparams = self.model.network.features, stage.hparams
        split = replace(prepared.splits["train"], image_size=stage.image_size)
        # If the output of frozen blocks is cached, the step starts from it and not from images.
        is_cached = not self.model.objective.parts.frozen
        self._cached = self.model.network.frozen if is_cached else {}
        batches = TrainingBatches(split, 2, hparams.augment, {}, count_views(hparams), in_step=True)
        self._training = batches.dataset(0).element_spec
        self._scored = [
            EvaluationBatches(split, 2, View(axes), in_step=True).element_spec
            for axes in FLIPS[hparams.test_flips]
        ]

    def training_batch(self, rows: int) -> Specs:
        return _with_rows(self._after_frozen(self._training), rows)

    def passes(self, rows: int, replicas: int) -> dict[str, ForwardPass]:
        batch, *others = map(self._after_frozen, self._scored)
        if others:
            batch["flipped"] = [other["inputs"] for other in others]
        passes = {EVAL: ForwardPass(self.model.objective.score, _with_rows(batch, rows))}
        if self._cached:
            inputs = {name: self._training["inputs"][name] for name in self._cached}
            passes[BACKBONE] = ForwardPass(
                self._frozen, _with_rows(inputs, BATCH_PER_REPLICA * replicas)
            )
        return passes

    def _frozen(self, inputs: Inputs) -> Inputs:
        inputs = transform_inputs(inputs, self._features)
        return {name: part(inputs[name], training=False) for name, part in self._cached.items()}

    def _after_frozen(self, batch: Specs) -> Specs:
        outputs = {name: tf.TensorSpec(part.output.shape) for name, part in self._cached.items()}
        return batch | {"inputs": batch["inputs"] | outputs}


def _with_rows(specs: Specs, rows: int) -> Specs:
    return dict(
        tf.nest.map_structure(lambda s: tf.TensorSpec([rows, *s.shape[1:]], s.dtype), specs)
    )
