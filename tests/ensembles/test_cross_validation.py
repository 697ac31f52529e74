"""A run with `problem.folds`, through the commands."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import tpuexp as api
from tpuexp.catalog.feature import Features
from tpuexp.core.interrupts import Interrupted
from tpuexp.registry.features.scalar.number import NumberInput
from tpuexp.registry.models.trees.columns import columns_of
from tpuexp.training.baseline import baselines
from tpuexp.training.cross_validation import CrossValidation

from commands import history_of, losses_of, model_of, prepared, result_of, rows_of, tpuexp
from made_tables import mixed_rows, save_table, table
from samples import on_backbone


def evaluated(*arguments):
    return json.loads(tpuexp("evaluate", *arguments, "--json").succeeded().out)["metrics"]


def test_the_validation_score_is_that_of_the_out_of_fold_file_and_of_the_saved_model(shop, folded):
    result, truth = result_of(folded[0]), rows_of(shop[0] / "train.csv")
    rows = rows_of(folded[0] / "out_of_fold.csv")
    assert [row["id"] for row in rows] == [row["id"] for row in truth]
    is_positive = np.array([row["bought"] == "yes" for row in truth])
    scores, folds = (np.array([float(r[key]) for r in rows]) for key in ("probability_yes", "fold"))
    assert result["value"] == pytest.approx(roc_auc_score(is_positive, scores))
    for number, fold in enumerate(result["folds"], start=1):
        own = folds == number
        assert fold["value"] == pytest.approx(roc_auc_score(is_positive[own], scores[own]))
    assert [(row["fold"], row["epoch"]) for row in history_of(folded[0])][2:4] == [(1, 3), (2, 4)]
    # These come from the one saved model, and the result from each fold's own.
    assert evaluated(folded[0]) == pytest.approx(result["metrics"]["validation"], abs=1e-5)
    on_new_data = evaluated(folded[0], shop[0] / "test.csv")
    assert on_new_data == pytest.approx(result["metrics"]["test"], abs=1e-5)


def test_several_models_are_no_start_for_training(shop, folded):
    tpuexp("compress", folded[0], "--method", "prune", "-o", "small").refused("several models")
    tpuexp(*shop[1](), f"hparams.initial_weights={folded[0]}").refused("several models")


@pytest.mark.slow
def test_a_run_resumes_inside_a_fold_and_ends_as_if_it_had_never_stopped(
    shop, scratch_registry, monkeypatch
):
    @api.register("stop_once")
    class StopOnce(api.Callback):
        def on_epoch(self, run, metrics):
            if run.epoch == 4 and not Path("stopped").exists():
                Path("stopped").touch()
                raise Interrupted(2)

    command = *shop[1]("spent"), "problem.folds=2", "model=linear", "hparams.epochs=3"
    command += ("trainer.callbacks=[stop_once]", "trainer.checkpoint_seconds=0")
    assert tpuexp(*command, "out=cut").code == 130
    trained, train = [], CrossValidation._train
    monkeypatch.setattr(
        CrossValidation,
        "_train",
        lambda s, data, *a: trained.append(data.fold) or train(s, data, *a),
    )
    assert "Resuming from step" in tpuexp(*command, "out=cut").succeeded().out
    assert trained == [1]
    tpuexp(*command, "out=whole").succeeded()
    assert losses_of("cut") == losses_of("whole")
    assert rows_of("cut/out_of_fold.csv") == rows_of("whole/out_of_fold.csv")
    assert evaluated("cut", "--split", "test") == pytest.approx(result_of("cut")["metrics"]["test"])
    assert not Path("cut/checkpoints").exists()


@pytest.mark.slow
def test_folds_of_every_input_type_predict_as_one_model_also_once_exported():
    save_table("train.csv", mixed_rows(90))
    save_table("test.csv", mixed_rows(20, seed=1))
    problem = *table("train.csv", "[liked,price,labels]"), "problem.test_path=test.csv"
    tpuexp(*problem, "problem.folds=2", "hparams.epochs=1", "out=run").succeeded()
    wanted, baseline = result_of("run")["metrics"], result_of("run")["baseline"]["test"]
    assert baseline["liked/auc"] == 0.5 and "loss" not in baseline  # a set has none
    assert evaluated("run") == pytest.approx(wanted["validation"], rel=1e-4)
    assert evaluated("run", "test.csv") == pytest.approx(wanted["test"], rel=1e-4)
    tpuexp("export", "run", "--format", "savedmodel", "-o", "saved").succeeded()
    inputs = json.loads(Path("saved/assets.extra/tpuexp.json").read_text())["inputs"]
    assert "review" in inputs and inputs.keys() <= mixed_rows(1)[0].keys()


@pytest.mark.slow
def test_folds_share_a_frozen_backbone_in_the_cache_and_in_the_saved_model(
    photos, backbone, own_cache
):
    command = *on_backbone(photos, backbone), "hparams=linear_probe", "hparams.epochs=1"
    tpuexp(*command, "problem.folds=3", "out=run").succeeded()
    passed = [
        json.loads(m.read_text())["content"] for m in own_cache.glob("frozen*/*/manifest.json")
    ]
    assert sum(entry["examples"] for entry in passed) == result_of("run")["examples"]["train"]
    kinds = [type(layer).__name__ for layer in model_of("run").layers]
    tpuexp(*command, "out=one").succeeded()
    one = [type(layer).__name__ for layer in model_of("one").layers]
    assert (kinds.count("Conv2D"), kinds.count("Dense")) == (one.count("Conv2D"), 3)
    assert evaluated("run") == pytest.approx(result_of("run")["metrics"]["validation"], abs=1e-4)


@pytest.mark.slow
def test_generated_outputs_are_scored_out_of_fold_and_keep_their_best_fold():
    words = ["".join(np.random.default_rng(n).choice(list("abc"), 3)) for n in range(40)]
    save_table("t.csv", [{"a": " ".join(word), "b": " ".join(word[::-1])} for word in words])
    types = [f"problem.features.{name}.type=sequence" for name in "ab"]
    command = *table("t.csv", "b"), *types, "model=linear", "hparams.epochs=1", "problem.folds=2"
    assert "best fold's model" in tpuexp(*command, "out=run").succeeded().out
    assert len(rows_of("run/out_of_fold.csv")) == 40
    tpuexp("evaluate", "run").refused("keeps one fold's model")
    tpuexp("predict", "run", "t.csv", "-o", "p.csv").succeeded()


def test_fewer_positives_than_folds_are_refused_before_anything_is_written():
    save_table("t.csv", [{"x": n / 7, "y": "yes" if n < 3 else "no"} for n in range(40)])
    tpuexp(*table("t.csv", "y"), "problem.folds=5", "out=run").refused("problem.folds=3")
    assert not Path("run").exists()


def test_folds_in_time_warn_of_their_mean_and_their_baseline_knows_only_the_past(notices):
    save_table("t.csv", [{"t": n + 0.5, "y": n + 0.5} for n in range(30)])
    by_time = "problem.split=time", "problem.split_column=t", "problem.folds=2"
    data = prepared(*table("t.csv", "y"), *by_time)
    assert any("without problem.folds" in text for text in notices)
    # The means 5 and 10 of the first 10 and 20 values miss the next 10 by 10 and by 15.
    assert baselines(data, ["validation"])["validation"]["mae"] == pytest.approx(12.5)


def test_trees_take_a_value_at_the_median_alike_however_its_scaling_is_rounded():
    features = Features({"x": NumberInput()}, {})
    pairs = np.array([[0, 1], [1.1e-16, 1], [-6e-8, 1], [1e-4, 1]], np.float32)
    assert np.asarray(columns_of(features, {"x": pairs}))[:, 0].tolist() == [0, 0, 0, pairs[3, 0]]
