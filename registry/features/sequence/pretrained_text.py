import base64
import zlib
from dataclasses import field, replace
from functools import lru_cache
from typing import Annotated, Any, Self

import numpy as np
from annotated_types import Ge

from tpuexp import ConfigError, Graph, InputFeature, register

from ...models.hub_extra import imported
from ..vocabulary import as_texts
from .steps import Lengths, count_lengths, covering, cut_note, merged_lengths, share_cut

_MARKS = 2  # one at the start of a text, and one at its end
_CHARACTERS_A_TOKEN = 64  # at most, in anything like text; a longer one is not tokenized in full


@register("pretrained_text")
class PretrainedText(InputFeature):
    """What model=hub makes of a text: its own token ids, with -1 for padding."""

    stored_as = "string"
    dtype = "int32"
    raw_type = "text"
    fitted_keys = ("tokenizer", "longest", "cut")

    length: Annotated[int, Ge(1)] | None = None
    """The most tokens that are kept, besides the two marks."""
    longest: int = 510
    cut: float = 0.0
    tokenizer: str = field(default="", repr=False)
    """All of it, so that a run needs no download to read new text."""

    @classmethod
    def of(cls, tokenizer_json: bytes, positions: int, length: int | None) -> Self:
        packed, longest = base64.b64encode(zlib.compress(tokenizer_json)), positions - _MARKS
        if length and length > longest:
            raise ConfigError(f"This backbone reads at most {longest} tokens, not {length}.")
        return cls(length=length, longest=longest, tokenizer=packed.decode())

    @property
    def shape(self) -> tuple[int, ...]:
        return ((self.length or self.longest) + _MARKS,)

    def describe(self) -> str:
        return f"up to {self.length} of the backbone's tokens{cut_note(self.cut)}"

    def store(self, value: Any) -> bytes:
        return bytes(self.store_all([value])[0].as_py())

    def store_all(self, values: Any) -> Any:
        import pyarrow as pa

        if not self.tokenizer:
            raise self._declared_by_hand()
        texts = [t[: self.longest * _CHARACTERS_A_TOKEN] for t in as_texts(values).to_pylist()]
        # A text that spells out a mark, such as [SEP], gets no mark for it.
        rows = _compiled(self.tokenizer).encode_batch(texts, encode_special_tokens=True)
        # One more than is ever used, to tell what was cut; and ids from 1, as padding is zeros.
        kept = (row.ids[:-1][: self.longest + _MARKS] + row.ids[-1:] for row in rows)
        return pa.array(((np.array(ids, "<i4") + 1).tobytes() for ids in kept), pa.binary())

    def explain(self) -> str:
        return (
            "The token ids, marks included, by `tokenizer`: a Hugging Face tokenizer.json, in zlib "
            "and base64. Cut a long text before its last mark, and fill a short one with -1."
        )

    def shown(self, stored: Any) -> str:
        return str(_compiled(self.tokenizer).decode((np.frombuffer(stored, "<i4") - 1).tolist()))

    def summarize(self, stored: Any) -> Lengths:
        import pyarrow.compute as pc

        return count_lengths(pc.binary_length(stored).to_numpy() // 4 - _MARKS)

    def merge(self, summary: Lengths, other: Lengths) -> Lengths:
        return merged_lengths(summary, other)

    def fit(self, summary: Lengths) -> Self:
        length = self.length or min(covering(summary, 0.99), self.longest)
        return replace(self, length=length, cut=share_cut(summary, length))

    def parse(self, stored: Any) -> Any:
        """A text that is cut keeps its end mark."""
        import tensorflow as tf

        size, last = 4 * self.shape[0], tf.strings.length(stored) - 4
        start = tf.strings.substr(stored, tf.zeros_like(last), tf.minimum(last, size - 4))
        kept = start + tf.strings.substr(stored, -4, 4)
        return tf.io.decode_raw(kept, tf.int32, fixed_length=size) - 1

    def encode(self, value: Any, graph: Graph) -> Any:
        raise self._declared_by_hand()

    def _declared_by_hand(self) -> ConfigError:
        return ConfigError("Only model=hub makes a pretrained_text. Declare the input as text.")


@lru_cache(maxsize=2)
def _compiled(packed: str) -> Any:
    content = zlib.decompress(base64.b64decode(packed)).decode()
    tokenizer = imported("tokenizers").Tokenizer.from_str(content)
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()
