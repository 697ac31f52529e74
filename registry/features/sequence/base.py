"""The base class of the inputs that are a series of steps: text, sequence, timeseries and audio."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from annotated_types import Ge

from tpuexp import Graph, InputFeature
from tpuexp.typing import Tensor

from .encoders import ENCODERS, pool_steps

Encoder = Literal["bag", "cnn", "rnn", "transformer"]


@dataclass(kw_only=True)
class SequentialInput(InputFeature):
    stored_as = "string"
    network_keys: ClassVar[tuple[str, ...]] = ("encoder", "width", "depth")

    width: Annotated[int, Ge(1)] = 64
    depth: Annotated[int, Ge(1)] = 2

    @abstractmethod
    def embed(self, value: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Return a vector for each step, and a mask that is 1 until the padding starts."""

    def encode_with(self, encoder: Encoder, value: Tensor, graph: Graph) -> Tensor:
        steps, mask = self.embed(value, self.width)
        return pool_steps(ENCODERS[encoder](steps, mask, self.depth, graph.dropout), mask)
