"""The input type that `model=hub` turns a text input into."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from annotated_types import Ge

from tpuexp import ConfigError, Graph, InputFeature, Mismatch, register
from tpuexp.typing import Tensor

from ...lazy import pa, pc, tf
from ...models.hub_presets import import_extra
from .. import statistics as stats
from ..mismatches import too_long
from ..statistics import Lengths
from ..vocabulary import as_texts, merge_counts

if TYPE_CHECKING:
    import tokenizers

_SPECIAL_TOKENS = 2  # One starts a text, and one ends it.
MAX_TOKEN_CHARACTERS = 64  # It bounds how much of a long text has to be tokenized.


@register("pretrained_text")
class PretrainedText(InputFeature):
    """A text as the token ids of model=hub's tokenizer, with -1 for padding."""

    stored_as = "string"
    dtype = "int32"
    raw_type = "text"
    fitted_keys = ("tokenizer", "longest", "cut")

    length: Annotated[int, Ge(1)] | None = None
    """The largest number of tokens that is kept, besides the two special ones."""
    longest: int = 510
    cut: float = 0.0
    tokenizer: str = field(default="", repr=False)
    """The whole tokenizer, compressed, so that a run needs no download to read new text."""

    @classmethod
    def for_tokenizer(cls, tokenizer_json: bytes, positions: int, length: int | None) -> Self:
        longest = longest_text(positions, length)
        return cls(length=length, longest=longest, tokenizer=pack_tokenizer(tokenizer_json))

    @property
    def shape(self) -> tuple[int, ...]:
        return ((self.length or self.longest) + _SPECIAL_TOKENS,)

    def describe(self) -> str:
        return f"up to {self.length} of the backbone's tokens{stats.truncation_note(self.cut)}"

    def store(self, value: object) -> bytes:
        return self._tokenize([value])[0]

    def store_all(self, values: pa.Array) -> pa.Array | None:
        return pa.array(self._tokenize(values), pa.binary())

    def _tokenize(self, values: Iterable[object]) -> list[bytes]:
        if not self.tokenizer:
            raise self._declared_by_hand()
        texts = [t[: self.longest * MAX_TOKEN_CHARACTERS] for t in as_texts(values).to_pylist()]
        # A text that spells out a special token, such as [SEP], does not get that token.
        rows = load_tokenizer(self.tokenizer).encode_batch(texts, encode_special_tokens=True)
        # Keep one token too many, to tell what was truncated. Ids start at 1, as padding is 0.
        kept = (row.ids[:-1][: self.longest + _SPECIAL_TOKENS] + row.ids[-1:] for row in rows)
        return [(np.array(ids, "<i4") + 1).tobytes() for ids in kept]

    def explain(self) -> str:
        return (
            "The token ids, special tokens included, by `tokenizer`: a Hugging Face "
            "tokenizer.json, in zlib and base64. Truncate a long text before its end token, and "
            "pad a short one with -1."
        )

    def shown(self, stored: bytes) -> str:
        ids = np.frombuffer(stored, "<i4") - 1
        return str(load_tokenizer(self.tokenizer).decode(ids.tolist()))

    def summarize(self, stored: pa.Array) -> Lengths:
        return stats.count_lengths(pc.binary_length(stored).to_numpy() // 4 - _SPECIAL_TOKENS)

    def merge(self, summary: Lengths, other: Lengths) -> Lengths:
        return merge_counts(summary, other)

    def fit(self, summary: Lengths) -> Self:
        length = self.length or min(stats.length_quantile(summary, 0.99), self.longest)
        return replace(self, length=length, cut=stats.truncated_share(summary, length))

    def mismatches(self, values: Sequence[object]) -> Iterator[Mismatch]:
        lengths = [len(ids) // 4 - _SPECIAL_TOKENS for ids in self._tokenize(values)]
        yield too_long(lengths, self.length or self.longest, "tokens", self.cut)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        """A truncated text keeps its end token."""
        size, last = 4 * self.shape[0], tf.strings.length(stored) - 4
        start = tf.strings.substr(stored, tf.zeros_like(last), tf.minimum(last, size - 4))
        kept = start + tf.strings.substr(stored, -4, 4)
        return tf.io.decode_raw(kept, tf.int32, fixed_length=size) - 1

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        raise self._declared_by_hand()

    def _declared_by_hand(self) -> ConfigError:
        return ConfigError("Only model=hub makes a pretrained_text. Declare the input as text.")


def longest_text(positions: int, wanted: int | None) -> int:
    longest = positions - _SPECIAL_TOKENS
    if wanted and wanted > longest:
        raise ConfigError(f"This backbone reads at most {longest} tokens, not {wanted}.")
    return longest


def pack_tokenizer(tokenizer_json: bytes) -> str:
    return base64.b64encode(zlib.compress(tokenizer_json)).decode()


@lru_cache(maxsize=2)
def load_tokenizer(packed: str) -> tokenizers.Tokenizer:
    content = zlib.decompress(base64.b64decode(packed)).decode()
    tokenizer = import_extra("tokenizers").Tokenizer.from_str(content)
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()
