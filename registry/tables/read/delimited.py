"""Reads the rows of CSV, TSV and the like: with Arrow where a chunk is plain, else in Python."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tpuexp import UserError

from ..blocks import SPACE, Rows, stripped
from .grid import EMPTY_ROWS, BadRow, Grid
from .layout import MAX_CELL, Layout, shown
from .quotes import NO_SEPARATOR, Malformed, Splitter, Unclosed
from .streams import Visit
from .text import text_chunks

PLAIN_QUOTES = "quotes"


def delimited_rows(visit: Visit, layout: Layout) -> Iterator[Rows]:
    return _Reader(visit, layout).rows()


class _Reader:
    def __init__(self, visit: Visit, layout: Layout) -> None:
        self.visit, self.layout = visit, layout
        self.separator = layout.separator or NO_SEPARATOR
        self.grid = Grid(layout, visit)
        self.splitter = Splitter(self.separator, layout.quoting)
        self.unfinished, self.unfinished_line = "", 0
        """A record whose quote is still open at the end of a chunk."""
        self.doubted_line, self.quotes_are_needed = 0, False

    def rows(self) -> Iterator[Rows]:
        for line, chunk in self._below_header():
            if self.layout.quoting == "none" and (at := chunk.find(b'"')) >= 0:
                self.visit.note(PLAIN_QUOTES, line + chunk.count(b"\n", 0, at))
            rows = None if self.unfinished else self._with_arrow(chunk, line)
            yield self.grid.from_records(self._records(chunk, line)) if rows is None else rows
        if self.unfinished:
            raise self._bad_quote(self.unfinished_line, self.unfinished, "is never closed")
        if self.doubted_line and not self.quotes_are_needed:
            raise UserError(
                f"A quote opens on line {self.doubted_line} of {self.visit.name} and closes on a"
                " later one, yet each of those lines is a whole row.",
                "If they are rows, and quotes are plain text, set problem.quoting=none.",
                "If they are one cell, set problem.quoting=standard.",
            )

    def _below_header(self) -> Iterator[tuple[int, bytes]]:
        for line, chunk in text_chunks(self.visit, self.layout.encoding):
            above = max(self.layout.first_line - line, 0)
            if rest := chunk.split(b"\n", above)[-1]:
                yield line + above, rest

    def _with_arrow(self, chunk: bytes, line: int) -> Rows | None:
        """None unless each line is plainly one whole row."""
        has_quotes = self.layout.quoting != "none" and b'"' in chunk
        if not self.separator.isascii() or self.separator == " ":
            return None
        if has_quotes and not self._is_well_quoted(chunk):
            return None
        try:
            table = self._parsed(chunk, has_quotes)
        except pa.ArrowInvalid:
            return None
        columns = [column.chunk(0) for column in table.combine_chunks().columns]
        cells, extra = pa.concat_arrays(columns[: self.grid.width]), columns[self.grid.width :]
        if any(stripped(column).null_count < len(column) for column in extra):
            return None
        if self.grid.width == 1 and stripped(cells).null_count:  # an empty line, or `""`?
            return None
        self.quotes_are_needed |= has_quotes and b'""' in chunk
        return self.grid.from_cells(cells, np.arange(line, line + len(table)))

    def _is_well_quoted(self, chunk: bytes) -> bool:
        mark = f"\\x{ord(self.separator):02x}"
        pattern = rf'\A(?:(?:"(?:[^"\n]|"")*"|[^"\n{mark}]*)[\n{mark}])*\z'
        return bool(pc.match_substring_regex(pa.scalar(chunk, pa.binary()), pattern).as_py())

    def _parsed(self, chunk: bytes, has_quotes: bool) -> pa.Table:
        names = [str(position) for position in range(self.layout.width)]
        return csv.read_csv(
            pa.BufferReader(chunk),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(chunk) + 1),
            csv.ParseOptions(
                delimiter=self.separator, quote_char=has_quotes and '"', ignore_empty_lines=False
            ),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )

    def _records(self, chunk: bytes, line: int) -> Iterator[tuple[int, list[str]]]:
        text, start = self.unfinished + chunk.decode(), 0
        line, self.unfinished = self.unfinished_line if self.unfinished else line, ""
        while start < len(text):
            try:
                cells, end = self.splitter.record(text, start)
            except Unclosed:
                self._hold(line, text[start:])
                return
            except Malformed:
                raise self._bad_quote(line, text[start:], "does not enclose a whole cell") from None
            lines = text.count("\n", start, end)
            if self.layout.quoting == "strict" and not self.quotes_are_needed:
                self._weigh_quotes(line, text[start : end - 1])
            if len(cells) > 1 or text[start:end].strip(SPACE):
                yield line, cells
            else:
                self.visit.note(EMPTY_ROWS, line)
            start, line = end, line + lines

    def _hold(self, line: int, text: str) -> None:
        self.unfinished_line, self.unfinished = line, text
        if len(text) > MAX_CELL:
            raise self._bad_quote(line, text, f"is still open after {MAX_CELL:,} characters")

    def _weigh_quotes(self, line: int, record: str) -> None:
        """Two stray quotes make one cell of the rows between them, and nothing looks wrong."""
        if '"' in record:
            widths = [part.count(self.separator) + 1 for part in record.split("\n")]
            if '""' in record or set(widths) != {self.layout.width}:
                self.quotes_are_needed = True
            elif len(widths) > 1:
                self.doubted_line = self.doubted_line or line

    def _bad_quote(self, line: int, text: str, fault: str) -> BadRow:
        start = shown(text[:200].partition("\n")[0], 80)
        return BadRow(
            f"A quote on line {line} of {self.visit.name} {fault}: {start}",
            'Mend it: a quoted cell ends with a quote, and a quote inside it is doubled ("").',
            "If this file's quotes are plain text, set problem.quoting=none.",
        )
