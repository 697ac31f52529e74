"""`tpuexp explain`, the curves and the baseline."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tpuexp import load
from tpuexp.data.batches import EvaluationBatches
from tpuexp.evaluation.curves import class_curves
from tpuexp.evaluation.explanation import explain, explain_within
from tpuexp.evaluation.sample import Part
from tpuexp.evaluation.scoring import BatchScores
from tpuexp.report.page.figures import learning_curves
from tpuexp.report.views import RunView

from browser import cells, opened, traces
from commands import prepared, result_of, tpuexp
from made_tables import mixed_rows, save_table, table

pytestmark = [pytest.mark.forks, pytest.mark.reports]

MARKUP = "<a href='http://127.0.0.1:9/'>x</a>"


def explained(*arguments):
    return json.loads(tpuexp("explain", *arguments, "--json").succeeded().out)


def stored(folder):
    return json.loads(Path(folder, "explanation.json").read_text())


def houses(count, seed=0):
    """The price is 1,000 for each unit of the area, and 20,000 more by the sea."""
    random = np.random.default_rng(seed)
    areas, places = random.uniform(50, 150, count).round(), random.choice(["sea", MARKUP], count)
    return [
        {"area": area, "place": place, "noise": random.normal()}
        | {"price": 1000 * area + 20_000 * (place == "sea")}
        for area, place in zip(areas, places, strict=True)
    ]


LINEAR = "model=linear", "hparams.epochs=12", "hparams.learning_rate=0.1", "hparams.batch_size=64"
HOUSES = *table("houses.csv", "price"), "problem.features.area.encoder=standard", *LINEAR


@pytest.fixture(autouse=True)
def houses_file(working_directory):
    save_table("houses.csv", houses(400))


def test_a_run_is_explained_in_the_units_of_its_data():
    printed = tpuexp(*HOUSES, "out=run").succeeded().out
    assert list(stored("run")["importance"]) == ["area", "place", "noise"]
    found = explained("run")
    assert stored("run") == {"format": 1, **found} and found["repeats"] == 5
    # The difference of two independent values has twice the variance of one.
    expected = {"area": 2**0.5 * 1000 * 100 / 12**0.5, "place": 2**0.5 * 10_000, "noise": 0}
    assert found["importance"] == pytest.approx(expected, rel=0.2, abs=2500)
    assert 0 < found["std"]["area"] < 0.2 * found["importance"]["area"]
    area, place = (found["dependence"][name] for name in ("area", "place"))
    slope, _ = np.polyfit(area["values"], area["predictions"]["price"], 1)
    assert slope == pytest.approx(1000, rel=0.05)
    prices = dict(zip(place["values"], place["predictions"]["price"], strict=True))
    assert prices["sea"] - prices[MARKUP] == pytest.approx(20_000, rel=0.1)
    assert "how much worse rmse gets" in Path("run/report.html").read_text()

    baseline = result_of("run")["baseline"]["validation"]
    assert baseline["r2"] == pytest.approx(0, abs=0.05) and baseline["rmse"] > 25_000
    assert "baseline" in printed and f"{baseline['rmse']:,.0f}" in printed


@pytest.mark.slow
def test_other_data_is_explained_alike_every_time_and_leaves_the_report_alone():
    tpuexp(*HOUSES, "out=run").succeeded()
    before, rows = stored("run"), houses(200, seed=1)
    found = explained("run", save_table("new.csv", rows), "--examples", 50)
    assert found == load("run").explain(rows, examples=50)
    assert found["examples"] == 50 and stored("run") == before
    unlabelled = [{name: row[name] for name in ("area", "place", "noise")} for row in rows]
    tpuexp("explain", "run", save_table("bare.csv", unlabelled)).refused("price")
    tpuexp("explain", "run", save_table("few.csv", rows[:3])).refused("fewer than 10")
    Path("run/explanation.json").unlink()
    tpuexp("report", "run").succeeded()
    assert "tpuexp explain" in Path("run/report.html").read_text()
    assert "area" in tpuexp("explain", "run").succeeded().out


def known_model(rows, weights, batch_size=64):
    """A part whose model is a weighted sum of the columns, which travel as one stack."""
    split = prepared(*table(save_table("wide.csv", rows), "y")).splits["validation"]
    (deviation,), (mean,) = (
        getattr(split.features.outputs["y"], k) for k in ("deviations", "means")
    )
    scales, medians = np.array([(f.scale, f.median) for f in split.features.inputs.values()]).T
    scored = []

    def score(batch):
        (stack,) = batch["inputs"].values()
        assert len(stack) == batch_size
        scored.append(batch_size)
        sums = (stack[:, :, 0] * scales + medians) @ weights
        return BatchScores({"y": (sums[:, None] - mean) / deviation}, {"y": np.zeros(batch_size)})

    return Part(split, EvaluationBatches(split, batch_size), score), scored


def test_of_many_columns_only_those_that_move_the_prediction_are_shuffled_alone():
    weights = np.zeros(150)
    weights[[140, 7, 77]] = 3, 2, 1
    values = np.random.default_rng(0).normal(size=(500, 150)).round(3)
    rows = [{f"x{n}": v for n, v in enumerate(row)} | {"y": row @ weights} for row in values]
    part, scored = known_model(rows, weights)
    found = explain([part], part.split, "rmse", 1000)
    assert len(found["importance"]) == 150 and len(found["estimated"]) == 100
    important = {name: value for name, value in found["importance"].items() if value > 1e-4}
    assert list(important) == ["x140", "x7", "x77"]
    assert list(important.values()) == pytest.approx(2**0.5 * weights[[140, 7, 77]], rel=0.25)
    assert sum(scored) < 0.5 * 150 * 5 * 100
    assert explain_within([part], part.split, "rmse", cpu_seconds=0) is None


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 6), st.integers(1, 3)), min_size=1))
def test_the_curves_are_those_of_scikit_learn(rows):
    truth, scores, weights = map(np.array, zip(*rows, strict=True))
    curves = class_curves(truth, scores, weights)
    if len(set(truth)) == 1:
        assert curves is None
        return
    weighted = {"sample_weight": weights}
    assert curves["auc"] == pytest.approx(metrics.roc_auc_score(truth, scores, **weighted))
    precision = metrics.average_precision_score(truth, scores, **weighted)
    assert curves["average_precision"] == pytest.approx(precision)
    false, true, _ = metrics.roc_curve(truth, scores, drop_intermediate=False, **weighted)
    points = set(zip(curves["false_positive_rate"], curves["recall"], strict=True))
    assert {(0, 0), (1, 1)} <= points <= set(zip(false.round(4), true.round(4), strict=True))


@pytest.mark.slow
def test_an_image_is_one_column_and_is_explained_only_when_asked(quick_run):
    assert not Path("run/explanation.json").exists()
    shutil.move("run", "moved")
    found, result = explained("moved"), result_of("moved")
    chance = result["baseline"]["validation"]["accuracy"]
    assert chance == pytest.approx(0.1, abs=0.01)
    assert found["importance"] == {"image": pytest.approx(result["value"] - chance, abs=0.04)}


@pytest.mark.extras
def test_the_page_shows_importance_curves_and_the_baseline():
    rows = [row | {MARKUP: MARKUP if row["liked"] == "Ja" else "b"} for row in mixed_rows(300)]
    for row in rows[::5]:
        row[MARKUP] = "b"
    columns = "size", "colour", "day", "tags", MARKUP, "liked"
    file = save_table("t.csv", [{name: row[name] for name in columns} for row in rows])
    tpuexp(*table(file, "liked"), *LINEAR, "out=run").succeeded()
    found, result = explained("run"), result_of("run")
    assert next(iter(found["importance"])) == MARKUP
    assert set(found["dependence"]) == {MARKUP, "size", "colour", "day"}
    assert found["dependence"]["size"]["values"][-1] is None
    with opened("run/report.html") as page:
        drawn = {trace["axes"][0]: trace for trace in traces(page)}
        assert drawn["how much worse auc gets"]["x"] == list(found["importance"].values())
        assert drawn["day"]["x"] == found["dependence"]["day"]["values"]
        assert any(t["name"].endswith(f"AUC {result['value']:.3f}") for t in traces(page))
        assert cells(page, "#metrics")[0] == ["auc", str(result["value"]), "0.5"]
        assert page.locator("main a").count() == 0


@pytest.mark.extras
@pytest.mark.ensembles
def test_a_portfolio_shows_its_folds_and_explains_its_ensemble_out_of_fold(worker_thread):
    recipes = "['model=linear hparams.learning_rate=0.1','model=boosted_trees model.num_leaves=4']"
    keys = f"search.portfolio={recipes}", "problem.folds=2", "hparams.epochs=4", "search.workers=1"
    tpuexp(*table("houses.csv", "price"), *keys, "out=s", "-m").succeeded()
    result = result_of("s/ensemble")
    assert next(iter(stored("s/ensemble")["importance"])) == "area"
    assert not list(Path("s/trials").glob("*/explanation.json"))
    found = explained("s/ensemble")
    assert found["examples"] == 400 and found["value"] == pytest.approx(result["value"], rel=1e-3)
    with opened("s/report.html") as page:
        board = cells(page, ".leaderboard")
        assert {row[4] for row in board} == {"linear", "boosted_trees"}
        assert " ± " in page.inner_text(".leaderboard")
        assert [float(row[2]) for row in cells(page, "#members")] == [
            member["weight"] for member in result["members"]
        ]
        drawn = {trace["name"]: trace for trace in traces(page)}
        assert drawn["folds"]["x"][:2] == [fold["value"] for fold in result_of("s")["folds"]]
        assert "What the ensemble relies on" in page.inner_text("main")
    tpuexp("report", "s/trials/0").succeeded()
    assert "over 2 folds" in Path("s/trials/0/report.html").read_text()
    curves = learning_curves(RunView(Path("s/trials/0")))[0]["data"]
    assert [t["x"] for t in curves if t["name"].startswith("fold ")] == [[1, 2, 3, 4]] * 2
    tpuexp("report", "s/trials/0", "s/trials/1", "s/ensemble").succeeded()
    assert "ensemble (chosen on validation)" in Path("report.html").read_text()
    assert f"ensemble {result['value']:,.0f}" in tpuexp("watch", "s", "--once").succeeded().out


@pytest.mark.slow
def test_without_an_ensemble_a_sweep_explains_only_the_best_so_far(worker_thread):
    rates = "hparams.learning_rate=0.1,1e-6"
    tpuexp(*HOUSES, rates, "search.ensemble=0", "out=s", "-m").succeeded()
    assert stored("s/best")["importance"] and not Path("s/trials/1/explanation.json").exists()
    assert "What the best trial relies on" in Path("s/report.html").read_text()
