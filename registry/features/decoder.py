"""A Transformer decoder that generates when called, and learns through `taught`."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from .beam_search import beam_search
from .tokens import END

_HIDDEN = -1e4  # added to the score of a step that must not be seen; it fits float16


class _Attention(layers.Layer):  # type: ignore[misc]
    """Its own, since Keras's attention cannot keep keys and values from one step to the next."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads, self.head_width = width, heads, max(width // heads, 1)
        self.norm = layers.LayerNormalization(epsilon=1e-5)
        self.query, self.key, self.value = (layers.Dense(heads * self.head_width) for _ in "qkv")
        self.merge = layers.Dense(width)

    def build(self, seen_shape: Any) -> None:
        for layer in (self.norm, self.query):
            layer.build((None, None, self.width))
        for layer in (self.key, self.value):
            layer.build(seen_shape)
        self.merge.build((None, None, self.heads * self.head_width))

    def keys_and_values(self, seen: Any) -> tuple[Any, Any]:
        return self._by_head(self.key(seen)), self._by_head(self.value(seen))

    def attend(self, normed: Any, keys: Any, values: Any, bias: Any) -> Any:
        queries = self._by_head(self.query(normed)) * self.head_width**-0.5
        shares = ops.softmax(ops.einsum("bhqd,bhkd->bhqk", queries, keys) + bias)
        mixed = ops.transpose(ops.einsum("bhqk,bhkd->bhqd", shares, values), (0, 2, 1, 3))
        return self.merge(ops.reshape(mixed, (-1, normed.shape[1], self.heads * self.head_width)))

    def _by_head(self, steps: Any) -> Any:
        split = ops.reshape(steps, (-1, steps.shape[1], self.heads, self.head_width))
        return ops.transpose(split, (0, 2, 1, 3))


class _Block(layers.Layer):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width = width
        self.to_earlier, self.to_memory = _Attention(width, heads), _Attention(width, heads)
        self.norm = layers.LayerNormalization(epsilon=1e-5)
        self.widen, self.narrow = layers.Dense(4 * width, "relu"), layers.Dense(width)

    def build(self, memory_shape: Any) -> None:
        for layer in (self.to_earlier, self.norm, self.widen):
            layer.build((None, None, self.width))
        self.to_memory.build(memory_shape)
        self.narrow.build((None, None, 4 * self.width))

    def finish(self, states: Any, memory: Any, bias: Any, dropout: Callable[[Any], Any]) -> Any:
        """All that follows attending to the earlier steps."""
        keys, values = memory
        states += dropout(self.to_memory.attend(self.to_memory.norm(states), keys, values, bias))
        return states + dropout(self.narrow(self.widen(self.norm(states))))


@keras.saving.register_keras_serializable("tpuexp")
class TokenDecoder(layers.Layer):  # type: ignore[misc]
    def __init__(
        self,
        tokens: int,
        steps: int,
        width: int,
        depth: int,
        heads: int,
        beam_size: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.tokens, self.steps, self.width = tokens, steps, width
        self.depth, self.heads, self.beam_size = depth, heads, beam_size
        self.embedding, self.position = (layers.Embedding(n, width) for n in (tokens, steps))
        self.blocks = [_Block(width, heads) for _ in range(depth)]
        self.norm = layers.LayerNormalization(epsilon=1e-5)
        self.scores = layers.Dense(tokens, dtype="float32")

    def get_config(self) -> dict[str, Any]:
        keys = ("tokens", "steps", "width", "depth", "heads", "beam_size")
        return {**super().get_config(), **{key: getattr(self, key) for key in keys}}

    def build(self, states_shape: Any) -> None:
        for layer in (self.embedding, self.position, self.norm, self.scores):
            layer.build((None, None, self.width))
        for block in self.blocks:
            block.build(states_shape)

    def compute_output_spec(self, states: Any, real: Any) -> Any:
        return keras.KerasTensor((states.shape[0], self.steps), "int32")

    def taught(self, memory: Any, real: Any, targets: Any, dropout: Callable[[Any], Any]) -> Any:
        """The scores of each target token, given the true ones before it. END also starts."""
        earlier = ops.concatenate([ops.full_like(targets[:, :1], END), targets[:, :-1]], axis=1)
        places = ops.cumsum(ops.ones_like(targets), axis=1) - 1
        states = dropout(self.embedding(earlier) + self.position(places))
        no_peeking = np.triu(np.full((self.steps, self.steps), _HIDDEN, "float32"), 1)
        bias = self._bias(real)
        for block in self.blocks:
            own = block.to_earlier
            normed = own.norm(states)
            states += dropout(own.attend(normed, *own.keys_and_values(normed), no_peeking))
            states = block.finish(states, block.to_memory.keys_and_values(memory), bias, dropout)
        return self.scores(self.norm(states))

    def call(self, states: Any, real: Any) -> Any:
        memories = [block.to_memory.keys_and_values(states) for block in self.blocks]
        bias, batch, own = self._bias(real), ops.shape(states)[0], self.blocks[0].to_earlier
        cached = (batch * self.beam_size, self.heads, self.steps, own.head_width)
        caches = tuple(ops.zeros(cached, self.compute_dtype) for _ in range(2 * self.depth))
        return beam_search(
            lambda *arguments: self._step(memories, bias, *arguments),
            caches,
            (batch, self.beam_size, self.steps),
            self.tokens,
        )

    def _step(self, memories: Any, bias: Any, tokens: Any, step: Any, caches: Any) -> Any:
        """The beams of an example attend to its memory as if they were so many steps."""
        places = ops.arange(self.steps)
        is_now, no_peeking = ops.equal(places, step)[:, None], self._bias(places[None] <= step)
        states, updated = self.embedding(tokens) + self.position(ops.full_like(tokens, step)), []
        for number, (block, memory) in enumerate(zip(self.blocks, memories, strict=True)):
            own = block.to_earlier
            normed = ops.reshape(own.norm(states), (-1, 1, self.width))
            pairs = zip(own.keys_and_values(normed), caches[2 * number :], strict=False)
            updated += [ops.where(is_now, new, old) for new, old in pairs]
            attended = own.attend(normed, updated[-2], updated[-1], no_peeking)
            states += ops.reshape(attended, (-1, self.beam_size, self.width))
            states = block.finish(states, memory, bias, lambda same: same)
        return ops.log_softmax(self.scores(self.norm(states))), tuple(updated)

    def _bias(self, real: Any) -> Any:
        hidden = (1 - ops.cast(real, self.compute_dtype)) * _HIDDEN
        return ops.reshape(hidden, (-1, 1, 1, real.shape[1]))
