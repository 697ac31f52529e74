"""Beam search in one loop of static shapes. A beam of one is greedy decoding."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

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
