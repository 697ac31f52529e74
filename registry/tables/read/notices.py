"""Says what was decided or passed over in reading a file, so that nothing is silent."""

from collections.abc import Collection

from ..options import Reading
from .delimited import PLAIN_QUOTES
from .grid import COMMENTS, EMPTY_ROWS, PADDED_ROWS, REPEATED_HEADERS, SKIPPED_ROWS, TRIMMED_ROWS
from .header import TITLE_LINES, UNITS, column_names
from .layout import Layout
from .streams import Visit
from .text import WINDOWS_LINES

OTHER_SHEETS, TOTALS = "sheets", "totals"
_TEXTS = {
    WINDOWS_LINES: "{name} is not UTF-8 (see line {line}), and was read as Windows-1252."
    " If its letters look wrong, set problem.encoding=.",
    OTHER_SHEETS: "Read the sheet '{sheet}' of {name}. problem.sheet= picks another.",
    TITLE_LINES: "Passed over {count:,} {unit}{s} above the header of {name}."
    " problem.header_row= names another {unit} as the header.",
    UNITS: "Passed over {unit} {line} of {name}, which seems to hold units."
    " With problem.header_row= set, the rows start right below the header.",
    TOTALS: "Passed over {unit} {line} of {name}, the last, which seems to hold totals.",
    PLAIN_QUOTES: "The quotes in {name} do not all enclose cells, and were kept as plain text.",
    EMPTY_ROWS: "Passed over {count:,} empty row{s} in {name}, {first}.",
    REPEATED_HEADERS: "Passed over {count:,} repeat{s} of the header in {name}, {first}.",
    COMMENTS: "Passed over {count:,} comment{s} in {name}, {first}.",
    PADDED_ROWS: "Filled {count:,} short row{s} of {name} with blanks, {first}.",
    SKIPPED_ROWS: "Skipped {count:,} row{s} of {name} with too few or too many cells, {first}.",
    TRIMMED_ROWS: "Passed over separators at the end of {count:,} row{s} of {name}, {first}.",
}


def notices_of(visit: Visit, layout: Layout, reading: Reading, kept: Collection[str]) -> list[str]:
    if reading.quoting == "none":
        del visit.counts[PLAIN_QUOTES]
    notices = [_text(what, visit, layout) for what in _TEXTS if visit.counts[what]]
    renamed = [
        name
        for name, cell in zip(column_names(layout.header), layout.header, strict=True)
        if name != cell and name in kept
    ]
    if renamed and reading.header_row != 0:
        more = f" and {len(renamed) - 5:,} more" if len(renamed) > 5 else ""
        names = ", ".join(renamed[:5]) + more
        notices.append(f"Columns of {visit.name} with no name or a repeated one are now: {names}.")
    return notices


def _text(what: str, visit: Visit, layout: Layout) -> str:
    count, line = visit.counts[what], visit.first_lines[what]
    return _TEXTS[what].format(
        name=visit.name,
        sheet=layout.sheet,
        unit=layout.unit,
        count=count,
        s="s" * (count > 1),
        line=line,
        first=f"{'the first ' * (count > 1)}at {layout.unit} {line}",
    )
