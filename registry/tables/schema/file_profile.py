"""One pass over one file, and what it finds in a form that the cache can hold."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import UserError

from ...problems.row_splits import hash_indices
from ..blocks import Integers, Rows, evenly
from ..options import Reading
from ..parse.numbers import is_number
from ..read.formats import layouts_of, read_rows
from ..read.grid import BadRow
from ..read.header import column_names
from ..read.layout import EmptyFile, Layout, check_width
from ..read.notices import TOTALS, notices_of
from ..read.streams import Visit
from .sampling import Sampler
from .tally import Tally

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)


@dataclass(frozen=True)
class Findings:
    layout: Layout
    rows: int
    tallies: dict[str, Tally]
    """For each column, in the file's order."""
    notices: list[str]
    sample: pa.Table
    labels: Integers
    """The index and the line of each row of the sample."""

    def to_bytes(self) -> bytes:
        tallies = {name: vars(tally) for name, tally in self.tallies.items()}
        facts = json.dumps([asdict(self.layout), self.rows, tallies, self.notices])
        columns = [*self.labels.T, *self.sample.columns]
        table = pa.table(columns, names=["index", "line", *self.tallies], metadata={"facts": facts})
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())

    @classmethod
    def from_bytes(cls, content: bytes) -> "Findings":
        table = pa.ipc.open_stream(content).read_all()
        layout, rows, facts, notices = json.loads(table.schema.metadata[b"facts"])
        tallies = {name: Tally(**tally) for name, tally in facts.items()}
        labels = np.column_stack([table[0].to_numpy(), table[1].to_numpy()])
        sample = pa.table(table.columns[2:], names=list(tallies))
        return cls(Layout(**layout), rows, tallies, notices, sample, labels)


def examine(visit: Visit, reading: Reading, expected: Sequence[str]) -> Findings:
    try:
        layouts = layouts_of(visit, reading, expected)
    except EmptyFile:  # among many parts, as Spark writes them, one may well be
        return _without_rows(Layout("delimited"), [f"Passed over {visit.name}, which is empty."])
    faults: dict[str, BadRow] = {}
    met = visit.counts.copy(), visit.first_lines.copy()
    for layout in layouts:
        visit.counts, visit.first_lines = met[0].copy(), met[1].copy()
        try:
            return _one_pass(visit, layout, reading)
        except BadRow as error:
            faults[layout.quoting] = error
    fault, verbatim = faults.get("standard") or faults["none"], faults.get("none")
    if verbatim is None or verbatim.args[0] == fault.args[0]:
        raise fault
    raise UserError(*fault.args, f"With quotes as plain text it fails too. {verbatim.args[0]}")


def _one_pass(visit: Visit, layout: Layout, reading: Reading) -> Findings:
    tallies = {name: Tally() for name in column_names(layout.header)}
    sampler, count, counts_before = Sampler(), 0, visit.counts.copy()
    for rows in evenly(visit.checking(read_rows(visit, layout))):
        check_width(len(tallies.keys() | set(rows.table.column_names)), visit.name)
        for name, cells in zip(rows.table.column_names, rows.table.columns, strict=True):
            visit.check()
            tallies.setdefault(name, Tally()).add(cells, rows.lines, reading)
        indices = np.arange(count, count + len(rows))
        sampler.add(rows.table, hash_indices(indices), np.column_stack([indices, rows.lines]))
        count += len(rows)
    if not count:
        return _without_rows(layout, [f"Passed over {visit.name}, which has no rows."])
    if layout.header and not layout.totals_line and count > 2 and _ends_in_totals(rows):
        visit.counts, line = counts_before, int(rows.lines[-1])
        visit.note(TOTALS, line)
        return _one_pass(visit, replace(layout, totals_line=line), reading)
    for name in _leftovers(layout, tallies):
        del tallies[name]
    sample, labels = sampler.result()
    notices = notices_of(visit, layout, reading, tallies)
    return Findings(layout, count, tallies, notices, sample.select(list(tallies)), labels)


def _ends_in_totals(rows: Rows) -> bool:
    """The word and then only numbers. Where other rows have the word too, it is a category."""
    filled = [cells for cells in rows.table.columns if cells[-1].is_valid]
    if len(filled) < 2 or not _TOTAL.fullmatch(word := filled[0][-1].as_py()):
        return False
    sums = pa.array([cells[-1].as_py() for cells in filled[1:]])
    return not is_number(sums).false_count and pc.index(filled[0], word).as_py() == len(rows) - 1


def _leftovers(layout: Layout, tallies: dict[str, Tally]) -> list[str]:
    """Empty columns that no one meant: from trailing separators, or a null for a JSON object."""
    empty = [name for name, tally in tallies.items() if tally.distinct == []]
    if not layout.header:
        parents = {name[:at] for name in tallies for at, mark in enumerate(name) if mark == "."}
        return [name for name in empty if not name or name in parents]
    return [name for name in empty if name not in layout.header and len(tallies) > 1]


def _without_rows(layout: Layout, notices: list[str]) -> Findings:
    return Findings(layout, 0, {}, notices, pa.table({}), np.zeros((0, 2), np.int64))
