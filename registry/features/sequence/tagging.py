"""The input type `tokens`, and the output type `tags`, which gives each token a label."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from annotated_types import Ge

from tpuexp import (
    ConfigError,
    Graph,
    InputFeature,
    Metric,
    OutputFeature,
    UnusableValue,
    UserError,
    register,
)
from tpuexp.typing import Array, Tensor

from ...lazy import keras, layers, ops, pa, tf
from ..vocabulary import UNSEEN_LOSS, as_text, describe_values, look_up, unknown_counts
from . import entities
from .encoders import Encoder, SequentialInput
from .tokens import (
    END_MARK,
    MARK,
    Separated,
    Tokenized,
    TokenSummary,
    items_of,
    join_tokens,
    split_items_in_graph,
)

DEFAULT_LENGTH = 128
_BUCKETS = 2**15
_SHAPES = ((r"[^\PL\p{Lu}]+", "x"), (r"\p{Lu}+", "X"), (r"\pN+", "0"))
_AFFIXES = ((r"(?s)^(.{3}).*$", r"\1<"), (r"(?s)^.*(.{2})$", r">\1"), (r"(?s)^.*(.{4})$", r">\1"))
_CLUES = 3 + len(_AFFIXES)
_SURE = 30.0  # a logit that decides, and still leaves float16 and int8 some precision


def tokens_of(value: object, separator: str, length: int) -> list[str]:
    """No token is cut off or dropped, since each must get its tag."""
    tokens = items_of(value, separator)
    if len(tokens) > length:
        raise UnusableValue(
            f"it has {len(tokens):,} tokens, and the input's length is {length}; "
            "split it, or train with a larger length"
        )
    if not all(tokens):
        raise UnusableValue("it has an empty token")
    return tokens


class Sentence(Separated, InputFeature):
    """An input whose tokens are tagged."""

    @abstractmethod
    def tokens_in(self, stored: bytes) -> list[str]: ...

    def shown(self, stored: bytes) -> str:
        return " ".join(self.tokens_in(stored))


@register("tokens")
class Tokens(Sentence, SequentialInput):
    """The tokens of a sentence to tag. Each is read by its spelling, its ends and its shape."""

    dtype = "int32"
    raw_type = "items"

    length: Annotated[int, Ge(1)] = DEFAULT_LENGTH
    """The largest number of tokens in a sentence."""
    encoder: Encoder = "cnn"
    """The network that reads each token's neighbours."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length, _CLUES)

    def describe(self) -> str:
        return f"up to {self.length} tokens"

    def store(self, value: object) -> bytes:
        tokens = tokens_of(value, self.separator, self.length)
        return "".join(token.replace(MARK, " ") + MARK for token in tokens).encode()

    def tokens_in(self, stored: bytes) -> list[str]:
        return as_text(stored).split(MARK)[:-1]

    def raw_of(self, stored: bytes) -> str:
        return self.detokenize(self.tokens_in(stored))

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        tokens = tf.strings.split(stored, MARK)[:, :-1]
        shapes, lower = tokens.values, tf.strings.lower(tokens.values, "utf-8")
        for pattern, letter in _SHAPES:
            shapes = tf.strings.regex_replace(shapes, pattern, letter)
        affixes = [tf.strings.regex_replace(lower, *pair) for pair in _AFFIXES]
        clues = tf.stack([tokens.values + "=", lower, shapes + "~", *affixes], axis=-1)
        ids = tf.cast(tf.strings.to_hash_bucket_fast(clues, _BUCKETS), tf.int32) + 1
        return tokens.with_values(ids).to_tensor(shape=[None, *self.shape])

    def parse_raw(self, raw: tf.Tensor) -> tf.Tensor:
        stored = split_items_in_graph(raw, self.separator)
        counts = tf.strings.split(stored, MARK).row_lengths() - 1
        message = f"A sentence has over {self.length} tokens."
        with tf.control_dependencies([tf.Assert(tf.reduce_all(counts <= self.length), [message])]):
            return self.parse(tf.identity(stored))

    def explain(self) -> str:
        return (
            f"Each token gives {_CLUES} strings: itself and '='; its lower case; its shape and "
            f"'~', by the RE2 replacements {_SHAPES}; and its lower case after each of {_AFFIXES}. "
            f"A string's number is 1 plus FarmHash's Fingerprint64 of it, modulo {_BUCKETS}. Pad "
            "with 0."
        )

    def embed(self, value: Tensor, width: int) -> tuple[Tensor, Tensor]:
        return self.embed_with_dropout(value, width, None)

    def embed_with_dropout(
        self, value: Tensor, width: int, graph: Graph | None
    ) -> tuple[Tensor, Tensor]:
        """Whole clues are dropped, so that the model learns to tag words that it does not know."""
        kept = ops.cast(value > 0, "float32")
        # A clue that training never saw should add next to nothing.
        small = keras.initializers.RandomUniform(-0.01, 0.01)
        vectors = layers.Embedding(_BUCKETS + 1, width, embeddings_initializer=small)(value)
        shares = ops.expand_dims(graph.dropout(kept) if graph else kept, -1)
        return ops.sum(vectors * shares, axis=2) * width**0.5, kept[:, :, 0]

    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        return self.encode_with(self.encoder, value, graph)


