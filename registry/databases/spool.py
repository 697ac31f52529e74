"""Holds a query's rows on disk as they arrive, and settles the types that depend on all of them."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import Task

from ..tables.blocks import check_width
from ..tables.names import unique_names

_MAX_INTEGER_DIGITS = 18


class Spool:
    """A database's module writes its batches here, from any threads."""

    def __init__(self, file: Path, task: Task) -> None:
        self.rows = 0
        self.schema = pa.schema([])
        self.warnings: list[str] = []
        self.numerals: list[int] = []
        """The positions of the columns whose numbers come as text, with any number of digits."""
        self.categories: list[int] = []
        """The positions of the columns whose text is one of a declared set of values."""
        self.was_read: dict[str, bool] = {}
        """For a table that is read in part, whether each of its columns was."""
        self.cancel: Callable[[], object] | None = None
        """Stops the database's work from another thread, if the user interrupts the command."""
        self._file, self._task = file, task
        self._lock = threading.Lock()
        self._writer: pa.ipc.RecordBatchStreamWriter | None = None
        self._is_closed = False
        self._has_fractions: set[int] = set()
        self._has_long_integers: set[int] = set()
        self._first_range: set[int] | None = set()

    def __enter__(self) -> Self:
        self._sink = self._file.open("wb")
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock, self._sink:
            self._is_closed = True
            if self._writer:
                self._writer.close()

    def write(self, names: list[str], columns: list[pa.Array]) -> None:
        batch = pa.record_batch(columns, names=unique_names(names))
        with self._lock:
            if self._is_closed:
                raise CancelledError
            if not len(batch):
                return
            if self._writer is None:
                check_width(len(names), "The query's result")
                self.schema = batch.schema
                self._writer = pa.ipc.new_stream(self._sink, batch.schema)
            self._writer.write_batch(batch)
            self._note_values(batch)
            self.rows += len(batch)
            self._task.advance(len(batch))

    @property
    def serial(self) -> range | None:
        """The first column's values, if it counts the rows as a serial key does."""
        ends = self._first_range
        if not ends or max(ends) - min(ends) + 1 != self.rows:
            return None
        return range(min(ends), max(ends) + 1)

    def tables(self) -> Iterator[pa.Table]:
        """Yield the rows in the order in which they arrived. This can be done once."""
        for table in consume(self._file):
            for index in set(self.numerals) - (self._has_long_integers - self._has_fractions):
                kind = pa.float64() if index in self._has_fractions else pa.int64()
                table = table.set_column(index, table.column_names[index], table[index].cast(kind))
            yield table

    def _note_values(self, batch: pa.RecordBatch) -> None:
        for index in set(self.numerals) - self._has_fractions:
            if pc.match_substring_regex(batch[index], r"^-?\d+$").false_count:
                self._has_fractions.add(index)
            elif pc.match_substring_regex(
                batch[index], rf"\d{{{_MAX_INTEGER_DIGITS + 1}}}"
            ).true_count:
                self._has_long_integers.add(index)  # ids, which only text holds exactly
        first = batch[0]
        if self._first_range is None or not pa.types.is_integer(first.type) or first.null_count:
            self._first_range = None
        else:
            values = {*self._first_range, *pc.min_max(first).as_py().values()}
            self._first_range = {min(values), max(values)}


def consume(file: Path) -> Iterator[pa.Table]:
    """Yield the batches of an Arrow stream, and then delete its file."""
    with pa.OSFile(str(file)) as source:
        for batch in pa.ipc.open_stream(source):
            yield pa.Table.from_batches([batch])
    file.unlink()
