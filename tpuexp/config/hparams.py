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
    """The directions in which an image may be flipped."""
    crop: Fraction = 0.0
    """The largest fraction of the area that a random crop may leave out."""
    rotation: Annotated[float, Interval(ge=0, le=180)] = 0.0
    """The largest rotation in degrees, in either direction."""
    color: Fraction = 0.0
    """The largest change in brightness, contrast and saturation."""
    mixup: NonNegative = 0.0
    """The alpha of mixup's beta distribution. 0 turns it off."""
    cutmix: NonNegative = 0.0
    """The alpha of cutmix's beta distribution. 0 turns it off."""
    views: Count | Literal["auto", "fresh"] = "auto"
    """How many fixed versions of each image the epochs take in turn, so they can be cached."""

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

    sparsity: Fraction = 0.0
    """The fraction of the weights that are zero at the end."""
    pattern: Literal["magnitude", "two_of_four"] = "magnitude"
    """Whether the smallest weights are pruned, or two of every four."""
    start: Fraction = 0.1
    """When pruning starts, as a fraction of all steps."""
    end: Annotated[float, Interval(gt=0, le=1)] = 0.6
    """When the full sparsity is reached, as a fraction of all steps."""
    power: Annotated[float, Gt(0)] = 3.0
    """The power of the polynomial that the sparsity follows from start to end."""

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
    """The rule that updates the weights."""
    optimizer_options: JsonObject | None = None
    """The optimizer's own keys, such as Adam's `beta_2`."""
    learning_rate: Annotated[float, Gt(0)] = 0.003
    """The peak of the schedule."""
    reference_batch_size: Count | None = None
    """The batch size that the rate was tuned at. If set, the rate scales with `batch_size`."""
    batch_scaling: Literal["linear", "sqrt"] = "linear"
    """How the rate scales with the batch size, given `reference_batch_size`."""
    momentum: Fraction = 0.9
    """The momentum of SGD and RMSprop, and beta 1 of Adam and AdamW."""
    weight_decay: NonNegative = 0.0001
    """It applies to kernels. AdamW decouples it, and the others add it to the gradient."""
    clip_norm: Annotated[float, Gt(0)] | None = None
    """Clips the gradients to this global norm."""
    weight_averaging: Fraction = 0.0
    """Saves a moving average of the weights, which spans this fraction of all steps."""

    schedule: Literal["constant", "cosine", "cycles", "ramp_decay"] = "cosine"
    """How the learning rate changes after the warm-up."""
    warmup: Fraction = 0.05
    """The fraction of all steps over which the rate rises to its peak."""
    decay: Annotated[float, Interval(gt=0, le=1)] = 0.8
    """The factor by which the schedule `ramp_decay` lowers the rate in each epoch."""

    batch_size: Count | Literal["auto"] = 64
    """The examples in a step, over all replicas. `auto` follows the size of the data."""
    epochs: Count | Literal["auto"] = 20
    """The passes over the training split. `auto` follows the size of the data."""
    auto_steps: Count = 2000
    """About how many steps `epochs=auto` takes."""
    patience: Count | Literal["auto"] | None = None
    """Stops after so many epochs without improvement. `auto` holds only with `epochs=auto`."""
    goal: float | dict[str, float] | None = None
    """Ends the stage once the validation score, or each named one, reaches this value."""

    dropout: Fraction = 0.1
    """The rate before the head, and inside MLPs, sequence encoders and Transformers."""
    label_smoothing: Fraction = 0.0
    """The fraction of each label's probability that is spread over all classes."""
    class_weights: Literal["none", "balanced", "sqrt_balanced"] | dict[str, NonNegative] = "none"
    """Weighs the classes in the loss, by their rarity or by their names."""
    augment: Augmentation = field(default_factory=Augmentation)
    """How training images are varied."""
    test_flips: Flips = "none"
    """The saved model averages its scores over these flips of each image."""

    unfreeze: Unfreeze = "all"
    """How many blocks of a pretrained backbone train, counted from the top."""
    train_batch_norm: bool = False
    """Whether BatchNorm trains in the unfrozen blocks of a pretrained backbone."""
    max_backbone_rate: Annotated[float, Gt(0)] | None = None
    """The highest learning rate of a pretrained backbone's top block."""
    layer_decay: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """The rate of each pretrained block, as a share of that of the block above it."""

    initial_weights: Annotated[str, Location()] | None = None
    """A run, a sweep or a .keras file to start from."""
    prune: Pruning = field(default_factory=Pruning)
    """Sets weights to zero while they train."""
    conv_widths: list[Count] | None = None
    """The filters of each Conv2D, in place of the model's own."""

    stages: JsonObject | None = None
    """The stages before the last, by name, each with the keys that it changes."""

    default_search: str | None = None
    """The space that a plain -m searches, in place of the model's."""
    accelerator_search: str | None = None
    """The space that a plain -m searches on a GPU or TPU."""
    model_shape: dict[str, Count] = field(default_factory=dict)
    """Values for those of the model's keys that are null."""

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
