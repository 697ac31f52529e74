"""The forecast problem's config. `forecast_source` is imported late, since it loads Arrow."""

from dataclasses import field
from typing import Annotated, Self

from annotated_types import Interval

from tpuexp import ConfigError, Features, Names, Source, register
from tpuexp.typing import JsonObject

from ..databases.problem import QueryProblem, Snapshots, as_names
from ..databases.queries import Order, Selection
from ..tables.options import READ_KEYS, ReadOptions
from .table import Columns

Steps = Annotated[int, Interval(ge=1, le=10_000)]
Season = Annotated[int, Interval(ge=2, le=10_000)]
_LATER_KEYS: JsonObject = {
    **{key: [] for key in ("known", "static", "quantiles")},
    **dict.fromkeys(("seasons", "backtests", "end")),
}


@register("forecast")
class Forecast(ReadOptions, QueryProblem):
    """The next steps of one or more series, from a window of their past. Split by time."""

    sweepable_keys = ("window", "inputs", "known", "static")
    reading_keys = (*READ_KEYS, "query")

    target: Columns
    """The column to forecast, or a list of columns."""
    time: Columns | None = None
    """The column of times. By default the date column, or else the order of the rows."""
    group: Columns = field(default_factory=list)
    """The columns that tell several series apart."""
    inputs: Columns | None = None
    """Other columns whose past the model sees. By default, all numbers."""
    window: Steps | None = None
    """How many past steps the model sees. By default it covers the seasons."""
    horizon: Steps = 1
    """How many steps it predicts."""
    known: Columns = field(default_factory=list)
    """The columns whose future is known, such as prices."""
    static: Columns = field(default_factory=list)
    """The columns with one value for each series."""
    seasons: list[Season] | None = None
    """The lengths of the seasons, in steps. By default they follow from the step."""
    quantiles: list[Annotated[float, Interval(gt=0, lt=1)]] = field(default_factory=list)
    """The levels of the quantiles to forecast."""
    backtests: Steps | None = None
    """Makes the last so many horizons the test split."""
    end: Annotated[str, Names()] | float | None = None
    """Leaves out the rows from this time on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backtests and self.test_fraction:
            raise ConfigError(
                "problem.backtests and problem.test_fraction each make a test split. Keep one.",
                key="problem.backtests",
            )
        if self.data_rules == 1 and (keys := [key for key in _LATER_KEYS if getattr(self, key)]):
            raise ConfigError(
                f"problem.{keys[0]} does not go with the data rules of version 0.1.",
                "Train a new run, in another out=.",
                key=f"problem.{keys[0]}",
            )

    def to_config(self) -> JsonObject:
        """Leave out the later keys that are unset, so that stored shards keep their cache key."""
        config = super().to_config()
        return {k: v for k, v in config.items() if k not in _LATER_KEYS or v != _LATER_KEYS[k]}

    def declared(self) -> Features:
        from .forecast_source import infer_features

        with self._snapshots().naming_errors() as snapshots:
            features = infer_features(self._on_files(snapshots))
        _check_has_order(snapshots, features)
        return features

    def open(self) -> Source:
        from .forecast_source import open_windows

        with self._snapshots().naming_errors() as snapshots:
            source = snapshots.describe(open_windows(self._on_files(snapshots)))
        _check_has_order(snapshots, source.features)
        return source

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
        notes = earlier.notes
        if "known" not in notes:  # its network is that of data rules 1
            return self._changed(window=window, inputs=inputs, data_rules=1)
        return self._changed(
            inputs=inputs,
            known=self.known or list(notes["known"]),
            static=self.static or list(notes["static"]),
            seasons=notes["seasons"],
            quantiles=getattr(next(iter(earlier.outputs.values())), "quantiles", []),
            window=window,
        )

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        from .forecast_columns import columns_read
        from .forecast_source import open_new_windows

        time, columns = features.notes["time"], columns_read(dict(features.notes))
        snapshots = self._fetch_new(location, columns, "unused" if time else "used")
        _check_has_order(snapshots, features)
        with snapshots.naming_errors():
            path = snapshots.path(otherwise=location)
            return snapshots.describe(open_new_windows(self, path, features, labelled=labelled))

    def _snapshots(self) -> Snapshots:
        # Until the time is named, any column may turn out to be it.
        inputs = as_names(self.inputs) if self.time and self.inputs is not None else None
        required = as_names(self.target, self.time, self.group, self.known, self.static)
        selection = Selection(inputs, required=required)
        order: Order = "unused" if self.time else "used_unless_dated"
        return self._fetch(selection, {"path": order})


def _check_has_order(snapshots: Snapshots, features: Features) -> None:
    if snapshots.lacks_order() and not features.notes["time"]:
        raise ConfigError(
            "No column gives the time, and a database returns its rows in no particular order.",
            "Name one with problem.time, or give a query that has an ORDER BY and selects no date.",
        )
