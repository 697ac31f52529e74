"""Choosing a loss and metrics for an output. test_plugins_page.py runs custom ones."""

import numpy as np
import pytest

from tpuexp import ConfigError, OutputFeature, UserError, declare_feature, feature_type, register

from commands import QUICK, planned, prepared, result_of, tpuexp
from made_tables import mixed_rows, save_table, table

LABEL = "problem.features.label"


@pytest.fixture
def prices():
    return *table(save_table("orders.csv", mixed_rows(60)), "price"), "problem.inputs=[size]"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.25, 9]),
        ({"objective": "absolute"}, [0.5, 3]),
        ({"loss": "mae"}, [0.5, 3]),
        ({"loss": "quantile", "loss_level": 0.9}, [0.05, 2.7]),
        ({"objective": "huber"}, [0.125, 2.5]),
        ({"objective": "huber", "loss_delta": 2}, [0.125, 4]),
        ({"loss": {"name": "huber", "delta": 2}}, [0.125, 4]),
        ({"loss": {"name": "huber", "delta": 9}, "loss_delta": 2}, [0.125, 4]),
    ],
)
def test_an_output_trains_with_the_chosen_loss_and_its_settings(settings, expected):
    output = declare_feature("output", "x", {"type": "number", **settings})
    targets, scores = np.float32([[[0, 1]], [[0, 1]]]), np.float32([[0.5], [-3]])
    np.testing.assert_allclose(output.loss(targets, scores, 0.0), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        (".loss=cross_entrpy", ["Unknown loss", "Did you mean cross_entropy?"]),
        (".metrics=[mirco_f1]", ["Unknown metric", "Did you mean micro_f1?"]),
        (".loss=huber", ["loss huber does not take an output of type category", "cross_entropy"]),
        (".metrics=auc", ["metric auc does not take an output of type category", "micro_f1"]),
        (".metrics=[micro_f1,micro_f1]", ["micro_f1 twice"]),
        (".loss={gamma:2}", ["takes the name of a loss"]),
        (".loss_gamma=2", [f"Unknown key {LABEL}.loss_gamma", "is cross_entropy"]),
        (".loss.gamma=2", [f"{LABEL}.loss_KEY"]),
        (".los=mse", [f"Did you mean {LABEL}.loss?"]),
    ],
)
def test_a_mistake_is_refused_by_name(argument, words):
    tpuexp(LABEL + argument).refused(*words)


def test_a_goal_that_the_output_cannot_take_is_refused_with_those_that_it_can():
    tpuexp("problem.metric=rmsle").refused("rmsle does not take label", "balanced_accuracy")
    tpuexp("problem.metric=mirco_f1").refused("Did you mean micro_f1?")


def test_losses_and_metrics_are_listed():
    assert "huber" in tpuexp("list", "losses").succeeded().out
    assert "macro_f1" in tpuexp("list", "metric").succeeded().out


def test_the_choice_prepares_no_new_shards_and_does_not_stay_with_them(prices):
    chosen = prepared(*prices, "problem.features.price.loss=huber")
    plain = prepared(*prices)
    assert (chosen.key, chosen.digest) == (plain.key, plain.digest)
    assert chosen.features.outputs["price"].loss_config == {"name": "huber", "delta": 1.0}
    assert plain.features.outputs["price"].loss_config is None
    assert chosen.features != plain.features  # So a sweep traces the step again.


def test_the_loss_and_its_settings_can_be_swept_but_not_the_metrics(prices):
    key = "problem.features.price"
    (plan,) = planned(*prices, f"{key}.loss=mse,huber")
    assert [parameter.key for parameter in plan.space.parameters] == [f"{key}.loss"]
    planned(*prices, f"{key}.loss=huber", f"{key}.loss_delta=interval(0.5,2)")
    with pytest.raises(ConfigError):
        planned(*prices, f"{key}.metrics=mae,r2")


@pytest.mark.reports
def test_the_goal_is_added_to_the_metrics_picks_the_best_epoch_and_is_reported(tmp_path):
    arguments = "problem.metric=micro_f1", "out=run"
    tpuexp(*QUICK, *arguments).succeeded()
    result = result_of("run")
    assert result["metric"] == "micro_f1"
    assert result["value"] == pytest.approx(result["metrics"]["validation"]["accuracy"])
    assert "micro_f1" in (tmp_path / "run/report.html").read_text()


@pytest.mark.usefixtures("scratch_registry")
def test_a_type_with_its_own_loss_method_keeps_it_and_refuses_another():
    @register("own")
    class Own(feature_type("output", "number")):
        def loss(self, targets, scores, label_smoothing):
            return "own"

    assert declare_feature("output", "x", {"type": "own"}).loss(None, None, 0) == "own"
    with pytest.raises(ConfigError, match="own defines its own loss"):
        declare_feature("output", "x", {"type": "own", "loss": "mae"})
    with pytest.raises(UserError, match="default_loss or loss"):
        register("bare")(type("Bare", (OutputFeature,), {}))
