"""Augments batches in tf.data, or draws the random parameters for the training step to do so.

An input that is left to the step is a dict of its `values` and the parameters `drawn` for them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from tpuexp.catalog.feature import InputFeature, StepTransform
from tpuexp.config.hparams import FLIPS, Augmentation
from tpuexp.data.views import View, is_augmented
from tpuexp.typing import Batch, Inputs

no_autograph = tf.autograph.experimental.do_not_convert


@dataclass(frozen=True)
class Augmenter:
    """Augments one step's batch afresh. This host holds the `host_rows` of that batch.

    Parameters for the step are cheap, so each host draws them for the whole batch, and the result
    does not depend on the number of hosts. Work in the pipeline uses seeds of this host's own.
    """

    features: Mapping[str, InputFeature]
    settings: Augmentation
    seed: tf.Tensor
    step: tf.Tensor
    batch_size: int
    host_rows: slice

    def augment(self, inputs: Inputs) -> Inputs:
        seeds = zip(self.features, self._seeds(0), self._seeds(self.host_rows.start), strict=False)
        alone = ((name, seed, own) for name, seed, own in seeds if name in inputs)  # in no stack
        return inputs | {n: self._augment_one(n, inputs, seed, own) for n, seed, own in alone}

    def mix(self, batch: Batch) -> Batch:
        """Apply mixup or cutmix, which blend each example with the one before it."""
        ((name, feature),) = self.features.items()
        if transform := self._step_transform(name, batch["inputs"]):
            drawn = transform.draw_mixing(self.settings, self._seeds(0)[-1], self.batch_size)
            return {**batch, "mixing": {key: rows[self.host_rows] for key, rows in drawn.items()}}
        values, seed = batch["inputs"][name], self._seeds(self.host_rows.start)[-1]
        mixed = feature.mix(values, _partners(values), self.settings, seed)
        if mixed is None:
            return batch
        values, share = mixed
        targets = {output: _blend(target, share) for output, target in batch["targets"].items()}
        return {**batch, "inputs": {name: values}, "targets": targets}

    def _augment_one(
        self, name: str, inputs: Inputs, seed: tf.Tensor, host_seed: tf.Tensor
    ) -> tf.Tensor:
        def uniform(rows: int) -> tf.Tensor:
            return tf.random.stateless_uniform([rows, self.batch_size], seed)[:, self.host_rows]

        if transform := self._step_transform(name, inputs):
            return inputs[name] | {"drawn": transform.draw(self.settings, uniform)}
        return self.features[name].augment(inputs[name], self.settings, host_seed)

    def _step_transform(self, name: str, inputs: Inputs) -> StepTransform | None:
        return self.features[name].step_transform() if isinstance(inputs[name], dict) else None

    def _seeds(self, first_row: int) -> list[tf.Tensor]:
        """Return a seed for each feature, and a last one for mixing."""
        pair = tf.stack([self.seed + (first_row << 32), self.step])
        return list(tf.unstack(tf.random.split(pair, len(self.features) + 1)))


def _partners(values: tf.Tensor) -> tf.Tensor:
    return tf.roll(values, 1, axis=0)


def _blend(targets: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    share = tf.reshape(share, [-1] + [1] * (targets.shape.rank - 1))
    return share * targets + (1 - share) * _partners(targets)


def apply_view(
    view: View, inputs: Inputs, ids: tf.Tensor, features: Mapping[str, InputFeature]
) -> Inputs:
    """Return a fixed view of the inputs. Its randomness comes from each example's id."""
    viewed = dict(inputs)
    for position, (name, feature) in enumerate(features.items()):
        if (values := inputs.get(name)) is None:  # it is in a stack
            continue
        keys = tf.strings.to_hash_bucket_fast(ids, 2**31) + (position << 31)
        if isinstance(values, dict):
            values = values | {"drawn": _draw_view(view, keys, feature)}
        elif view.augmentation and is_augmented(feature):
            values = _augment_view(values, keys, view.number, feature, view.augmentation)
        elif view.flipped and feature.is_picture:
            values = tf.reverse(values, view.flipped)
        viewed[name] = values
    return viewed


def _draw_view(view: View, keys: tf.Tensor, feature: InputFeature) -> dict[str, tf.Tensor]:
    """Return the parameters with which the step does what `_augment_view` would."""
    transform, settings = feature.step_transform(), view.augmentation
    number = tf.cast(view.number, tf.int64)

    def uniform(rows: int) -> tf.Tensor:
        def for_example(key: tf.Tensor) -> tf.Tensor:
            return tf.random.stateless_uniform([rows], tf.stack([key, number]))

        draws = tf.map_fn(no_autograph(for_example), keys, fn_output_signature=tf.float32)
        return tf.transpose(draws)

    assert transform
    drawn = transform.draw(replace(settings, flip="none"), uniform) if settings else {}
    flips = FLIPS[settings.flip] if settings else [view.flipped]
    if any(flips):
        table = [[1 in axes, 2 in axes] for axes in flips]
        drawn["flips"] = tf.gather(table, (keys + number) % len(flips))
    return drawn


def _augment_view(
    values: tf.Tensor,
    keys: tf.Tensor,
    number: tf.Tensor,
    feature: InputFeature,
    settings: Augmentation,
) -> tf.Tensor:
    number = tf.cast(number, tf.int64)
    if feature.is_picture:
        # Flips take turns. If they were random, two views would miss a flip of half the examples.
        flips = FLIPS[settings.flip]
        turn = tf.reshape((keys + number) % len(flips), [-1, 1, 1, 1])
        unflipped, settings = values, replace(settings, flip="none")
        for position, axes in enumerate(flips[1:], 1):
            values = tf.where(turn == position, tf.reverse(unflipped, axes), values)
    if not settings.is_on:
        return values

    def for_example(pair: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        value, key = pair
        return feature.augment(value[None], settings, tf.stack([key, number]))[0]

    each = tf.map_fn(no_autograph(for_example), (values, keys), fn_output_signature=values.dtype)
    return tf.ensure_shape(each, values.shape)
