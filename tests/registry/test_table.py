import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import yaml
from pyarrow import parquet

from commands import composed, model_of, planned, prepared, result_of, rows_of, tpuexp, write
from made_tables import mixed_rows, save_table, stored, table
from samples import encoded, ids_of, photo, save

pytestmark = pytest.mark.forks

TARGETS = "[price,liked,labels,mirror]"


def types_of(features):
    return {name: feature.name for name, feature in features.items()}


def type_of(cells, *, is_target=False):
    other = [number * 7 % 11 + 0.5 for number in range(len(cells))]
    save_table("t.csv", [{"a": a, "b": a * a, "x": x} for a, x in zip(other, cells, strict=True)])
    features = composed(*table("t.csv", "x" if is_target else "a")).experiment.problem.declared()
    return (
        features.all["x"].name if "x" in features.all else ("id" if features.id_columns else None)
    )


def test_types_are_inferred_and_printed(notices):
    data = prepared(*table(save_table("t.csv", mixed_rows(200)), TARGETS))
    assert types_of(data.features.inputs) == {
        "size": "number",
        "colour": "category",
        "member": "binary",
        "day": "date",
        "review": "text",
        "tags": "set",
        "point": "vector",
        "history": "timeseries",
    }
    outputs = {"price": "number", "liked": "binary", "labels": "set", "mirror": "vector"}
    assert types_of(data.features.outputs) == outputs
    assert data.features.id_columns == ("order_id",)
    assert "in   colour   category    3 values" in "\n".join(notices)


@pytest.mark.parametrize(
    ("cells", "as_input", "as_target"),
    [
        ([0, 1] * 30, "binary", "binary"),
        (["TRUE", "false", "True", ""] * 15, "binary", "binary"),
        ([1, 2, 3] * 20, "number", "category"),
        ([n * n % 97 for n in range(60)], "number", "number"),
        ([1.5, 2.5, "-", 3.5] * 15, "number", "number"),
        (["01234", "90210", "10001"] * 20, "category", "category"),
        (["0", "1", "2", "3+"] * 15, "category", "category"),
        (["very good", "good", "very bad", "bad"] * 15, "category", "category"),
        (["Paris, France", "Lyon, France", "Rome, Italy"] * 20, "category", "category"),
        (['["a", "b"]', "[]", '["b"]'] * 20, "set", "set"),
        (
            [" ".join(f"{n:b}".replace("0", "A").replace("1", "B")) for n in range(60)],
            "sequence",
            "sequence",
        ),
        ([f"{n * 2654435761 % 2**32:08x}z" for n in range(60)], "id", None),
        (["same"] * 60, None, None),
    ],
)
def test_a_columns_type(cells, as_input, as_target):
    assert type_of(cells) == as_input
    assert as_target is None or type_of(cells, is_target=True) == as_target


def test_a_stray_word_among_numbers_is_refused_with_its_place_and_the_keys_that_fix_it():
    rows = [{"x": number / 3, "y": number % 2} for number in range(100)]
    rows[40]["x"] = "oops"
    arguments = table(save_table("t.csv", rows), "y")
    tpuexp("prepare", *arguments).refused("oops", "line 42", "problem.blanks", "features.x.type")
    assert prepared(*arguments, "problem.blanks=[oops]").features.inputs["x"].name == "number"
    data = prepared(*arguments, "problem.features.x.type=category")
    assert data.features.inputs["x"].name == "category"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("problem.target=pirce", "Did you mean price?"),
        ("problem.ignore=[price]", "also in problem.ignore"),
        ("problem.features.sise.type=number", "Did you mean size?"),
        ("problem.features.size.type=nubmer", "Did you mean number?"),
        ("problem.features.size.encoder=rnn", "piecewise"),
        ("problem.features.size.depth=2", "of type number"),
        ("problem.features.price.type=image", "Unknown output type"),
        ("problem.features.colour.type=binary", "Cannot use colour"),
        ("problem.split=group", "needs problem.split_column"),
        ("problem.split=time problem.split_column=colour", "neither dates nor numbers"),
        ("problem.split=column problem.split_column=colour", "is not a split"),
        ("problem.metric=accuracy", "rmse"),
        ("model=cnn", "ft_transformer, hub, linear, mlp"),
    ],
)
def test_a_mistake_is_refused_with_the_fix(overrides, words):
    save_table("t.csv", mixed_rows(60))
    tpuexp(*table("t.csv", "price"), *overrides.split()).refused(words)


