"""The contract of a probe: a look at a running job, which `tpuexp watch` asks for by name."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tpuexp.catalog.entry import Entry


class Snapshot(Protocol):
    """The part of the network that trains, and the last batch. Nothing here changes training.

    Layers are Keras layers, in the order in which they run. Values are NumPy arrays.
    """

    def weights(self) -> Mapping[Any, Sequence[Any]]:
        """The trainable ones, by layer."""

    def gradients(self) -> Mapping[Any, Sequence[Any]]:
        """Of those weights, for the mean loss of the batch's first 32 examples."""

    def activations(self) -> Iterator[tuple[Any, Any]]:
        """Each layer with its output, for the batch's first 32 examples."""

    def losses(self) -> Sequence[tuple[str, float]]:
        """The id and the loss of every example of the batch."""


@dataclass(kw_only=True)
class Probe(Entry):
    kind = "probe"

    @abstractmethod
    def measure(self, snapshot: Snapshot) -> Sequence[Mapping[str, str | float]]:
        """The rows of a table."""
