import json
import shlex
import statistics
from pathlib import Path

import optuna
import pytest

from commands import (
    QUICK,
    have_same_weights,
    history_of,
    in_a_process,
    model_of,
    result_of,
    rows_of,
    states_of,
    tpuexp,
    trials_of,
)
from samples import class_folders, images, petals, photo, save, snapshot

pytestmark = pytest.mark.forks


def repeat_command(printed):
    lines = printed.splitlines()
    return shlex.split(lines[lines.index("To repeat the best trial:") + 1])[1:]


def test_a_sweep_leaves_its_best_run_and_the_command_that_repeats_it():
    arguments = ("model=mlp", "hparams.epochs=4", "search.trials=9", "search.keep=2", "out=a 花")
    ended = tpuexp(*arguments[:2], "-m", *arguments[2:]).succeeded()
    sweep = Path("a 花")
    result, trials = result_of(sweep), trials_of(sweep)
    swept = [
        f"hparams.{k}" for k in ("learning_rate", "weight_decay", "dropout", "label_smoothing")
    ]
    assert list(trials[0]) == ["number", "state", "value", "seconds", *swept]
    assert set(states_of(sweep)) == {"complete", "pruned"} and sum(result["trials"].values()) == 9
    best = max(float(trial["value"]) for trial in trials if trial["state"] == "complete")
    assert result["value"] == result_of(sweep / "best")["value"] == best
    assert (
        optuna.load_study(study_name=None, storage=f"sqlite:///{sweep}/study.db").best_value == best
    )
    pruned = trials[states_of(sweep).index("pruned")]["number"]
    assert len(history_of(sweep / "trials" / pruned)) < 4
    assert len(list(sweep.glob("trials/*/model.keras"))) == 2
    assert json.loads(tpuexp("evaluate", sweep, "--json").out)["metrics"]["accuracy"] == best

    assert "Leaderboard" in ended.out
    tpuexp(*repeat_command(ended.out), "out=again").succeeded()
    assert have_same_weights("again", sweep / "best")


@pytest.mark.slow
def test_only_the_same_sweep_resumes_and_it_may_be_given_more_trials(worker_thread):
    arguments, sweep = (*QUICK, "search.trials=2", "out=sweep"), Path("sweep")
    tpuexp(*arguments, "-m").succeeded()
    before, trials = snapshot(sweep / "trials"), trials_of(sweep)
    assert "Trial " not in tpuexp(*arguments, "-m").succeeded().out
    for change, words in (
        ("hparams.epochs=5", "hparams.epochs: 2 there, 5 now"),
        ("hparams.dropout=interval(0,0.1)", "interval(0.0, 0.1) now"),
        ("problem.split_seed=1", "split_seed"),
        ("search.metric=loss", "search.metric"),
    ):
        tpuexp(*arguments, change, "search=default", "-m").refused("a different experiment", words)
    assert snapshot(sweep / "trials") == before
    tpuexp(*arguments, "search.trials=3", "-m").succeeded()
    assert trials_of(sweep)[:2] == trials and len(trials_of(sweep)) == 3

    (sweep / "trials").rename("moved")
    tpuexp(*arguments, "-m").refused("is gone")
    Path("moved").rename(sweep / "trials")
    (sweep / "study.db").unlink()
    tpuexp(*arguments, "-m").refused("its study does not know")
    tpuexp("evaluate", sweep).succeeded()


@pytest.mark.slow
def test_a_sweep_whose_data_has_changed_is_not_resumed(photos, worker_thread):
    arguments = (*images(photos), *QUICK, "search.trials=1", "out=sweep", "-m")
    tpuexp(*arguments).succeeded()
    save(photos / "red/0.jpg", photo("red", seed=77))
    tpuexp(*arguments).refused("a different experiment", "the data")


@pytest.mark.slow
def test_a_mistake_that_every_trial_would_meet_ends_the_sweep_and_frees_its_folder():
    grid = ("model=cnn,mlp", "model.width=4,8", "trainer=gpu")
    tpuexp(*grid, "out=sweep", "-m").refused("needs a GPU")
    assert not Path("sweep").exists()


