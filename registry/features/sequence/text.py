"""`sequence` and `text`, as inputs and as outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from annotated_types import Ge, Interval

from tpuexp import GeneratedFeature, Graph, register

from ..scalar.category import Metrics
from .steps import Encoder, Steps
from .tokens import FIRST, LONG_NUMBER, PADDING, WORD, InOrder, joined, split_items, split_text

_DECODER = {"width": 128, "depth": 2, "heads": 4, "beam_size": 1}


@dataclass(kw_only=True)
class _Separated:
    separator: str = "space"

    def store_all(self, values: Any) -> Any:
        return split_items(values, self.separator)

    def written(self, tokens: list[str]) -> str:
        return joined(tokens, self.separator)


@dataclass(kw_only=True)
class _TokensInput(InOrder, Steps):
    dtype = "int32"
    fitted_keys = ("vocabulary", "cut")

    encoder: Encoder = "cnn"
    min_count: Annotated[int, Ge(1)] = 2  # so that the unknown token is trained too

    def embedded(self, value: Any, width: int) -> tuple[Any, Any]:
        from keras import layers, ops

        # Scaled, or the first layers' output would drown it.
        vectors = layers.Embedding(self.places, width)(value) * width**0.5
        return vectors, ops.cast(value > PADDING, "float32")

    def encode(self, value: Any, graph: Graph) -> Any:
        return self.encoded_by(self.encoder, value, graph)


@register("sequence")
class SequenceInput(_Separated, _TokensInput):
    """Symbols in order, taken as they are written."""

    raw_type = "items"

    def parse_raw(self, raw: Any) -> Any:
        from . import token_ops

        return self.parse(token_ops.split_items(raw, self.separator))

    def explain(self) -> str:
        return f"Split it into tokens by `separator`. {self.numbering} Cut the numbers to fit."


@register("text")
class TextInput(_TokensInput):
    """Free text, cut into words or characters."""

    covered_share = 0.99
    raw_type = "text"

    tokens: Literal["words", "characters"] = "words"
    lowercase: bool = True

    def store_all(self, values: Any) -> Any:
        return split_text(values, self.tokens, reversible=False, lowercase=self.lowercase)

    def written(self, tokens: list[str]) -> str:
        return (" " if self.tokens == "words" else "").join(tokens)

    def parse_raw(self, raw: Any) -> Any:
        from . import token_ops

        return self.parse(token_ops.split_text(raw, self.tokens, lowercase=self.lowercase))

    def explain(self) -> str:
        words = f"Replace {LONG_NUMBER} with 00000. The tokens are the RE2 matches of {WORD} ."
        return (
            "Make each run of white space one space, normalise to NFKD"
            f"{', make it lower case' * self.lowercase} and trim it. "
            f"{words if self.tokens == 'words' else 'Each character is a token.'} "
            f"{self.numbering} Cut the numbers to fit."
        )


@dataclass(kw_only=True)
class TokensOutput(InOrder, GeneratedFeature):
    """Its scores are the numbers of the tokens that the decoder wrote."""

    stored_as = "string"
    dtype = "int32"
    metrics: ClassVar[Metrics] = dict.fromkeys(("sequence_accuracy", "token_accuracy"), "maximize")
    fitted_keys = ("vocabulary", "cut", "mean_length")
    network_keys = tuple(_DECODER)

    width: Annotated[int, Ge(1)] | None = None
    depth: Annotated[int, Ge(1)] | None = None
    heads: Annotated[int, Ge(1)] | None = None
    beam_size: Annotated[int, Interval(ge=1, le=64)] | None = None
    mean_length: float = 1.0

    def keras_layers(self) -> Sequence[type]:
        from .decoder import TokenDecoder

        return [TokenDecoder]

    def fit(self, summary: list[Any]) -> Self:
        fitted, lengths = super().fit(summary), summary[1]
        kept = [min(int(length) + 1, fitted.shape[0]) for length in lengths]
        return replace(fitted, mean_length=float(np.average(kept, weights=list(lengths.values()))))

    def head(self, representation: Any, graph: Graph) -> Any:
        from keras import ops

        from .decoder import TokenDecoder

        if graph.memory:
            states, mask, chosen = graph.memory.states, graph.memory.mask, graph.memory.decoder
        else:
            states = ops.expand_dims(representation, 1)
            mask, chosen = ops.ones_like(states[:, :, 0]), {}
        shape = {key: getattr(self, key) or chosen.get(key, size) for key, size in _DECODER.items()}
        return TokenDecoder(self.places, self.shape[0], **shape)(states, mask)

    def taught(self, generated: Any, targets: Any, dropout: Callable[[Any], Any]) -> Any:
        decoder = generated._keras_history.operation  # Keras has no public way back to a layer
        return decoder.taught(*decoder.input, targets, dropout)

    def default_loss(self) -> str:
        return "token_cross_entropy"

    def decode(self, scores: Any) -> Sequence[Any]:
        rows = (takewhile(lambda number: number >= FIRST, row) for row in scores.tolist())
        return [self.written([self.vocabulary[number - FIRST] for number in row]) for row in rows]

    def explain(self) -> str:
        return f"The tokens that were written. {self.numbering}"

    def joined_in_graph(self, scores: Any, separator: str) -> Any:
        import tensorflow as tf

        from . import token_ops

        is_kept = tf.cumsum(tf.cast(scores < FIRST, tf.int32), axis=1) == 0
        return token_ops.joined(self.vocabulary, scores - FIRST, is_kept, separator)


@register("sequence")
class SequenceOutput(_Separated, TokensOutput):
    """Symbols in order, written one by one by a Transformer decoder."""

    def decode_in_graph(self, scores: Any) -> Any:
        return self.joined_in_graph(scores, self.separator)


@register("text")
class TextOutput(TokensOutput):
    """Free text, written by a Transformer decoder a word or a character at a time."""

    tokens: Literal["words", "characters"] = "words"

    def store_all(self, values: Any) -> Any:
        return split_text(values, self.tokens, reversible=True)

    def written(self, tokens: list[str]) -> str:
        return "".join(tokens).strip()

    def decode_in_graph(self, scores: Any) -> Any:
        import tensorflow as tf

        return tf.strings.strip(self.joined_in_graph(scores, "none"))
