"""In a wide table the columns of one type travel together, to the same result."""

import json
from pathlib import Path

import numpy as np
import pytest

from commands import have_same_weights, model_of, prepared, result_of, rows_of, tpuexp
from made_tables import save_table, table

RECIPE = "model=mlp", "model.width=8", "hparams.epochs=2"


def wide(path="t.csv", each=33, colours=("red", "green", "blue")):
    """Numbers, categories and binary values take turns. The last category is embedded."""
    random, rows = np.random.default_rng(0), []
    for number in range(80):
        row = {}
        for column in range(each):
            size = round(random.normal(column, 1 + column), 2)
            row[f"n{column}"] = "" if (number + column) % 17 == 0 else size
            row[f"c{column}"] = random.choice(colours if column == 3 else ["a", "b", f"{column}x"])
            row[f"b{column}"] = random.choice(["yes", "no"] if column % 2 else ["l", "r"])
        rows.append(row | {"shop": "pqr"[number % 3], "y": "up" if row["b1"] == "yes" else "down"})
    keys = "problem.features.shop.encoder=embedding", "problem.features.n5.encoder=standard"
    return *table(save_table(path, rows), "y"), *keys


def odds(run, data):
    tpuexp("predict", run, data, "--probabilities", "-o", "p.csv").succeeded()
    return np.array([float(row["probability_up"]) for row in rows_of("p.csv")])


def test_a_batch_has_one_tensor_for_each_type():
    from tpuexp.data.batches import EvaluationBatches

    (batch,) = EvaluationBatches(prepared(*wide()).splits["validation"], 16)
    shapes = sorted(tuple(values.shape) for values in batch.tensors["inputs"].values())
    assert shapes == [(16, 33, 1), (16, 33, 2), (16, 34)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    tpuexp(*wide(folder / "t.csv"), *RECIPE, f"out={folder}/run").succeeded()
    return folder / "run"


@pytest.mark.slow
def test_it_trains_the_same_weights_as_column_by_column(run, monkeypatch):
    assert len(model_of(run).inputs) == 100
    monkeypatch.setattr("tpuexp.data.stacks.MIN_STACKED", 1000)
    for module in ("binary", "category"):
        monkeypatch.setattr(f"tpuexp.registry.features.scalar.{module}.MANY_COLUMNS", 1000)
    tpuexp(*wide(), *RECIPE, "out=apart").succeeded()
    assert have_same_weights(run, "apart")


@pytest.mark.slow
def test_a_new_category_leaves_the_weights_of_the_later_columns_in_place(run):
    data = wide("later.csv", colours=("red", "green", "blue", "amber"))
    still = "hparams.learning_rate=1e-9", f"hparams.initial_weights={run}"
    tpuexp(*data, *RECIPE, *still, "out=later").succeeded()
    before = odds(run, "later.csv")
    assert np.ptp(before) > 0.05
    np.testing.assert_allclose(odds("later", "later.csv"), before, atol=1e-4)


@pytest.mark.extras
def test_an_export_scores_as_the_run_does(run):
    tpuexp("export", run, "--format", "onnx", "-o", "m.onnx").succeeded()
    exported = json.loads(Path("m.onnx.json").read_text())["validation"]["export"]
    assert exported["loss"] == pytest.approx(result_of(run)["metrics"]["validation"]["loss"], 1e-4)