@pytest.mark.slow
def test_the_backbone_sees_each_image_once_and_the_step_is_traced_once(plugins, own_cache):
    arguments = ("problem=flowers", f"problem.path={petals('petals')}", "model=counting")
    in_a_process(*arguments, "search.trials=6", "hparams.epochs=3", "out=sweep", "-m").succeeded()
    assert len(trials_of("sweep")) == 6 and result_of("sweep")["trials"]["complete"] >= 4
    mapped = json.loads(Path("sweep/ensemble/explanation.json").read_text())["saliency"]
    assert sum(map(int, Path("seen.txt").read_text().split())) == 36 + 12 + len(mapped)
    assert Path("traces.txt").read_text() == "x\n"


@pytest.mark.slow
def test_sampled_values_reach_the_model_and_a_trial_is_the_same_wherever_it_runs(worker_thread):
    grid = ("model=mlp", "hparams.epochs=1", "model.width=8,12", "hparams.dropout=0.2,0.4")
    tpuexp(*grid, "search.trials=20", "search.keep=4", "out=sweep", "-m").succeeded()
    assert states_of("sweep") == ["complete"] * 4
    for trial in trials_of("sweep"):
        layers = model_of(f"sweep/trials/{trial['number']}").layers
        assert next(x.units for x in layers if hasattr(x, "units")) == int(trial["model.width"])
        assert {x.rate for x in layers if hasattr(x, "rate")} == {float(trial["hparams.dropout"])}
    for number in (2, 3):  # the first on its network, and one that reuses it
        tpuexp(f"experiment=sweep/trials/{number}/config.yaml", f"out={number}").succeeded()
        assert have_same_weights(str(number), f"sweep/trials/{number}")


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["accuracy", "loss"])
def test_a_diverged_trial_ends_within_its_epoch_and_never_ranks(metric, worker_thread):
    rates = "hparams.learning_rate=1e30,0.01"
    tpuexp(
        "model=mlp", "hparams.epochs=2", rates, f"search.metric={metric}", "out=sweep", "-m"
    ).succeeded()
    assert [(t["state"], bool(t["value"])) for t in trials_of("sweep")] == [
        ("diverged", False),
        ("complete", True),
    ]
    assert history_of("sweep/trials/0") == []
    assert (result_of("sweep")["best_trial"], result_of("sweep")["metric"]) == (1, metric)


@pytest.mark.slow
def test_the_test_split_never_picks_a_trial(worker_thread):
    class_folders("photos/train")
    for number in range(3):  # every label is wrong, so the untrained model does better here
        save(f"photos/test/red/{number}.jpg", photo("blue", number))
    rates = "hparams.learning_rate=1e-20,0.01"
    ended = tpuexp(
        *images("photos"), "model=linear", rates, "search.metric=loss", "out=sweep", "-m"
    )
    untrained, trained = (result_of(f"sweep/trials/{n}")["metrics"]["test"]["loss"] for n in (0, 1))
    assert result_of("sweep")["params"] == {"hparams.learning_rate": 0.01}
    assert sorted([untrained, trained])[1] == result_of("sweep")["metrics"]["test"]["loss"]
    assert "On the test split" in ended.out


@pytest.mark.slow
def test_several_goals_give_a_front_and_a_broken_constraint_is_infeasible(worker_thread):
    goals = (
        "search.metric=[accuracy,parameters,latency_ms]",
        "search.constraints.parameters.max=5000",
    )
    grid = ("model=mlp", "model.depth=1", "hparams.epochs=3", "model.width=2,32,128")
    ended = tpuexp(*grid, *goals, "search.keep=1", "out=sweep", "-m").succeeded()
    trials, result = trials_of("sweep"), result_of("sweep")
    assert states_of("sweep") == ["complete", "complete", "infeasible"]
    assert [int(trial["parameters"]) for trial in trials] == [160, 2410, 9610]
    assert all(float(trial["latency_ms"]) > 0 for trial in trials)
    assert (result["pareto_front"], result["best_trial"]) == ([1, 0], 1)
    assert "Pareto front" in ended.out and "parameters is above 5000" in ended.out
    assert sorted(path.parent.name for path in Path("sweep").glob("trials/*/*.keras")) == ["0", "1"]


