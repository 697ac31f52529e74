"""The contract of an optimizer: a pure function from gradients to new weights."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tpuexp.catalog.entry import Entry
from tpuexp.typing import Array, Tensor


class StepHParams(NamedTuple):
    """The hyperparameters of one train step, as float32 scalars.

    They are tensors and not numbers, so that a sweep can change them without compiling again.
    """

    learning_rate: Tensor
    """The rate of this step, with the warm-up and the schedule applied."""
    momentum: Tensor
    """The value of `hparams.momentum`."""
    weight_decay: Tensor
    """The value of `hparams.weight_decay`, which tpuexp applies itself."""
    clip_norm: Tensor
    """The value of `hparams.clip_norm`, or 0 for no clipping. tpuexp applies it itself."""
    step: Tensor
    """The number of this step within its stage, counted from 1."""
    label_smoothing: Tensor = 0.0
    """The value of `hparams.label_smoothing`."""
    averaging_rate: Tensor = 1.0
    """This step's share in the moving average of the weights, which tpuexp keeps itself."""
    backbone_share: Tensor = 1.0
    """The share of its update that a pretrained backbone's top block takes. tpuexp applies it."""
    layer_decay: Tensor = 1.0
    """The value of `hparams.layer_decay`, which tpuexp applies itself."""


@dataclass(kw_only=True)
class Optimizer(Entry):
    """An update rule, which `hparams.optimizer=NAME` chooses.

    Its fields are set through `hparams.optimizer_options`. tpuexp sums the gradients over the
    replicas, clips them and applies weight decay before it calls `update`.
    """

    kind = "optimizer"
    decoupled_weight_decay: ClassVar[bool] = False
    """Whether weight decay shrinks the weights, as in AdamW, or is added to the gradients."""

    @abstractmethod
    def init(self, weights: Sequence[Array]) -> list[Array]:
        """Return the state before the first step, such as one array of zeros for each weight."""

    @abstractmethod
    def update(
        self,
        gradients: Sequence[Tensor],
        state: Sequence[Tensor],
        weights: Sequence[Tensor],
        hparams: StepHParams,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the new weights and the new state.

        It is compiled for TensorFlow and for JAX, so compute with `keras.ops` and change nothing.
        """
