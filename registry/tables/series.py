"""A table's rows as series in order of time, and the windows that are cut from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tpuexp import UserError

from .blocks import as_array
from .parse.values import Converter
from .schema.profile import Survey
from .time_grid import Grid

_MOST_REPEATS = 0.002  # as when clocks are put back


@dataclass(frozen=True)
class Series:
    group: tuple[str, ...]
    times: Any
    spellings: Any
    """Each time as its file has it."""
    values: dict[str, Any]

    def window(self, column: str, steps: Any, wanted: Any) -> Any:
        """The values at the `wanted` steps, with NaN where there is no row."""
        rows = np.minimum(steps.searchsorted(wanted), len(steps) - 1)
        return np.where(steps[rows] == wanted, self.values[column][rows], np.nan)


def read_series(
    survey: Survey,
    converter: Converter,
    time: tuple[str, str] | None,
    groups: Sequence[str],
    columns: dict[str, str],
) -> list[Series]:
    """`time` is a column and its type; without it rows come in order. It all sits in memory."""
    texts: dict[str, list[Any]] = {name: [] for name in (*groups, *(time or ())[:1])}
    numbers: dict[str, list[Any]] = {name: [] for name in columns}
    moments = []
    for file in survey.files:
        for block in file.blocks():
            for name, parts in texts.items():
                parts.append(as_array(block.table[name]).fill_null(""))
            for name, source in columns.items():
                numbers[name].append(converter.measures(block, source, "number"))
            if time:
                moments.append(converter.measures(block, *time))
                if (blank := np.isnan(moments[-1])).any():
                    raise UserError(f"{time[0]} is blank at {block.place(int(blank.argmax()))}.")
    cells = {name: pa.concat_arrays(parts) for name, parts in texts.items()}
    values = {name: np.concatenate(parts) for name, parts in numbers.items()}
    times = np.concatenate(moments) if time else np.arange(survey.rows, dtype=float)
    codes = np.array([cells[name].dictionary_encode().indices for name in groups], ndmin=2)
    order = np.lexsort((times, *codes[::-1])) if groups else np.argsort(times, kind="stable")
    starts: Any = np.flatnonzero(np.diff(codes[:, order]).any(axis=0)) + 1 if groups else []
    found = []
    for rows in np.split(order, starts):
        own = times[rows] if time else np.arange(1.0, len(rows) + 1)
        spellings = cells[time[0]].take(rows) if time else pa.array(own).cast(pa.string())
        group = tuple(cells[name][rows[0]].as_py() for name in groups)
        found.append(Series(group, own, spellings, {n: v[rows] for n, v in values.items()}))
    return found


def without_repeats(series: list[Series], grid: Grid) -> tuple[list[Series], int]:
    """Keeps the last row of each step, and tells how many it dropped. Many are refused."""
    is_last = [np.r_[np.diff(grid.steps(one.times)) > 0, True] for one in series]
    repeats = sum(int(np.sum(~kept)) for kept in is_last)
    if repeats > _MOST_REPEATS * sum(map(len, is_last)):
        one, kept = next(pair for pair in zip(series, is_last, strict=True) if not pair[1].all())
        raise UserError(
            f"{repeats:,} rows repeat a time, such as {one.spellings[int(kept.argmin())]}.",
            "If the table holds several series, name the column that tells them apart with "
            "problem.group=COLUMN.",
        )
    thinned = [
        Series(s.group, s.times[k], s.spellings.filter(k), {n: v[k] for n, v in s.values.items()})
        for s, k in zip(series, is_last, strict=True)
    ]
    return thinned, repeats
