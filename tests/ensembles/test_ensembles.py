"""`tpuexp ensemble`, and the ensemble with which a sweep ends."""

import json
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import tpuexp as api
from tpuexp.config.yaml_files import to_yaml
from tpuexp.runs.result import RunResult
from tpuexp.search import scheduler
from tpuexp.search.workers.jobs import EpochScored, Outcome

from commands import planned, result_of, rows_of, states_of, tpuexp, trials_of, write
from made_tables import save_table, table
from samples import images
from workers import ThreadWorker


def probabilities(run, *data):
    tpuexp("predict", run, *data, "--probabilities", "-o", "p.csv").succeeded()
    rows = rows_of("p.csv")
    return np.array([[float(v) for k, v in r.items() if k.startswith("probability")] for r in rows])


def test_an_ensemble_is_a_run_that_predicts_the_weighted_mean_of_its_members(shop, folded):
    ended = tpuexp("ensemble", *folded, "-o", "both").succeeded()
    result = result_of("both")
    assert (
        "the weights were chosen on these examples" in ended.out and result["chosen_on_validation"]
    )
    assert len(result["members"]) == 2
    assert result["value"] > max(result_of(run)["value"] for run in folded)
    test = shop[0] / "test.csv"
    wanted = sum(own["weight"] * probabilities(own["run"], test) for own in result["members"])
    moved = shutil.move("both", "moved")
    assert probabilities(moved, test) == pytest.approx(wanted, abs=1e-5)


def test_runs_that_cannot_be_joined_are_refused_with_the_cause(folded, quick_run):
    tpuexp("ensemble", folded[0], folded[0], "-o", "e").refused("two different runs")
    tpuexp("ensemble", folded[0], quick_run, "-o", "e").refused("--metric")
    tpuexp("ensemble", folded[0], quick_run, "--metric", "loss", "-o", "e").refused("columns")
    tpuexp("ensemble", *folded, "-o", folded[0]).refused("one of the runs")
    tpuexp("ensemble", *folded, "-o", quick_run).refused("neither empty nor an ensemble")
    assert not Path("e").exists()


@pytest.mark.slow
def test_the_weights_do_not_depend_on_the_test_split_and_other_splits_are_refused(shop):
    folder, problem = shop
    flipped = [row | {"spent": -float(row["spent"])} for row in rows_of(folder / "test.csv")]
    save_table("flipped.csv", flipped)
    trees = *problem("spent"), "model=boosted_trees", "model.num_iterations=30"
    models = {"a": "model.num_leaves=2", "b": "problem.features.spent.transform=log1p"}
    for name, change in models.items():
        tpuexp(*trees, change, f"out={name}").succeeded()
        tpuexp(*trees, models["a"], f"out={name}2", f"seed={ord(name)}").succeeded()
        tpuexp(
            *trees,
            models["a"],
            "problem.test_path=flipped.csv",
            f"out={name}3",
            f"seed={ord(name)}",
        ).succeeded()
    for suffix in "23":
        tpuexp("ensemble", f"a{suffix}", f"b{suffix}", "-o", f"e{suffix}").succeeded()
    plain, other = result_of("e2"), result_of("e3")
    assert [m["weight"] for m in plain["members"]] == [m["weight"] for m in other["members"]]
    assert plain["metrics"]["test"]["rmse"] < other["metrics"]["test"]["rmse"] / 5
    # One of these learned the logarithm of the target.
    tpuexp("ensemble", "a", "b", "--metric", "rmse", "-o", "mixed").succeeded()
    found = json.loads(tpuexp("evaluate", "mixed", "--json").succeeded().out)["metrics"]
    assert found["rmse"] == pytest.approx(result_of("mixed")["value"], rel=1e-4)
    assert found["rmse"] <= min(result_of(run)["metrics"]["validation"]["rmse"] for run in "ab")
    tpuexp(*trees, "problem.split_seed=1", "out=c").succeeded()
    tpuexp("ensemble", "a", "c", "-o", "e").refused("validated on different examples")


@pytest.mark.slow
def test_image_models_of_different_sizes_are_one_model_of_one_photo(photos, monkeypatch):
    monkeypatch.setattr("tpuexp.ensembles.building._choose", lambda *_: [0.25, 0.75])
    for size in (8, 16):
        tpuexp(
            *images(photos, size), "model=linear", "hparams.epochs=1", f"out=s{size}"
        ).succeeded()
    tpuexp("ensemble", "s8", "s16", "-o", "both").succeeded()
    wanted = 0.25 * probabilities("s16", photos) + 0.75 * probabilities("s8", photos)
    assert probabilities("both", photos) == pytest.approx(wanted, abs=1e-5)
    found = json.loads(tpuexp("evaluate", "both", "--json").succeeded().out)["metrics"]
    assert found == pytest.approx(result_of("both")["metrics"]["validation"], abs=1e-4)


