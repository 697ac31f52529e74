"""Varies a training batch, or draws how the step is to vary it."""

from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow as tf

from tpuexp.catalog.feature import InputFeature, StepTransform
from tpuexp.config.hparams import Augmentation
from tpuexp.typing import Batch, Inputs, Tensor


@dataclass(frozen=True)
class Augmenter:
    """For one step's batch, of which this host has the `own` rows.

    Draws for the step are cheap, so each host makes the whole batch's, and any number of hosts vary
    it alike. What is varied in the pipeline has seeds of this host's own.
    """

    features: Mapping[str, InputFeature]
    settings: Augmentation
    seed: Tensor
    step: Tensor
    batch_size: int
    own: slice

    def varied(self, inputs: Inputs) -> Inputs:
        seeds = zip(self.features, self._seeds(0), self._seeds(self.own.start), strict=False)
        return {name: self._varied(name, inputs, *pair) for name, *pair in seeds}

    def mixed(self, batch: Batch) -> Batch:
        """Mixup or cutmix, each example with the one before it."""
        ((name, feature),) = self.features.items()
        values = batch["inputs"][name]
        if transform := self._transform(name, batch["inputs"]):
            drawn = transform.draw_mixing(self.settings, self._seeds(0)[-1], self.batch_size)
            return batch | {"mixing": {key: rows[self.own] for key, rows in drawn.items()}}
        seed = self._seeds(self.own.start)[-1]
        if (mixed := feature.mix(values, _partners(values), self.settings, seed)) is None:
            return batch
        values, share = mixed
        targets = {output: _blend(target, share) for output, target in batch["targets"].items()}
        return batch | {"inputs": {name: values}, "targets": targets}

    def _varied(self, name: str, inputs: Inputs, seed: Tensor, own_seed: Tensor) -> Tensor:
        def uniform(rows: int) -> Tensor:
            return tf.random.stateless_uniform([rows, self.batch_size], seed)[:, self.own]

        if transform := self._transform(name, inputs):
            return inputs[name] | {"drawn": transform.draw(self.settings, uniform)}
        return self.features[name].augment(inputs[name], self.settings, own_seed)

    def _transform(self, name: str, inputs: Inputs) -> StepTransform | None:
        return self.features[name].step_transform() if isinstance(inputs[name], dict) else None

    def _seeds(self, first_row: int) -> list[Tensor]:
        """One for each feature, and one for mixing."""
        pair = tf.stack([self.seed + (first_row << 32), self.step])
        return list(tf.unstack(tf.random.split(pair, len(self.features) + 1)))


def _partners(values: Tensor) -> Tensor:
    return tf.roll(values, 1, axis=0)


def _blend(targets: Tensor, share: Tensor) -> Tensor:
    share = tf.reshape(share, [-1] + [1] * (targets.shape.rank - 1))
    return share * targets + (1 - share) * _partners(targets)
