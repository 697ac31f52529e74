import datetime
import shutil

import numpy as np
import pytest

from tpuexp.registry.features import statistics

from commands import prepared, result_of, rows_of, tpuexp
from made_tables import save_table, stored_numbers
from samples import ids_of

NAN = np.nan


def day(number):
    return str(datetime.date(2024, 1, 1) + datetime.timedelta(number))


def forecast(rows, *overrides):
    path = save_table("series.csv", rows)
    return "problem=forecast", f"problem.path={path}", "problem.target=y", *overrides


def test_windows_hold_only_the_past_with_gaps_as_missing_and_no_split_sees_a_later_one():
    rows = [{"when": day(n), "y": n + 0.5} for n in reversed(range(101)) if n != 5]
    data = prepared(
        *forecast(rows, "problem.window=3", "problem.horizon=2", "problem.test_fraction=0.2")
    )
    train, validation, test = (data.splits[name] for name in ("train", "validation", "test"))
    assert ids_of(validation) == [day(n) for n in range(61, 81)]
    assert ids_of(test) == [day(n) for n in range(81, 101)]
    at = ids_of(train).index(day(7))
    np.testing.assert_equal(stored_numbers(train, "past_y")[at], [6.5, NAN, 4.5])
    np.testing.assert_equal(stored_numbers(train, "y")[[at, -1], :2], [[7.5, 8.5], [60.5, NAN]])
    assert np.nanmax(stored_numbers(validation, "y")[:, :2]) == 80.5


def test_series_are_told_apart_by_their_group_and_refused_without_it():
    rows = [
        {"when": day(n), "shop": s, "y": n + 1000 * (s == "b")} for n in range(30) for s in "ab"
    ]
    tpuexp("prepare", *forecast(rows)).refused("repeat a time", "problem.group")
    split = prepared(*forecast(rows, "problem.group=shop")).splits["validation"]
    np.testing.assert_equal(
        stored_numbers(split, "past_y")[:, 0] + 1, stored_numbers(split, "y")[:, 0]
    )


@pytest.mark.slow
def test_a_trend_is_followed_beyond_all_that_training_saw():
    def value(n):
        return 3 * n + 10 * (n % 7 == 0)

    rows = [{"when": day(n), "y": value(n)} for n in range(500)]
    tpuexp(*forecast(rows, "problem.horizon=3"), "hparams.epochs=30", "out=run").succeeded()
    assert result_of("run")["metrics"]["validation"]["mae"] < 3  # the last value is off by 7
    later = save_table("later.csv", [{"WHEN": day(n), "Y": value(n)} for n in range(940, 1000)])
    tpuexp("predict", "run", later, "-o", "p.csv").succeeded()
    (row,) = rows_of("p.csv")
    assert row["when"] == day(1000)
    assert list(map(float, row["y"].split())) == pytest.approx([3000, 3013, 3006], abs=4)


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [[], ["hparams.dropout=0,0.1", "-m"]])
def test_a_folder_whose_statistics_another_cpu_rounded_still_has_the_same_data(
    sweep, own_cache, monkeypatch, worker_thread
):
    def with_error(error):
        shutil.rmtree(own_cache, ignore_errors=True)
        monkeypatch.setattr(statistics, "portable_dot", lambda a, b: float(a @ b) + error)

    rows = [{"when": day(n), "y": n % 13 + 0.25} for n in range(80)]
    data = forecast(rows, "problem.window=5", "problem.horizon=1")
    command = [*data, "model=linear", "hparams.epochs=1", "out=run", *sweep]
    with_error(1e-10)
    first = prepared(*data).digest
    tpuexp(*command).succeeded()
    with_error(1e-3)
    tpuexp(*command).refused("the data: digest")
    with_error(0)
    assert prepared(*data).digest != first
    tpuexp(*command).succeeded()
    tpuexp("evaluate", "run").succeeded()

    with_error(0)
    save_table("series.csv", [*rows[:-1], {**rows[-1], "y": 0.5}])  # in no training statistic
    tpuexp(*command).refused("the data: digest")
