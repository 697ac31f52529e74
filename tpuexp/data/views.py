"""Views of an example's inputs: flipped for a test, or augmented for training.

A numbered view depends on the example and its number alone, never on the batch or the seed. So
what a frozen network makes of it can be cached, for every trial.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tpuexp.catalog.feature import InputFeature
from tpuexp.config.hparams import FLIPS, Augmentation, Axes, HParams
from tpuexp.typing import Inputs, Tensor


@dataclass(frozen=True)
class View:
    flipped: Axes = ()
    augmentation: Augmentation | None = None
    number: Any = 0
    """It may be a tensor."""

    def of(self, inputs: Inputs, ids: Tensor, features: Mapping[str, InputFeature]) -> Inputs:
        viewed = {}
        for position, (name, feature) in enumerate(features.items()):
            viewed[name] = inputs[name]
            keys = tf.strings.to_hash_bucket_fast(ids, 2**31) + (position << 31)
            if isinstance(inputs[name], dict):
                viewed[name] = inputs[name] | {"drawn": self._drawn(keys, feature)}
            elif self.augmentation and is_augmented(feature):
                viewed[name] = self._augmented(inputs[name], keys, feature, self.augmentation)
            elif self.flipped and feature.is_picture:
                viewed[name] = tf.reverse(inputs[name], self.flipped)
        return viewed

    def _drawn(self, keys: Tensor, feature: InputFeature) -> dict[str, Tensor]:
        """What `_augmented` would do, for the step to do it."""
        transform, settings = feature.step_transform(), self.augmentation
        number = tf.cast(self.number, tf.int64)

        def uniform(rows: int) -> Tensor:
            def one(key: Tensor) -> Tensor:
                return tf.random.stateless_uniform([rows], tf.stack([key, number]))

            plain = tf.autograph.experimental.do_not_convert(one)
            return tf.transpose(tf.map_fn(plain, keys, fn_output_signature=tf.float32))

        assert transform
        drawn = transform.draw(replace(settings, flip="none"), uniform) if settings else {}
        flips = FLIPS[settings.flip] if settings else [self.flipped]
        if any(flips):
            table = [[1 in axes, 2 in axes] for axes in flips]
            drawn["flips"] = tf.gather(table, (keys + number) % len(flips))
        return drawn

    def _augmented(
        self, values: Tensor, keys: Tensor, feature: InputFeature, settings: Augmentation
    ) -> Tensor:
        number = tf.cast(self.number, tf.int64)
        if feature.is_picture:
            # In turn and not by lot, or two views would lack a flip of half the examples.
            flips = FLIPS[settings.flip]
            turn = tf.reshape((keys + number) % len(flips), [-1, 1, 1, 1])
            unflipped, settings = values, replace(settings, flip="none")
            for position, axes in enumerate(flips[1:], 1):
                values = tf.where(turn == position, tf.reverse(unflipped, axes), values)
        if not settings.is_on:
            return values

        def one(pair: tuple[Tensor, Tensor]) -> Tensor:
            return feature.augment(pair[0][None], settings, tf.stack([pair[1], number]))[0]

        plain = tf.autograph.experimental.do_not_convert(one)
        each = tf.map_fn(plain, (values, keys), fn_output_signature=values.dtype)
        return tf.ensure_shape(each, values.shape)


def is_augmented(feature: InputFeature) -> bool:
    return type(feature).augment is not InputFeature.augment


def count_views(hparams: HParams) -> int | None:
    """The fixed views that differ, and that the epochs reach. None is a fresh one each time."""
    if hparams.fixed_views is None:
        return None
    augment = hparams.augment.of_one_example
    only_flips = not replace(augment, flip="none").is_on
    return min(hparams.fixed_views, hparams.epochs, *[len(FLIPS[augment.flip])] * only_flips)
