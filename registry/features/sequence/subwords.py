"""`tokens=subwords`. SentencePiece learns the vocabulary, by byte-pair encoding.

A text is then split as WordPiece does it, into the longest known subword from left to right. That
is one regular expression, so `tf.data`, Arrow and a SavedModel split alike, with no custom op.
"""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

from ...lazy import pa, pc, tf
from ..vocabulary import Counts, as_texts, unknown_counts
from .tokens import END_MARK, MARK, TokenSequence

_MOST_SUBWORDS = 16_000  # RE2 limits the size of an expression
_FEWEST_MERGES = 200
_SAMPLE_SIZE = 2000
_SPACE_SIGN = "\u2581"  # how SentencePiece writes a space


@dataclass(kw_only=True)
class WithSubwords(TokenSequence):
    """A shard holds words, since the vocabulary is learned from it, and parsing splits them.

    A summary also holds a sample of the texts, which tells how many subwords a text has.
    """

    @property
    def has_subwords(self) -> bool:
        return getattr(self, "tokens", "") == "subwords"

    def summarize(self, stored: pa.Array) -> Any:
        summary = super().summarize(stored)
        return (*summary, _sample(as_texts(stored).to_pylist())) if self.has_subwords else summary

    def merge(self, summary: Any, other: Any) -> Any:
        merged = super().merge(summary, other)
        return (*merged, _sample(summary[2] + other[2])) if self.has_subwords else merged

    def fit(self, summary: Any) -> Self:
        if not self.has_subwords:
            return super().fit(summary)
        vocabulary = learn_subwords(summary[0], self.max_tokens) if summary[0] else []
        fitted = super().fit(self.in_subwords(summary, vocabulary))
        return replace(fitted, vocabulary=vocabulary)

    def extend(self, earlier: Self, summary: Any) -> Self:
        """Known subwords spell any new word, so only new characters are added."""
        if self.has_subwords:
            _, lengths = self.in_subwords(summary, earlier.vocabulary)
            characters = dict.fromkeys("".join(summary[0]), self.min_count)
            summary = unknown_counts(characters, set(earlier.vocabulary)), lengths
        return super().extend(earlier, summary)

    def in_subwords(self, summary: Any, vocabulary: list[str]) -> Any:
        """Return the summary of the sample, once it is split."""
        return super().summarize(_split(pa.array(summary[2], pa.string()), vocabulary))

    def token_lists(self, values: Iterable[object]) -> list[list[str]]:
        if not self.has_subwords:
            return super().token_lists(values)
        split = _split(self.tokenize(values), self.vocabulary)
        return [stored.split(MARK)[:-1] for stored in split.to_pylist()]

    def token_ids(self, stored: tf.Tensor) -> tf.RaggedTensor:
        if self.has_subwords:
            joined = tf.strings.regex_replace(stored, MARK, "")
            stored = tf.strings.regex_replace(joined, _pattern(self.vocabulary), rf"\0{MARK}")
        return super().token_ids(stored)


def learn_subwords(words: Counts, limit: int) -> list[str]:
    """Return the subwords for these counts of words, each of which has the space before it.

    With half as many subwords as words, rare words are split, and so train their parts.
    """
    import sentencepiece

    characters = len(set("".join(words)))
    size = min(characters + max(len(words) // 2, _FEWEST_MERGES), limit, _MOST_SUBWORDS)
    model = io.BytesIO()
    lines = (f"{word.replace(' ', _SPACE_SIGN)}\t{words[word]}" for word in sorted(words))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_writer=model,
        input_format="tsv",
        model_type="bpe",
        vocab_size=max(size, characters) + 1,  # and its unknown token
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    learned = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = map(learned.id_to_piece, range(1, learned.vocab_size()))
    return [piece.replace(_SPACE_SIGN, " ") for piece in pieces]


def _split(stored: pa.Array, subwords: list[str]) -> pa.Array:
    """Turn stored words into stored subwords."""
    joined = pc.replace_substring(stored, MARK, "")
    return pc.replace_substring_regex(joined, _pattern(subwords), rf"\0{MARK}")


def _sample(texts: Iterable[str]) -> list[str]:
    """Choose by a hash, so that the sample does not depend on how the data is divided."""
    return sorted(texts, key=lambda text: (zlib.crc32(text.encode()), text))[:_SAMPLE_SIZE]


def _pattern(subwords: list[str]) -> str:
    known = _longest_of(sorted(subwords))
    return "|".join(filter(None, [known, f"[^{END_MARK}]"]))


def _longest_of(endings: list[str]) -> str:
    """Match the longest of these sorted strings. Those that begin alike share that part."""
    branches = [
        (first if first.isalnum() else rf"\x{{{ord(first):x}}}")
        + _longest_of([ending[1:] for ending in group])
        for first, group in groupby(filter(None, endings), key=lambda ending: ending[0])
    ]
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)}){'?' if endings[0] == '' else ''}"