def test_only_a_column_that_gives_the_target_away_draws_a_warning(notices):
    random = np.random.default_rng(0)
    scores = random.normal(size=300)
    rows = [
        {
            "score": score,
            "helpful": score + random.normal(0, 0.5),
            "refund": random.integers(1, 99) if score > 0 else "",
            "letter": random.choice(["a", "b"] if score > 0 else ["c", "d"]),
            "name": f"n{random.integers(400)}",
            "left": int(score > 0),
        }
        for score in scores
    ]
    prepared(*table(save_table("t.csv", rows), "left"))
    assert [text.split()[2] for text in notices if " away" in text] == ["score", "refund", "letter"]
    notices.clear()
    rows = [{"cents": 100 * r["score"], "helpful": r["helpful"], "y": r["score"]} for r in rows]
    prepared(*table(save_table("u.csv", rows), "y"))
    assert [text.split()[2] for text in notices if " away" in text] == ["cents"]


def test_statistics_come_from_the_training_split_alone():
    train = [
        {"x": 2 * n, "c": "ab"[n % 2] + "!" * (n % 3), "y": n + 0.5 * (n % 2)} for n in range(1, 52)
    ]
    other = [{"x": 1e6, "c": "new", "y": 1e6}] * 5
    paths = [
        f"problem.{name}_path={save_table(f'{name}.csv', other)}" for name in ("validation", "test")
    ]
    features = prepared(*table(save_table("t.csv", train), "y"), *paths).features
    assert (features.inputs["x"].median, features.inputs["x"].edges[-1]) == (52, 102)
    assert "new" not in features.inputs["c"].values
    assert features.outputs["y"].means == pytest.approx([np.mean([row["y"] for row in train])])


def test_the_splits_by_time_group_and_column():
    rows = mixed_rows(200)
    for number, row in enumerate(rows):
        row |= {"shop": f"s{number % 20}", "fold": ["train", "train", "val", "test"][number % 4]}
    by_id = {row["order_id"]: row for row in rows}
    arguments = (*table(save_table("t.csv", rows), "liked"), "problem.test_fraction=0.1")

    def seen(column, *overrides):
        data = prepared(*arguments, *overrides)
        assert sum(data.examples.values()) == 200
        splits = (data.splits[name] for name in ("train", "validation", "test"))
        return [{by_id[name][column] for name in ids_of(split)} for split in splits]

    train, validation, test = seen("day", "problem.split=time")
    assert max(train) < min(validation) and max(validation) < min(test)
    shops = seen("shop", "problem.split=group", "problem.split_column=shop")
    assert list(map(len, shops)) == [14, 4, 2] and len(set.union(*shops)) == 20
    assert seen("fold") == [{"train"}, {"val"}, {"test"}]


def test_init_prints_an_experiment_that_prepares_the_same_data():
    rows = [{**row, "a.b ${c}": row["size"], "no": "same"} for row in mixed_rows(100)]
    printed = tpuexp("init", save_table("t.csv", rows), "--target", "liked").succeeded().out
    assert yaml.safe_load(printed)["problem"]["features"]["colour"] == {"type": "category"}
    write("my.yaml", printed)
    assert prepared("experiment=my.yaml").digest == prepared(*table("t.csv", "liked")).digest
    assert "size" not in prepared("experiment=my.yaml", "problem.ignore=[size]").features.inputs


def test_init_knows_class_folders(photos):
    assert yaml.safe_load(tpuexp("init", photos).succeeded().out)["problem"]["name"] == "images"


@pytest.mark.slow
def test_photos_are_taken_from_paths_and_from_parquet_bytes():
    colours = ["red", "blue"] * 10
    rows = [{"file": f"{n}.jpg", "y": colour} for n, colour in enumerate(colours)]
    for number, colour in enumerate(colours):
        save(f"pictures/{number}.jpg", photo(colour, number))
    small = "problem.features.file.size=8"
    arguments = (*table(save_table("t.csv", rows), "y"), small)
    tpuexp("prepare", *arguments).refused("0.jpg", "problem.media_root")
    by_path = prepared(*arguments, "problem.media_root=pictures")
    contents = [Path(f"pictures/{number}.jpg").read_bytes() for number in range(20)]
    parquet.write_table(pa.table({"file": contents, "y": colours}), "t.parquet")
    by_bytes = prepared(*table("t.parquet", "y"), small)
    assert stored(by_path.splits["train"], "file") == stored(by_bytes.splits["train"], "file")
    Path("pictures/3.jpg").write_bytes(encoded(photo("green")))
    assert prepared(*arguments, "problem.media_root=pictures").key != by_path.key
    Path("pictures/3.jpg").unlink()
    unreadable = ("problem.media_root=pictures", "problem.test_path=t.csv")
    tpuexp("prepare", *arguments, *unreadable).refused("row 4", "shift the predictions")


