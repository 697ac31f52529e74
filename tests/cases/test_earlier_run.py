"""Starting from an earlier run, with `hparams.initial_weights`."""

import json
import os
import shlex
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from commands import (
    QUICK,
    ROOT,
    in_a_process,
    model_of,
    prepared,
    result_of,
    rows_of,
    tpuexp,
    trials_of,
)
from made_tables import mixed_rows, save_table, table
from samples import class_folders, images, photo, save

STILL = "hparams.learning_rate=1e-9", "hparams.epochs=1"
LINEAR = "model=linear", "hparams.learning_rate=0.3", "hparams.epochs=4"
FRUITS = {"red": "cherry", "green": "lime", "blue": "plum", "amber": "apricot"}


def colours(path, **counts):
    names = [name for name, count in counts.items() for _ in range(count)]
    rows = [
        {"colour": name, "size": n % 7 + 0.5, "fruit": FRUITS[name]} for n, name in enumerate(names)
    ]
    return table(save_table(path, rows), "fruit")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data = colours(folder / "january.csv", red=80, green=70, blue=50)
    tpuexp(*data, *LINEAR, f"out={folder}/run").succeeded()
    assert result_of(folder / "run")["value"] == 1
    return folder / "run"


def said(ended):
    return " ".join((ended.out + ended.err).split())


def predictions(run, data):
    tpuexp("predict", run, data, "--probabilities", "-o", "predicted.csv").succeeded()
    return rows_of("predicted.csv")


def assert_same_predictions(run, other, data, tolerance=1e-3):
    for before, after in zip(predictions(run, data), predictions(other, data), strict=True):
        for column, value in before.items():
            try:
                numbers = [np.array(row[column].split(), float) for row in (before, after)]
            except ValueError:
                assert after[column] == value, column
            else:
                assert numbers[1] == pytest.approx(numbers[0], rel=1e-4, abs=tolerance), column


def test_categories_keep_their_weights_when_their_shares_change(first):
    data = colours("february.csv", red=70, green=80, blue=50)
    start = f"hparams.initial_weights={first}/model.keras"
    tpuexp(*data, "model=linear", *STILL, start, "out=run").succeeded()
    assert result_of("run")["value"] == 1


@pytest.mark.slow
def test_new_categories_and_classes_are_added_with_a_notice_and_are_learned(first, own_cache):
    start = shutil.copytree(first, "start")
    data = colours("february.csv", amber=120, green=40, blue=60)
    ended = tpuexp(*data, *LINEAR, f"hparams.initial_weights={start}", "out=run").succeeded()
    assert "fruit: apricot colour: amber" in said(ended)
    assert result_of("run")["value"] == 1
    shutil.rmtree(start)
    shutil.rmtree(own_cache)
    assert (
        json.loads(tpuexp("evaluate", "run", "--json").succeeded().out)["metrics"]["accuracy"] == 1
    )


def test_the_order_and_the_types_of_the_columns_are_kept(first):
    # By itself, this table has a binary colour, a constant size and a single class.
    rows = [
        {"fruit": "lime", "new": n, "size": 2, "colour": ["green", "red"][n % 2]} for n in range(20)
    ]
    data = table(save_table("other.csv", rows), "fruit")
    features = prepared(*data, f"hparams.initial_weights={first}").features
    before = json.loads((first / "manifest.json").read_text())["data"]["features"]
    assert list(features.to_config()["inputs"].items()) == list(before["inputs"].items())
    assert features.outputs["fruit"].classes == ["cherry", "lime", "plum"]


@pytest.mark.slow
def test_the_scale_of_deep_images_is_kept():
    for folder, brightest in {"old": 1000, "new": 4000}.items():
        for number in range(12):
            pixels = np.random.default_rng(number).integers(0, brightest, (8, 8), np.uint16)
            save(f"{folder}/{'ab'[number % 2]}/{number}.png", Image.fromarray(pixels), "PNG")
    tpuexp(*images("old", 8), *QUICK, "out=run").succeeded()
    kept = prepared(*images("new", 8), "hparams.initial_weights=run").features.inputs["image"]
    assert kept == prepared(*images("old", 8)).features.inputs["image"]
    assert kept != prepared(*images("new", 8)).features.inputs["image"]


