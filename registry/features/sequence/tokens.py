"""Tokenizes text and lists, and holds the base classes of the types that are made of tokens.

A shard holds an example's tokens as one string, with `MARK` after each and `END_MARK` last.
"""

from __future__ import annotations

import ast
import json
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, ClassVar, Self

import numpy as np
from annotated_types import Ge

from tpuexp.typing import Array

from ...lazy import pa, pc, tf
from .. import statistics as stats
from ..statistics import Lengths
from ..vocabulary import (
    Counts,
    as_text,
    as_texts,
    count_values,
    look_up,
    merge_counts,
    most_common,
    unknown_counts,
)

PADDING, UNKNOWN, END, FIRST = range(4)  # Token ids. Those of the vocabulary start at FIRST.

MARK, END_MARK = "\x1f", "\x1e"
SPACES = r"[\s\pZ\x1e\x1f]+"
LONG_NUMBER = r"\d{5,}"
# In scripts that are written without spaces, each character is a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = rf"[^\PL{_UNSPACED}](?:[^\PL{_UNSPACED}]|\pM)*|\pN+|[^ ]\pM*"
SEPARATORS = {"space": " ", "none": "", "comma": ",", "semicolon": ";", "pipe": "|", "tab": "\t"}
_MAX_DEFAULT_LENGTH = 512

TokenSummary = tuple[Counts, Lengths]
_ITEM = r"""\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([-\d.]+))\s*"""
# END_MARK stands in for an escaped backslash, so that it escapes nothing itself.
_ESCAPES = (
    *((r"\\\\", END_MARK), (r"\\n", "\n"), (r"\\t", "\t")),
    *((r"""\\(["'])""", r"\1"), (END_MARK, r"\\")),
)
_SPACE = r"[\s\pZ\x0b\x85]"


@dataclass(kw_only=True)
class Tokenized(ABC):
    """The storing and the vocabulary of `set`, `sequence` and `text`."""

    min_count: Annotated[int, Ge(1)] = 1
    """Tokens that are rarer than this count as unknown."""
    max_tokens: Annotated[int, Ge(1)] = 20_000
    """The size limit of the vocabulary."""
    vocabulary: list[str] = field(default_factory=list)

    @abstractmethod
    def tokenize(self, values: Iterable[object]) -> pa.Array:
        """Return the stored string of each value."""

    @abstractmethod
    def detokenize(self, tokens: list[str]) -> str: ...

    def store(self, value: object) -> bytes:
        return str(self.tokenize([value])[0].as_py()).encode()

    def store_all(self, values: pa.Array) -> pa.Array | None:
        return self.tokenize(values)

    def shown(self, stored: bytes) -> str:
        return self.detokenize(as_text(stored).split(MARK)[:-1])

    def raw_of(self, stored: bytes) -> str:
        return self.shown(stored)

    def summarize(self, stored: pa.Array) -> TokenSummary:
        rows = pc.split_pattern(as_texts(stored), MARK)
        counts = count_values(rows.flatten())
        del counts[END_MARK]
        return counts, stats.count_lengths(rows.value_lengths().to_numpy() - 1)

    def merge(self, summary: TokenSummary, other: TokenSummary) -> TokenSummary:
        return merge_counts(summary[0], other[0]), merge_counts(summary[1], other[1])

    def fit(self, summary: TokenSummary) -> Self:
        return replace(self, vocabulary=most_common(summary[0], self.min_count, self.max_tokens))

    def extend(self, earlier: Self, summary: TokenSummary) -> Self:
        known = earlier.vocabulary
        room = max(self.max_tokens - len(known), 0)
        new = most_common(unknown_counts(summary[0], set(known)), self.min_count, room)
        return replace(self, vocabulary=known + new)

    def token_lists(self, values: Iterable[object]) -> list[list[str]]:
        return [stored.split(MARK)[:-1] for stored in self.tokenize(values).to_pylist()]

    def token_ids(self, stored: tf.Tensor) -> tf.RaggedTensor:
        ids = {token: position for position, token in enumerate(self.vocabulary, FIRST)}
        tokens = tf.strings.split(stored, MARK)
        return tokens.with_values(look_up(tokens.values, ids | {END_MARK: END}, UNKNOWN))


