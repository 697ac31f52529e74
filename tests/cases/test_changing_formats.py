"""Data that comes in another format, code page or zone than that of training."""

import itertools
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from commands import QUICK, prepared, tpuexp
from made_tables import save_table, table

TIMES = [datetime(2024, 1, 1) + timedelta(hours=n) for n in range(60)]
IN_TOKYO = [time.replace(tzinfo=ZoneInfo("Asia/Tokyo")) for time in TIMES]


def countries(times):
    return [
        {"country": ["NA", "DE", "FR"][n % 3], "at": time, "region": ["NA", "EU"][n % 4 > 0]}
        for n, time in enumerate(times)
    ]


def said(*arguments):
    ended = tpuexp(*arguments).succeeded()
    return " ".join((ended.out + ended.err).split())


@pytest.mark.slow
def test_fine_tuning_on_a_csv_reads_its_cells_as_the_parquet_of_the_earlier_run():
    pq.write_table(pa.Table.from_pylist(countries(IN_TOKYO)), "january.parquet")
    tpuexp(*table("january.parquet", "region"), *QUICK, "out=run").succeeded()
    data = *table(save_table("february.csv", countries(TIMES)), "region"), "model=linear"
    assert "were in Asia/Tokyo in training" in said("prepare", *data, "hparams.initial_weights=run")
    new = prepared(*data, "hparams.initial_weights=run")
    assert sorted(new.features.inputs["country"].values) == ["DE", "FR", "NA"]
    assert (new.skipped, sum(new.examples.values())) == (0, 60)


@pytest.mark.parametrize(
    ("trained", "tested", "warning"),
    [
        (IN_TOKYO, TIMES, "were in +09:00 in training"),
        (TIMES, IN_TOKYO, "had no zone in training"),
        ([f"{time}Z" for time in TIMES], IN_TOKYO, None),
        ([f"{time}+00:00" for time in TIMES], TIMES, None),
        (TIMES, [f"{time:%d-%b-%y}" for time in TIMES], None),
    ],
)
def test_local_times_that_have_their_zone_on_one_side_only_are_warned_of(trained, tested, warning):
    data = table(save_table("train.csv", countries(trained)), "country")
    words = said("prepare", *data, f"problem.test_path={save_table('test.csv', countries(tested))}")
    assert warning in words if warning else "The times in" not in words


@pytest.mark.slow
def test_a_forecast_warns_of_times_that_have_lost_their_zone():
    for file, times in {"zoned.csv": IN_TOKYO, "local.csv": TIMES}.items():
        save_table(file, [{"at": time, "sold": n % 24} for n, time in enumerate(times)])
    data = "problem=forecast", "problem.path=zoned.csv", "problem.target=sold"
    tpuexp(*data, "problem.horizon=2", *QUICK, "out=run").succeeded()
    assert "were in +09:00 in training" in said("predict", "run", "local.csv", "-o", "next.csv")


def with_cells(cells):
    rows = [{"cell": cell, "x": n % 7, "y": n % 2} for n, cell in enumerate(cells * 3)]
    return prepared(*table(save_table("t.csv", rows), "y")).features.inputs["cell"]


@pytest.mark.parametrize("mark", ["\n", " / ", "/", " + "])
def test_labels_may_be_joined_by_rarer_marks(mark):
    labels = ["Board Game", "Card Game", "Puzzle", "Toy"]
    cells = [mark.join(own) for size in (1, 2, 3) for own in itertools.permutations(labels, size)]
    assert sorted(with_cells(cells).vocabulary) == labels


def test_a_slash_in_every_cell_is_part_of_the_value():
    cells = [
        f"{size}/{colour}" for size in "SMLX" for colour in ("red", "tan", "blue", "grey", "jet")
    ]
    assert sorted(with_cells(cells).values) == sorted(cells)
