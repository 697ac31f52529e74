"""A Transformer decoder, and the beam search with which it generates.

A saved model's weights are keyed by the names of these classes and of their layer attributes, so
renaming one breaks every saved run.
"""

from collections.abc import Callable

import keras
import numpy as np
from keras import layers, ops

from tpuexp.typing import JsonObject, Tensor

from .encoders import Dropout, position_embedding
from .tokens import END, PADDING

Shape = tuple[int | None, ...]
Caches = tuple[Tensor, ...]
KeysAndValues = tuple[Tensor, Tensor]
DecodeStep = Callable[[Tensor, Tensor, Caches], tuple[Tensor, Caches]]
"""Maps each beam's last token, the step's index and the caches to log-probs and new caches."""

_MASKED = -1e4  # The attention score of a step that must not be seen. It fits float16.
_IMPOSSIBLE = -1e9
_LENGTH_PENALTY = 0.6  # Alpha in Wu et al., "Google's Neural Machine Translation System"


def beam_search(
    step: DecodeStep, caches: Caches, shape: tuple[Tensor, int, int], tokens: int
) -> Tensor:
    """Return each example's best tokens, in one loop of static shapes. One beam is greedy.

    `shape` is (batch, beams, steps), and each cache has a row for each beam.
    """
    batch, beams, steps = shape
    ids = np.arange(tokens)
    never_generated = np.where(ids < END, _IMPOSSIBLE, 0).astype("float32")
    after_end = np.where(ids == PADDING, 0, _IMPOSSIBLE).astype("float32")
    first_rows = ops.arange(batch)[:, None] * beams

    def continues(now: Tensor, last: Tensor, *_: Tensor) -> Tensor:
        return ops.logical_and(now < steps, ops.logical_or(ops.equal(now, 0), ops.any(last > END)))

    def advance(
        now: Tensor, last: Tensor, totals: Tensor, generated: Tensor, caches: Caches
    ) -> tuple[Tensor, ...]:
        log_probs, caches = step(last, now, caches)
        has_ended = ops.logical_and(last <= END, now > 0)[..., None]
        log_probs = ops.where(has_ended, after_end, log_probs + never_generated)
        candidates = totals[..., None] + log_probs
        totals, best = ops.top_k(ops.reshape(candidates, (-1, beams * tokens)), beams)
        last = ops.cast(best % tokens, "int32")
        if beams > 1:
            parents = ops.reshape(first_rows + best // tokens, (-1,))
            generated, *kept = (ops.take(part, parents, axis=0) for part in (generated, *caches))
            caches = tuple(kept)
        is_now = ops.equal(ops.arange(steps), now)
        generated = ops.where(is_now, ops.reshape(last, (-1, 1)), generated)
        return now + 1, last, totals, generated, caches

    # All beams start alike, so only the first may be continued.
    only_first = np.where(np.arange(beams) == 0, 0, _IMPOSSIBLE).astype("float32")
    start = (
        ops.zeros((), "int32"),
        ops.full((batch, beams), END, "int32"),
        ops.zeros((batch, beams), "float32") + only_first,
        ops.zeros((batch * beams, steps), "int32"),
        caches,
    )
    _, _, totals, generated, _ = ops.while_loop(continues, advance, start)
    lengths = ops.reshape(ops.sum(ops.cast(generated > PADDING, "float32"), axis=1), (-1, beams))
    winners = ops.argmax(totals / ((5 + lengths) / 6) ** _LENGTH_PENALTY, axis=1)
    return ops.take(generated, first_rows[:, 0] + winners, axis=0)


class _Attention(layers.Layer):  # type: ignore[misc]
    """Multi-head attention. Keras's own cannot cache keys and values from step to step."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads, self.head_width = width, heads, max(width // heads, 1)
        self.norm = layers.LayerNormalization(epsilon=1e-5)
        self.query, self.key, self.value = (layers.Dense(heads * self.head_width) for _ in "qkv")
        self.merge = layers.Dense(width)

    def build(self, source_shape: Shape) -> None:
        for layer in (self.norm, self.query):
            layer.build((None, None, self.width))
        for layer in (self.key, self.value):
            layer.build(source_shape)
        self.merge.build((None, None, self.heads * self.head_width))

    def keys_and_values(self, source: Tensor) -> tuple[Tensor, Tensor]:
        return self._split_heads(self.key(source)), self._split_heads(self.value(source))

    def attend(self, normed: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        # Scaled early and masked with `where`: in a loop, oneDNN's fusion of a product, a scale
        # and a sum can return an empty tensor.
        queries = self._split_heads(self.query(normed) * self.head_width**-0.5)
        scores = ops.einsum("bhqd,bhkd->bhqk", queries, keys)
        scores = ops.where(visible, scores, _MASKED)
        weights = ops.softmax(scores) if keys.shape[2] > 1 else ops.ones_like(scores)
        mixed = ops.transpose(ops.einsum("bhqk,bhkd->bhqd", weights, values), (0, 2, 1, 3))
        return self.merge(ops.reshape(mixed, (-1, normed.shape[1], self.heads * self.head_width)))

    def _split_heads(self, steps: Tensor) -> Tensor:
        split = ops.reshape(steps, (-1, steps.shape[1], self.heads, self.head_width))
        return ops.transpose(split, (0, 2, 1, 3))


class _Block(layers.Layer):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width = width
        self.to_earlier, self.to_memory = _Attention(width, heads), _Attention(width, heads)
        self.norm = layers.LayerNormalization(epsilon=1e-5)
        self.widen, self.narrow = layers.Dense(4 * width, "relu"), layers.Dense(width)

    def build(self, memory_shape: Shape) -> None:
        for layer in (self.to_earlier, self.norm, self.widen):
            layer.build((None, None, self.width))
        self.to_memory.build(memory_shape)
        self.narrow.build((None, None, 4 * self.width))

    def finish(
        self, states: Tensor, memory: KeysAndValues, visible: Tensor, dropout: Dropout
    ) -> Tensor:
        """Apply what follows self-attention: cross-attention and the feed-forward layers."""
        keys, values = memory
        states += dropout(self.to_memory.attend(self.to_memory.norm(states), keys, values, visible))
        return states + dropout(self.narrow(self.widen(self.norm(states))))


@keras.saving.register_keras_serializable("tpuexp")
class TokenDecoder(layers.Layer):  # type: ignore[misc]
    """It generates tokens when it is called, and trains through `teacher_forced`.

    `valid` is the memory's mask. Keras would handle an argument that is named `mask` itself.
    """

    def __init__(
        self,
        tokens: int,
        steps: int,
        width: int,
        depth: int,
        heads: int,
        beam_size: int,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.tokens, self.steps, self.width = tokens, steps, width
        self.depth, self.heads, self.beam_size = depth, heads, beam_size
        self.embedding = layers.Embedding(tokens, width)
        self.position = position_embedding(steps, width)
        self.blocks = [_Block(width, heads) for _ in range(depth)]
        self.norm = layers.LayerNormalization(epsilon=1e-5)
        for layer in self._flatten_layers(include_self=False):
            layer.dtype_policy = self.dtype_policy  # After loading, it is not the global one.
        self.scores = layers.Dense(tokens, dtype="float32")

    def get_config(self) -> JsonObject:
        keys = ("tokens", "steps", "width", "depth", "heads", "beam_size")
        return {**super().get_config(), **{key: getattr(self, key) for key in keys}}

    def build(self, states_shape: Shape) -> None:
        for layer in (self.embedding, self.position, self.norm, self.scores):
            layer.build((None, None, self.width))
        for block in self.blocks:
            block.build(states_shape)

    def compute_output_spec(self, states: Tensor, valid: Tensor) -> Tensor:
        return keras.KerasTensor((states.shape[0], self.steps), "int32")

    def teacher_forced(
        self, memory: Tensor, valid: Tensor, targets: Tensor, dropout: Dropout
    ) -> Tensor:
        """Return the scores of each target token, given the true ones before it."""
        # END also serves as the start token.
        earlier = ops.concatenate([ops.full_like(targets[:, :1], END), targets[:, :-1]], axis=1)
        positions = ops.cumsum(ops.ones_like(targets), axis=1) - 1
        states = dropout(self._embed(earlier, positions))
        causal_mask = np.tri(self.steps, dtype=bool)
        visible = _attention_mask(valid)
        for block in self.blocks:
            attention = block.to_earlier
            normed = attention.norm(states)
            keys, values = attention.keys_and_values(normed)
            states += dropout(attention.attend(normed, keys, values, causal_mask))
            states = block.finish(states, block.to_memory.keys_and_values(memory), visible, dropout)
        return self.scores(self.norm(states))

    def call(self, states: Tensor, valid: Tensor) -> Tensor:
        memories = [block.to_memory.keys_and_values(states) for block in self.blocks]
        visible, batch = _attention_mask(valid), ops.shape(states)[0]
        head_width = self.blocks[0].to_earlier.head_width
        cached = (batch * self.beam_size, self.heads, self.steps, head_width)
        caches = tuple(ops.zeros(cached, self.compute_dtype) for _ in range(2 * self.depth))
        return beam_search(
            lambda *arguments: self._step(memories, visible, *arguments),
            caches,
            (batch, self.beam_size, self.steps),
            self.tokens,
        )

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.embedding(tokens) * self.width**0.5 + self.position(positions)

    def _step(
        self,
        memories: list[KeysAndValues],
        visible: Tensor,
        tokens: Tensor,
        step: Tensor,
        caches: Caches,
    ) -> tuple[Tensor, Caches]:
        """The beams of an example attend to its memory as if each beam were a step."""
        positions = ops.arange(self.steps)
        is_now, causal_mask = ops.equal(positions, step)[:, None], positions <= step
        states, updated = self._embed(tokens, ops.full_like(tokens, step)), []
        for number, (block, memory) in enumerate(zip(self.blocks, memories, strict=True)):
            attention = block.to_earlier
            normed = ops.reshape(attention.norm(states), (-1, 1, self.width))
            pairs = zip(attention.keys_and_values(normed), caches[2 * number :], strict=False)
            updated += [ops.where(is_now, new, old) for new, old in pairs]
            attended = attention.attend(normed, updated[-2], updated[-1], causal_mask)
            states += ops.reshape(attended, (-1, self.beam_size, self.width))
            states = block.finish(states, memory, visible, lambda same: same)
        return ops.log_softmax(self.scores(self.norm(states))), tuple(updated)


def _attention_mask(valid: Tensor) -> Tensor:
    return ops.reshape(valid > 0, (-1, 1, 1, valid.shape[1]))
