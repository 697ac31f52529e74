"""Cuts text into tokens, which a shard holds with a mark after each and an end token last."""

import ast
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Self

from annotated_types import Ge

from ..vocabulary import as_text, as_texts, commonest, counted, looked_up, merged
from .steps import count_lengths, covering, cut_note, merged_lengths, share_cut

PADDING, UNKNOWN, END, FIRST = range(4)

MARK, END_MARK = "\x1f", "\x1e"
SPACES = r"[\s\pZ\x1e\x1f]+"
LONG_NUMBER = r"\d{5,}"
# Scripts that are written without spaces go by the character.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = rf"[^\PL{_UNSPACED}](?:[^\PL{_UNSPACED}]|\pM)*|\pN+|[^ ]\pM*"
SEPARATORS = {"space": " ", "none": "", "comma": ",", "semicolon": ";", "pipe": "|", "tab": "\t"}


def split_text(values: Any, by: str, *, reversible: bool, lowercase: bool = False) -> Any:
    """If `reversible`, a word keeps the space before it, so that joining gives the text again."""
    import pyarrow.compute as pc

    texts = pc.replace_substring_regex(as_texts(values), SPACES, " ")
    if not reversible:  # one spelling for an accent, a ligature or a full-width letter
        texts = pc.utf8_normalize(texts, "NFKD")
    texts = pc.utf8_trim(pc.utf8_lower(texts) if lowercase else texts, " ")
    if by == "characters":
        return _ended(pc.replace_substring_regex(texts, "(.)", rf"\1{MARK}"))
    if reversible:
        return _ended(pc.replace_substring_regex(texts, f"( ?(?:{WORD}))", rf"\1{MARK}"))
    # Phone and serial numbers never repeat, but that there is one says something.
    texts = pc.replace_substring_regex(texts, LONG_NUMBER, "00000")
    return _ended(pc.replace_substring_regex(texts, f" ?({WORD})", rf"\1{MARK}"))


def split_items(values: Any, separator: str) -> Any:
    """From lists, or from text that has a list in brackets or items with a separator."""
    import pyarrow as pa

    cells = values.to_pylist() if isinstance(values, pa.Array) else values
    rows = (items_of(cell, separator) for cell in cells)
    return _ended(pa.array(("".join(_marked(items)) for items in rows), pa.string()))


def items_of(value: Any, separator: str) -> list[str]:
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [as_text(item) for item in value]
    text = as_text(value).strip()
    if (items := bracketed_items(text)) is not None:
        return items
    between = SEPARATORS.get(separator, separator)
    if not between:
        return list(text)
    pieces = text.split(None if separator == "list" else between.strip(" ") or None)
    return [item for piece in pieces if (item := piece.strip())]


def bracketed_items(text: str) -> list[str] | None:
    """Of a list as JSON or Python writes it."""
    if text[:1] + text[-1:] != "[]":
        return None
    for read in (json.loads, ast.literal_eval):
        try:
            if isinstance(items := read(text), list):
                return [as_text(item) for item in items]
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return None


def joined(items: list[str], separator: str) -> str:
    if separator == "list":
        return json.dumps(items, ensure_ascii=False)
    return SEPARATORS.get(separator, separator).join(items)


def tokens_in(stored: bytes) -> list[str]:
    return as_text(stored).split(MARK)[:-1]


def summarize_tokens(stored: Any) -> list[Any]:
    """How often each token occurs, and each length."""
    import pyarrow.compute as pc

    rows = pc.split_pattern(as_texts(stored), MARK)
    counts = counted(rows.flatten())
    del counts[END_MARK]
    return [counts, count_lengths(rows.value_lengths().to_numpy() - 1)]


def merged_tokens(summary: list[Any], other: list[Any]) -> list[Any]:
    return [merged(summary[0], other[0]), merged_lengths(summary[1], other[1])]


def token_numbers(stored: Any, vocabulary: list[str]) -> Any:
    """A ragged batch, in which the vocabulary starts at FIRST."""
    import tensorflow as tf

    positions = {token: position for position, token in enumerate(vocabulary, FIRST)}
    tokens = tf.strings.split(stored, MARK)
    return tokens.with_values(looked_up(tokens.values, positions | {END_MARK: END}, UNKNOWN))


def _marked(items: list[str]) -> Iterable[str]:
    return (item.replace(MARK, " ").replace(END_MARK, " ") + MARK for item in items if item)


def _ended(marked: Any) -> Any:
    import pyarrow.compute as pc

    return pc.binary_join_element_wise(marked, END_MARK, "")


_LONGEST_DEFAULT = 512


@dataclass(kw_only=True)
class Tokenized(ABC):
    min_count: Annotated[int, Ge(1)] = 1
    max_tokens: Annotated[int, Ge(1)] = 20_000
    vocabulary: list[str] = field(default_factory=list)

    @abstractmethod
    def store_all(self, values: Any) -> Any: ...

    @abstractmethod
    def written(self, tokens: list[str]) -> str: ...

    def store(self, value: Any) -> bytes:
        return str(self.store_all([value])[0].as_py()).encode()

    def shown(self, stored: Any) -> str:
        return self.written(tokens_in(stored))

    def raw_of(self, stored: Any) -> str:
        return self.shown(stored)

    def summarize(self, stored: Any) -> list[Any]:
        return summarize_tokens(stored)

    def merge(self, summary: list[Any], other: list[Any]) -> list[Any]:
        return merged_tokens(summary, other)

    def fit(self, summary: list[Any]) -> Self:
        return replace(self, vocabulary=commonest(summary[0], self.min_count, self.max_tokens))


@dataclass(kw_only=True)
class InOrder(Tokenized):
    """Parsed to token numbers: the tokens, END if there is room for it, and then PADDING."""

    covered_share: ClassVar[float] = 0.999

    length: Annotated[int, Ge(1)] | None = None
    """The most tokens that are kept."""
    cut: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return ((self.length or 0) + 1,)

    @property
    def places(self) -> int:
        return FIRST + len(self.vocabulary)

    def describe(self) -> str:
        return f"up to {self.length} of {len(self.vocabulary):,} tokens{cut_note(self.cut)}"

    def fit(self, summary: list[Any]) -> Self:
        length = self.length or min(covering(summary[1], self.covered_share), _LONGEST_DEFAULT)
        return replace(super().fit(summary), length=length, cut=share_cut(summary[1], length))

    @property
    def numbering(self) -> str:
        return (
            "A token's number is its position in `vocabulary`, counted from 3, or 1 if it is not "
            "there. After the last comes 2, and then 0."
        )

    def parse(self, stored: Any) -> Any:
        return token_numbers(stored, self.vocabulary).to_tensor(shape=[None, *self.shape])
