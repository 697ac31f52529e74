"""The schema of an hparams set: the training recipe."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval

from tpuexp.catalog.fields import Count, Fraction

NonNegative = Annotated[float, Ge(0)]


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """How training images are varied. Every default is off."""

    flip: Literal["none", "horizontal", "vertical", "both"] = "none"
    crop: Fraction = 0.0  # the most of the area that a random crop leaves out
    rotation: Annotated[float, Interval(ge=0, le=180)] = 0.0  # degrees, either way
    color: Fraction = 0.0  # the most that brightness, contrast and saturation change
    mixup: NonNegative = 0.0  # alpha of the beta distribution
    cutmix: NonNegative = 0.0

    @property
    def is_on(self) -> bool:
        return self != Augmentation()


@dataclass(frozen=True, kw_only=True)
class HParams:
    optimizer: Literal["adamw", "adam", "sgd", "rmsprop"] = "adamw"
    learning_rate: Annotated[float, Gt(0)] = 0.003
    reference_batch_size: Count | None = None  # at which learning_rate holds as it is
    batch_scaling: Literal["linear", "sqrt"] = "linear"
    momentum: Fraction = 0.9  # of sgd and rmsprop; Adam's beta 1
    weight_decay: NonNegative = 0.0001
    clip_norm: Annotated[float, Gt(0)] | None = None

    schedule: Literal["constant", "cosine", "ramp_decay"] = "cosine"
    warmup: Fraction = 0.05  # of all steps
    decay: Annotated[float, Interval(gt=0, le=1)] = 0.8  # ramp_decay's factor an epoch

    batch_size: Count = 64
    epochs: Count = 20
    patience: Count | None = None

    dropout: Fraction = 0.1
    label_smoothing: Fraction = 0.0
    class_weights: Literal["none", "balanced"] | dict[str, NonNegative] = "none"
    augment: Augmentation = field(default_factory=Augmentation)

    unfreeze: Annotated[int, Ge(0)] | Literal["all"] = "all"
    train_batch_norm: bool = False  # in the unfrozen blocks of a pretrained backbone

    default_search: str | None = None  # the space of a bare -m, in place of the model's
    model_shape: dict[str, Count] = field(default_factory=dict)  # for model keys that are null
