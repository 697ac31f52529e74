"""The origins of backtests: a horizon apart, at the end of the data, and the same in all series."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tpuexp import ConfigError

from ..tables.blocks import Floats, Integers
from ..tables.series import Series
from ..tables.time_grid import TimeGrid


@dataclass(frozen=True)
class Backtests:
    grid: TimeGrid
    times: Floats
    """All times that any series has."""
    steps: Integers
    origins: Integers
    """Like `steps`, they are counted from the first of all times."""

    @classmethod
    def at_end(
        cls, series: Sequence[Series], grid: TimeGrid, last: float, count: int, horizon: int
    ) -> "Backtests":
        """`last` is the time of the last value that can be scored."""
        times, first_rows = np.unique(np.concatenate([s.times for s in series]), return_index=True)
        local_times = np.concatenate([one.local_times for one in series])[first_rows]
        steps = grid.steps(Series((), times, local_times, pa.nulls(len(times)), {}))
        length = int(steps[times.searchsorted(last)]) + 1
        if 2 * count * horizon > length:
            raise ConfigError(
                f"{count} backtests of {horizon} steps take over half of the {length:,} steps.",
                f"There is room for {length // (2 * horizon)}.",
                key="problem.backtests",
            )
        return cls(grid, times, steps, length - horizon * np.arange(count, 0, -1))

    @property
    def start(self) -> float:
        """The first time that is tested on."""
        return float(self.times[self.steps.searchsorted(self.origins[0])])

    def origins_in(self, series: Series) -> Integers:
        """Return the origins in the series' own steps."""
        if self.grid.unit == "rows":
            return np.unique(series.times.searchsorted(self.times[self.origins]))
        return np.asarray(self.origins - self.steps[self.times.searchsorted(series.times[0])])
