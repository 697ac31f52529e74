"""The types `sequence` and `text`, as inputs and as outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from annotated_types import Ge, Interval

from tpuexp import ConfigError, GeneratedFeature, Graph, Mismatch, UserError, register
from tpuexp.typing import Array, JsonObject, Tensor

from ...lazy import layers, ops, pa, pc, tf
from ..mismatches import too_long, unknown_tokens
from ..scalar.category import without_default
from ..statistics import truncation_note
from ..vocabulary import UNSEEN_LOSS
from . import ngrams
from .encoders import Encoder, SequentialInput
from .subwords import WithSubwords
from .tokens import (
    END_MARK,
    FIRST,
    LONG_NUMBER,
    MARK,
    PADDING,
    UNKNOWN,
    WORD,
    Separated,
    TokenSequence,
    TokenSummary,
    join_tokens,
    split_items_in_graph,
    split_text,
    split_text_in_graph,
)

TextTokens = Literal["words", "subwords", "characters"]

_EACH_WORD, _FIRST_WORD = f"[^{MARK}{END_MARK}]+", f"^[^{END_MARK}]"
_DECODER = {"width": 128, "depth": 2, "heads": 4, "beam_size": 1}


@dataclass(kw_only=True)
class _TokensInput(TokenSequence, SequentialInput):
    dtype = "int32"
    unknown_id = UNKNOWN
    fitted_keys: ClassVar[tuple[str, ...]] = ("vocabulary", "cut")

    encoder: Encoder = "cnn"
    """The network that reads the tokens."""
    min_count: Annotated[int, Ge(1)] = 2
    """Rarer tokens count as unknown. Above 1, the unknown token is trained too."""

    def mismatches(self, values: Sequence[object]) -> Iterator[Mismatch]:
        rows = self.token_lists(values)
        yield Mismatch(Mismatch.MISSING, rows.count([]) / len(rows))
        yield unknown_tokens(rows, self.vocabulary)
        yield too_long(list(map(len, rows)), self.length or 0, "tokens", self.cut)

    def embed(self, value: Tensor, width: int) -> tuple[Tensor, Tensor]:
        # Without the scaling, the first layers' output would drown the embedding.
        vectors = layers.Embedding(self.id_count, width)(value) * width**0.5
        return vectors, ops.cast(value > PADDING, "float32")

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        return self.encode_with(self.encoder, value, graph)


@register("sequence")
class SequenceInput(Separated, _TokensInput):
    """Symbols in order, taken as they are written."""

    raw_type = "items"

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        return self.parse(split_items_in_graph(raw, self.separator))

    def explain(self) -> str:
        return f"Split it into tokens by `separator`. {self.id_explanation} Cut the numbers to fit."


@register("text")
class TextInput(_TokensInput, WithSubwords):
    """Free text, split into words, subwords or characters."""

    covered_share = 0.99
    raw_type = "text"
    fitted_keys = (*_TokensInput.fitted_keys, "buckets")

    encoder: Literal["auto", "ngrams"] | Encoder = "auto"  # type: ignore[assignment]
    """`auto` is `cnn`, unless the model makes it `ngrams`."""
    tokens: TextTokens = "words"
    """What a text is split into."""
    lowercase: bool = True
    """Whether upper case is read as lower case."""
    buckets: int = 0
    """The number of ids that n-grams are hashed into."""

    def __post_init__(self) -> None:
        if self.has_ngrams and self.has_subwords:
            raise ConfigError("encoder=ngrams has its own subwords, and takes no tokens=subwords.")

    @property
    def has_ngrams(self) -> bool:
        return self.encoder == "ngrams"

    @property
    def shape(self) -> tuple[int, ...]:
        return ((self.length or 1) * ngrams.IDS_PER_TOKEN,) if self.has_ngrams else super().shape

    def preferring_ngrams(self) -> Self:
        is_free = self.encoder == "auto" and self.tokens == "words"
        return replace(self, encoder="ngrams") if is_free else self

    def _under_data_rules(self, rules: int) -> Self:
        """A plugin's subclass may read the ids of words."""
        keeps_words = rules == 1 or type(self) is not TextInput
        return replace(self, encoder="cnn") if keeps_words and self.encoder == "auto" else self

    def network_settings(self) -> JsonObject:
        settings = super().network_settings()
        if self.has_ngrams:  # they are parsed to another shape, and need `buckets` to be fitted
            del settings["encoder"]
        return settings

    def to_config(self) -> JsonObject:
        return without_default(super().to_config(), "buckets", 0)

    def describe(self) -> str:
        if not self.has_ngrams:
            return super().describe()
        return f"the n-grams of up to {self.length} tokens{truncation_note(self.cut)}"

    def fit(self, summary: TokenSummary) -> Self:
        buckets = ngrams.buckets_for(len(summary[0])) if self.has_ngrams else 0
        return replace(super().fit(summary), buckets=buckets)

    def extend(self, earlier: Self, summary: TokenSummary) -> Self:
        if self.has_ngrams != earlier.has_ngrams:
            raise UserError(f"the earlier run read it with encoder={earlier.encoder}.")
        return replace(super().extend(earlier, summary), buckets=earlier.buckets)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        if self.has_ngrams:
            return ngrams.hashed_ngrams(stored, self.length or 1, self.buckets)
        return super().parse(stored)

    def embed(self, value: Tensor, width: int) -> tuple[Tensor, Tensor]:
        if self.has_ngrams:
            raise ConfigError(
                "This model reads a text's tokens in order, and encoder=ngrams has no order.",
                "Leave the encoder out, or use model=mlp.",
            )
        return super().embed(value, width)

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        if self.encoder == "ngrams":
            return ngrams.encode_ngrams(value, self.buckets, self.width, graph)
        return self.encode_with("cnn" if self.encoder == "auto" else self.encoder, value, graph)

    def tokenize(self, values: Iterable[object]) -> pa.Array:
        stored = split_text(values, self.tokens, reversible=False, lowercase=self.lowercase)
        return (
            pc.replace_substring_regex(stored, _EACH_WORD, r" \0") if self.has_subwords else stored
        )

    def detokenize(self, tokens: list[str]) -> str:
        return (" " if self.tokens == "words" else "").join(tokens).strip()

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        stored = split_text_in_graph(raw, self.tokens, lowercase=self.lowercase)
        if self.has_subwords:
            stored = tf.strings.regex_replace(stored, _EACH_WORD, r" \0")
        return self.parse(stored)

    def explain(self) -> str:
        numbers = f"{self.id_explanation} Cut the numbers to fit."
        words = f"Replace {LONG_NUMBER} with 00000. The tokens are the RE2 matches of {WORD} ."
        if self.has_subwords:
            words += (
                " Put a space before each, join them, and from left to right take the longest"
                " token in `vocabulary`, or else one character."
            )
        return (
            "Make each run of white space one space, normalise to NFKD"
            f"{', make it lower case' if self.lowercase else ''} and trim it. "
            f"{'Each character is a token.' if self.tokens == 'characters' else words} "
            f"{ngrams.EXPLANATION if self.has_ngrams else numbers}"
        )


