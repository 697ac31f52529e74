"""Encodes the inputs that are a series of steps: text, sequence, timeseries and audio.

All encoders are made of stock Keras layers, and none lets padding affect a real step.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from annotated_types import Ge

from tpuexp import Graph, InputFeature
from tpuexp.typing import Array, Tensor

from ...lazy import layers, ops

Encoder = Literal["bag", "cnn", "rnn", "transformer"]
Dropout = Callable[[Tensor], Tensor]

_HEAD_WIDTH = 32


@dataclass(kw_only=True)
class SequentialInput(InputFeature):
    stored_as = "string"
    network_keys: ClassVar[tuple[str, ...]] = ("encoder", "width", "depth")

    width: Annotated[int, Ge(1)] = 64
    """The width of the encoder."""
    depth: Annotated[int, Ge(1)] = 2
    """The number of the encoder's layers."""

    @abstractmethod
    def embed(self, value: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Return a vector for each step, and a mask that is 1 until the padding starts."""

    def encode_with(self, encoder: Encoder, value: Tensor, graph: Graph) -> Tensor:
        steps, mask = self.embed(value, self.width)
        return pool_steps(ENCODERS[encoder](steps, mask, self.depth, graph.dropout), mask)


def pool_steps(states: Tensor, mask: Tensor) -> Tensor:
    """Return the mean and the maximum over the steps that are not padding."""
    mask = ops.expand_dims(mask, -1)
    mean = ops.sum(states * mask, axis=1) / ops.maximum(ops.sum(mask, axis=1), 1)
    # The mask is subtracted, since in a batch of one Keras would add it as if it were a bias.
    return layers.Concatenate()([mean, ops.max(states * mask - (1 - mask) * 1e4, axis=1)])


def add_positions(steps: Tensor, mask: Tensor) -> Tensor:
    positions = ops.cumsum(ops.ones_like(mask, dtype="int32"), axis=1) - 1
    return steps + position_embedding(*steps.shape[1:])(positions)


def position_embedding(steps: int, width: int) -> layers.Embedding:
    """Return a learned embedding that starts from sinusoids, in which neighbours are alike."""
    return layers.Embedding(steps, width, weights=_sinusoids(steps, width))


def _sinusoids(steps: int, width: int) -> Array:
    rates = (4.0 * steps) ** (-(np.arange(width) // 2) * 2 / width) * np.pi / 2
    return np.sin(np.arange(steps)[:, None] * rates + np.arange(width) % 2 * np.pi / 2) * 0.5


def attention_blocks(
    states: Tensor, mask: Tensor, depth: int, heads: int, dropout: Dropout
) -> Tensor:
    """Apply pre-norm Transformer blocks, which train without a long warm-up."""
    width = states.shape[-1]
    visible = None if mask is None else ops.expand_dims(mask > 0, 1)
    for _ in range(depth):
        normed = layers.LayerNormalization(epsilon=1e-5)(states)
        attention = layers.MultiHeadAttention(heads, max(width // heads, 1))
        states = states + dropout(attention(normed, normed, attention_mask=visible))
        hidden = layers.Dense(4 * width, "relu")(layers.LayerNormalization(epsilon=1e-5)(states))
        states = states + dropout(layers.Dense(width)(hidden))
    return layers.LayerNormalization(epsilon=1e-5)(states)


def _bag(steps: Tensor, mask: Tensor, depth: int, dropout: Dropout) -> Tensor:
    return dropout(steps)


def _cnn(steps: Tensor, mask: Tensor, depth: int, dropout: Dropout) -> Tensor:
    """Each layer is dilated twice as far as the one before."""
    for layer in range(depth):
        convolution = layers.Conv1D(
            steps.shape[-1], 5, padding="same", dilation_rate=2 ** (layer % 6), activation="relu"
        )
        steps = steps + convolution(dropout(steps) * ops.expand_dims(mask, -1))
    return steps


def _rnn(steps: Tensor, mask: Tensor, depth: int, dropout: Dropout) -> Tensor:
    width = steps.shape[-1]
    for _ in range(depth):
        # XLA does not compile the cuDNN op that Keras would take on a GPU.
        one_way = layers.GRU(width, return_sequences=True, use_cudnn=False)
        steps = layers.Bidirectional(one_way, "sum")(dropout(steps), mask=mask > 0)
    return steps


def _transformer(steps: Tensor, mask: Tensor, depth: int, dropout: Dropout) -> Tensor:
    heads = max(steps.shape[-1] // _HEAD_WIDTH, 2)
    return attention_blocks(dropout(add_positions(steps, mask)), mask, depth, heads, dropout)


ENCODERS = {"bag": _bag, "cnn": _cnn, "rnn": _rnn, "transformer": _transformer}