def test_the_same_data_is_not_prepared_again(first):
    data = prepared(f"experiment={first}", f"hparams.initial_weights={first}")
    assert data.key == json.loads((first / "manifest.json").read_text())["data"]["key"]


@pytest.mark.slow
def test_a_mismatch_is_named(first):
    data, start = colours("t.csv", red=9, green=9, blue=9), f"hparams.initial_weights={first}"
    tpuexp(*data, start, "problem.ignore=[size]").refused("needs the input size")
    tpuexp(*data, start, "problem.target=colour").refused("predicts fruit")
    tpuexp(*data, start, "problem.features.size.type=category").refused("size is of type number")
    tpuexp("check", *data, start, "model=mlp").refused("model=linear there, mlp here")
    wider = "model=linear", "problem.features.size.width=5"
    tpuexp(*data, start, *wider, "out=run").refused("problem.features.size.width=12 there, 5 here")
    tpuexp(*data, "hparams.initial_weights=.").refused("not a run or sweep folder")
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_copy_of_the_model_file_and_a_run_at_a_url_keep_their_features(first):
    shutil.copy(first / "model.keras", "copy.keras")
    data = colours("february.csv", red=70, green=80, blue=50)
    for out, start in {"copy": "copy.keras", "url": first.as_uri()}.items():
        start = f"hparams.initial_weights={start}"
        tpuexp(*data, "model=linear", *STILL, start, f"out={out}").succeeded()
        assert result_of(out)["value"] == 1
    nowhere = f"hparams.initial_weights={first.as_uri()}_not"
    tpuexp("prepare", *data, nowhere).refused(f"{first.as_uri()}_not")


@pytest.mark.slow
def test_a_finished_sweep_names_the_command_that_trains_its_best_run_on(worker_thread):
    ended = tpuexp(*QUICK, "hparams.learning_rate=0.01,0.001", "-m", "out=sweep").succeeded()
    lines = ended.out.splitlines()
    command = lines[lines.index("To train it for more epochs, in a new folder:") + 1]
    tpuexp(*shlex.split(command)[1:]).succeeded()
    before, after = (result_of(f)["metrics"]["validation"] for f in ("sweep", "sweep_more"))
    assert after["loss"] < before["loss"]


def test_numbers_that_the_kept_scale_does_not_suit_are_warned_of(first):
    data = *colours("february.csv", amber=70, green=80), f"hparams.initial_weights={first}"
    assert "does not look like" not in said(tpuexp("prepare", *data).succeeded())
    rows = rows_of("february.csv")
    save_table("february.csv", [row | {"size": float(row["size"]) * 1000} for row in rows])
    assert "size: 100% are outside" in said(tpuexp("prepare", *data).succeeded())


def test_a_file_whose_features_are_unknown_is_warned_of(first):
    model_of(first).save("bare.keras")
    data = colours("february.csv", red=70, green=80, blue=50)
    ended = tpuexp("prepare", *data, "hparams.initial_weights=bare.keras").succeeded()
    assert "scrambled" in said(ended) and "the run's folder" in said(ended)


@pytest.mark.slow
def test_a_finished_run_names_the_command_that_trains_it_on():
    tpuexp(*QUICK, "out=run").succeeded()
    before = Path("run/model.keras").read_bytes()
    assert "hparams.initial_weights=" in tpuexp(*QUICK, "out=run").succeeded().out
    refusal = tpuexp(*QUICK, "hparams.epochs=5", "out=run").refused("2 there, 5 now", "more epochs")
    tpuexp(*shlex.split(refusal.err.splitlines()[-1])[1:]).succeeded()
    more, finished = result_of("run_more"), result_of("run")
    assert more["epochs"] == 3
    assert more["metrics"]["validation"]["loss"] < finished["metrics"]["validation"]["loss"]
    assert Path("run/model.keras").read_bytes() == before


