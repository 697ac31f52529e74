"""The steps of a series, and the times that follow its end."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tpuexp import Features
from tpuexp.data.prepare import cached_shards
from tpuexp.registry.tables.time_spelling import Spelling

from commands import composed, prepared, tpuexp
from made_tables import save_table, stored_numbers
from samples import ids_of

BERLIN = ZoneInfo("Europe/Berlin")


def until(last, count, pattern="%Y-%m-%d", keep=lambda time: True, **step):
    times = [datetime.fromisoformat(last) - n * timedelta(**step) for n in reversed(range(count))]
    return [time.strftime(pattern) for time in times if keep(time)]


def months(last, count, day):
    starts = np.datetime64(last) - np.arange(count)[::-1]
    return [
        str(min(m + np.timedelta64(day - 1, "D"), m + 1 - np.timedelta64(1, "D"))) for m in starts
    ]


def is_workday(time):
    return time.weekday() < 5


def is_office_hour(time):
    return is_workday(time) and 9 <= time.hour < 17


def series_of(times):
    rows = [{"t": time, "y": n * 7 % 5 + 0.5} for n, time in enumerate(times)]
    return save_table("series.csv", rows)


def following(path, *overrides, new=None):
    arguments = "problem=forecast", f"problem.path={path}", "problem.target=y", "problem.time=t"
    arguments = *arguments, "problem.horizon=2", *overrides
    data, problem = prepared(*arguments), composed(*arguments).experiment.problem
    source = problem.open_new(str(new or path), data.features, labelled=False)
    (steps,) = ids_of(cached_shards(problem, source).splits["test"])
    return steps.replace(Features.id_separator, " & ").split(Features.step_separator)


CASES = {
    "years": ([1990 + n for n in range(20)], "1", "2010", "2011"),
    "weeks": (until("2024-05-13", 20, weeks=1), "1 week", "2024-05-20", "2024-05-27"),
    "months": ([m[:7] for m in months("2021-12", 24, 1)], "1 month", "2022-01", "2022-02"),
    "last days": (months("2022-01", 25, 31), "1 month", "2022-02-28", "2022-03-31"),
    "the 30th": (months("2023-01", 25, 30), "1 month", "2023-02-28", "2023-03-30"),
    "the 30th, to February": (months("2023-02", 25, 30), "1 month", "2023-03-30", "2023-04-30"),
    "hours": (
        until("2024-03-01 23:00", 24, "%Y-%m-%d %H:%M", hours=1),
        *("1 hour", "2024-03-02 00:00", "2024-03-02 01:00"),
    ),
    "workdays": (
        until("2024-03-01", 60, keep=is_workday, days=1),
        *("1 day, with only the 5 times of the week that occur", "2024-03-04", "2024-03-05"),
    ),
    "a week without its weekend": (
        until("2024-03-01", 12, keep=is_workday, days=1),
        *("1 day", "2024-03-02", "2024-03-03"),
    ),
    "opening hours": (
        until("2024-03-01 16:00", 800, "%d.%m.%Y %H:%M", is_office_hour, hours=1),
        "1 hour, with only the 40 times of the week that occur",
        *("04.03.2024 09:00", "04.03.2024 10:00"),
    ),
    "days in Tokyo": (
        until("2023-06-30", 40, "%Y-%m-%d 00:00:00+09:00", days=1),
        *("1 day", "2023-07-01 00:00:00+09:00", "2023-07-02 00:00:00+09:00"),
    ),
    "months in Tokyo": (
        [f"{month}T00:00+09:00" for month in months("2023-02", 20, 1)],
        *("1 month", "2023-03-01T00:00+09:00", "2023-04-01T00:00+09:00"),
    ),
    "American": (until("2023-12-31", 99, "%-m/%-d/%y", days=1), "1 day", "1/1/24", "1/2/24"),
    "words": (
        until("2023-12-31", 99, "%a, %b %d, %Y", days=1),
        *("1 day", "Mon, Jan 01, 2024", "Tue, Jan 02, 2024"),
    ),
    "quarters": (
        [f"{year}Q{quarter}" for year in range(2019, 2024) for quarter in "1234"],
        *("3 months", "2024Q1", "2024Q2"),
    ),
    "a month that could be the year": (
        until("2012-12-31", 31, "%d/%m/%y", days=1),
        *("1 day", "01/01/13", "02/01/13"),
    ),
    "a day that could be the month": (
        until("2023-12-12 23:00", 24, "%d.%m.%Y %H:%M", hours=1),
        *("1 hour", "2023-12-13", "2023-12-13 01:00:00"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_times_go_on_as_the_calendar_does_and_in_its_spelling(case, notices):
    times, step, *wanted = CASES[case]
    assert following(series_of(times)) == wanted
    assert any(notice.startswith(f"A step is {step}.") for notice in notices)


def test_a_zone_with_a_name_changes_its_offset():
    days = [datetime(2024, 3, 30, tzinfo=BERLIN) - timedelta(n) for n in range(30)]
    parquet.write_table(pa.table({"t": days, "y": np.arange(30) % 4 + 0.5}), "series.parquet")
    wanted = ["2024-03-31 00:00:00+01:00", "2024-04-01 00:00:00+02:00"]
    assert following("series.parquet") == wanted


def test_a_weekend_that_never_occurs_is_no_gap_and_a_row_in_it_is_named(notices):
    times = until("2024-03-01", 60, keep=is_workday, days=1)
    arguments = "problem=forecast", f"problem.path={series_of(times)}", "problem.target=y"
    assert not np.isnan(stored_numbers(prepared(*arguments).splits["validation"], "past_y")).any()
    new = save_table("new.csv", [{"t": time, "y": 1.5} for time in (*times, "2024-03-02")])
    assert following("series.csv", new=new)[0] == "2024-03-04"
    assert any("Left out 1 rows" in notice for notice in notices)


@pytest.mark.parametrize(
    ("hours", "wanted"),
    [
        (range(24), ["2024-01-04 & 0", "2024-01-04 & 1"]),
        (range(1, 25), ["2024-01-04 & 1", "2024-01-04 & 2"]),
        ([f"{n:02d}:30" for n in range(24)], ["2024-01-04 & 00:30", "2024-01-04 & 01:30"]),
    ],
)
def test_the_hour_may_have_its_own_column(hours, wanted):
    rows = [{"t": f"2024-01-0{day}", "h": hour} for day in (1, 2, 3) for hour in hours]
    path = save_table("series.csv", [row | {"y": n % 5 + 0.5} for n, row in enumerate(rows)])
    arguments = "prepare", "problem=forecast", f"problem.path={path}", "problem.target=y"
    tpuexp(*arguments).refused("repeat a time", "problem.time=[DATE,HOUR]")
    assert following(path, "problem.time=[t,h]") == wanted
    save_table("series.csv", [row | {"y": 1.5} for row in (*rows, {"t": "2024-01-04", "h": 25})])
    tpuexp(*arguments, "problem.time=[t,h]").refused("h is '25' at line 74")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(["%Y-%m-%dT%H:%M:%S", "%d/%m/%y %H.%M", "%B %-d, %Y %-I:%M %p", "%Y%m%d %H%M"]),
    st.integers(0, 10**9),
)
def test_a_spelling_learned_from_varied_times_writes_any_other(pattern, seconds):
    def written(time):
        return (datetime(1970, 1, 1) + timedelta(seconds=int(time))).strftime(pattern)

    times = np.random.default_rng(0).integers(0, 10**9, 50)
    assert Spelling.learn(list(map(written, times)), times).write(seconds) == written(seconds)
