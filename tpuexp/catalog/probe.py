"""The contract of a probe: a look at a running job, which `tpuexp watch` asks for by name."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tpuexp.catalog.entry import Entry
from tpuexp.typing import Array

if TYPE_CHECKING:
    import keras


class Snapshot(Protocol):
    """The part of the network that trains, and the last batch. Nothing here changes training.

    Layers come in the order in which they run.
    """

    def weights(self) -> Mapping[keras.Layer, Sequence[Array]]:
        """Return the trainable weights of each layer."""

    def gradients(self) -> Mapping[keras.Layer, Sequence[Array]]:
        """Return those weights' gradients, for the mean loss of the batch's first 32 examples."""

    def activations(self) -> Iterator[tuple[keras.Layer, Array]]:
        """Yield each layer with its output, for the batch's first 32 examples."""

    def losses(self) -> Sequence[tuple[str, float]]:
        """Return the id and the loss of every example of the batch."""


@dataclass(kw_only=True)
class Probe(Entry):
    """A measurement of a running job. `tpuexp watch` asks for it by name, and shows a table."""

    kind = "probe"

    @abstractmethod
    def measure(self, snapshot: Snapshot) -> Sequence[Mapping[str, str | float]]:
        """Return the rows of the table."""