def next_month(count):
    """Other shares and scales, and something new in every column that has a vocabulary."""
    rows = mixed_rows(count, seed=1)
    for row in rows[::2]:
        row |= {"colour": "amber", "size": 500, "price": 5.0, "point": "9 9 9", "day": "2031-01-01"}
        row |= {"review": "a brand new film", "tags": "boxed|new", "labels": "is_boxed"}
        row |= {"member": "Lapsed", "liked": "Vielleicht", "history": "70 80 90 " * 5}
    return rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("[price,liked,labels,mirror]", ["model=wide_deep", "model.width=8"]),
        ("review", ["model=transformer", "model.depth=1", "model.width=16", "model.beam_size=1"]),
    ],
)
def test_predictions_on_old_values_stay_the_same_for_every_type(target, settings):
    inputs = ["problem.inputs=[colour,tags,size]"] if target == "review" else []
    save_table("old.csv", mixed_rows(100))
    save_table("new.csv", [dict(reversed(row.items())) for row in next_month(60)])
    epochs = "hparams.epochs=3"
    tpuexp(*table("old.csv", target), *settings, *inputs, epochs, "out=old").succeeded()
    start = "hparams.initial_weights=old"
    ended = tpuexp(*table("new.csv", target), *settings, *STILL, start, "out=new").succeeded()
    assert "colour: amber" in said(ended) and "tags: boxed" in said(ended)
    # A new class takes a few percent of the probability.
    assert_same_predictions("old", "new", "old.csv", tolerance=0.04)


@pytest.mark.slow
def test_photos_of_a_new_class_go_through_stages_and_then_a_sweep(worker_thread):
    small = "model=cnn", "model.width=4", "hparams.test_flips=horizontal"
    tpuexp(*images(class_folders("old"), 8), *small, "hparams.epochs=8", "out=first").succeeded()
    for name, colour in {"amber": (220, 160, 40), "red": "red"}.items():
        for number in range(10):
            save(f"new/{name}/{number}.jpg", photo(colour, number))
    stages = "hparams.stages={warm:{epochs:1}}"
    sweep = *images("new", 8), *small, *STILL, stages, "hparams.dropout=0,0.1", "-m"
    tpuexp(*sweep, "hparams.initial_weights=first", "out=sweep").succeeded()
    assert [trial["state"] for trial in trials_of("sweep")] == ["complete"] * 2
    start = "hparams.initial_weights=sweep"
    classes = prepared(*images("old", 8), *small, start).features.outputs["label"].classes
    assert classes == ["blue", "green", "red", "amber"]
    before, after = (predictions(run, "old") for run in ("first", "sweep"))
    assert [row["label"] for row in before] == [row["label"] for row in after]


@pytest.mark.slow
@pytest.mark.forks
def test_jax_starts_from_a_run_of_tensorflow(first):
    data = colours("february.csv", amber=10, red=30, green=80, blue=50)
    arguments = *data, "model=linear", *STILL, f"hparams.initial_weights={first}", "trainer=jax"
    from forks import ON_JAX

    in_a_process(*arguments, "out=run", env=os.environ | ON_JAX).succeeded()
    assert_same_predictions(first, "run", first.parent / "january.csv", tolerance=0.04)


@pytest.fixture
def released(own_cache):
    with tarfile.open(ROOT / "tests/release/format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    return json.loads(Path("commands.json").read_text())


def test_a_run_of_the_first_rules_that_began_with_a_file_has_the_data_that_it_had(first):
    data = *colours("february.csv", red=70, green=80, blue=50), "problem.data_rules=1"
    start = f"hparams.initial_weights={first}"
    assert prepared(*data, f"{start}/model.keras").digest == prepared(*data).digest
    assert prepared(*data, start).features.inputs["colour"].values == ["red", "green", "blue"]


@pytest.mark.slow
def test_released_runs_and_sweeps_can_be_started_from(released):
    save_table("data/next.csv", next_month(60))
    sales = rows_of("data/sales.csv")
    east = [row | {"shop": "east", "sold": 900} for row in sales[::2]]
    save_table("data/more_sales.csv", [*sales[1::2], *east])
    for name, new, old in (
        ("table", "next", "orders"),
        ("sweep/best", "next", "orders"),
        ("forecast", "more_sales", "sales"),
    ):
        start, out = name.removesuffix("/best"), f"from_{Path(name).name}"
        changes = f"problem.path=data/{new}.csv", f"hparams.initial_weights={start}"
        tpuexp(f"experiment={name}", *changes, *STILL, f"out={out}").succeeded()
        assert_same_predictions(start, out, f"data/{old}.csv", tolerance=0.05)
