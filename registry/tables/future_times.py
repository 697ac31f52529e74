"""The times of the steps after a series' end, in its zone and its spelling."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from tpuexp import Features, UserError

from .blocks import Block, Floats, Integers
from .parse.values import ColumnParser
from .series import Series
from .time_columns import TimeColumns
from .time_grid import TimeGrid
from .time_spelling import Spelling
from .zones import WRITTEN_ZONE

_LABELS_LEARNED = 200


@dataclass(frozen=True)
class FutureTimes:
    series: list[Series]
    grid: TimeGrid
    time: TimeColumns | None
    parser: ColumnParser
    keeps_spelling: bool

    def at(self, series: Series, wanted: Integers) -> tuple[Floats, list[str]]:
        """Return the times of these steps, and their labels. A step that has a row gets its own."""
        steps = self.grid.steps(series)
        rows = np.minimum(steps.searchsorted(wanted), len(steps) - 1)
        has_row = steps[rows] == wanted
        times, offsets = self._after(series, wanted - steps[-1])
        labels = self._labels(series, times, offsets)
        own = series.time_labels.take(rows).to_pylist()
        labels = [own[at] if has_row[at] else labels[at] for at in range(len(wanted))]
        return np.where(has_row, series.times[rows], times), labels

    def _after(self, series: Series, counts: Integers) -> tuple[Floats, Floats]:
        """Return the times in UTC, and their offsets. Only a named zone knows when those change."""
        local = self.grid.later(series.local_times, counts)
        offsets = np.full(len(counts), series.local_times[-1] - series.times[-1])
        times = local - offsets
        if self.time and self.time.is_typed and self.time.zone:
            times = self.time.in_utc(local) if self.grid.is_local else times
            offsets = self.time.zone_offsets(times)
        return times, offsets

    def _labels(self, series: Series, times: Floats, offsets: Floats) -> list[str]:
        if self.time is None or not self.grid.is_dated:
            return list(map(self.grid.format, times))
        if self._spelling and self._spelling.can_write(times + offsets):
            zone = _split_zone(series.time_labels[-1].as_py())[1]
            labels = [self._spelling.write(time) + zone for time in times + offsets]
            if self._read_back(labels, times):
                return labels
        return [self._iso_label(*pair) for pair in zip(times + offsets, offsets, strict=True)]

    @cached_property
    def _sample(self) -> tuple[list[str], Floats]:
        labels = pa.concat_arrays([one.time_labels for one in self.series])
        times = np.concatenate([one.local_times for one in self.series])
        # Not at equal distances, which could all fall on the same day or hour.
        rows = np.random.default_rng(0).permutation(len(times))[:_LABELS_LEARNED]
        return labels.take(rows).to_pylist(), times[rows]

    @cached_property
    def _spelling(self) -> Spelling | None:
        if not self.keeps_spelling or (self.time and self.time.is_typed):
            return None
        labels, times = self._sample
        return Spelling.learn([_split_zone(label)[0] for label in labels], times)

    def _read_back(self, labels: list[str], times: Floats) -> bool:
        """Tell whether they mean these times. In 2012, a month may pass for the year."""
        assert self.time
        key = tuple(labels)
        if key not in self._checked:
            rows = (label.split(Features.id_separator) for label in (*labels, *self._sample[0]))
            block = Block(pa.table(list(map(list, zip(*rows, strict=True))), self.time.names))
            self._checked[key] = False
            with suppress(UserError):
                read = self.time.parse(self.parser, block)[: len(labels)]
                self._checked[key] = bool(np.all(np.abs(read - times) < 1e-3))
        return self._checked[key]

    @cached_property
    def _checked(self) -> dict[tuple[str, ...], bool]:
        """Most series of a table end at the same time."""
        return {}

    def _iso_label(self, local_time: float, offset: float) -> str:
        assert self.time
        date, clock = str(np.datetime64(round(local_time), "s")).split("T")
        if self.time.hour:
            hour = str(int(clock[:2])) if clock.endswith(":00:00") else clock
            return f"{date}{Features.id_separator}{hour}"
        if not self.time.zone:
            return self.grid.format(local_time)
        hours, minutes = divmod(round(abs(offset) / 60), 60)
        return f"{date} {clock}{'-' if offset < 0 else '+'}{hours:02d}:{minutes:02d}"


def _split_zone(label: str) -> tuple[str, str]:
    found = re.search(WRITTEN_ZONE, label)
    end = found.start("zone") if found else len(label)
    return label[:end], label[end:]
