import gzip
import io
import sys
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest
import soundfile
import tensorflow as tf
import yaml
from PIL import Image

from tpuexp import read_tfrecord
from tpuexp.data.records import encode_record

from commands import composed, in_a_process, prepared, result_of, rows_of, tpuexp, write

LABEL = "image/class/label"
TYPES = {
    "image/encoded": "image",
    "sound": "audio",
    "weight": "number",
    "colour": "category",
    "is_new": "binary",
    "day": "date",
    "note": "text",
    "embedding": "vector",
    "history": "timeseries",
    "tags": "set",
    "route": "sequence",
    LABEL: "category",
}


def write_records(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), "GZIP" if str(path).endswith(".gz") else "") as writer:
        for record in records:
            example = tf.train.Example()
            for key, values in record.items():
                values = values if isinstance(values, list) else [values]
                values = [value.encode() if isinstance(value, str) else value for value in values]
                kind = {bytes: "bytes", int: "int64", float: "float"}[type([*values, b""][0])]
                getattr(example.features.feature[key], f"{kind}_list").value.extend(values)
            writer.write(example.SerializeToString())


def of_every_type(row):
    image, sound = io.BytesIO(), io.BytesIO()
    Image.new("RGB", (8, 6), (row % 3 * 100, row, 0)).save(image, "PNG")
    soundfile.write(sound, np.sin(np.arange(400) * (1 + row) / 50), 8000, format="WAV")
    return {
        "id": f"r{row}",
        "image/encoded": image.getvalue(),
        "image/height": 6 + row % 2,
        "image/class/text": ["ash", "elm", "oak"][row % 3],
        "sound": sound.getvalue(),
        "weight": row / 2,
        "colour": ["red", "green", "blue", "grey"][row % 4],
        "is_new": row % 2,
        "day": f"2024-03-{1 + row % 28:02}",
        "note": f"note number {row}",
        "embedding": [float(row), 1.0, row % 3 * 1.0],
        "history": [float(row + step) for step in range(2 + row % 4)],
        "tags": ["a", "b", "c"][: row % 4],
        "route": [1, 1, *range(row % 5)],
        LABEL: row % 3,
    }


def simple(count, first=0):
    return [
        {"id": row, "x": row / 2, "y": int(row % 5 == 0)} for row in range(first, first + count)
    ]


def schema(path="a.tfrecord", target="y", **types):
    types = types or {"x": "number", "y": "binary"}
    keys = [f"problem.features.{key}.type={kind}" for key, kind in types.items()]
    return ["problem=tfrecord", f"problem.path={path}", f"problem.target={target}", *keys]


def stored(split, key):
    return [record[key][0] for file in split.files for record in read_tfrecord(Path(file))]


@pytest.mark.slow
def test_an_inferred_schema_of_every_type_trains_predicts_and_evaluates():
    write_records("a.tfrecord.gz", map(of_every_type, range(60)))
    drafted = tpuexp("init", "a.tfrecord.gz", "--target", LABEL, "--target", "weight").succeeded()
    problem = yaml.safe_load(drafted.out)["problem"]
    assert {key: settings["type"] for key, settings in problem["features"].items()} == TYPES
    assert problem["id"] == ["id"]
    assert f"image/class/text ({LABEL} by another name)" in " ".join(drafted.err.split())

    write("my.yaml", drafted.out)
    bags = [f"problem.features.{key}.encoder=bag" for key in ("sound", "note", "history", "route")]
    tpuexp("experiment=my.yaml", "model=linear", "hparams.epochs=1", *bags, "out=run").succeeded()
    assert result_of("run")["examples"] == {"train": 48, "validation": 12, "test": 0}
    assert f"{LABEL}/accuracy" in result_of("run")["metrics"]["validation"]

    write_records("new.tfrecord", [of_every_type(70), {"id": "all blank"}])
    tpuexp("predict", "run", "new.tfrecord", "-o", "p.csv").succeeded()
    rows = rows_of("p.csv")
    assert [row["id"] for row in rows] == ["r70", "all blank"]
    assert all(row[LABEL] in "012" and np.isfinite(float(row["weight"])) for row in rows)

    inputs = {key: value for key, value in of_every_type(1).items() if key not in (LABEL, "id")}
    write_records("unlabelled.tfrecord", [inputs])
    tpuexp("evaluate", "run", "unlabelled.tfrecord").refused(f"has the key {LABEL}")


def test_lists_can_be_outputs_and_an_absent_key_is_a_missing_value():
    records = [of_every_type(row) for row in range(20)]
    del records[1]["weight"]
    write_records("a.tfrecord", records)
    lists = {key: TYPES[key] for key in ("tags", "route", "embedding", "history")}
    arguments = schema(target=f"[{','.join(lists)}]", weight="number", **lists)
    features = prepared(*arguments, "problem.validation_path=a.tfrecord").features
    assert features.inputs["weight"].blanks == 1
    assert features.outputs["tags"].vocabulary == ["a", "b", "c"]
    assert set(features.outputs["route"].vocabulary) == set("0123")
    assert (features.outputs["embedding"].size, features.outputs["history"].length) == (3, 5)