def test_an_encoder_can_be_swept_but_not_what_is_scored():
    arguments = table(save_table("t.csv", mixed_rows(60)), "liked")
    (plan,) = planned(*arguments, "problem.features.review.encoder=bag,rnn")
    assert len(plan.space.points()) == 2
    tpuexp(*arguments, "problem.split=random,stratified", "-m").refused("cannot be swept")


@pytest.mark.slow
def test_each_trial_of_a_sweep_gets_its_own_encoder():
    arguments = (*table(save_table("t.csv", mixed_rows(60)), "liked"), "problem.inputs=[review]")
    swept = "problem.features.review.encoder=bag,rnn"
    tpuexp(*arguments, swept, "hparams.epochs=1", "out=sweep", "-m").succeeded()
    kinds = [
        {type(layer).__name__ for layer in model_of(f"sweep/trials/{n}").layers} for n in (0, 1)
    ]
    assert ["Bidirectional" in layers for layers in kinds] == [False, True]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    rows = mixed_rows(600)
    for row in rows[::7]:
        row["price"] = ""
    arguments = table(save_table(folder / "t.csv", rows), TARGETS)
    quick = ("hparams.epochs=12", "hparams.batch_size=32", "hparams.learning_rate=0.005")
    tpuexp(*arguments, *quick, "problem.features.price.weight=2", f"out={folder}/run").succeeded()
    return folder / "run"


@pytest.mark.slow
def test_several_outputs_are_learned_and_predicted_in_the_datas_own_units_and_format(run):
    scores = result_of(run)["metrics"]["validation"]
    assert min(scores[m] for m in ("price/r2", "liked/auc", "labels/micro_f1", "mirror/r2")) > 0.8
    evaluated = json.loads(tpuexp("evaluate", run, "--json").succeeded().out)["metrics"]
    assert evaluated == pytest.approx(scores, rel=1e-4)

    new = mixed_rows(40, seed=1)
    tpuexp("predict", run, save_table("new.csv", new), "-o", "p.csv").succeeded()
    rows = rows_of("p.csv")
    assert list(rows[0]) == ["order_id", "price", "liked", "labels", "mirror"]
    pairs = list(zip(rows, new, strict=True))
    assert np.median([abs(float(ours["price"]) - true["price"]) for ours, true in pairs]) < 600
    for column in ("order_id", "liked", "labels"):
        assert np.mean([ours[column] == true[column] for ours, true in pairs]) > 0.85

    # Another order, letter case, separator, decimal mark and format of values.
    restyled = [
        {name.upper(): cell for name, cell in reversed(row.items())}
        | {"SIZE": str(row["size"]).replace(".", ",") or "N/A", "COLOUR": row["colour"].upper()}
        | {"MEMBER": str(row["member"] == "Yes"), "DAY": row["day"].strftime("%d.%m.%Y")}
        for row in new
    ]
    tpuexp("predict", run, save_table("r.csv", restyled, delimiter=";"), "-o", "q.csv").succeeded()
    assert rows_of("q.csv") == rows

    # What training never saw, and missing values everywhere.
    strange = [dict.fromkeys(new[0], "") | {"order_id": "007"}, new[1] | {"order_id": "1e5"}]
    strange[1] |= {
        "colour": "mauve",
        "member": "maybe",
        "size": 1e300,
        "tags": "odd",
        "review": "?",
    }
    tpuexp("predict", run, save_table("s.csv", [*strange, new[2]]), "-o", "u.csv").succeeded()
    unusual = rows_of("u.csv")
    assert [row["order_id"] for row in unusual] == ["007", "1e5", new[2]["order_id"]]
    assert all(abs(float(row["price"]) - 1e6) < 2e4 for row in unusual)

    save_table("short.csv", [{"size": 1, "colour": "red"}] * 2)
    tpuexp("predict", run, "short.csv", "-o", "v.csv").refused("lacks the column member")
