"""Profiles one file in a single pass: its layout, statistics of each column, and a sample."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import UserError

from ...problems.row_splits import hash_indices
from ..blocks import (
    Floats,
    Integers,
    as_array,
    as_mask,
    check_width,
    concat_tables,
    is_numeric,
    regroup,
    row_sizes,
)
from ..column_types import ColumnTypes, holds_strings
from ..formatting import format_array, format_table
from ..names import abridge, unique_names
from ..options import ReadOptions
from ..parse.missing import marker_lookalikes, mask_missing
from ..parse.numbers import cast_numbers, is_number
from ..read.formats import detect_layouts, read_batches
from ..read.scan import BadRow, EmptyFile, FileScan, Layout, ReadNotice
from .totals import ends_in_totals

SAMPLE_ROWS = 50_000
SAMPLE_CELLS = 5_000_000
SAMPLE_BYTES = 32 << 20
MAX_DISTINCT = 32
MAX_NON_NUMBERS = 10
_PEEK_ROWS = 128


@dataclass
class ColumnStats:
    """What a sample cannot tell about a column. A field is None once it would hold too many."""

    distinct: list[str] | None = field(default_factory=list)
    non_numbers: dict[str, str] | None = field(default_factory=dict)
    """The cells that are neither a number nor missing, each with the place of its first row."""
    literals: list[str] = field(default_factory=list)
    """Typed strings, such as `NA`, that would be missing values in a text file."""

    def update(self, cells: pa.Array, locate: Callable[[int], str], options: ReadOptions) -> None:
        if cells.type == pa.binary():
            self.distinct = self.non_numbers = None
        # The first few cells decide most columns, which saves hashing the rest.
        if len(cells) > _PEEK_ROWS and self.distinct == []:
            self.update(cells[:_PEEK_ROWS], locate, options)
        if (known := self.distinct) is not None:
            self.merge(ColumnStats(distinct=format_array(pc.unique(cells)).drop_null().to_pylist()))
            if self.distinct == known:
                return
        if self.non_numbers is None or is_numeric(cells):
            return
        if cast_numbers(text := format_array(as_array(cells))) is None:
            others = pc.unique(text.filter(~as_mask(is_number(text))))
            others = mask_missing(others, options, numeric=True).drop_null()
            first = others[: MAX_NON_NUMBERS + 1].to_pylist()
            places = {cell: locate(pc.index(text, cell).as_py()) for cell in first}
            self.merge(ColumnStats(non_numbers=places))

    def merge(self, later: "ColumnStats") -> None:
        self.literals = sorted({*self.literals, *later.literals})
        distinct = others = None
        if self.distinct is not None and later.distinct is not None:
            distinct = list(dict.fromkeys(self.distinct + later.distinct))
        if self.non_numbers is not None and later.non_numbers is not None:
            new = {c: place for c, place in later.non_numbers.items() if c not in self.non_numbers}
            others = self.non_numbers | new
        self.distinct = distinct if len(distinct or ()) <= MAX_DISTINCT else None
        self.non_numbers = others if len(others or ()) <= MAX_NON_NUMBERS else None


class Sampler:
    """A reservoir sample within a budget: the rows with the lowest random keys, in their order."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._keys: list[Floats] = []
        self._origins: list[Integers] = []
        self._sizes: list[Integers] = []
        self._threshold = np.inf
        self._new_rows = self._new_bytes = 0

    def add(self, table: pa.Table, keys: Floats, origins: Integers) -> None:
        drawn = keys < self._threshold
        if not drawn.all():
            table, keys, origins = table.filter(drawn), keys[drawn], origins[drawn]
        table = format_table(table)  # types are inferred from text, the same for every format
        for index, kind in enumerate(table.schema.types):
            if kind == pa.binary():  # the first bytes are enough to tell a photo from a sound
                start = pc.binary_slice(table[index], 0, 16)
                table = table.set_column(index, table.field(index), start)
        self._tables.append(table)
        self._keys.append(keys)
        self._origins.append(origins)
        self._sizes.append(row_sizes(table))
        self._new_rows += len(table)
        self._new_bytes += table.nbytes
        if self._new_rows > SAMPLE_ROWS or self._new_bytes > SAMPLE_BYTES:
            self.result()

    def result(self) -> tuple[pa.Table, Integers]:
        """Drop the rows that exceed the budget, and return the rest with their origins."""
        table, keys = concat_tables(self._tables), np.concatenate(self._keys)
        origins, sizes = np.concatenate(self._origins), np.concatenate(self._sizes)
        order = np.argsort(keys, kind="stable")
        affordable = int(np.searchsorted(np.cumsum(sizes[order]), SAMPLE_BYTES, side="right"))
        count = max(min(SAMPLE_ROWS, SAMPLE_CELLS // max(table.num_columns, 1), affordable), 1)
        if count < len(order):
            self._threshold, kept = keys[order[count]], np.sort(order[:count])
            table, keys, origins, sizes = table.take(kept), keys[kept], origins[kept], sizes[kept]
        table = table.combine_chunks()
        self._tables, self._keys, self._origins, self._sizes = [table], [keys], [origins], [sizes]
        self._new_rows = self._new_bytes = 0
        return table, origins


@dataclass(frozen=True)
class FileProfile:
    layout: Layout
    rows: int
    stats: dict[str, ColumnStats]
    notices: list[str]
    sample: pa.Table
    origins: Integers
    """The index and the line of each row of the sample."""
    types: ColumnTypes = field(default_factory=dict)

    @classmethod
    def empty(cls, notice: str) -> "FileProfile":
        return cls(Layout("delimited"), 0, {}, [notice], pa.table({}), np.zeros((0, 2), np.int64))

    def to_bytes(self) -> bytes:
        stats = {name: vars(column) for name, column in self.stats.items()}
        facts = json.dumps([asdict(self.layout), self.rows, stats, self.notices])
        columns = [*self.origins.T, *self.sample.columns]
        metadata = {"facts": facts, "types": pa.schema(self.types).serialize().to_pybytes()}
        table = pa.table(columns, names=["index", "line", *self.stats], metadata=metadata)
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())

    @classmethod
    def from_bytes(cls, content: bytes) -> "FileProfile":
        table = pa.ipc.open_stream(content).read_all()
        layout, rows, columns, notices = json.loads(table.schema.metadata[b"facts"])
        stats = {name: ColumnStats(**column) for name, column in columns.items()}
        origins = np.column_stack([table[0].to_numpy(), table[1].to_numpy()])
        sample = pa.table(table.columns[2:], names=list(stats))
        schema = pa.ipc.read_schema(pa.py_buffer(table.schema.metadata[b"types"]))
        types = {column.name: column.type for column in schema}
        return cls(Layout(**layout), rows, stats, notices, sample, origins, types)


def profile_file(scan: FileScan) -> FileProfile:
    """Profile the file with the first of its possible layouts that reads every row."""
    try:
        layouts = detect_layouts(scan)
    except EmptyFile:  # one of many parts may well be empty, as Spark writes them
        return FileProfile.empty(f"Skipped {scan.name}, which is empty.")
    errors: dict[str, BadRow] = {}
    notes = scan.notes
    for layout in layouts:
        scan.notes = notes.copy()
        try:
            return _profile_with(scan, layout)
        except BadRow as error:
            errors[layout.quoting] = error
    first, unquoted = errors.get("standard") or errors["none"], errors.get("none")
    if unquoted is None or unquoted.args[0] == first.args[0]:
        raise first
    raise UserError(*first.args, f"With quotes as plain text it fails too. {unquoted.args[0]}")


def _profile_with(scan: FileScan, layout: Layout) -> FileProfile:
    names = unique_names(layout.header)
    stats = {name: ColumnStats() for name in names}
    sampler, count, earlier_notes = Sampler(), 0, scan.notes.copy()
    for rows in regroup(read_batches(scan, layout)):
        check_width(len(stats.keys() | set(rows.table.column_names)), scan.name)
        locate = partial(rows.locate, layout.unit, scan.name)
        for name, cells in zip(rows.table.column_names, rows.table.columns, strict=True):
            scan.check_cancelled()
            stats.setdefault(name, ColumnStats()).update(cells, locate, scan.options)
            if holds_strings(scan.types.get(name)):
                stats[name].merge(ColumnStats(literals=marker_lookalikes(cells)))
        indices = np.arange(count, count + len(rows))
        sampler.add(rows.table, hash_indices(indices), np.column_stack([indices, rows.lines]))
        count += len(rows)
    if not count:
        return FileProfile.empty(f"Skipped {scan.name}, which has no rows.")
    if (
        layout.header
        and not layout.totals_line
        and count > 2
        and ends_in_totals(scan, layout, rows)
    ):
        scan.notes, line = earlier_notes, int(rows.lines[-1])
        scan.note(ReadNotice.TOTALS, line)
        return _profile_with(scan, replace(layout, totals_line=line))
    for name in _spurious_columns(layout, stats):
        del stats[name]
    if scan.options.quoting == "none":
        scan.notes.pop(ReadNotice.PLAIN_QUOTES, None)
    notices = scan.notices(layout)
    renamed = [new for new, old in zip(names, layout.header, strict=True) if new != old]
    if (kept := [name for name in renamed if name in stats]) and scan.options.header_row != 0:
        notices.append(
            f"Columns of {scan.name} with no name or a repeated one are now: {abridge(kept)}."
        )
    sample, origins = sampler.result()
    return FileProfile(
        layout, count, stats, notices, sample.select(list(stats)), origins, scan.types
    )


def _spurious_columns(layout: Layout, stats: dict[str, ColumnStats]) -> list[str]:
    """Return the empty columns that come from trailing separators, or a null for a JSON object."""
    empty = [name for name, column in stats.items() if column.distinct == []]
    if not layout.header:
        parents = {name[:at] for name in stats for at, mark in enumerate(name) if mark == "."}
        return [name for name in empty if not name or name in parents]
    return [name for name in empty if name not in layout.header and len(stats) > 1]
