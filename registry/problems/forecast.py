"""The forecast problem's config. `forecast_source` is imported late, since it loads Arrow."""

from dataclasses import field, replace
from typing import Annotated, Self

from annotated_types import Interval

from tpuexp import ConfigError, Features, Location, Names, Problem, Source, register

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

    def continuing(self, earlier: Features) -> Self:
        """Keep the window and the columns, whose defaults depend on the data."""
        if "seen" not in earlier.notes:
            return self
        window = next(iter(earlier.inputs.values())).shape[0]
        horizon = next(iter(earlier.outputs.values())).shape[0]
        for key, value in {"window": window, "horizon": horizon}.items():
            if getattr(self, key) not in (None, value):
                raise ConfigError(
                    f"problem.{key} is {getattr(self, key)}, and {value} in the earlier run.",
                    f"Its weights need problem.{key}={value}.",
                    key=f"problem.{key}",
                )
        inputs = earlier.notes["seen"] if self.inputs is None else self.inputs
        return replace(self, window=window, inputs=inputs)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        from .forecast_source import open_new_windows

        return open_new_windows(self, location, features, labelled=labelled)