@dataclass(kw_only=True)
class TokenSequence(Tokenized):
    """Parses to token ids: those of the tokens, END if there is room for it, and then PADDING."""

    covered_share: ClassVar[float] = 0.999
    """The share of the training examples that the default `length` holds in full."""
    id_explanation: ClassVar[str] = (
        "A token's number is its position in `vocabulary`, counted from 3, or 1 if it is not "
        "there. After the last comes 2, and then 0."
    )

    length: Annotated[int, Ge(1)] | None = None
    """The largest number of tokens that is kept."""
    cut: float = 0.0
    """The share of the training examples that are truncated."""

    @property
    def shape(self) -> tuple[int, ...]:
        return ((self.length or 0) + 1,)

    @property
    def id_count(self) -> int:
        return FIRST + len(self.vocabulary)

    def describe(self) -> str:
        note = stats.truncation_note(self.cut)
        return f"up to {self.length} of {len(self.vocabulary):,} tokens{note}"

    def fit(self, summary: TokenSummary) -> Self:
        default = min(stats.length_quantile(summary[1], self.covered_share), _MAX_DEFAULT_LENGTH)
        length = self.length or default
        cut = stats.truncated_share(summary[1], length)
        return replace(super().fit(summary), length=length, cut=cut)

    def extend(self, earlier: Self, summary: TokenSummary) -> Self:
        cut = stats.truncated_share(summary[1], self.length or 0)
        return replace(super().extend(earlier, summary), cut=cut)

    def parse(self, stored: tf.Tensor) -> tf.Tensor:
        return self.token_ids(stored).to_tensor(shape=[None, *self.shape])


@dataclass(kw_only=True)
class Separated:
    """Tokenizes a list, or text whose items have a separator between them."""

    separator: str = "space"
    """What stands between items: any text, or space, comma, semicolon, pipe, tab, list, none."""

    def tokenize(self, values: Iterable[object]) -> pa.Array:
        return split_items(values, self.separator)

    def detokenize(self, tokens: list[str]) -> str:
        return join_items(tokens, self.separator)


def split_text(
    values: Iterable[object], by: str, *, reversible: bool, lowercase: bool = False
) -> pa.Array:
    """If `reversible`, a word keeps the space before it, so that joining gives the text again."""
    texts = pc.replace_substring_regex(as_texts(values), SPACES, " ")
    if not reversible:  # This gives one spelling to an accent, a ligature or a full-width letter.
        texts = pc.utf8_normalize(texts, "NFKD")
    texts = pc.utf8_trim(pc.utf8_lower(texts) if lowercase else texts, " ")
    if by == "characters":
        token = "(.)"
    elif reversible:
        token = f"( ?(?:{WORD}))"
    else:
        # Phone and serial numbers never repeat, but the fact that there is one says something.
        texts = pc.replace_substring_regex(texts, LONG_NUMBER, "00000")
        token = f" ?({WORD})"
    marked = pc.replace_substring_regex(texts, token, rf"\1{MARK}")
    return pc.binary_join_element_wise(marked, END_MARK, "")


def split_items(values: Iterable[object], separator: str) -> pa.Array:
    """Tokenize lists, or text that holds a list in brackets or items with a separator."""

    def mark(items: list[str]) -> str:
        cleaned = (item.replace(MARK, " ").replace(END_MARK, " ") for item in items if item)
        return "".join(item + MARK for item in cleaned) + END_MARK

    cells = values.to_pylist() if isinstance(values, pa.Array) else values
    return pa.array((mark(items_of(cell, separator)) for cell in cells), pa.string())


def items_of(value: object, separator: str) -> list[str]:
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [as_text(item) for item in value]
    text = as_text(value).strip()
    if (items := bracketed_items(text)) is not None:
        return items
    between = SEPARATORS.get(separator, separator)
    if not between:
        return list(text)
    pieces = text.split(None if separator == "list" else between.strip(" ") or None)
    return [piece.strip() for piece in pieces if piece.strip()]


