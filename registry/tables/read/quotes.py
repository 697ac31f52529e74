"""Splits delimited text into cells.

Python's csv module cannot serve: it refuses a space after a closing quote, does not tell a quoted
cell from a bare one, and keeps its limit on a cell's length in a global.
"""

import re

NO_SEPARATOR = "\x1f"
"""Stands in for the separator of a file with one column."""


class Unclosed(Exception):
    """A quote is still open at the end of the text."""


class Malformed(Exception):
    """Something other than a separator follows a closing quote."""


class Splitter:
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

    def record(self, text: str, start: int) -> tuple[list[str], int]:
        """The cells of the record at `start`, and where the next one starts."""
        end = text.index("\n", start)
        line = text[start:end]
        if self.quoting == "none" or '"' not in line:
            return self.plainly(line), end + 1
        cells = []
        while match := self._cell.match(text, start):
            quoted, bare, ending = match.groups()
            cells.append(bare if quoted is None else quoted.replace('""', '"'))
            start = match.end()
            if ending[-1] == "\n":
                return cells, start
        raise Unclosed if self._open.match(text, start) else Malformed

    def plainly(self, line: str) -> list[str]:
        return (line.split() or [""]) if self.separator == " " else line.split(self.separator)
