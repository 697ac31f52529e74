"""Layers over a batch of steps. All are stock Keras, and none lets padding reach a real step."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import layers, ops

Dropout = Callable[[Any], Any]

_WIDTH_A_HEAD = 32


def pooled(states: Any, mask: Any) -> Any:
    """The mean and the maximum over the real steps."""
    mask = ops.expand_dims(mask, -1)
    mean = ops.sum(states * mask, axis=1) / ops.maximum(ops.sum(mask, axis=1), 1)
    # Subtracted, since in a batch of one Keras would add the mask as if it were a bias.
    return layers.Concatenate()([mean, ops.max(states * mask - (1 - mask) * 1e4, axis=1)])


def positioned(steps: Any, mask: Any) -> Any:
    positions = ops.cumsum(ops.ones_like(mask, dtype="int32"), axis=1) - 1
    return steps + position_embedding(*steps.shape[1:])(positions)


def position_embedding(steps: int, width: int) -> Any:
    """Learned, but from sinusoids, in which neighbours are alike from the start."""
    return layers.Embedding(steps, width, weights=_sinusoids(steps, width))


def _sinusoids(steps: int, width: int) -> Any:
    rates = (4.0 * steps) ** (-(np.arange(width) // 2) * 2 / width) * np.pi / 2
    return np.sin(np.arange(steps)[:, None] * rates + np.arange(width) % 2 * np.pi / 2) * 0.5


def attention_blocks(states: Any, mask: Any, depth: int, heads: int, dropout: Dropout) -> Any:
    """Transformer blocks that normalise first, and so train without a long warm-up."""
    width = states.shape[-1]
    visible = None if mask is None else ops.expand_dims(mask > 0, 1)
    for _ in range(depth):
        normed = layers.LayerNormalization(epsilon=1e-5)(states)
        attention = layers.MultiHeadAttention(heads, max(width // heads, 1))
        states = states + dropout(attention(normed, normed, attention_mask=visible))
        hidden = layers.Dense(4 * width, "relu")(layers.LayerNormalization(epsilon=1e-5)(states))
        states = states + dropout(layers.Dense(width)(hidden))
    return layers.LayerNormalization(epsilon=1e-5)(states)


def _bag(steps: Any, mask: Any, depth: int, dropout: Dropout) -> Any:
    return dropout(steps)


def _cnn(steps: Any, mask: Any, depth: int, dropout: Dropout) -> Any:
    """Each layer is dilated twice as far as the one before."""
    for layer in range(depth):
        convolution = layers.Conv1D(
            steps.shape[-1], 5, padding="same", dilation_rate=2 ** (layer % 6), activation="relu"
        )
        steps = steps + convolution(dropout(steps) * ops.expand_dims(mask, -1))
    return steps


def _rnn(steps: Any, mask: Any, depth: int, dropout: Dropout) -> Any:
    width = steps.shape[-1]
    for _ in range(depth):
        # XLA does not compile the cuDNN op that Keras would take on a GPU.
        one_way = layers.GRU(width, return_sequences=True, use_cudnn=False)
        steps = layers.Bidirectional(one_way, "sum")(dropout(steps), mask=mask > 0)
    return steps


def _transformer(steps: Any, mask: Any, depth: int, dropout: Dropout) -> Any:
    heads = max(steps.shape[-1] // _WIDTH_A_HEAD, 2)
    return attention_blocks(dropout(positioned(steps, mask)), mask, depth, heads, dropout)


ENCODERS = {"bag": _bag, "cnn": _cnn, "rnn": _rnn, "transformer": _transformer}
