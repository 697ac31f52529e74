"""The contract of a model: inputs to one representation. Output features add the heads."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from tpuexp.catalog.entry import Entry
from tpuexp.catalog.feature import Features, InputFeature
from tpuexp.typing import Tensor


@dataclass(frozen=True)
class Memory:
    """The steps of an encoded input, for a decoder to attend to."""

    states: Tensor
    """Batch by steps by width."""
    mask: Tensor
    """Batch by steps: 1 for a real step, 0 for padding."""
    decoder: Mapping[str, Any] = field(default_factory=dict)
    """The model's choice of the decoder's keys, for those that the output leaves null."""


class Graph(Protocol):
    """What `Model.build` builds on. It holds no hparams, so none can be baked into a network."""

    memory: Memory | None
    """A model may set it. Without it, a decoder sees only the representation."""

    @property
    def features(self) -> Features: ...

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """A Keras tensor for each input. Images hold 0 to 255."""

    def encoded(self, names: Iterable[str] | None = None) -> Tensor:
        """The named inputs, or all, each through its encoder and joined into one vector."""

    def dropout(self, tensor: Tensor) -> Tensor:
        """Dropout at `hparams.dropout`. The representation gets it without asking."""

    def backbone(self, network: Any, tensor: Tensor, *, pretrained: bool) -> Tensor:
        """Pass `tensor` through a Keras model, frozen as `hparams.unfreeze` says, and pool it."""


@dataclass(kw_only=True)
class Model(Entry):
    kind = "model"
    accepts: ClassVar[tuple[str, ...] | None] = None
    """The input types that it takes. None is any."""
    needs: ClassVar[tuple[str, ...] | None] = None
    """Input types of which it needs at least one."""

    @abstractmethod
    def build(self, graph: Graph) -> Tensor:
        """Return one vector for each example. Import Keras in here, so that it loads late."""

    def default_hparams(self, features: Features) -> str:
        return "default"

    def default_search(self) -> str:
        """The space that a bare `-m` searches, unless the hparams set names its own."""
        return "default"

    def fetch(self) -> None:
        """Check or download what `build` needs. It runs before any data is prepared."""

    def adapt(self, inputs: Mapping[str, InputFeature]) -> Mapping[str, InputFeature]:
        """The inputs as it needs them prepared, such as text in a pretrained model's tokens."""
        return inputs

    @classmethod
    def delegate(cls, features: Features) -> str | None:
        """The name of the model to use in its place, if this entry only chooses among others."""
        return None
