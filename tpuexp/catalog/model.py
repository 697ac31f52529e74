"""The contract of a model: inputs to one representation. Output features add the heads."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from tpuexp.catalog.entry import Entry
from tpuexp.catalog.feature import Features, InputFeature, Tensor


class Graph(Protocol):
    """What `Model.build` builds on. It holds no hparams, so none can be baked into a network."""

    @property
    def features(self) -> Features: ...

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """A Keras tensor for each input. Images hold 0 to 255."""

    def encoded(self) -> Tensor:
        """Every input through its type's default encoder, joined into one vector."""

    def dropout(self, tensor: Tensor) -> Tensor:
        """Dropout at `hparams.dropout`. The representation gets it without asking."""

    def backbone(self, network: Any, tensor: Tensor, *, pretrained: bool) -> Tensor:
        """Pass `tensor` through a Keras model, frozen as `hparams.unfreeze` says, and pool it."""


@dataclass(kw_only=True)
class Model(Entry):
    kind = "model"
    accepts: ClassVar[tuple[str, ...] | None] = None
    """The input types that it takes. None is any."""

    @abstractmethod
    def build(self, graph: Graph) -> Tensor:
        """Return one vector for each example. Import Keras in here, so that it loads late."""

    def default_hparams(self) -> str:
        return "default"

    def default_search(self) -> str:
        """The space that a bare `-m` searches, unless the hparams set names its own."""
        return "default"

    def fetch(self) -> None:
        """Check or download what `build` needs. It runs before any data is prepared."""

    @classmethod
    def delegate(cls, inputs: Mapping[str, InputFeature]) -> str | None:
        """The name of the model to use in its place, if this entry only chooses among others."""
        return None
