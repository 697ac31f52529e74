"""Reads a table as time series."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .blocks import Floats, Integers
from .parse.values import ColumnParser
from .schema.profile import TableProfile
from .time_columns import TimeColumns


@dataclass(frozen=True)
class Series:
    group: tuple[str, ...]
    times: Floats
    local_times: Floats
    """What the clock showed, where the times have a zone. Otherwise they are the times."""
    time_labels: pa.Array
    """Each time as its file has it."""
    values: dict[str, Floats]
    texts: dict[str, pa.Array] = field(default_factory=dict)

    def take(self, rows: Integers) -> "Series":
        return Series(
            self.group,
            self.times[rows],
            self.local_times[rows],
            self.time_labels.take(rows),
            {name: column[rows] for name, column in self.values.items()},
            {name: column.take(rows) for name, column in self.texts.items()},
        )

    def window(self, column: str, steps: Integers, wanted: Integers) -> Floats:
        """Return the values at the `wanted` steps, with NaN where there is no row."""
        rows = np.minimum(steps.searchsorted(wanted), len(steps) - 1)
        return np.where(steps[rows] == wanted, self.values[column][rows], np.nan)

    def rows_with(self, columns: Sequence[str]) -> Integers:
        """Return the rows that have a value in any of these columns."""
        return np.flatnonzero(~np.all([np.isnan(self.values[name]) for name in columns], axis=0))


def read_series(
    profile: TableProfile,
    parser: ColumnParser,
    time: TimeColumns | None,
    groups: Sequence[str],
    numbers: Mapping[str, str],
    texts: Mapping[str, str],
) -> list[Series]:
    """Read all series into memory. `numbers` and `texts` map a name to the file's own column."""
    blocks = (block for file in profile.files for block in file.blocks())
    group_parts: list[list[pa.Array]] = [[] for _ in groups]
    number_parts: dict[str, list[Floats]] = {name: [] for name in numbers}
    text_parts: dict[str, list[pa.Array]] = {name: [] for name in texts}
    time_parts, offset_parts, label_parts = [], [], []
    for block in blocks:
        for name, parts in zip(groups, group_parts, strict=True):
            parts.append(block.text(name).fill_null(""))
        for name, column in numbers.items():
            number_parts[name].append(parser.floats(block, column, "number"))
        for name, column in texts.items():
            text_parts[name].append(pc.fill_null(parser.values(block, column, "category"), ""))
        if time:
            time_parts.append(time.parse(parser, block))
            offset_parts.append(time.offsets(block, time_parts[-1]))
            label_parts.append(time.labels(block))
    times = np.concatenate(time_parts) if time else np.arange(profile.rows, dtype=float)
    table = Series(
        (),
        times,
        times + np.concatenate(offset_parts) if time else times,
        pa.concat_arrays(label_parts) if time else pa.nulls(len(times), pa.string()),
        {name: np.concatenate(parts) for name, parts in number_parts.items()},
        {name: pa.concat_arrays(parts) for name, parts in text_parts.items()},
    )
    cells = [pa.concat_arrays(parts) for parts in group_parts]
    codes = [column.dictionary_encode().indices.to_numpy() for column in cells]
    order = np.lexsort((times, *codes[::-1]))
    group_changes = np.any([np.diff(column[order]) for column in codes], axis=0)
    series = []
    for rows in np.split(order, np.flatnonzero(group_changes) + 1):
        one = replace(table.take(rows), group=tuple(column[rows[0]].as_py() for column in cells))
        series.append(one if time else _numbered(one))
    return series


def _numbered(series: Series) -> Series:
    numbers = np.arange(1.0, len(series.times) + 1)
    labels = pa.array(numbers).cast(pa.string())
    return replace(series, times=numbers, local_times=numbers, time_labels=labels)
