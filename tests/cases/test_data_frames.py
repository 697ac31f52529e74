"""Data frames and Parquet go in and come out in their own types."""

import datetime
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

import tpuexp

import commands
from made_tables import save_table
from samples import photo, save

RECIPE = {"problem": "table", "model": "linear", "hparams.epochs": 2, "hparams.learning_rate": 0.3}
X = [n / 10 for n in range(60)]


@pytest.fixture(scope="module")
def csv_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    rows = [
        {"id": n + 100, "x": x, "stars": 1 + n // 20, "agent": ["007", "010", "3"][n // 20]}
        | {"paid": n > 30, "price": x * 1.37, "tags": "a|b" if n % 2 else "c"}
        for n, x in enumerate(X)
    ]
    data = {"problem.path": save_table(folder / "rows.csv", rows), "out": folder / "run"}
    targets = {"problem.target": ["stars", "agent", "paid", "price", "tags"]}
    return tpuexp.run(RECIPE | data | targets | {"problem.features.tags.type": "set"})


def types_of(table):
    return {field.name: str(field.type).replace("element", "item") for field in table.schema}


def test_predictions_from_text_are_written_to_parquet_in_sensible_types(csv_run):
    for last, id_type in (("9", "int64"), ("009", "string")):
        ids = [*map(str, range(40)), last]  # the one that decides is in the second batch
        save_table("new.csv", [{"id": name, "x": 1.5} for name in ids])
        commands.tpuexp("predict", csv_run.folder, "new.csv", "-o", "p.parquet").succeeded()
        written = parquet.read_table("p.parquet")
        assert list(map(str, written["id"].to_pylist())) == ids
        assert types_of(written) == {"id": id_type, "stars": "int64", "agent": "string"} | {
            "paid": "bool",
            "price": "double",
            "tags": "list<item: string>",
        }
    row, text = written.to_pylist()[0], csv_run.predict("new.csv")[0]
    assert {name: str(row[name]) for name in ("stars", "agent", "paid", "price")} == {
        name: str(text[name]) for name in ("stars", "agent", "paid", "price")
    }


def test_rows_with_an_unused_column_of_mixed_types_are_predicted(csv_run):
    rows = [{"id": n, "x": 1.0, "note": note} for n, note in enumerate([1, "n/a", 2.5])]
    assert [row["id"] for row in csv_run.predict(rows)] == ["0", "1", "2"]


@pytest.mark.slow
def test_a_run_trains_on_an_arrow_table_resumes_and_keeps_its_types(monkeypatch):
    start = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    rows = pa.table(
        {
            "at": [start + datetime.timedelta(hours=n) for n in range(60)],
            "x": X,
            "code": [str(125 + n // 20) for n in range(60)],
            "grade": pa.array([n // 20 for n in range(60)], pa.int8()).dictionary_encode(),
            "price": pa.array(X, pa.float32()),
        }
    )
    values = RECIPE | {"problem.path": rows, "problem.test_path": rows[:5], "problem.id": "at"}
    values |= {"problem.target": ["code", "grade", "price"], "out": "run"}
    value = tpuexp.run(values).value
    saved = set(Path("run/frames").iterdir())
    assert tpuexp.run(values).value == value
    with pytest.raises(tpuexp.UserError, match="different experiment"):
        tpuexp.run(values | {"problem.path": rows[5:]})
    assert set(Path("run/frames").iterdir()) == saved

    monkeypatch.setenv("TPUEXP_CACHE", str(Path("empty").absolute()))
    moved = tpuexp.load(shutil.move("run", "moved"))
    predicted = moved.predict(rows[:5], frame=True)
    assert predicted.schema == rows.drop_columns("x").schema
    assert predicted["at"] == rows["at"][:5]
    commands.tpuexp("predict", "moved", "-o", "p.parquet").succeeded()
    assert parquet.read_table("p.parquet").to_pylist() == predicted.to_pylist()


def test_a_mistake_leaves_no_copy_of_the_frame():
    with pytest.raises(tpuexp.ConfigError, match="Did you mean price"):
        rows = pa.table({"x": X, "price": X})
        tpuexp.run(RECIPE | {"problem.path": rows, "problem.target": "prize"})
    assert not list(Path().iterdir())


@pytest.mark.extras
def test_a_pandas_frame_keeps_its_ids_when_they_are_its_index(csv_run):
    import pandas as pd

    new = pd.DataFrame({"id": [7, 8, 9], "x": [0.1, 3, 5.9], "note": [1, "n/a", 2.5]})
    assert [row.get("id") for row in csv_run.predict(new[["id", "x"]].set_index("id"))] == list(
        "789"
    )
    new = new.assign(
        band=pd.cut(new["x"], 2), month=pd.period_range("2024-01", periods=3, freq="M")
    )
    for data in (new.set_index("id"), new.set_axis([9, 9, 2])):
        frame = csv_run.predict(data, frame=True, probabilities=True)
        pd.testing.assert_index_equal(frame.index, data.index)
        assert list(frame.reset_index()["id"]) == [7, 8, 9]
        assert [frame[name].dtype.kind for name in ("stars", "paid", "price")] == list("ibf")
    assert isinstance(csv_run.predict(split="validation", frame=True), pd.DataFrame)


@pytest.mark.extras
def test_a_polars_frame_gives_a_polars_frame(csv_run):
    import polars as pl

    new = pl.DataFrame({"ID": ["007", "b"], "x": [0.1, None], "note": [object(), object()]})
    frame = csv_run.predict(new, frame=True)
    assert frame["id"].to_list() == ["007", "b"]
    assert frame.dtypes[1:] == [pl.Int64, pl.String, pl.Boolean, pl.Float64, pl.List(pl.String)]


@pytest.mark.extras
def test_a_frame_of_photos_keeps_a_row_for_one_that_cannot_be_read():
    import pandas as pd

    colours = pd.Categorical(["red", "blue"] * 10, ["red", "blue"], ordered=True)
    for number, colour in enumerate(colours):
        save(f"photos/{number}.jpg", photo(colour, number))
    rows = pd.DataFrame({"file": [f"photos/{n}.jpg" for n in range(20)], "colour": colours})
    rows.index = pd.Index(range(900, 0, -45), name="customer")
    data = {"problem.path": rows, "problem.target": "colour", "problem.features.file.size": 8}
    run = tpuexp.run(RECIPE | data)
    assert list(run.predict(split="validation")[0]) == ["customer", "colour"]
    Path("photos/1.jpg").write_bytes(b"")
    with pytest.warns(UserWarning, match="Skipped 1"):
        frame = run.predict(rows, frame=True)
    assert list(frame["colour"] == rows["colour"]) == [True, False, *[True] * 18]
    assert frame["colour"].isna().sum() == 1


@pytest.mark.extras
def test_a_sweep_in_the_background_forecasts_from_a_frame_with_a_time_index():
    import pandas as pd

    days = pd.date_range("2024-01-01", periods=60, name="day")
    rows = pd.DataFrame({"sales": X}, index=days)
    values = RECIPE | {"problem": "forecast", "problem.path": rows, "problem.target": "sales"}
    sweep = tpuexp.sweep(values | {"hparams.learning_rate": "0.01,0.02"}, wait=False).wait()
    assert [trial.state for trial in sweep.trials] == ["complete"] * 2
    assert sweep.evaluate() == pytest.approx(sweep.metrics["validation"], rel=1e-3)
    frame = sweep.predict(rows, frame=True)
    assert list(frame["day"]) == [pd.Timestamp("2024-03-01")] and frame["sales"].dtype == float
