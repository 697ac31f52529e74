"""`transform=log1p` and the losses `poisson` and `quantile`, from the data to the exports."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import mean_poisson_deviance, root_mean_squared_log_error

from tpuexp import declare_feature
from tpuexp.data.prepare import DataContext
from tpuexp.search.goals import Goals

from commands import composed, planned, prepared, result_of, rows_of, tpuexp
from made_tables import save_table, table

ROWS = table("rows.csv", "y")
LOG, POISSON = "problem.features.y.transform=log1p", "problem.features.y.loss=poisson"
QUANTILE = ("problem.features.y.loss=quantile", "problem.features.y.loss_level=0.9")
LINEAR = ("model=linear", "problem.features.x.encoder=standard", "hparams.learning_rate=0.05")
SMALL = (*LINEAR, "hparams.epochs=12", "hparams.batch_size=32")


def counts(file="rows.csv", count=300, scale=1.0, **changed):
    """Half of them are 0, so that a straight line through them goes below 0."""
    random = np.random.default_rng(count)
    inputs = random.uniform(-2, 2, count).round(3)
    rows = [{"x": x, "y": random.poisson(np.exp(2 * x)) * scale} for x in inputs]
    rows[-1] |= changed
    save_table(file, rows)
    return np.array([row["y"] for row in rows])


def predicted(run, file):
    tpuexp("predict", run, file, "-o", "out.csv").succeeded()
    return np.array([float(row["y"]) for row in rows_of("out.csv")])


@pytest.mark.parametrize(
    ("arguments", "goal"),
    [
        ([LOG], "rmsle"),
        ([POISSON], "poisson_deviance"),
        ([LOG, *QUANTILE], "pinball"),
        ([POISSON, "problem.metric=rmsle"], "rmsle"),
    ],
)
def test_the_default_goal_is_the_one_that_the_loss_aims_at(arguments, goal):
    counts()
    experiment = composed(*ROWS, *arguments).experiment
    assert experiment.goal(DataContext().source(experiment)) == (goal, "minimize")


def test_every_trial_reports_the_sweep_s_goals_whatever_its_loss():
    counts()
    arguments = POISSON, "search.metric=[rmsle,mae]", "hparams.epochs=1,2"
    (plan,) = planned(*ROWS, *arguments)
    data = DataContext()
    assert Goals.of(plan.search, plan.experiment, data.source(plan.experiment)).first == "rmsle"
    trial = plan.composition.variant({"problem.features.y.loss": "mse"})
    assert {"rmsle", "poisson_deviance"} <= data.source(trial).features.directions().keys()


def test_a_target_outside_the_domain_is_refused_even_if_its_shards_are_cached():
    counts(y=-1)
    prepared(*ROWS)
    for argument, words in {
        LOG: "transform=log1p needs values above -1",
        POISSON: "loss poisson needs values of 0 or more",
        "problem.metric=rmsle": "metric rmsle needs values of 0 or more",
    }.items():
        tpuexp("prepare", *ROWS, argument).refused("y is -1 in row 300", words)
    tpuexp("prepare", *ROWS, LOG, POISSON).refused("poisson does not go with transform=log1p")


@pytest.mark.parametrize(("last", "lowest"), [(0, 0), (-0.5, -1)])
def test_under_log1p_a_prediction_is_negative_only_if_a_training_value_is(last, lowest):
    truth = counts(y=last)
    output = prepared(*ROWS, LOG, "problem.validation_path=rows.csv").features.outputs["y"]
    assert output.means == pytest.approx([np.log1p(truth).mean()])
    scores = np.float32([[-99], [0], [2]])
    expected = [lowest, *np.expm1(output.means[0] + np.array([0, 2]) * output.deviations[0])]
    assert output.decode(scores) == pytest.approx(expected, abs=1e-4)
    activated = np.asarray(output.activate(scores))
    assert activated[:, 0] == pytest.approx(expected, abs=1e-4)
    assert output.decode(output.scores_of(activated)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("mean", [0.01, 3, 1e6])
def test_the_poisson_loss_is_the_deviance_for_rare_and_for_large_counts(mean):
    random = np.random.default_rng(0)
    truth = random.poisson(mean, 500)
    rates = mean * np.exp(random.normal(size=500) * min(mean**-0.5, 1))
    output = declare_feature("output", "y", {"type": "number", "loss": "poisson"})
    output = replace(output, means=[mean], deviations=[mean**0.5])
    values, scores = np.float32((np.array([truth, rates])[..., None] - mean) / mean**0.5)
    losses = output.loss(np.stack([values, 1 + 0 * values], -1), scores, 0.0)
    assert np.mean(losses) == pytest.approx(mean_poisson_deviance(truth, rates), rel=1e-3)


def check_onnx(run, expected):
    """With only the file and its JSON."""
    import onnxruntime

    tpuexp("export", run, "--format", "onnx", "-o", "model.onnx").succeeded()
    described = json.loads(Path("model.onnx.json").read_text())
    x = described["features"]["inputs"]["x"]
    pairs = [[(float(row["x"]) - x["median"]) / x["scale"], 1] for row in rows_of("new.csv")]
    (values,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": np.float32(pairs)})
    assert values.min() >= 0
    np.testing.assert_allclose(values[:, 0], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.extras
@pytest.mark.parametrize("model", [SMALL, ("model=boosted_trees",)], ids=["network", "trees"])
def test_a_poisson_model_finds_the_rate_and_never_goes_below_zero(model):
    counts(count=600)
    truth = counts("new.csv", 200, x=-50, y=0)
    tpuexp(*ROWS, *model, POISSON, "problem.test_path=new.csv", "out=run").succeeded()
    found = predicted("run", "new.csv")
    assert found.min() >= 0
    deviance = mean_poisson_deviance(truth, np.maximum(found, 1e-9))
    assert deviance < mean_poisson_deviance(truth, np.full(200, truth.mean())) / 4
    assert result_of("run")["metrics"]["test"]["poisson_deviance"] == pytest.approx(deviance, 1e-2)
    check_onnx("run", found)


@pytest.mark.extras
def test_a_logged_target_is_predicted_scored_exported_and_trained_on_in_its_own_units():
    counts(scale=1000)
    truth = counts("new.csv", 200, scale=1000, x=-50, y=0)
    tpuexp(*ROWS, *SMALL, LOG, "problem.test_path=new.csv", "out=run").succeeded()
    found, reported = predicted("run", "new.csv"), result_of("run")["metrics"]["test"]
    assert reported["rmsle"] == pytest.approx(root_mean_squared_log_error(truth, found), 1e-4)
    assert reported["mae"] == pytest.approx(np.abs(truth - found).mean(), 1e-4)
    assert reported["rmsle"] < 0.7 * np.log1p(truth).std()
    check_onnx("run", found)

    again = (*ROWS, *LINEAR, "hparams.initial_weights=run")
    experiment = composed(*again).experiment
    assert experiment.goal(DataContext().source(experiment))[0] == "rmsle"
    tpuexp(*again, "problem.features.y.transform=none").refused("with transform=log1p")


@pytest.mark.extras
@pytest.mark.parametrize("model", [SMALL, ("model=boosted_trees",)], ids=["network", "trees"])
def test_nine_in_ten_values_lie_below_the_quantile_of_that_level(model):
    random = np.random.default_rng(0)
    rows = [{"x": x, "y": 3 * x + random.normal()} for x in random.normal(size=1000)]
    save_table("rows.csv", rows[:600])
    save_table("new.csv", rows[600:])
    tpuexp(*ROWS, *model, *QUANTILE, "out=run").succeeded()
    assert result_of("run")["metric"] == "pinball"
    is_below = [row["y"] for row in rows[600:]] < predicted("run", "new.csv")
    assert is_below.mean() == pytest.approx(0.9, abs=0.06)
