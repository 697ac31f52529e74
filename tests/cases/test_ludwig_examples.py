"""Ludwig's configs for forecasting and for its Optuna executor."""

import math

import pytest
import yaml

from commands import planned, prepared, tpuexp, write
from made_tables import save_table

FORECAST = """
input_features:
  - {name: level, type: timeseries, preprocessing: {window_size: 12}, encoder: {type: dense}}
output_features:
  - {name: level_ahead, column: level, type: timeseries, preprocessing: {horizon: 3}}
preprocessing:
  split: {type: datetime, column: day}
"""
SEVERAL_SERIES = """
input_features:
  - {name: level, type: timeseries, encoder: {type: rnn, state_size: 8}}
  - {name: rain, type: timeseries}
  - {name: wind, type: timeseries, preprocessing: {window_size: 5}}
  - {name: river, type: category}
output_features:
  - {name: level_ahead, column: level, type: timeseries}
defaults:
  timeseries: {preprocessing: {window_size: 7, horizon: 2}}
preprocessing:
  split: {type: random, probabilities: [0.7, 0.2, 0.1]}
hyperopt:
  parameters:
    level.preprocessing.window_size: {space: choice, categories: [7, 14]}
"""
OPTUNA = """
input_features: [{name: rain, type: number}, {name: wind, type: number}]
output_features: [{name: level, type: number}]
hyperopt:
  executor: {type: optuna, num_samples: 9, sampler: SAMPLER, pruner: PRUNER, storage: null}
  parameters:
    trainer.batch_size: {space: int, lower: 8, upper: 64}
    combiner.num_fc_layers: {space: randint, lower: 1, upper: 3}
    combiner.dropout: {space: float, lower: 0.0, upper: 0.4}
    trainer.optimizer.type: {space: categorical, categories: [adam, sgd]}
  goal: minimize
  metric: METRIC
"""
EXPERIMENT = "experiment=imported.yaml"


def imported(config):
    days = [f"2024-{month:02}-{day:02}" for month in (7, 8) for day in range(1, 32)]
    rows = [
        {"day": day, "level": math.sin(n), "rain": n % 7 + 0.5, "wind": n % 5 + 0.5, "river": "Po"}
        for n, day in enumerate(days)
    ]
    save_table("data.csv", rows)
    write("config.yaml", config)
    text = tpuexp("import", "config.yaml", "problem.path=data.csv").succeeded().out
    write("imported.yaml", text)
    return text


def test_one_column_as_window_and_horizon_is_a_forecast():
    text = imported(FORECAST)
    problem = yaml.safe_load(text)["problem"]
    assert (problem["name"], problem["time"]) == ("forecast", "day")
    assert "Not carried over" not in text
    features = prepared(EXPERIMENT).features
    assert (features.inputs["past_level"].length, features.outputs["level"].length) == (12, 3)
    assert features.inputs["past_level"].encoder == "dense" and "past_rain" not in features.inputs


def test_a_forecast_from_several_series_lists_what_it_cannot_take():
    left_out = imported(SEVERAL_SERIES).partition("Not carried over")[2]
    for words in ("problem.window is already 7", "problem.group", "always split by time"):
        assert words in left_out
    assert "defaults" not in left_out
    inputs = prepared(EXPERIMENT).features.inputs
    assert [inputs[f"past_{name}"].length for name in ("level", "rain", "wind")] == [7, 7, 7]
    assert (inputs["past_level"].encoder, inputs["past_level"].width) == ("rnn", 8)
    assert planned(EXPERIMENT)[0].space_config() == {"problem.window": "choice(7, 14)"}


def optuna_config(sampler, pruner, metric):
    return OPTUNA.replace("SAMPLER", sampler).replace("PRUNER", pruner).replace("METRIC", metric)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (("auto", "hyperband", "validation.combined.loss"), ("tpe", "hyperband", "loss")),
        (("cmaes", "null", "validation.level.mean_absolute_error"), ("cmaes", "none", "mae")),
        (("random", "median", "root_mean_squared_error"), ("random", "median", "rmse")),
    ],
)
def test_the_optuna_executor_is_carried_over_whole(theirs, ours):
    assert "Not carried over" not in imported(optuna_config(*theirs))
    (plan,) = planned(EXPERIMENT)
    assert (plan.search.sampler, plan.search.pruner, plan.search.metric) == ours
    assert plan.space_config() == {
        "hparams.batch_size": "int(interval(8, 64))",
        "model.depth": "int(interval(1, 3))",  # Optuna includes the upper bound, unlike Ray
        "hparams.dropout": "interval(0.0, 0.4)",
        "hparams.optimizer": "choice(adam, sgd)",
    }


def test_a_goal_on_the_test_split_is_not_carried_over():
    text = imported(optuna_config("tpe", "null", "test.combined.loss"))
    assert "only on the validation split" in text and "metric" not in yaml.safe_load(text)["search"]
