"""Splits delimited text into cells, and detects its separator, header and quoting."""

import re
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from tpuexp import ConfigError

from ..blocks import SPACE
from .header import HEAD_ROWS, Head, Record, with_header
from .scan import FileScan, Layout
from .text import detect_encoding, text_chunks

NO_SEPARATOR = "\x1f"
"""Stands in for the separator of a file with one column."""
_HEAD_LENGTH = 1 << 20
_WORDS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
# On a tie the earlier wins: commas are common inside cells, and tabs are not.
_SEPARATORS = ("\t", ";", ",", "|", NO_SEPARATOR)
_EXCEL_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


class UnclosedQuote(Exception):
    """A quote is still open at the end of the text."""


class MisplacedQuote(Exception):
    """Something other than a separator follows a closing quote."""


class Tokenizer:
    """Splits text into records of cells.

    Python's csv module cannot do this: it refuses a space after a closing quote, does not tell a
    quoted cell from a bare one, and keeps its limit on a cell's length in a global.
    """

    def __init__(self, separator: str, quoting: str) -> None:
        self.separator, self.quoting = separator, quoting
        mark = re.escape(separator)
        pad = "[" + " \xa0\t\ufeff".replace(separator, "") + "]*+"
        bare = rf'[^{mark}\n"]*+' if quoting == "strict" else rf"[^{mark}\n]*+"
        quoted = r'"((?:[^"]++|"")*+)'
        # Columns that are lined up with spaces have runs of them.
        lead, end = (" *+", r"( *\n| )") if separator == " " else ("", rf"([{mark}\n])")
        self._cell = re.compile(rf'{lead}(?:{pad}{quoted}"{pad}|(?!{pad}")({bare})){end}')
        self._open = re.compile(rf"{lead}{pad}{quoted}\Z")

    def read_record(self, text: str, start: int) -> tuple[list[str], int]:
        """Return the cells of the record at `start`, and where the next record starts."""
        end = text.index("\n", start)
        line = text[start:end]
        if self.quoting == "none" or '"' not in line:
            return self.split_unquoted(line), end + 1
        cells = []
        while match := self._cell.match(text, start):
            quoted, bare, ending = match.groups()
            cells.append(bare if quoted is None else quoted.replace('""', '"'))
            start = match.end()
            if ending[-1] == "\n":
                return cells, start
        raise UnclosedQuote if self._open.match(text, start) else MisplacedQuote

    def split_unquoted(self, line: str) -> list[str]:
        return (line.split() or [""]) if self.separator == " " else line.split(self.separator)


class _Score(NamedTuple):
    """How well a separator explains the first lines. Scores compare field by field."""

    is_table: bool = False
    has_expected_names: bool = False
    fitting_share: float = 0


def detect_dialects(scan: FileScan) -> list[Layout]:
    """Return the ways to read the file, best first. Only a full pass can tell which is right."""
    encoding = detect_encoding(scan)
    text = _first_lines(scan, encoding)
    separator = _configured_separator(scan.options.separator)
    if declared := _EXCEL_DECLARATION.match(text):
        separator, text = separator or declared[1], text[declared.end() - 1 :]
    if separator:
        head = _read_head(text, separator, scan)
    else:
        separator, head = _detect_separator(text, scan)
    layout = Layout("delimited", unit="line", encoding=encoding, separator=separator)
    layout = with_header(layout, head)
    if scan.options.quoting != "auto":
        return [replace(layout, quoting=scan.options.quoting)]
    return _quoting_candidates(layout, text, allows_ragged=scan.options.ragged_rows != "refuse")


def _detect_separator(text: str, scan: FileScan) -> tuple[str, Head]:
    heads = {mark: _read_head(text, mark, scan) for mark in _SEPARATORS}
    scores = {mark: _score(head, mark) for mark, head in heads.items()}
    best = max(scores, key=lambda mark: scores[mark])
    # Any sentence has spaces, so only the expected names can show that spaces separate columns.
    if best == NO_SEPARATOR and scan.expected and not scores[best].has_expected_names:
        spaced = _read_head(text, " ", scan)
        score = _score(spaced, " ")
        if score.is_table and score.has_expected_names and score.fitting_share > 0.9:
            return " ", spaced
    return best, heads[best]


def _quoting_candidates(layout: Layout, text: str, *, allows_ragged: bool) -> list[Layout]:
    mark = re.escape(layout.separator or "")
    quoted_cell = re.compile(rf'(?:^|{mark}) *"(?:[^"\n]|"")*+" *(?:$|{mark})', re.MULTILINE)
    above = text.split("\n", layout.first_line - 1)[:-1]
    unquoted = replace(layout, quoting="none")
    if above and quoted_cell.search(above[-1]):  # a program that quotes the header quotes the rows
        return [layout]
    if layout.separator in ("\t", "|", NO_SEPARATOR):  # often written with no thought of quotes
        if allows_ragged or layout.separator == NO_SEPARATOR:
            return [layout, unquoted]  # no row could show that `unquoted` is wrong
        return [replace(layout, quoting="strict"), unquoted, layout]
    if allows_ragged or '\\"' in text or quoted_cell.search(text):
        return [layout]
    return [layout, unquoted]


def _configured_separator(key: str) -> str | None:
    separator = _WORDS.get(key.lower(), key)
    if key != "auto" and (len(separator) != 1 or separator in '"\r\n'):
        raise ConfigError(
            f"problem.separator={key} is not a separator.",
            "Give one character, or the word tab, comma, semicolon, pipe or space.",
            key="problem.separator",
        )
    return None if key == "auto" else separator


def _first_lines(scan: FileScan, encoding: str) -> str:
    chunks, header_row = [], scan.options.header_row or 0
    with closing(text_chunks(FileScan(scan.path, scan.name), encoding, _HEAD_LENGTH)) as lines:
        for line, chunk in lines:
            chunks.append(chunk)
            if line + chunk.count(b"\n") > header_row + 10 or len(chunks) > 16 + header_row:
                break
    return b"".join(chunks).decode()


def _read_head(text: str, separator: str, scan: FileScan) -> Head:
    tokenizer = Tokenizer(separator, "none" if scan.options.quoting == "none" else "standard")
    records: list[Record] = []
    start, line = 0, 1
    while start < len(text) and len(records) < HEAD_ROWS + (scan.options.header_row or 0):
        try:
            cells, end = tokenizer.read_record(text, start)
        except (UnclosedQuote, MisplacedQuote):
            end = text.index("\n", start) + 1
            cells = tokenizer.split_unquoted(text[start : end - 1])
        record = Record(line, line + text.count("\n", start, end), [c.strip(SPACE) for c in cells])
        if record.filled:
            records.append(record)
        start, line = end, record.end
    return Head(records, scan)


def _score(head: Head, separator: str) -> _Score:
    if not head.records or (index := head.header_index) is None:
        return _Score()
    header, rows = head.records[index], head.records[index:]
    has_names = header.count_matches(head.scan.expected) > 0
    if separator == NO_SEPARATOR:
        return _Score(is_table=True, has_expected_names=has_names)
    fitting = sum(header.extent <= len(r.cells) and r.extent <= len(header.cells) for r in rows)
    is_table = len(header.cells) > 1
    if index or head.scan.options.header_row == 0:
        # It may instead be one column, some of whose cells hold the mark, such as 1,5.
        has_decimal_commas = index > 0 and header.is_all_values and separator == ","
        is_table = is_table and fitting / len(rows) > 0.7 and not has_decimal_commas
    # Titles lower the share: to a mark inside each row's tags, the true header looks like a title.
    return _Score(is_table, has_names, fitting_share=fitting / len(head.records))
