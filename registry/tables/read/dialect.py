"""Finds a text file's separator and header from its first lines, and how it may be quoted."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from tpuexp import ConfigError

from ..blocks import SPACE
from ..options import Reading
from .header import Head, Record, find_header
from .layout import Layout
from .quotes import NO_SEPARATOR, Malformed, Splitter, Unclosed
from .streams import Visit
from .text import text_chunks

HEAD_ROWS = 300
_HEAD_BYTES = 1 << 20
_WORDS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
# On a tie the earlier wins: commas are common inside cells, and tabs are not.
_SEPARATORS = ("\t", ";", ",", "|")
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


def delimited_layouts(
    visit: Visit, encoding: str, reading: Reading, expected: Sequence[str]
) -> list[Layout]:
    """The ways to read the file, best first. Only a pass over all of it can tell which holds."""
    text = _first_lines(visit, encoding, reading.header_row or 0)
    separator = _named_separator(reading.separator)
    if declared := _DECLARATION.match(text):
        separator, text = separator or declared[1], text[declared.end() - 1 :]
    heads = {
        mark: _head(text, mark, reading) for mark in ([separator] if separator else _SEPARATORS)
    }
    if not separator:
        heads[NO_SEPARATOR] = _head(text, NO_SEPARATOR, reading)
        separator = max(heads, key=lambda mark: _merit(heads[mark], mark, reading, expected))
        if separator == NO_SEPARATOR and _is_spaced(heads[separator], text, reading, expected):
            separator, heads[" "] = " ", _head(text, " ", reading)
    header, first_line = find_header(heads[separator], reading, expected, visit)
    layout = Layout(
        "delimited",
        encoding,
        separator,
        header=header,
        first_line=first_line,
        width=max(len(header), heads[separator].width),
        ragged_rows=reading.ragged_rows,
    )
    if reading.quoting != "auto":
        return [replace(layout, quoting=reading.quoting)]
    return _by_quoting(layout, text)


def _by_quoting(layout: Layout, text: str) -> list[Layout]:
    mark = re.escape(layout.separator or "")
    quoted_cell = re.compile(rf'(?:^|{mark}) *"(?:[^"\n]|"")*+" *(?:$|{mark})', re.MULTILINE)
    above = text.split("\n", layout.first_line - 1)[:-1]
    verbatim = replace(layout, quoting="none")
    if above and quoted_cell.search(above[-1]):  # whatever quotes the header quotes the rows
        return [layout]
    if layout.separator in ("\t", "|", NO_SEPARATOR):  # often written with no thought of quotes
        on_trial = replace(layout, quoting="strict")
        if layout.ragged_rows != "refuse" or layout.separator == NO_SEPARATOR:
            return [layout, verbatim]  # no row could show that verbatim is wrong
        return [on_trial, verbatim, layout]
    if layout.ragged_rows != "refuse" or '\\"' in text or quoted_cell.search(text):
        return [layout]
    return [layout, verbatim]


def _named_separator(key: str) -> str | None:
    separator = _WORDS.get(key.lower(), key)
    if key != "auto" and (len(separator) != 1 or separator in '"\r\n'):
        raise ConfigError(
            f"problem.separator={key} is not a separator.",
            "Give one character, or the word tab, comma, semicolon, pipe or space.",
            key="problem.separator",
        )
    return None if key == "auto" else separator


def _first_lines(visit: Visit, encoding: str, header_row: int) -> str:
    chunks = []
    with closing(text_chunks(Visit(visit.path, visit.name), encoding, _HEAD_BYTES)) as lines:
        for line, chunk in lines:
            chunks.append(chunk)
            if line + chunk.count(b"\n") > header_row + 10 or len(chunks) > 16 + header_row:
                break
    return b"".join(chunks).decode()


def _head(text: str, separator: str, reading: Reading) -> Head:
    splitter = Splitter(separator, "none" if reading.quoting == "none" else "standard")
    records: list[Record] = []
    start, line = 0, 1
    while start < len(text) and len(records) < HEAD_ROWS + (reading.header_row or 0):
        try:
            cells, end = splitter.record(text, start)
        except (Unclosed, Malformed):
            end = text.index("\n", start) + 1
            cells = splitter.plainly(text[start : end - 1])
        record = Record(line, line + text.count("\n", start, end), [c.strip(SPACE) for c in cells])
        if record.filled:
            records.append(record)
        start, line = end, record.end
    return Head(records)


def _is_spaced(whole: Head, text: str, reading: Reading, expected: Sequence[str]) -> bool:
    """Any sentence has spaces, so only the expected names can show that they part columns."""
    if not expected or _merit(whole, NO_SEPARATOR, reading, expected)[1]:
        return False
    is_table, has_names, fitting = _merit(_head(text, " ", reading), " ", reading, expected)
    return is_table and has_names and fitting > 0.9


def _merit(
    head: Head, separator: str, reading: Reading, expected: Sequence[str]
) -> tuple[bool, bool, float]:
    """Whether it gives a table, whether one with the expected names, and how many rows fit it."""
    index = head.header_index(reading.header_row, expected) if head.records else None
    if index is None:
        return False, False, 0
    header, rows = head.records[index], head.records[index:]
    if separator == NO_SEPARATOR:
        return True, header.matches(expected) > 0, 0
    even = sum(header.extent <= len(r.cells) and r.extent <= len(header.cells) for r in rows)
    evenness = even / len(rows)
    if index or reading.header_row == 0:  # or else one column, some of whose cells hold the mark
        is_table = evenness > 0.7 and not (index and header.is_all_values and separator == ",")
    else:
        is_table = True
    # Titles count against it: to a mark inside each row's tags, the true header is a title.
    explained = even / len(head.records)
    return is_table and len(header.cells) > 1, header.matches(expected) > 0, explained
