"""What the inputs share that come step by step: text, sequence, timeseries and audio."""

from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from annotated_types import Ge

from tpuexp import Graph, InputFeature

Encoder = Literal["bag", "cnn", "rnn", "transformer"]
Lengths = dict[str, int]
"""How many examples have each length. Its keys are text, as JSON needs."""


@dataclass(kw_only=True)
class Steps(InputFeature):
    stored_as = "string"
    network_keys: ClassVar[tuple[str, ...]] = ("encoder", "width", "depth")

    width: Annotated[int, Ge(1)] = 64
    depth: Annotated[int, Ge(1)] = 2

    @abstractmethod
    def embedded(self, value: Any, width: int) -> tuple[Any, Any]:
        """A vector for each step, and a mask that is 1 for the real steps, which come first."""

    def encoded_by(self, encoder: Encoder, value: Any, graph: Graph) -> Any:
        from .encoders import ENCODERS, pooled

        steps, mask = self.embedded(value, self.width)
        return pooled(ENCODERS[encoder](steps, mask, self.depth, graph.dropout), mask)


def count_lengths(lengths: Any) -> Lengths:
    values, counts = np.unique(lengths, return_counts=True)
    return dict(zip(map(str, values), counts.tolist(), strict=True))


def merged_lengths(first: Lengths, second: Lengths) -> Lengths:
    return dict(Counter(first) + Counter(second))


def covering(lengths: Lengths, share: float) -> int:
    """The length that this share of the examples fits. Shapes are static, so all pay for it."""
    ordered = sorted(map(int, lengths))
    reached = np.cumsum([lengths[str(length)] for length in ordered])
    return max(ordered[int(reached.searchsorted(share * reached[-1]))], 1)


def share_cut(lengths: Lengths, limit: int) -> float:
    return sum(n for length, n in lengths.items() if int(length) > limit) / sum(lengths.values())


def cut_note(share: float) -> str:
    return f" ({max(share, 0.001):.1%} are cut)" if share else ""
