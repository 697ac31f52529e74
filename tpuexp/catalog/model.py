"""The contract of a model: inputs to one representation. Output features add the heads."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Protocol

from tpuexp.catalog.entry import Entry
from tpuexp.catalog.feature import Features, InputFeature
from tpuexp.typing import Tensor

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class Memory:
    """The steps of an encoded input, for a decoder to attend to."""

    states: Tensor
    """The vector of each step, with the shape (batch, steps, width)."""
    mask: Tensor
    """1 for a real step and 0 for padding, with the shape (batch, steps)."""
    decoder: Mapping[str, int] = field(default_factory=dict)
    """The decoder's `width`, `depth`, `heads` and `beam_size`, unless the output sets its own."""


class Graph(Protocol):
    """What `Model.build` builds on. It holds no hparams, so none can be baked into a network."""

    memory: Memory | None
    """A model may set this for a decoder, which otherwise sees only the representation."""
    features: Features
    """The problem's features, with the statistics of the training split."""
    inputs: Mapping[str, Tensor]
    """A Keras tensor of parsed values for each input. Images hold values from 0 to 255."""

    def encoded(self, names: Iterable[str] | None = None) -> Tensor:
        """Pass the named inputs, or all, through their encoders, and concatenate the vectors."""

    def dropout(self, tensor: Tensor) -> Tensor:
        """Apply dropout at `hparams.dropout`. The model's result gets it automatically."""

    def backbone(self, network: "keras.Model", tensor: Tensor, *, pretrained: bool) -> Tensor:
        """Pass `tensor` through a Keras model, frozen as `hparams.unfreeze` says, and pool it."""


@dataclass(kw_only=True)
class Model(Entry):
    """An architecture, which maps the inputs to one vector. The output features add the heads."""

    kind = "model"
    accepts: ClassVar[tuple[str, ...] | None] = None
    """The names of the input types that it takes. None stands for all of them."""
    needs: ClassVar[tuple[str, ...] | None] = None
    """The names of the input types of which it needs at least one."""

    @abstractmethod
    def build(self, graph: Graph) -> Tensor:
        """Return one vector for each example. Import Keras in here, so that it loads late.

        An ensemble may return the shape (batch, members, width). It then trains on the mean of its
        members' losses, and predicts their mean.
        """

    def default_hparams(self, features: Features) -> str:
        """Return the name of the hparams set that it uses unless another is chosen."""
        return "default"

    def default_search(self) -> str:
        """Return the space that a bare `-m` searches, unless the hparams set names its own."""
        return "default"

    def fetch(self) -> None:
        """Check or download what `build` needs. It runs before any data is prepared."""

    def adapt(self, inputs: Mapping[str, InputFeature]) -> Mapping[str, InputFeature]:
        """Return the inputs as it needs them prepared, such as text in its own tokenizer's ids."""
        return inputs

    def _is_vision_transformer(self) -> bool:
        """If so, a CPU passes photos through its frozen blocks under XLA."""
        return False

    @classmethod
    def _is_meant_for(cls, features: Features) -> bool:
        """Return False if it serves another kind of problem, so that a portfolio passes it over."""
        return True

    @classmethod
    def delegate(cls, features: Features) -> str | None:
        """Return the name of the model to use instead, if this entry only chooses among others."""
        return None
