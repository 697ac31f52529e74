"""Reads CoNLL files, which have a token on each line and an empty line after each sentence.

A sentence becomes a row, whose cells are lists.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa

from tpuexp import UserError

from ..blocks import RowBatch, clean_text
from ..names import quote
from .scan import FileScan, Layout
from .text import detect_encoding, text_chunks

_NAME = re.compile(r"(?i)\.(conll\w*|iob2?|bio)(\.|$)")
_TAGGED = re.compile(rb".*\S[ \t]+(O|[BIESLU][-_]\S+)|-DOCSTART-.*|# .*")
_WORD_NUMBER, _OTHER_NUMBER = re.compile(r"\d+"), re.compile(r"\d+[-.]\d+")
_UNIVERSAL = ("", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "", "")  # CoNLL-U
_BATCH_ROWS = 4096

_Sentence = tuple[int, list[list[str]]]


def detect_layouts(scan: FileScan, start: bytes) -> list[Layout]:
    if scan.options.data_rules < 2 or scan.options.separator != "auto":
        return []
    lines = [line.strip() for line in start.translate(None, b"\0\xef\xbb\xbf\xfe\xff").splitlines()]
    lines = lines[:-1] if len(start) == 4096 else lines
    filled = list(filter(None, lines))
    is_tagged = len(filled) > 1 and all(map(_TAGGED.fullmatch, filled))
    # For a run that tags, a file may hold the tokens alone.
    is_bare = list(scan.expected) == ["tokens"] and filled[:1] != [b"tokens"] and b"" in lines[:-1]
    is_bare = is_bare and all(len(line.split()) == 1 for line in filled)
    if _NAME.search(scan.name) or is_tagged or is_bare:
        return [Layout("conll", unit="line", encoding=detect_encoding(scan))]
    return []


def read_batches(scan: FileScan, layout: Layout) -> Iterator[RowBatch]:
    sentences = _sentences(scan, layout)
    while batch := list(islice(sentences, _BATCH_ROWS)):
        yield _make_batch(batch, scan)


def _make_batch(sentences: list[_Sentence], scan: FileScan) -> RowBatch:
    lines = np.array([line for line, _ in sentences])
    columns = {}
    for place, name in enumerate(_column_names(sentences[0][1][0])):
        if name:
            lists = [[cells[place] for cells in rows] for _, rows in sentences]
            text = pa.array([json.dumps(items, ensure_ascii=False) for items in lists])
            columns[name] = clean_text(text, lambda row: f"line {lines[row]} of {scan.name}")
    scan.types = dict.fromkeys(columns, pa.list_(pa.string()))
    return RowBatch(pa.table(columns), lines)


def _column_names(cells: list[str]) -> list[str]:
    if len(cells) == len(_UNIVERSAL) and _WORD_NUMBER.fullmatch(cells[0]):
        return list(_UNIVERSAL)
    middle = [f"column_{number}" for number in range(2, len(cells))]
    return ["tokens", *middle, "tags"][: len(cells)]


def _sentences(scan: FileScan, layout: Layout) -> Iterator[_Sentence]:
    """Yield the number of each sentence's first line, and the cells of its lines."""
    first, rows, width = 0, list[list[str]](), 0
    for start, chunk in text_chunks(scan, layout.encoding):
        for number, line in enumerate(chunk.decode().split("\n")[:-1], start):
            # Spaces may be part of a token where tabs part the cells.
            text = line.strip(" \t")
            cells = re.split(" *\t[\t ]*" if "\t" in text else " +", text)
            is_comment = not rows and _is_comment(text, len(cells) == width)
            is_joined_word = len(cells) == len(_UNIVERSAL) and _OTHER_NUMBER.fullmatch(cells[0])
            if is_comment or is_joined_word:
                continue
            if not text or text.startswith("-DOCSTART-"):
                yield from [(first, rows)] if rows else []
                rows = []
                continue
            width = width or len(cells)
            if len(cells) != width:
                raise UserError(
                    f"Line {number} of {scan.name} has {len(cells)} cells, and the first has "
                    f"{width}: {quote(line)}",
                    "In a CoNLL file, each line has a token and its tags, or is empty.",
                )
            first = first if rows else number
            rows.append(cells)
    if rows:
        yield first, rows


def _is_comment(line: str, has_all_cells: bool) -> bool:
    """The token # may begin a sentence too."""
    is_token = has_all_cells or bool(re.fullmatch(r"# ([^=]* )?(O|[BIESLU][-_]\S+)", line))
    return line.startswith("# ") and (" = " in line or not is_token)
