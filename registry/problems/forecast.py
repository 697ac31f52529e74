"""The forecast problem's config. `forecast_source` is imported late, since it loads Arrow."""

from dataclasses import field
from typing import Annotated

from annotated_types import Interval

from tpuexp import Features, Location, Names, Problem, Source, register

from ..tables.options import READ_KEYS, ReadOptions
from .table import Columns

Steps = Annotated[int, Interval(ge=1, le=10_000)]


@register("forecast")
class Forecast(ReadOptions, Problem):
    """The next steps of one or more series, from a window of their past. Split by time."""

    sweepable_keys = ("window", "inputs")
    reading_keys = READ_KEYS

    path: Annotated[str, Location()]
    target: Columns
    time: Annotated[str, Names()] | None = None  # by default the date column, else the rows' order
    group: Columns = field(default_factory=list)  # what tells several series apart
    inputs: Columns | None = None  # other columns whose past is seen; by default, all numbers
    window: Steps | None = None
    horizon: Steps = 1

    def declared(self) -> Features:
        from .forecast_source import infer_features

        return infer_features(self)

    def open(self) -> Source:
        from .forecast_source import open_windows

        return open_windows(self)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        from .forecast_source import open_new_windows

        return open_new_windows(self, location, features, labelled=labelled)
