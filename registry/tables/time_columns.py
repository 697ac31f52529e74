"""The column that gives a series its times, or the two columns of a date and an hour."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import Features, UserError

from .blocks import Block, Floats, as_floats, as_mask
from .names import quote
from .parse.dates import DateParts
from .parse.values import ColumnParser

HOUR, DAY = 3600, 86_400
_WHOLE_HOUR = r"^(\d\d?)([.,]0)?$"


@dataclass(frozen=True)
class TimeColumns:
    name: str
    type: str
    """`date` or `number`."""
    hour: str | None = None
    zone: str | None = None
    """The zone in the column's type, or else an offset that its text has."""
    is_typed: bool = False

    @property
    def names(self) -> list[str]:
        return [self.name, self.hour] if self.hour else [self.name]

    def parse(self, parser: ColumnParser, block: Block) -> Floats:
        times = parser.floats(block, self.name, self.type)
        if (missing := np.isnan(times)).any():
            raise UserError(f"{self.name} is missing at {block.locate(int(missing.argmax()))}.")
        return times + self._time_of_day(self.hour, block) if self.hour else times

    def labels(self, block: Block) -> pa.Array:
        cells = (block.text(name).fill_null("") for name in self.names)
        return pc.binary_join_element_wise(*cells, Features.id_separator)

    def offsets(self, block: Block, times: Floats) -> Floats:
        """Return how far each row's clock is ahead of UTC, in seconds."""
        if self.zone in (None, "UTC"):
            return np.zeros(len(times))
        if self.is_typed:
            return self.zone_offsets(times)
        return DateParts.parse(block.text(self.name)).offsets()

    def zone_offsets(self, times: Floats) -> Floats:
        whole = times.astype(np.int64)
        local = pc.local_timestamp(pa.array(whole, pa.timestamp("s", self.zone)))
        return as_floats(local.cast(pa.int64())) - whole

    def in_utc(self, local_times: Floats) -> Floats:
        """Convert by the rules of the type's zone. Of a time that occurs twice, take the first."""
        local = pa.array(local_times.astype(np.int64), pa.timestamp("s"))
        zoned = pc.assume_timezone(local, self.zone, ambiguous="earliest", nonexistent="latest")
        return as_floats(zoned.cast(pa.int64()))

    @staticmethod
    def _time_of_day(name: str, block: Block) -> Floats:
        cells = block.text(name)
        clocks = pc.replace_substring_regex(cells, _WHOLE_HOUR, r"\1:00")
        dated = pc.binary_join_element_wise("1970-01-01", clocks, " ")
        seconds = DateParts.parse(dated).seconds(np.zeros(len(cells), bool))
        if (wrong := np.isnan(seconds) | as_mask(cells.is_null())).any():
            row = int(wrong.argmax())
            raise UserError(
                f"{name} is {quote(cells[row].as_py() or '')} at {block.locate(row)}.",
                "The second column of problem.time takes an hour from 0 to 24, or a time as 09:30.",
            )
        return seconds