def bracketed_items(text: str) -> list[str] | None:
    """Return the items of a list as JSON or Python writes it, or None if it is no such list."""
    if text[:1] + text[-1:] != "[]":
        return None
    for read in (json.loads, ast.literal_eval):
        try:
            if isinstance(items := read(text), list):
                return [as_text(item) for item in items]
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return None


def join_items(items: list[str], separator: str) -> str:
    if separator == "list":
        return json.dumps(items, ensure_ascii=False)
    return SEPARATORS.get(separator, separator).join(items)


# A SavedModel tokenizes with TensorFlow's ops, and must get the same tokens.


def split_text_in_graph(texts: tf.Tensor, by: str, *, lowercase: bool) -> tf.Tensor:
    texts = _normalize(tf.strings.regex_replace(texts, SPACES, " "), lowercase)
    texts = tf.strings.regex_replace(texts, "^ +| +$", "")
    if by == "characters":
        return tf.strings.regex_replace(texts, "(.)", rf"\1{MARK}") + END_MARK
    texts = tf.strings.regex_replace(texts, LONG_NUMBER, "00000")
    return tf.strings.regex_replace(texts, f" ?({WORD})", rf"\1{MARK}") + END_MARK


def split_items_in_graph(texts: tf.Tensor, separator: str) -> tf.Tensor:
    texts = tf.strings.regex_replace(texts, f"[{MARK}{END_MARK}]", " ")
    texts = tf.strings.regex_replace(texts, f"^{_SPACE}+|{_SPACE}+$", "")
    between = " " if separator == "list" else SEPARATORS.get(separator, separator)
    if between:
        gap = f"{_SPACE}*{re.escape(between.strip(' ')) or _SPACE}{_SPACE}*"
        marked = tf.strings.regex_replace(texts, gap, MARK) + MARK
    else:
        marked = tf.strings.regex_replace(texts, "(?s)(.)", rf"\1{MARK}")
    is_list = tf.strings.regex_full_match(texts, rf"\[(?:{_ITEM},)*(?:{_ITEM})?\]")
    listed = tf.strings.regex_replace(texts, rf"^\[\]|(?:^\[)?{_ITEM}[,\]]\]?", rf"\1\2\3{MARK}")
    for escape, character in _ESCAPES:
        listed = tf.strings.regex_replace(listed, escape, character)
    marked = tf.where(is_list, listed, marked)
    return tf.strings.regex_replace(marked, f"^{MARK}+|({MARK}){MARK}+", r"\1") + END_MARK


def join_tokens(words: list[str], ids: tf.Tensor, is_kept: tf.Tensor, separator: str) -> tf.Tensor:
    """Join, in each row, the `words` with the ids that are kept."""
    if separator == "list":
        quoted = [json.dumps(word, ensure_ascii=False) for word in words]
        return "[" + join_tokens(quoted, ids, is_kept, ", ") + "]"
    rows = tf.gather(tf.constant(words, tf.string), tf.ragged.boolean_mask(ids, is_kept))
    return tf.strings.reduce_join(rows, axis=1, separator=SEPARATORS.get(separator, separator))


def _normalize(texts: tf.Tensor, lowercase: bool) -> tf.Tensor:
    """TensorFlow has no Unicode normalisation, so it gets a table of the characters that change."""
    points, replacements = _normalization_table(lowercase)
    given = tf.strings.unicode_decode(texts, "UTF-8")
    found = tf.minimum(tf.searchsorted(points, given.values), len(points) - 1)
    same = tf.strings.unicode_encode(given.values[:, None], "UTF-8")
    characters = tf.where(
        tf.gather(points, found) == given.values, tf.gather(replacements, found), same
    )
    return tf.strings.reduce_join(given.with_values(characters), axis=1)


@cache
def _normalization_table(lowercase: bool) -> tuple[Array, list[str]]:
    points = np.r_[1:0xD800, 0xE000 : sys.maxunicode + 1].astype(np.int32)
    characters = pa.array(points.view("U1").tolist())
    normalized = pc.utf8_normalize(characters, "NFKD")
    normalized = pc.utf8_lower(normalized) if lowercase else normalized
    differs = pc.not_equal(normalized, characters)
    return points[differs.to_numpy(zero_copy_only=False)], normalized.filter(differs).to_pylist()