@dataclass(kw_only=True)
class _Tagged(Separated, Tokenized):
    stored_as: ClassVar[Literal["string", "int64", "float32"]] = "string"


@register("tags")
class Tags(_Tagged, OutputFeature):
    """A label for each token of the `tokens` input, such as B-PER, I-PER and O for entities.

    A tag's id is its position in `vocabulary`, counted from 1, and 0 stands for no token. The next
    two ids are for tags that training never saw: one that begins an entity, and any other.
    """

    dtype = "int32"
    metrics = {"tag_accuracy": "maximize"}  # noqa: RUF012
    default_loss = "tag_cross_entropy"
    fitted_keys = ("vocabulary", "mean_length")

    length: Annotated[int, Ge(1)] = DEFAULT_LENGTH
    """The most tokens in a sentence."""
    entities: bool = True
    """Whether the tags mark entities, unlike parts of speech."""
    names: list[str] = field(default_factory=list)
    """If the tags are the numbers 0, 1, 2 and so on, what each stands for."""
    mean_length: float = 1.0

    @property
    def default_metric(self) -> str:
        return "entity_f1" if self.entities else "tag_accuracy"

    def added_metrics(self) -> list[Metric]:
        names = ("entity_f1", "entity_precision", "entity_recall") if self.entities else ()
        configs = [*({"name": name} for name in names), *self.metric_configs]
        return OutputFeature.added_metrics(replace(self, metric_configs=configs))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    @property
    def tag_names(self) -> list[str]:
        return self.names or self.vocabulary

    def describe(self) -> str:
        kinds = sorted({entities.parts_of(tag)[1] for tag in self.tag_names if tag != "O"})
        if self.entities:
            return describe_values(kinds, "type of entity", "types of entity")
        return describe_values(self.tag_names, "tag")

    def fit(self, summary: TokenSummary) -> Self:
        tags, lengths = super().fit(summary).vocabulary, summary[1]
        if not tags:
            raise UserError("the training split has no tags in it.")
        if self.names:
            numbers = list(map(str, range(len(self.names))))
            if others := [tag for tag in tags if tag not in numbers]:
                raise UserError(
                    f"it has the tag {others[0]}, and `names` is for 0 to {numbers[-1]}."
                )
            tags = numbers
        elif self.entities:
            tags = entities.with_every_prefix(tags)
        mean = np.average(list(map(int, lengths)), weights=list(lengths.values()))
        return replace(self, vocabulary=tags, mean_length=float(mean))

    def extend(self, earlier: Self, summary: TokenSummary) -> Self:
        return replace(super().extend(earlier, summary), mean_length=earlier.mean_length)

    def unseen_labels(self, summary: TokenSummary) -> Sequence[str]:
        return list(unknown_counts(summary[0], set(self.vocabulary)))

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        tags, known = tf.strings.split(stored, MARK), len(self.vocabulary)
        positions = {tag: position for position, tag in enumerate(self.vocabulary, 1)}
        ids = look_up(tags.values, positions | {END_MARK: 0}, known + 2)
        begins = (ids > known) & tf.strings.regex_full_match(tags.values, entities.BEGINNING)
        ids = tf.where(begins, known + 1, ids)
        return tags.with_values(ids).to_tensor(shape=[None, self.length])

    def head(self, representation: Tensor, graph: Graph) -> Tensor:
        if graph.memory is None:
            raise ConfigError(
                "This model gives no vector for each token, so it cannot tag.",
                "Use model=tagger, or model=hub with a text preset.",
                key="model",
            )
        states, mask = graph.memory.states, graph.memory.mask
        if states.shape[1] != self.length:
            raise ConfigError(
                f"The tags have the length {self.length}, and the model gives {states.shape[1]}.",
                "Use model=tagger, and give the tokens and the tags the same length.",
            )
        logits = layers.Dense(len(self.vocabulary), dtype="float32")(graph.dropout(states))
        if len(graph.inputs) > 1:  # the other columns may make some tags likelier
            shift = layers.Dense(len(self.vocabulary), dtype="float32")(representation)
            logits = logits + ops.expand_dims(shift, 1)
        # The first score says that there is no token, so that the scores alone give the tags.
        is_token = ops.cast(ops.expand_dims(mask, -1), "float32")
        columns = [_SURE - 2 * _SURE * is_token, ops.log_softmax(logits) * is_token]
        return layers.Concatenate(dtype="float32")(columns)

    def unseen_loss(self, targets: Tensor, scores: Tensor) -> Tensor:
        unseen = ops.sum(ops.cast(targets > len(self.vocabulary), "float32"), axis=-1)
        return unseen * (UNSEEN_LOSS / self.mean_length)

    def activate(self, scores: Tensor) -> Tensor:
        return layers.Softmax(dtype="float32")(scores)

    def before_averaging(self, scores: Tensor) -> Tensor:
        return ops.softmax(scores)

    def after_averaging(self, mean: Tensor) -> Tensor:
        return ops.log(mean + 1e-30)

    def scores_of(self, activated: Array) -> Array:
        return np.log(np.maximum(activated, 1e-30))

    def decode(self, scores: Array) -> Sequence[str]:
        return list(map(self.detokenize, self._tags(scores)))

    def decode_typed(self, scores: Array) -> pa.Array:
        return pa.array(self._tags(scores), pa.list_(pa.string()))

    def decode_in_graph(self, scores: tf.Tensor) -> tf.Tensor:
        ids = tf.argmax(scores, axis=-1)
        return join_tokens(self.vocabulary, ids - 1, ids > 0, self.separator)

    def explain(self) -> str:
        return "For each token, the probability of there being none, and of each of `vocabulary`."

    def _shown_with(self, value: str, inputs: Sequence[tuple[InputFeature, object]]) -> str:
        names = {str(number): name for number, name in enumerate(self.names)}
        tags = [names.get(tag, tag) for tag in items_of(value, self.separator)]
        for feature, stored in inputs:
            if isinstance(feature, Sentence) and isinstance(stored, bytes):
                tokens = feature.tokens_in(stored)
                if self.entities:
                    return entities.entities_in_words(tokens, tags) or "no entity"
                return " ".join(map("{}/{}".format, tokens, tags))
        return value

    def _tags(self, scores: Array) -> list[list[str]]:
        return [[self.vocabulary[i - 1] for i in row if i] for row in scores.argmax(-1).tolist()]
