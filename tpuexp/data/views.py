"""Describes the views of an example's inputs: flipped for a test, or augmented for training.

A numbered view depends only on the example and the number, never on the batch or the seed. So a
frozen backbone's output for it can be cached and shared by every trial.
"""

from dataclasses import dataclass, replace

from tpuexp.catalog.feature import InputFeature
from tpuexp.config.hparams import FLIPS, Augmentation, Axes, HParams
from tpuexp.typing import Tensor


@dataclass(frozen=True)
class View:
    flipped: Axes = ()
    augmentation: Augmentation | None = None
    number: int | Tensor = 0


def is_augmented(feature: InputFeature) -> bool:
    return type(feature).augment is not InputFeature.augment


def count_views(hparams: HParams) -> int | None:
    """Return how many distinct fixed views training reaches, or None if each view is fresh."""
    if hparams.fixed_views is None:
        return None
    count = min(hparams.fixed_views, hparams.total_epochs)
    augment = hparams.augment.of_one_example
    only_flips = not replace(augment, flip="none").is_on
    return min(count, len(FLIPS[augment.flip])) if only_flips else count