def test_the_split_is_stratified_and_follows_its_seed():
    for number in range(3):
        write_records(f"parts/{number}.tfrecord", simple(100, 100 * number))
    write("parts/dataset_info.json", "{}")
    arguments = [*schema("parts"), "problem.id=id", "problem.test_fraction=0.1"]
    splits = prepared(*arguments).splits
    assert Counter(stored(splits["validation"], "values/y")) == {b"0": 48, b"1": 12}
    ids = [stored(split, "id") for split in splits.values()]
    assert sorted(int(name) for own in ids for name in own) == list(range(300))
    other = prepared(*arguments, "problem.split_seed=1").splits
    assert len(set(stored(other["test"], "id")) & set(stored(splits["test"], "id"))) < 15


def test_small_files_give_their_share_and_rare_classes_are_validated():
    for number in range(40):
        labels = ["common"] * 6 + ["rare"]
        write_records(f"parts/{number}.tfrec", [{"x": 1.0, "y": label} for label in labels])
    counts = Counter(stored(prepared(*schema("parts/*.tfrec")).splits["validation"], "values/y"))
    assert abs(counts.total() - 56) <= 2
    assert 3 <= counts[b"rare"] <= 13


def test_a_url_and_files_for_each_split():
    write_records("a.tfrecord.gz", simple(10))
    write_records("test.tfrecord", [{"x": 1.0}, {"x": 2.0}])
    fsspec.filesystem("memory").put_file("a.tfrecord.gz", "/records/part-0")
    paths = ["problem.validation_path=a.tfrecord.gz", "problem.test_path=test.tfrecord"]
    data = prepared(*schema("memory://records/part-*"), *paths)
    assert data.examples == {"train": 10, "validation": 10, "test": 2}
    assert not data.splits["test"].labelled
    assert stored(data.splits["test"], "id") == [b"test.tfrecord:1", b"test.tfrecord:2"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (schema()[:2], ["needs a schema", "embedding (3 floats)", "tpuexp init"]),
        (schema(target="colour", weight="number"), ["gives colour no type"]),
        (schema(target="colour", colour="category"), ["no input"]),
        (schema(target="label", weight="number"), [f"Did you mean {LABEL}?"]),
        (schema(target="is_new", is_new="binary", wieght="number"), ["Did you mean weight?"]),
        (
            schema(target="is_new", is_new="binary", note="number"),
            ["1 string in record 1", "float"],
        ),
        (schema(target="is_new", is_new="binary", tags="category"), ["2 strings in record 3"]),
        (schema(target="is_new", is_new="binary", sound="text"), ["no binary data"]),
        (
            [
                *schema(target="is_new", is_new="binary", history="vector"),
                "problem.features.history.size=2",
            ],
            ["3 floats in record 2", "takes 2 numbers"],
        ),
    ],
)
def test_a_schema_that_does_not_fit_is_refused(arguments, words):
    write_records("a.tfrecord", map(of_every_type, range(6)))
    tpuexp("prepare", *arguments).refused(*words)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no records"),
        (b"x,y\n1,2\n3,4\n5,6\n", "not a TFRecord file"),
        (gzip.compress(encode_record({"x": 1.0, "y": 1}) * 9, mtime=0)[:-12], "cut short"),
    ],
)
def test_a_file_that_is_not_whole_records_is_refused(content, words):
    Path("a.tfrecord").write_bytes(content)
    tpuexp("prepare", *schema()).refused(words)
    tpuexp("init", "a.tfrecord").refused(words)


def test_a_length_that_looks_like_gzip_is_not_taken_for_it():
    sizes = range(0x8B1F - 40, 0x8B1F)
    records = (encode_record({"x": b"x" * size}) for size in sizes)
    Path("plain").write_bytes(next(record for record in records if record[:2] == b"\x1f\x8b"))
    assert len(list(read_tfrecord(Path("plain")))) == 1


def test_init_tells_records_from_tables_by_their_content():
    write_records("train-00000", simple(10))
    Path("table.csv.gz").write_bytes(gzip.compress(b"x,y\n" + b"1.5,a\n2.5,b\n" * 5))
    for file, name in (("train-00000", "tfrecord"), ("table.csv.gz", "table")):
        drafted = tpuexp("init", file, "--target", "y").succeeded().out
        assert yaml.safe_load(drafted)["problem"]["name"] == name
    tpuexp("init", "train-00000").refused("--target", "id, x, y")


def test_preparing_loads_no_tensorflow():
    write_records("a.tfrecord", simple(10))
    script = "import sys; from tpuexp.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    ended = in_a_process("prepare", *schema(), command=[sys.executable, "-P", "-c", script])
    assert "8 train" in ended.succeeded().out
    assert "tensorflow" not in ended.out.split()


@pytest.mark.real_data
def test_petals_with_an_inferred_schema(assets):
    folder = assets / "data/petals/tfrecords-jpeg-224x224"
    write("my.yaml", tpuexp("init", folder / "train", "--target", "class").succeeded().out)
    paths = [f"problem.validation_path={folder}/val", f"problem.test_path={folder}/test"]
    assert composed("experiment=my.yaml").experiment.model.name == "efficientnet"
    data = prepared("experiment=my.yaml", *paths)
    assert data.examples == {"train": 2040, "validation": 816, "test": 1003}
    assert len(data.features.outputs["class"].classes) == 102
    submitted = {row["id"] for row in rows_of(assets / "data/petals/sample_submission.csv")}
    assert {name.decode() for name in stored(data.splits["test"], "id")} == submitted
