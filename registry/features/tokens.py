"""Cuts text into tokens, which a shard holds with a mark after each and an end token last."""

import ast
import json
from collections.abc import Iterable
from typing import Any

from .steps import count_lengths, merged_lengths
from .vocabulary import as_text, as_texts, counted, looked_up, merged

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
