"""Tokenizes with TensorFlow's ops, for a SavedModel, as `tokens` does with Arrow and Python."""

from __future__ import annotations

import json
import re
import sys
from functools import cache

import numpy as np

from tpuexp.typing import Array

from ...lazy import pa, pc, tf
from .tokens import END_MARK, LONG_NUMBER, MARK, SEPARATORS, SPACES, WORD

_ITEM = r"""\s*(?:"([^"]*)"|'([^']*)'|([-\d.]+))\s*"""
_SPACE = r"[\s\pZ\x0b\x85]"


def split_text(texts: tf.Tensor, by: str, *, lowercase: bool) -> tf.Tensor:
    texts = _normalize(tf.strings.regex_replace(texts, SPACES, " "), lowercase)
    texts = tf.strings.regex_replace(texts, "^ +| +$", "")
    if by == "characters":
        return tf.strings.regex_replace(texts, "(.)", rf"\1{MARK}") + END_MARK
    texts = tf.strings.regex_replace(texts, LONG_NUMBER, "00000")
    return tf.strings.regex_replace(texts, f" ?({WORD})", rf"\1{MARK}") + END_MARK


def split_items(texts: tf.Tensor, separator: str) -> tf.Tensor:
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