@dataclass(kw_only=True)
class TokensOutput(TokenSequence, GeneratedFeature):
    """An output whose scores are the ids of the tokens that a decoder generated."""

    stored_as = "string"
    dtype = "int32"
    metrics = dict.fromkeys(("sequence_accuracy", "token_accuracy"), "maximize")
    default_loss = "token_cross_entropy"
    fitted_keys = ("vocabulary", "cut", "mean_length")
    network_keys = tuple(_DECODER)

    width: Annotated[int, Ge(1)] | None = None
    """The width of the decoder. By default, the model decides."""
    depth: Annotated[int, Ge(1)] | None = None
    """The number of the decoder's layers."""
    heads: Annotated[int, Ge(1)] | None = None
    """The number of the decoder's attention heads."""
    beam_size: Annotated[int, Interval(ge=1, le=64)] | None = None
    """How many candidates the beam search keeps. 1 is greedy decoding."""
    mean_length: float = 1.0

    def keras_layers(self) -> Sequence[type]:
        from .decoder import TokenDecoder

        return [TokenDecoder]

    def fit(self, summary: TokenSummary) -> Self:
        fitted, lengths = super().fit(summary), summary[1]
        kept = [min(int(length) + 1, fitted.shape[0]) for length in lengths]
        return replace(fitted, mean_length=float(np.average(kept, weights=list(lengths.values()))))

    def extend(self, earlier: Self, summary: TokenSummary) -> Self:
        return replace(super().extend(earlier, summary), mean_length=earlier.mean_length)

    def unseen_loss(self, targets: Tensor, scores: Tensor) -> Tensor:
        """To expect the unknown token is no right answer, since the decoder never writes it."""
        unknown = ops.sum(ops.cast(ops.equal(targets, UNKNOWN), "float32"), axis=-1)
        return unknown * (UNSEEN_LOSS / self.mean_length)

    def head(self, representation: Tensor, graph: Graph) -> Tensor:
        from .decoder import TokenDecoder

        if graph.memory:
            states, mask, chosen = graph.memory.states, graph.memory.mask, graph.memory.decoder
        else:
            states = ops.expand_dims(representation, 1)
            mask, chosen = ops.ones_like(states[:, :, 0]), {}
        shape = {key: getattr(self, key) or chosen.get(key, size) for key, size in _DECODER.items()}
        return TokenDecoder(self.id_count, self.shape[0], **shape)(states, mask)

    def taught(
        self, generated: Tensor, targets: Tensor, dropout: Callable[[Tensor], Tensor]
    ) -> Tensor:
        decoder = generated._keras_history.operation  # Keras has no public way back to a layer.
        return decoder.teacher_forced(*decoder.input, targets, dropout)

    def decode(self, scores: Array) -> Sequence[str]:
        return list(map(self.detokenize, self._tokens(scores)))

    def _tokens(self, scores: Array) -> list[list[str]]:
        rows = (takewhile(lambda token: token >= FIRST, row) for row in scores.tolist())
        return [[self.vocabulary[token - FIRST] for token in row] for row in rows]

    def explain(self) -> str:
        return f"The tokens that were written. {self.id_explanation}"

    def _join_in_graph(self, scores: tf.Tensor, separator: str) -> tf.Tensor:
        is_kept = tf.cumsum(tf.cast(scores < FIRST, tf.int32), axis=1) == 0
        return join_tokens(self.vocabulary, scores - FIRST, is_kept, separator)


@register("sequence")
class SequenceOutput(Separated, TokensOutput):
    """Symbols in order, generated one by one by a Transformer decoder."""

    def decode_typed(self, scores: Array) -> pa.Array:
        return pa.array(self._tokens(scores), pa.list_(pa.string()))

    def decode_in_graph(self, scores: tf.Tensor) -> tf.Tensor:
        return self._join_in_graph(scores, self.separator)


@register("text")
class TextOutput(WithSubwords, TokensOutput):
    """Free text, which a Transformer decoder generates by words, subwords or characters."""

    tokens: TextTokens = "words"
    """What a text is generated by."""

    def tokenize(self, values: Iterable[object]) -> pa.Array:
        stored = split_text(values, self.tokens, reversible=True)
        return (
            pc.replace_substring_regex(stored, _FIRST_WORD, r" \0") if self.has_subwords else stored
        )

    def detokenize(self, tokens: list[str]) -> str:
        return "".join(tokens).strip()

    def decode_in_graph(self, scores: tf.Tensor) -> tf.Tensor:
        return tf.strings.strip(self._join_in_graph(scores, "none"))