@pytest.mark.ensembles
@pytest.mark.slow
def test_a_sweep_ends_with_an_ensemble_and_makes_it_only_once(worker_thread):
    command = "model=linear", "hparams.epochs=1", "hparams.learning_rate=0.01,0.02", "out=s", "-m"
    assert "Ensemble, in s/ensemble" in tpuexp(*command).succeeded().out
    sweep, ensemble = result_of("s"), result_of("s/ensemble")
    assert sweep["ensemble"]["value"] == ensemble["value"] >= sweep["value"]
    assert sweep["value"] == result_of("s/best")["value"]
    made = Path("s/ensemble/model.keras").stat().st_mtime_ns
    tpuexp(*command).succeeded()
    assert Path("s/ensemble/model.keras").stat().st_mtime_ns == made
    tpuexp(*command, "out=off", "search.ensemble=0").succeeded()
    assert not Path("off/ensemble").exists()


def test_the_leaderboard_says_which_trials_the_folds_cannot_tell_apart(worker_thread):
    by_trial = [[0.90, 0.80, 0.70], [0.88, 0.81, 0.70], [0.85, 0.75, 0.651]]

    def script(job):
        folds = [{"value": v, "metrics": {"accuracy": v}} for v in by_trial[job.trial]]
        value = float(np.mean(by_trial[job.trial]))
        metrics = {"validation": {"accuracy": value, "loss": 1.0}}
        result = RunResult("complete", "accuracy", value, metrics, folds=folds)
        job.folder.mkdir(parents=True)
        Path(job.folder, "result.json").write_text(json.dumps(result.to_json()))
        return [Outcome("complete", result)]

    worker_thread(script)
    out = tpuexp("problem.folds=3", "hparams.dropout=0.1,0.2,0.3", "out=s", "-m").succeeded().out
    assert "0.8000 ± 0.1000" in out and "cannot tell these trials from the best: 1." in out
    assert float(trials_of("s")[0]["std"]) == pytest.approx(0.1)


@pytest.mark.slow
def test_a_sweep_prunes_after_a_fold(shop, worker_thread):
    rates = "hparams.learning_rate=0.3,0.2,0.1,0.15,0.25,1e-9"
    command = *shop[1]("spent"), "model=linear", "hparams.epochs=2", "problem.folds=3", rates
    tpuexp(*command, "search.pruner=median", "out=s", "-m").succeeded()
    last = result_of("s/trials/5")
    assert states_of("s")[5] == "pruned" and last["reason"] == "pruned after fold 1"
    assert len(last["folds"]) == 1 and last["epochs"] == 2


@pytest.mark.slow
def test_a_portfolio_has_folds_and_varies_its_recipes_once_they_run_out(shop):
    (plan,) = planned(*shop[1](), "search=portfolio", "search.timeout=60", "hparams.dropout=0.25")
    recipes = plan.portfolio.recipes
    assert plan.trials is None and plan.experiment.problem.folds == 5
    assert {"boosted_trees", "tabm", "realmlp"} <= {recipe["model"] for recipe in recipes}
    points = [plan.portfolio.point(number) for number in range(2 * len(recipes))]
    experiments = [plan.variant(point) for point in points]
    assert len({repr(e.model) + repr(e.hparams) for e in experiments}) == len(points)
    assert {e.hparams.dropout for e in experiments if e.model.name != "boosted_trees"} == {0.25}
    write("saved.yaml", to_yaml(plan.to_config()))
    assert planned("experiment=saved.yaml")[0].portfolio.recipes == recipes
    (plan,) = planned(*shop[1](), "search=portfolio", "model=tabm", "problem.folds=null")
    assert {recipe["model"] for recipe in plan.portfolio.recipes} == {"tabm"}
    assert plan.experiment.problem.folds is None


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("hparams.dropout=0.1,0.2", "takes no space"),
        ("search.portfolio=['model=mlp problem.split_seed=3']", "names one model"),
        ("search.portfolio=['model=mlp model.widht=3']", "model.width"),
        ("model=wide_deep", "No recipe"),
    ],
)
def test_a_portfolio_that_cannot_run_is_refused(shop, argument, words):
    tpuexp(*shop[1](), "search=portfolio", argument).refused(words)


