"""Keeps a uniform sample of a stream of rows, within a budget."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..blocks import Floats, Integers, row_sizes, stacked

SAMPLE_ROWS = 50_000
SAMPLE_CELLS = 5_000_000
SAMPLE_BYTES = 32 << 20


class Sampler:
    """Keeps the rows with the lowest lots, in the order in which they came."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._lots: list[Floats] = []
        self._labels: list[Integers] = []
        self._sizes: list[Integers] = []
        self._bar = np.inf
        self._fresh_rows = self._fresh_bytes = 0

    def add(self, table: pa.Table, lots: Floats, labels: Integers) -> None:
        if not (drawn := lots < self._bar).all():
            table, lots, labels = table.filter(drawn), lots[drawn], labels[drawn]
        table = _with_short_binaries(table)
        self._tables.append(table)
        self._lots.append(lots)
        self._labels.append(labels)
        self._sizes.append(row_sizes(table))
        self._fresh_rows += len(table)
        self._fresh_bytes += table.nbytes
        if self._fresh_rows > SAMPLE_ROWS or self._fresh_bytes > SAMPLE_BYTES:
            self.result()

    def result(self) -> tuple[pa.Table, Integers]:
        """The rows, and the labels that they came with."""
        table, lots = stacked(self._tables), np.concatenate(self._lots)
        labels, sizes = np.concatenate(self._labels), np.concatenate(self._sizes)
        order = np.argsort(lots, kind="stable")
        affordable = int(np.searchsorted(np.cumsum(sizes[order]), SAMPLE_BYTES, side="right"))
        count = max(min(SAMPLE_ROWS, SAMPLE_CELLS // max(table.num_columns, 1), affordable), 1)
        if count < len(order):
            self._bar, kept = lots[order[count]], np.sort(order[:count])
            table, lots, labels, sizes = table.take(kept), lots[kept], labels[kept], sizes[kept]
        table = table.combine_chunks()
        self._tables, self._lots, self._labels, self._sizes = [table], [lots], [labels], [sizes]
        self._fresh_rows = self._fresh_bytes = 0
        return table, labels


def _with_short_binaries(table: pa.Table) -> pa.Table:
    """Their first bytes tell a photo from a sound."""
    for index, kind in enumerate(table.schema.types):
        if kind == pa.binary():
            table = table.set_column(
                index, table.field(index), pc.binary_slice(table[index], 0, 16)
            )
    return table
