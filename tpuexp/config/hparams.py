"""The schema of an hparams set: the training recipe."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval

from tpuexp.catalog.fields import Count, EntryName, Fraction, Location
from tpuexp.catalog.lookup import find
from tpuexp.catalog.optimizer import Optimizer
from tpuexp.config.validation import validate
from tpuexp.core.errors import ConfigError
from tpuexp.typing import JsonObject

NonNegative = Annotated[float, Ge(0)]
Flips = Literal["none", "horizontal", "vertical", "both"]
Axes = tuple[int, ...]
FLIPS: dict[Flips, list[Axes]] = {
    "none": [()],
    "horizontal": [(), (2,)],
    "vertical": [(), (1,)],
    "both": [(), (2,), (1,), (1, 2)],
}
"""For each kind of test-time flips, the axes of a batch of images that each view reverses."""
Unfreeze = Annotated[int, Ge(0)] | Literal["top", "all"]

TOP_BLOCKS = 4  # what `top` stands for, in a backbone that has so many
_USUAL_VIEWS = 4
_AUTO_BATCH_SIZES = 64, 512
_AUTO_STEPS_PER_EPOCH = 10, 100


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """How training images are varied. Every default is off."""

    flip: Flips = "none"
    crop: Fraction = 0.0  # the most of the area that a random crop leaves out
    rotation: Annotated[float, Interval(ge=0, le=180)] = 0.0  # degrees, either way
    color: Fraction = 0.0  # the most that brightness, contrast and saturation change
    mixup: NonNegative = 0.0  # alpha of the beta distribution
    cutmix: NonNegative = 0.0
    views: Count | Literal["auto", "fresh"] = "auto"  # fixed versions of each image

    @property
    def is_on(self) -> bool:
        return self != Augmentation(views=self.views)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def of_one_example(self) -> "Augmentation":
        """The same without mixup and cutmix, which leaves all that a cached view depends on."""
        return replace(self, mixup=0.0, cutmix=0.0, views="auto")


@dataclass(frozen=True, kw_only=True)
class Pruning:
    """Setting weights to zero while they train. It is off by default."""

    sparsity: Fraction = 0.0  # the share of zeros at the end
    pattern: Literal["magnitude", "two_of_four"] = "magnitude"
    start: Fraction = 0.1  # of all steps
    end: Annotated[float, Interval(gt=0, le=1)] = 0.6
    power: Annotated[float, Gt(0)] = 3.0  # of the polynomial between them

    def __post_init__(self) -> None:
        if self.pattern == "two_of_four" and self.sparsity not in (0, 0.5):
            raise ConfigError(
                f"Two of every four weights are a sparsity of 0.5, not {self.sparsity:g}.",
                key="hparams.prune.sparsity",
            )
        if self.start > self.end:
            raise ConfigError("hparams.prune.start lies after its end.", key="hparams.prune.start")

    @property
    def is_on(self) -> bool:
        return bool(self.sparsity) or self.pattern == "two_of_four"


@dataclass(frozen=True, kw_only=True)
class HParams:
    optimizer: Annotated[str, EntryName("optimizer")] = "adamw"
    optimizer_options: JsonObject | None = None  # the optimizer's own keys
    learning_rate: Annotated[float, Gt(0)] = 0.003
    reference_batch_size: Count | None = None  # if set, the rate scales with batch_size
    batch_scaling: Literal["linear", "sqrt"] = "linear"
    momentum: Fraction = 0.9  # of sgd and rmsprop; Adam's beta 1
    weight_decay: NonNegative = 0.0001
    clip_norm: Annotated[float, Gt(0)] | None = None
    weight_averaging: Fraction = 0.0  # the share of all steps that a moving average spans

    schedule: Literal["constant", "cosine", "cycles", "ramp_decay"] = "cosine"
    warmup: Fraction = 0.05  # of all steps
    decay: Annotated[float, Interval(gt=0, le=1)] = 0.8  # ramp_decay's factor per epoch

    batch_size: Count | Literal["auto"] = 64
    epochs: Count | Literal["auto"] = 20
    auto_steps: Count = 2000  # about how many steps epochs=auto takes
    patience: Count | Literal["auto"] | None = None  # auto holds only with epochs=auto
    goal: float | dict[str, float] | None = None  # validation scores that end the stage

    dropout: Fraction = 0.1
    label_smoothing: Fraction = 0.0
    class_weights: Literal["none", "balanced", "sqrt_balanced"] | dict[str, NonNegative] = "none"
    augment: Augmentation = field(default_factory=Augmentation)
    test_flips: Flips = "none"  # the saved model averages over these

    unfreeze: Unfreeze = "all"
    train_batch_norm: bool = False  # in the unfrozen blocks of a pretrained backbone
    max_backbone_rate: Annotated[float, Gt(0)] | None = None  # a limit for its top block
    layer_decay: Annotated[float, Interval(gt=0, le=1)] = 1.0  # a block's rate, over the next one's

    initial_weights: Annotated[str, Location()] | None = None  # a run, a sweep or a .keras file
    prune: Pruning = field(default_factory=Pruning)
    conv_widths: list[Count] | None = None  # the filters of each Conv2D, in place of the model's

    stages: JsonObject | None = None  # the stages before the last, each with the keys it changes

    default_search: str | None = None  # the space of a bare -m, in place of the model's
    accelerator_search: str | None = None  # in place of that, on a GPU or TPU
    model_shape: dict[str, Count] = field(default_factory=dict)  # for model keys that are null

    def create_optimizer(self, section: str = "hparams") -> Optimizer:
        """Return the optimizer with its options. An error names a key under `section`."""
        entry: type[Optimizer] = find("optimizer", self.optimizer)
        try:
            return validate(entry, self.optimizer_options or {}, f"{section}.optimizer_options")
        except ConfigError as error:
            error.args += (f"The optimizer is {self.optimizer}.",)
            raise

    def sized(self, examples: int) -> "HParams":
        """Return it with numbers for a `batch_size` and `epochs` that are `auto`.

        The batch grows with the root of the examples, and the steps stay the same. Past the limits
        on an epoch's steps the epochs stay the same instead, so cost is linear in the examples.
        """
        batch_size, epochs, patience = self.batch_size, self.epochs, self.patience
        if batch_size == "auto":
            power_of_two = 2 ** round(math.log2(2.5 * math.sqrt(max(examples, 1))))
            batch_size = _clamped(power_of_two, *_AUTO_BATCH_SIZES)
        if epochs == "auto":
            steps = _clamped(math.ceil(examples / batch_size), *_AUTO_STEPS_PER_EPOCH)
            epochs = math.ceil(self.auto_steps / steps)
        elif patience == "auto":  # whoever names a number of epochs gets them all
            patience = None
        return replace(self, batch_size=batch_size, epochs=epochs, patience=patience)

    @property
    def averages_weights(self) -> bool:
        """An average would fill in the zeros of pruning."""
        return self.weight_averaging > 0 and not self.prune.is_on

    @property
    def examples_per_step(self) -> int:
        """`batch_size`, once it is `sized`."""
        assert self.batch_size != "auto"
        return self.batch_size

    @property
    def total_epochs(self) -> int:
        """`epochs`, once it is `sized`."""
        assert self.epochs != "auto"
        return self.epochs

    @property
    def fixed_views(self) -> int | None:
        """How many views of each image the epochs take in turn. None is a fresh one each time."""
        augment = self.augment
        if augment.views == "fresh" or not augment.of_one_example.is_on:
            return None
        if augment.views == "auto":  # fixed views only pay off where they can be cached
            return None if self.unfreeze == "all" or augment.mixes else _USUAL_VIEWS
        return augment.views


def _clamped(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)