@pytest.mark.slow
@pytest.mark.ensembles
def test_on_shuffled_labels_a_portfolio_with_a_threshold_scores_chance(worker_thread):
    random = np.random.default_rng(0)
    for name, count in (("train", 120), ("test", 3000)):
        columns = {f"x{n}": random.normal(size=count).round(3) for n in range(6)}
        columns["y"] = random.choice(["yes", "no"], count)
        save_table(
            f"{name}.csv",
            [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
        )
    recipes = "['model=boosted_trees','model=boosted_trees model.extra_trees=true','model=linear']"
    tpuexp(
        *table("train.csv", "y"),
        *("problem.test_path=test.csv", "problem.features.y.threshold=macro_f1", "problem.folds=2"),
        *("search=portfolio", f"search.portfolio={recipes}", "search.workers=1", "out=s", "-m"),
    ).succeeded()
    assert [trial["model"] for trial in trials_of("s")] == ["boosted_trees"] * 2 + ["linear"]
    test = result_of("s/ensemble")["metrics"]["test"]
    assert abs(test["auc"] - 0.5) < 0.04 and abs(test["accuracy"] - 0.5) < 0.04


def test_a_portfolio_is_never_one_run_and_takes_no_folds_in_time(shop):
    with pytest.raises(api.ConfigError, match="portfolio is a sweep"):
        api.run([*shop[1](), "search=portfolio"])
    by_time = "problem.split=time", "problem.split_column=z"
    (plan,) = planned(*shop[1](), *by_time, "search=portfolio", "model=mlp")
    assert plan.experiment.problem.folds is None


@pytest.mark.slow
def test_a_recipe_that_ran_out_of_time_is_tried_again_with_a_larger_budget(
    shop, worker_thread, monkeypatch
):
    def script(job):
        result = RunResult("complete", "auc", 0.7, {"validation": {"auc": 0.7, "loss": 1.0}})
        job.folder.mkdir(parents=True)
        Path(job.folder, "result.json").write_text(json.dumps(result.to_json()))
        if job.trial != 1:
            return [Outcome("complete", result)]
        return [EpochScored(1, 0.9), Outcome("pruned", replace(result, reason="after fold 1"))]

    worker_thread(script)
    monkeypatch.setattr(ThreadWorker, "send", only_jobs(ThreadWorker.send))
    recipes = "search.portfolio=['model=linear','model=mlp','model=tabm']"
    command = *shop[1](), recipes, "search.workers=1", "out=s"
    with monkeypatch.context() as patch:  # trial 1 seems to have begun an hour ago
        began = partial(scheduler._OpenTrial, opened=time.monotonic() - 3600)
        patch.setattr(scheduler, "_OpenTrial", began)
        assert "out of time" in tpuexp(*command, "search.timeout=600", "search.trials=2").out
    tpuexp(*command, "search.trials=4").succeeded()
    assert [trial["model"] for trial in trials_of("s")] == ["linear", "mlp", "mlp", "tabm"]


def only_jobs(send):
    """A scripted job waits for no answer to its score."""
    return lambda worker, message: None if isinstance(message, bool) else send(worker, message)


@pytest.mark.slow
def test_an_ensemble_keeps_its_first_run_s_threshold_and_needs_none_of_the_runs(shop, own_cache):
    rows = [row | {"z": float(row["z"])} for row in rows_of(shop[0] / "train.csv")]
    trees = "problem.target=bought", "problem.inputs=z", "model=boosted_trees"
    changes = {
        "weak": ["model.num_iterations=1", "problem.features.bought.threshold=f1"],
        "strong": ["model.num_iterations=30"],
        "tested": ["model.num_iterations=1", "problem.test_fraction=0.1"],
    }
    for name, own in changes.items():
        values = dict(given.split("=") for given in ("problem=table", *trees, *own, f"out={name}"))
        api.run(values | {"problem.path": pa.Table.from_pylist(rows)})
    tpuexp("ensemble", "weak", "tested", "-o", "both").refused("test_fraction")
    assert "threshold of weak" in tpuexp("ensemble", "weak", "strong", "-o", "both").out
    assert "threshold" in result_of("both")["fitted_on_validation"]["bought"]
    for folder in (*changes, own_cache):
        shutil.rmtree(folder)
    found = json.loads(tpuexp("evaluate", "both", "--json").succeeded().out)["metrics"]
    assert found == pytest.approx(result_of("both")["metrics"]["validation"], abs=1e-5)
    tpuexp("experiment=both/config.yaml").refused("An ensemble cannot be trained")