@pytest.mark.slow
def test_seeds_are_averaged_and_the_best_is_rerun_on_more(worker_thread):
    grid = ("seed=1,2", "hparams.learning_rate=0.001,0.02", "search.rerun_best=1")
    ended = tpuexp(*QUICK, *grid, "out=sweep", "-m").succeeded()
    scores = [result_of(f"sweep/trials/1/{run}")["value"] for run in ("", "seeds/2", "seeds/3")]
    (_, trial), result = trials_of("sweep"), result_of("sweep")
    assert len(set(scores)) > 1 and not Path("sweep/trials/0/seeds/3").exists()
    assert float(trial["value"]) == result["replicates"]["mean"] == statistics.mean(scores[:2])
    (rerun,) = result["reruns"]
    assert (rerun["mean"], rerun["std"]) == (statistics.mean(scores), statistics.stdev(scores))
    assert "on 3 of 3 seeds" in ended.out and "seed=1" in repeat_command(ended.out)


@pytest.mark.slow
def test_a_list_of_models_is_one_study_each_with_its_own_defaults(worker_thread):
    ended = tpuexp("model=linear,cnn", "hparams.epochs=2", "search.trials=1", "out=sweep", "-m")
    result = result_of("sweep")
    rates = {trial["study"]: trial["hparams.weight_decay"] for trial in trials_of("sweep")}
    assert rates == {"linear": "0.0001", "cnn": "0.01"}
    assert result["value"] == max(result_of(f"sweep/studies/{name}")["value"] for name in rates)
    assert ended.succeeded().out.count("Leaderboard") == 1
    assert f"model={result['best_study']}" in repeat_command(ended.out)
    tpuexp("predict", "sweep", "validation", "-o", "p.csv").succeeded()
    assert len(rows_of("p.csv")) == 359
    tpuexp("model=linear,mlp", "out=sweep", "-m").refused("a sweep over linear, cnn")
    tpuexp("model=linear", "out=sweep", "-m").refused("a sweep over linear, cnn")


@pytest.mark.slow
def test_a_list_of_problems_has_a_leaderboard_each_and_no_one_best(photos, worker_thread):
    Path("conf/problem").mkdir(parents=True)
    Path("conf/problem/mine.yaml").write_text(f"name: images\npath: {photos}\nimage_size: 8\n")
    ended = tpuexp("problem=digits,mine", *QUICK, "search.trials=1", "out=sweep", "-m").succeeded()
    assert ended.out.count("Leaderboard") == 2
    assert list(result_of("sweep")["studies"]) == ["digits", "mine"] and "value" not in result_of(
        "sweep"
    )
    tpuexp("evaluate", "sweep").refused("studies/digits", "studies/mine")
    tpuexp("evaluate", "sweep/studies/mine").succeeded()


@pytest.mark.slow
def test_a_problem_key_can_be_swept_and_a_sweep_can_start_from_another(photos, worker_thread):
    arguments = (*images(photos)[:2], *QUICK, "problem.image_size=8,12", "search=default")
    tpuexp(*arguments, "search.trials=4", "search.keep=4", "out=first", "-m").succeeded()
    for trial in trials_of("first"):
        size = model_of(f"first/trials/{trial['number']}").input.shape[1]
        assert size == int(trial["problem.image_size"])
    ended = tpuexp(*arguments, "search.trials=1", "search.start_from=first", "out=second", "-m")
    assert "Starting from 4 trials" in ended.succeeded().out
    assert result_of("second")["params"] == result_of("first")["params"]
    Path("first").rename("moved")
    tpuexp(*arguments, "search.trials=1", "search.start_from=first", "out=second", "-m").succeeded()
