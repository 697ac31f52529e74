"""A typed file's own types and nulls are kept. Only text is inferred."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import csv, parquet

from commands import prepared, rows_of, tpuexp
from made_tables import save_table, stored, stored_numbers, table
from servers import serving

ROWS = range(120)
COUNTRIES = ("NA", "DE", "FR")
CODES = [str(125 + 7 * number) for number in range(30)]
LABELS = ["Rock, Paper", 'a 5" nail', "Children's", "back\\slash"]


def cycle(*values):
    return [values[row % len(values)] for row in ROWS]


def saved(name="t.parquet", **columns):
    columns = {"x": [row * 37 % 101 / 7 for row in ROWS], "y": cycle("p", "q", "p")} | columns
    parquet.write_table(pa.table(columns), name)
    return name


def features_of(path, *overrides):
    return prepared(*table(path, "y"), *overrides).features


def said(path, *overrides):
    ended = tpuexp("prepare", *table(path, "y"), *overrides).succeeded()
    return " ".join((ended.out + ended.err).split())


def test_strings_that_look_missing_are_values():
    words = ("NA", "None", "null", "?", "DE", None)
    path = saved(word=pa.array(cycle(*words), pa.large_string()), y=cycle(*COUNTRIES))
    data = prepared(*table(path, "y"))
    assert sorted(data.features.inputs["word"].values) == sorted(w or "" for w in words)
    assert (data.features.outputs["y"].classes, data.skipped) == (["DE", "FR", "NA"], 0)


def test_a_marker_that_the_user_names_is_missing_among_strings_too():
    features = features_of(saved(word=cycle("?", "NA", "a", "b")), "problem.blanks=['?']")
    assert sorted(features.inputs["word"].values) == ["", "NA", "a", "b"]


@pytest.mark.parametrize("codes", [CODES, list(map(int, CODES))], ids=["strings", "integers"])
def test_a_categorical_column_is_a_category(codes):
    column = pa.array(cycle(*codes)).dictionary_encode()
    path = saved(shop=column.take(list(ROWS)[::-1]), y=column)
    features = features_of(path)
    assert (features.inputs["shop"].name, features.outputs["y"].name) == ("category", "category")
    assert features.outputs["y"].classes == CODES
    assert "=number" not in said(path)


@pytest.mark.slow
def test_strings_are_numbers_only_when_the_user_says_so():
    path = saved(amount=cycle(*CODES, "NA"), zip=cycle("007", "010", "123"))
    features = features_of(path)
    assert {features.inputs[name].name for name in ("amount", "zip")} == {"category"}
    assert sorted(features.inputs["zip"].values) == ["007", "010", "123"]
    key = "problem.features.amount.type=number"
    assert key in said(path)
    assert "features.zip" not in said(path)
    assert features_of(path, key).inputs["amount"].edges[0] == 125
    assert "stored as strings" not in said(path, key)


def test_flags_decimals_and_zoned_times_keep_their_meaning():
    moments = [datetime(2024, 3, 30, tzinfo=UTC) + timedelta(hours=row) for row in ROWS]
    path = saved(
        flag=cycle(True, None, False),
        price=cycle(Decimal("1.234"), Decimal("20.5"), Decimal("3")),
        at=pa.array(moments, pa.timestamp("ms", "Europe/Berlin")),
    )
    data = prepared(*table(path, "y"), f"problem.test_path={path}")
    types = {name: feature.name for name, feature in data.features.inputs.items()}
    assert types == {"x": "number", "flag": "binary", "price": "number", "at": "date"}
    assert stored_numbers(data.splits["test"], "at")[:, 0].tolist() == [
        moment.timestamp() for moment in moments
    ]
    assert stored_numbers(data.splits["test"], "price")[:3, 0].tolist() == [1.234, 20.5, 3]


def test_lists_are_typed_by_their_elements():
    path = saved(
        tags=cycle(LABELS[:2], LABELS[2:]),
        digits=cycle(["1", "2"], ["007"], ["NA"]),
        topics=cycle([3], [1, 27], [], [27], [3, 1, 9]),
        score=cycle([0.5], [1.5], [None]),
        flags=cycle([True, False], [False, False], [True, True]),
        history=[[float(step) for step in range(2 + row % 4)] for row in ROWS],
        records=cycle([{"a": 1}], [{"a": 2}], []),
    )
    inputs = features_of(path).inputs
    assert {name: feature.name for name, feature in inputs.items() if name != "x"} == {
        **dict.fromkeys(("tags", "digits", "topics"), "set"),
        **dict.fromkeys(("score", "flags"), "vector"),
        "history": "timeseries",
    }
    assert sorted(inputs["tags"].vocabulary) == sorted(LABELS)
    assert sorted(inputs["digits"].vocabulary) == ["007", "1", "2", "NA"]


def test_a_null_list_is_a_missing_label_and_an_empty_one_is_not():
    data = prepared(*table(saved(y=cycle(["a"], [], ["a", "b"], None)), "y"))
    assert (data.skipped, sum(data.examples.values())) == (30, 90)


@pytest.mark.parametrize("new_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_an_arrow_file_gives_what_parquet_does(new_writer):
    path = saved(country=cycle(*COUNTRIES), shop=pa.array(cycle(7, 8, 9, 9)).dictionary_encode())
    rows = parquet.read_table(path)
    rows = rows.set_column(3, "shop", rows["shop"].dictionary_encode())
    rows = rows.set_column(2, "country", rows["country"].cast(pa.string_view()))
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with new_writer("t.arrow", rows.schema, options=options) as writer:
        writer.write_table(rows, max_chunksize=50)
    assert prepared(*table("t.arrow", "y")).digest == prepared(*table(path, "y")).digest
    Path("cut.arrow").write_bytes(Path("t.arrow").read_bytes()[:-30])
    tpuexp("prepare", *table("cut.arrow", "y")).refused("cut.arrow is damaged or cut short")


def test_parts_of_one_table_may_store_a_column_differently():
    Path("parts").mkdir()
    saved("parts/1.parquet", code=pa.nulls(len(ROWS)))
    saved("parts/2.parquet", code=cycle(*CODES))
    saved("parts/3.parquet", code=pa.array(cycle("NA", "125")).dictionary_encode())
    assert "NA" in features_of("parts").inputs["code"].values


def test_new_data_is_read_as_the_training_data_was():
    countries = cycle(*COUNTRIES, "N/A")
    typed = saved("typed.parquet", country=countries)
    csv.write_csv(parquet.read_table(typed), "text.csv")

    def read(train, test):
        data = prepared(*table(train, "y"), f"problem.test_path={test}")
        return stored(data.splits["test"], "country")[:4]

    train = saved(country=cycle(*COUNTRIES, None))
    assert read(train, "text.csv") == [b"NA", b"DE", b"FR", b""]
    assert read(train, typed) == [b"NA", b"DE", b"FR", b"N/A"]
    assert read("text.csv", typed) == [b"", b"DE", b"FR", b""]


def test_the_types_of_outputs_and_ids_are_recorded():
    path = saved(id=pa.array(ROWS, pa.int16()), y=cycle(True, False))
    assert features_of(path).notes["arrow_types"] == {"id": "int16", "y": "bool"}
    assert "arrow_types" not in features_of(path, "problem.data_rules=1").notes


@pytest.mark.slow
def test_times_without_the_zone_that_training_had_are_reported():
    def times(name, zone):
        return saved(name, at=pa.array([3600 * row for row in ROWS], pa.timestamp("s", zone)))

    zoned = times("zoned.parquet", "Asia/Tokyo")
    assert "Asia/Tokyo" in said(zoned, f"problem.test_path={times('naive.parquet', None)}")
    assert "Asia/Tokyo" not in said(zoned, f"problem.test_path={times('utc.parquet', 'UTC')}")


def test_a_forecast_says_which_strings_it_does_not_take_for_numbers():
    days = pa.array([str(datetime(2024, 1, 1) + timedelta(row)) for row in ROWS])
    path = saved(day=days.dictionary_encode(), y=[row % 7 + 0.5 for row in ROWS], n=cycle(*CODES))
    ended = tpuexp("prepare", *table(path, "y")[1:], "problem=forecast").succeeded()
    text = " ".join((ended.out + ended.err).split())
    assert "A step is 1 day" in text
    assert "past_n" not in text
    assert "problem.inputs" in text


@pytest.mark.real_data
def test_adult_gives_the_same_features_from_csv_and_parquet(assets):
    path = assets / "data/adult/train.csv"
    nulls = csv.ConvertOptions(null_values=[" ?"], strings_can_be_null=True)
    parquet.write_table(csv.read_csv(path, convert_options=nulls), "adult.parquet")
    text, typed = (prepared(*table(file, "income")) for file in (path, "adult.parquet"))
    assert typed.features.all == text.features.all
    assert typed.splits["train"].digest == text.splits["train"].digest


@pytest.mark.slow
def test_a_run_on_parquet_predicts_alike_for_text_requests_and_a_saved_model():
    import tensorflow as tf

    countries, tags = cycle(*COUNTRIES, None), cycle(LABELS[:2], LABELS[2:], [])
    answers = [f"{c}{len(t) and t[0][0]}" for c, t in zip(countries, tags, strict=True)]
    parquet.write_table(pa.table({"country": countries, "tags": tags, "y": answers}), "t.parquet")
    fast = "hparams.epochs=30", "hparams.learning_rate=0.02", "hparams.batch_size=32"
    tpuexp(*table("t.parquet", "y"), "model=mlp", *fast, "out=run").succeeded()
    spelled = [f"[{' '.join(map(repr, items))}]" for items in tags[:12]]
    rows = [{"country": c or "", "tags": t} for c, t in zip(countries, spelled, strict=False)]

    tpuexp("predict", "run", save_table("new.csv", rows), "-o", "out.csv").succeeded()
    assert [row["y"] for row in rows_of("out.csv")] == answers[:12]
    with serving("run") as server:
        assert [row["y"] for row in server.predict(rows)] == answers[:12]
    tpuexp("export", "run", "--format", "savedmodel", "-o", "saved").succeeded()
    model = tf.saved_model.load("saved")
    for cells in (spelled, list(map(json.dumps, tags[:12]))):
        inputs = {"country": [row["country"] for row in rows], "tags": cells}
        found = model.signatures["serving_default"](
            **{n: tf.constant(v) for n, v in inputs.items()}
        )
        assert [label.decode() for label in found["y"].numpy()] == answers[:12]
