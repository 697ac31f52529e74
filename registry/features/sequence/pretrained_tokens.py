"""The input type that `model=hub` turns the tokens of a sentence to tag into."""

from __future__ import annotations

from dataclasses import field
from functools import lru_cache
from typing import Annotated, Self

import numpy as np
from annotated_types import Ge

from tpuexp import ConfigError, Graph, register
from tpuexp.typing import Tensor

from ...lazy import tf
from .pretrained_text import MAX_TOKEN_CHARACTERS, load_tokenizer, longest_text, pack_tokenizer
from .tagging import DEFAULT_LENGTH, Sentence, Tokens, tokens_of

_MAX_SUBWORDS = 8  # of one token. A link may have dozens, which say nothing.


@register("pretrained_tokens")
class PretrainedTokens(Sentence):
    """Tokens as the subwords of model=hub's tokenizer, with each token's first one marked."""

    stored_as = "string"
    dtype = "int32"
    raw_type = "items"
    fitted_keys = ("tokenizer",)

    length: Annotated[int, Ge(1)] = DEFAULT_LENGTH
    """The largest number of tokens in a sentence, and of subwords."""
    tokenizer: str = field(default="", repr=False)

    @classmethod
    def for_tokenizer(cls, tokenizer_json: bytes, positions: int, tokens: Tokens) -> Self:
        longest_text(positions, tokens.length)
        packed = pack_tokenizer(tokenizer_json)
        return cls(length=tokens.length, separator=tokens.separator, tokenizer=packed)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length + 2,)  # One subword starts a sentence, and one ends it.

    def describe(self) -> str:
        return f"up to {self.length} tokens, in the backbone's subwords"

    def store(self, value: object) -> bytes:
        if not self.tokenizer:
            raise self._declared_by_hand()
        start, *_, end = _ids_of(self.tokenizer, "")
        tokens = tokens_of(value, self.separator, self.length)
        # A tokenizer may drop a character such as a zero-width space, which still needs its tag.
        words = [_ids_of(self.tokenizer, f" {t}"[:MAX_TOKEN_CHARACTERS])[1:-1] for t in tokens]
        words = [ids or _ids_of(self.tokenizer, " _")[1:-1] for ids in words]
        most = _MAX_SUBWORDS
        while sum(min(len(ids), most) for ids in words) > self.length:
            most -= 1
        marked = [2 * own + (not place) for ids in words for place, own in enumerate(ids[:most])]
        return bytes(np.array([2 * start, *marked, 2 * end], "<i4") + 1)

    def tokens_in(self, stored: bytes) -> list[str]:
        ids, is_first = np.divmod(np.frombuffer(stored, "<i4")[1:-1] - 1, 2)
        decode = load_tokenizer(self.tokenizer).decode
        return [decode(own.tolist()).strip() for own in np.split(ids, np.flatnonzero(is_first))[1:]]

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return tf.io.decode_raw(stored, tf.int32, fixed_length=4 * self.shape[0]) - 1

    def explain(self) -> str:
        return (
            "Split each token, with a space before it, by `tokenizer`: a Hugging Face "
            f"tokenizer.json, in zlib and base64. Keep up to {_MAX_SUBWORDS} subwords of each, or "
            "as many as `length` allows, and put the special tokens around them all. Double each "
            "id, add 1 for a token's first subword, and pad with -1."
        )

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        raise self._declared_by_hand()

    def _declared_by_hand(self) -> ConfigError:
        return ConfigError("Only model=hub makes pretrained_tokens. Declare the input as tokens.")


@lru_cache(maxsize=2**16)
def _ids_of(tokenizer: str, text: str) -> list[int]:
    (row,) = load_tokenizer(tokenizer).encode_batch([text], encode_special_tokens=True)
    return list(row.ids)
