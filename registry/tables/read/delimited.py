"""Reads the rows of CSV, TSV and the like: with Arrow where a chunk is plain, else in Python."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tpuexp import UserError

from ..blocks import MAX_CELL, SPACE, RowBatch, strip_cells
from ..names import quote
from .dialect import NO_SEPARATOR, MisplacedQuote, Tokenizer, UnclosedQuote, detect_dialects
from .fitting import RowFitter
from .scan import BadRow, FileScan, Layout, ReadNotice
from .text import text_chunks

_UNSUPPORTED_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old Excel file (.xls), or a workbook with a password",
    b"FEA1\0": "a Feather file of version 1, which is not Arrow's format",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "a Rich Text document",
    b"<!doctype html": "a web page",
    b"<html": "a web page",
    b"<?xml": "an XML document",
    b"version https://git-lfs": "only Git LFS's pointer to a file (run git lfs pull)",
}


def detect_layouts(scan: FileScan, start: bytes) -> list[Layout]:
    if start.startswith(b"SQLite format 3"):
        raise UserError(
            f"{scan.name} is an SQLite database.",
            f'Give it as sqlite:///{scan.path}, with "problem.query=SELECT * FROM my_table".',
        )
    for magic, kind in _UNSUPPORTED_FORMATS.items():
        if start.lstrip().lower().startswith(magic.lower()):
            raise UserError(
                f"{scan.name} is {kind}.", "Save the table as CSV, xlsx, Parquet or JSON Lines."
            )
    return detect_dialects(scan)


def read_batches(scan: FileScan, layout: Layout) -> Iterator[RowBatch]:
    return _DelimitedReader(scan, layout).batches()


class _DelimitedReader:
    def __init__(self, scan: FileScan, layout: Layout) -> None:
        self.scan, self.layout = scan, layout
        self.separator = layout.separator or NO_SEPARATOR
        self.fitter = RowFitter(layout, scan)
        self.tokenizer = Tokenizer(self.separator, layout.quoting)
        # A record whose quote is still open at the end of a chunk.
        self.unfinished, self.unfinished_line = "", 0
        self.ambiguous_line, self.quotes_are_needed = 0, False

    def batches(self) -> Iterator[RowBatch]:
        for line, chunk in self._chunks_below_header():
            if self.layout.quoting == "none" and (at := chunk.find(b'"')) >= 0:
                self.scan.note(ReadNotice.PLAIN_QUOTES, line + chunk.count(b"\n", 0, at))
            rows = None if self.unfinished else self._read_with_arrow(chunk, line)
            yield self.fitter.from_records(self._tokenize(chunk, line)) if rows is None else rows
        if self.unfinished:
            raise self._bad_quote(self.unfinished_line, self.unfinished, "is never closed")
        if self.ambiguous_line and not self.quotes_are_needed:
            raise UserError(
                f"A quote opens on line {self.ambiguous_line} of {self.scan.name} and closes on a"
                " later one, yet each of those lines is a whole row.",
                "If they are rows, and quotes are plain text, set problem.quoting=none.",
                "If they are one cell, set problem.quoting=standard.",
            )

    def _chunks_below_header(self) -> Iterator[tuple[int, bytes]]:
        for line, chunk in text_chunks(self.scan, self.layout.encoding):
            above = max(self.layout.first_line - line, 0)
            if rest := chunk.split(b"\n", above)[-1]:
                yield line + above, rest

    def _read_with_arrow(self, chunk: bytes, line: int) -> RowBatch | None:
        """Return None unless each line is plainly one whole row."""
        has_quotes = self.layout.quoting != "none" and b'"' in chunk
        if not self.separator.isascii() or self.separator == " ":
            return None
        if has_quotes and not self._is_well_quoted(chunk):
            return None
        try:
            table = self._read_csv(chunk, has_quotes)
        except pa.ArrowInvalid:
            return None
        columns = [column.chunk(0) for column in table.combine_chunks().columns]
        cells, extra = pa.concat_arrays(columns[: self.fitter.width]), columns[self.fitter.width :]
        if any(strip_cells(column).null_count < len(column) for column in extra):
            return None
        if self.fitter.width == 1 and strip_cells(cells).null_count:  # an empty line, or `""`?
            return None
        self.quotes_are_needed |= has_quotes and b'""' in chunk
        return self.fitter.from_cells(cells, np.arange(line, line + len(table)))

    def _is_well_quoted(self, chunk: bytes) -> bool:
        mark = f"\\x{ord(self.separator):02x}"
        pattern = rf'\A(?:(?:"(?:[^"\n]|"")*"|[^"\n{mark}]*)[\n{mark}])*\z'
        return bool(pc.match_substring_regex(pa.scalar(chunk, pa.binary()), pattern).as_py())

    def _read_csv(self, chunk: bytes, has_quotes: bool) -> pa.Table:
        names = [str(position) for position in range(self.layout.width)]
        mark = '"' if has_quotes else False
        return csv.read_csv(
            pa.BufferReader(chunk),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(chunk) + 1),
            csv.ParseOptions(delimiter=self.separator, quote_char=mark, ignore_empty_lines=False),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )

    def _tokenize(self, chunk: bytes, line: int) -> Iterator[tuple[int, list[str]]]:
        text, start = self.unfinished + chunk.decode(), 0
        if self.unfinished:
            line, self.unfinished = self.unfinished_line, ""
        while start < len(text):
            try:
                cells, end = self.tokenizer.read_record(text, start)
            except UnclosedQuote:
                self._hold(line, text[start:])
                return
            except MisplacedQuote:
                raise self._bad_quote(line, text[start:], "does not enclose a whole cell") from None
            lines = text.count("\n", start, end)
            if self.layout.quoting == "strict" and not self.quotes_are_needed:
                self._inspect_quotes(line, text[start : end - 1])
            if len(cells) > 1 or text[start:end].strip(SPACE):
                yield line, cells
            else:
                self.scan.note(ReadNotice.EMPTY_ROWS, line)
            start, line = end, line + lines

    def _hold(self, line: int, text: str) -> None:
        self.unfinished_line, self.unfinished = line, text
        if len(text) > MAX_CELL:
            raise self._bad_quote(line, text, f"is still open after {MAX_CELL:,} characters")

    def _inspect_quotes(self, line: int, record: str) -> None:
        """Watch for two stray quotes, which would silently make one cell of the rows between."""
        if '"' in record:
            widths = [part.count(self.separator) + 1 for part in record.split("\n")]
            if '""' in record or set(widths) != {self.layout.width}:
                self.quotes_are_needed = True
            elif len(widths) > 1:
                self.ambiguous_line = self.ambiguous_line or line

    def _bad_quote(self, line: int, text: str, fault: str) -> BadRow:
        start = quote(text[:200].partition("\n")[0], 80)
        return BadRow(
            f"A quote on line {line} of {self.scan.name} {fault}: {start}",
            'Fix it: a quoted cell ends with a quote, and a quote inside it is doubled ("").',
            "If this file's quotes are plain text, set problem.quoting=none.",
        )
