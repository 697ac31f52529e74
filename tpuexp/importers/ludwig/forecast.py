"""Converts a Ludwig config that forecasts a column, with a `window_size` and a `horizon`."""

from tpuexp.importers.draft import Draft, Rule, Setting, Unsupported, in_section, string_value

WINDOW, HORIZON = "preprocessing.window_size", "preprocessing.horizon"
WINDOW_RULES = in_section(("problem",), {WINDOW: Rule("window")})
HORIZON_RULES = in_section(("problem",), {HORIZON: Rule("horizon")})
_PAST = "past_"  # problem=forecast names the window of a column so


def has_steps(given: dict[str, Setting], key: str) -> bool:
    """Whether a window or horizon is set. With Ludwig's default of 0, a cell holds a series."""
    return key in given and bool(given[key].value)


def is_forecast(draft: Draft) -> bool:
    return bool(draft.get(("problem", "name")) == "forecast")


def feature_name(column: str, type_name: str, given: dict[str, Setting], *, is_output: bool) -> str:
    """Return the name of a column's feature in a forecast, or raise if it can have none."""
    if is_output:
        if type_name != "timeseries" or not has_steps(given, HORIZON):
            raise Unsupported("every output of a forecast is a timeseries with a horizon")
        return column
    if type_name != "timeseries" or not has_steps(given, WINDOW):
        raise Unsupported(
            "a forecast takes windows; see problem.inputs for numbers, problem.group for series"
        )
    return _PAST + column


def column_names(features: list[str]) -> list[str]:
    """Return the columns of these input features, as `problem.inputs` lists them."""
    return [name.removeprefix(_PAST) for name in features]


def convert_time(kind: Setting, column: Setting | None, draft: Draft) -> None:
    """Take the column of a `datetime` split as the time."""
    if string_value(kind) != "datetime":
        raise Unsupported("a forecast is always split by time")
    if column is None or column.value is None:
        raise Unsupported("it names no column")
    draft.put_validated(("problem", "time"), column.value)
