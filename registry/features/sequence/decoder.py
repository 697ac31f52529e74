"""Beam search in one loop of static shapes. A beam of one is greedy decoding."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from .encoders import position_embedding
from .tokens import END, PADDING

Step = Callable[[Any, Any, Any], tuple[Any, Any]]
"""From each beam's last token, the step's number and the caches to log odds and new caches."""

_NEVER = -1e9
_LENGTH_PENALTY = 0.6  # alpha in Wu and others, "Google's Neural Machine Translation System"


def beam_search(step: Step, caches: Any, shape: tuple[Any, int, int], tokens: int) -> Any:
    """Each example's best tokens. `shape` is batch, beams, steps; a cache has a row a beam."""
    batch, beams, steps = shape
    numbers = np.arange(tokens)
    never_written = np.where(numbers < END, _NEVER, 0).astype("float32")
    after_end = np.where(numbers == PADDING, 0, _NEVER).astype("float32")
    first_rows = ops.arange(batch)[:, None] * beams

    def goes_on(now: Any, last: Any, *_: Any) -> Any:
        return ops.logical_and(now < steps, ops.logical_or(ops.equal(now, 0), ops.any(last > END)))

    def advance(now: Any, last: Any, totals: Any, written: Any, caches: Any) -> tuple[Any, ...]:
        logs, caches = step(last, now, caches)
        has_ended = ops.logical_and(last <= END, now > 0)[..., None]
        candidates = totals[..., None] + ops.where(has_ended, after_end, logs + never_written)
        totals, best = ops.top_k(ops.reshape(candidates, (-1, beams * tokens)), beams)
        last = ops.cast(best % tokens, "int32")
        if beams > 1:
            parents = ops.reshape(first_rows + best // tokens, (-1,))
            written, *kept = (ops.take(part, parents, axis=0) for part in (written, *caches))
            caches = tuple(kept)
        written = ops.where(ops.equal(ops.arange(steps), now), ops.reshape(last, (-1, 1)), written)
        return now + 1, last, totals, written, caches

    # All beams start alike, so only the first may be continued.
    only_first = np.where(np.arange(beams) == 0, 0, _NEVER).astype("float32")
    start = (
        ops.zeros((), "int32"),
        ops.full((batch, beams), END, "int32"),
        ops.zeros((batch, beams), "float32") + only_first,
        ops.zeros((batch * beams, steps), "int32"),
        caches,
    )
    _, _, totals, written, _ = ops.while_loop(goes_on, advance, start)
    lengths = ops.reshape(ops.sum(ops.cast(written > PADDING, "float32"), axis=1), (-1, beams))
    winners = ops.argmax(totals / ((5 + lengths) / 6) ** _LENGTH_PENALTY, axis=1)
    return ops.take(written, first_rows[:, 0] + winners, axis=0)


_HIDDEN = -1e4  # the score of a step that must not be seen; it fits float16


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

    def attend(self, normed: Any, keys: Any, values: Any, visible: Any) -> Any:
        # Scaled early and masked with `where`: in a loop, oneDNN's fusion of a product, a scale
        # and a sum can return an empty tensor.
        queries = self._by_head(self.query(normed) * self.head_width**-0.5)
        scores = ops.einsum("bhqd,bhkd->bhqk", queries, keys)
        scores = ops.where(visible, scores, _HIDDEN)
        shares = ops.softmax(scores) if keys.shape[2] > 1 else ops.ones_like(scores)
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

    def finish(self, states: Any, memory: Any, visible: Any, dropout: Callable[[Any], Any]) -> Any:
        """All that follows attending to the earlier steps."""
        keys, values = memory
        states += dropout(self.to_memory.attend(self.to_memory.norm(states), keys, values, visible))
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
        self.embedding, self.position = (
            layers.Embedding(tokens, width),
            position_embedding(steps, width),
        )
        self.blocks = [_Block(width, heads) for _ in range(depth)]
        self.norm = layers.LayerNormalization(epsilon=1e-5)
        for layer in self._flatten_layers(include_self=False):
            layer.dtype_policy = self.dtype_policy  # when it is loaded, that is not the global one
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
        states = dropout(self._embedded(earlier, places))
        no_peeking = np.tri(self.steps, dtype=bool)
        visible = _visible(real)
        for block in self.blocks:
            own = block.to_earlier
            normed = own.norm(states)
            states += dropout(own.attend(normed, *own.keys_and_values(normed), no_peeking))
            states = block.finish(states, block.to_memory.keys_and_values(memory), visible, dropout)
        return self.scores(self.norm(states))

    def call(self, states: Any, real: Any) -> Any:
        memories = [block.to_memory.keys_and_values(states) for block in self.blocks]
        visible, batch, own = _visible(real), ops.shape(states)[0], self.blocks[0].to_earlier
        cached = (batch * self.beam_size, self.heads, self.steps, own.head_width)
        caches = tuple(ops.zeros(cached, self.compute_dtype) for _ in range(2 * self.depth))
        return beam_search(
            lambda *arguments: self._step(memories, visible, *arguments),
            caches,
            (batch, self.beam_size, self.steps),
            self.tokens,
        )

    def _embedded(self, tokens: Any, places: Any) -> Any:
        return self.embedding(tokens) * self.width**0.5 + self.position(places)

    def _step(self, memories: Any, visible: Any, tokens: Any, step: Any, caches: Any) -> Any:
        """The beams of an example attend to its memory as if they were so many steps."""
        places = ops.arange(self.steps)
        is_now, no_peeking = ops.equal(places, step)[:, None], places <= step
        states, updated = self._embedded(tokens, ops.full_like(tokens, step)), []
        for number, (block, memory) in enumerate(zip(self.blocks, memories, strict=True)):
            own = block.to_earlier
            normed = ops.reshape(own.norm(states), (-1, 1, self.width))
            pairs = zip(own.keys_and_values(normed), caches[2 * number :], strict=False)
            updated += [ops.where(is_now, new, old) for new, old in pairs]
            attended = own.attend(normed, updated[-2], updated[-1], no_peeking)
            states += ops.reshape(attended, (-1, self.beam_size, self.width))
            states = block.finish(states, memory, visible, lambda same: same)
        return ops.log_softmax(self.scores(self.norm(states))), tuple(updated)


def _visible(real: Any) -> Any:
    return ops.reshape(real > 0, (-1, 1, 1, real.shape[1]))
