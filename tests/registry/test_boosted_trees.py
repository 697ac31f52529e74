"""`model=boosted_trees`, through the commands."""

import json
import os
import signal

import numpy as np
import pytest

from tpuexp.core import events

from commands import in_a_process, result_of, rows_of, tpuexp, trials_of
from forks import ON_JAX
from made_tables import mixed_rows, save_table, table

pytestmark = pytest.mark.forks

TREES = "model=boosted_trees", "model.learning_rate=0.3", "model.num_iterations=30"
INPUTS = "problem.inputs=[size,colour,member,day,tags,point,history]"


def metrics_of(folder):
    return result_of(folder)["metrics"]["validation"]


def coded_rows(count):
    """Whether a row is granted depends on its pair of codes, of which one looks like a number."""
    random = np.random.default_rng(0)
    odds = random.normal(size=(40, 40)) + random.normal(size=40) / 2
    codes = random.integers(40, size=(count, 2))
    codes[:, 1] = (codes[:, 0] + codes[:, 1] // 4) % 40
    return [
        {
            "user": f"user {user}",
            "door": 70_000 + 7 * door,
            "floor": random.choice(["a", "b", "c", ""]),
            "hour": round(random.uniform(0, 24), 1) if random.random() < 0.9 else "",
            "granted": int(odds[user, door] > 0),
        }
        for user, door in codes
    ]


@pytest.fixture(scope="module")
def coded_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coded")
    rows = coded_rows(1800)
    save_table(folder / "new.csv", [*rows[1700:], dict.fromkeys(rows[0], "") | {"user": "new"}])
    data = table(save_table(folder / "t.csv", rows[:1700]), "granted")
    return folder, tpuexp(*data, *TREES, f"out={folder}/run").succeeded().out


def probabilities(run, data):
    tpuexp("predict", run, data, "--probabilities", "-o", "p.csv").succeeded()
    return np.array([float(row["probability_1"]) for row in rows_of("p.csv")])


def test_pairs_of_codes_are_learned_through_their_statistics(coded_run):
    folder, printed = coded_run
    assert "target statistics of 2 columns" in printed
    assert result_of(folder / "run")["value"] > 0.93
    evaluated = json.loads(tpuexp("evaluate", folder / "run", "--json").succeeded().out)
    assert evaluated["metrics"] == pytest.approx(metrics_of(folder / "run"), abs=1e-6)


@pytest.mark.slow
def test_every_type_of_input_and_output_with_some_labels_missing():
    rows = mixed_rows(400)
    for number, row in enumerate(rows):
        row["kind"] = row["colour"] if row["size"] else "unsized"
        row["is_early"] = str(row["day"].isoweekday() <= 3)
        row["price" if number % 2 else "kind"] = ""  # no row has every label
    data = table(save_table("t.csv", rows), "[price,labels,mirror,kind,is_early]")
    tpuexp(*data, INPUTS, *TREES, "out=run").succeeded()
    metrics = metrics_of("run")
    for name in ("price/r2", "mirror/r2", "labels/micro_f1", "kind/accuracy", "is_early/auc"):
        assert metrics[name] > 0.85, name


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "most"), [("mse", 1), ("mae", 5)])  # mae is on a log scale
def test_a_forecast_follows_a_trend_beyond_its_training_data(loss, most):
    days = np.datetime64("2024-01-01") + np.arange(250)
    rows = [{"day": day, "sales": 3 * at + 20 * (at % 7 == 0)} for at, day in enumerate(days)]
    data = f"problem.path={save_table('t.csv', rows)}", "problem.target=sales"
    keys = "problem.horizon=2", f"problem.features.sales.loss={loss}"
    tpuexp("problem=forecast", *data, *keys, *TREES, "out=run").succeeded()
    assert metrics_of("run")["rmse"] < most  # the last value of training is 150 below the end


def test_what_trees_cannot_do_is_refused_by_name():
    path = save_table("t.csv", mixed_rows(60))
    tpuexp(*table(path, "price"), "problem.inputs=[review]", *TREES).refused("text", "mlp")
    weighted = *table(path, "liked"), INPUTS, "hparams.class_weights={Jein:2}"
    tpuexp(*weighted, *TREES).refused("Jein")
    generated = *table(path, "review"), "problem.features.review.type=text", INPUTS
    tpuexp(*generated, *TREES).refused("boosted_trees", "text")


@pytest.mark.slow
def test_the_seed_the_class_weights_and_the_validation_rows_reach_the_trees():
    random = np.random.default_rng(0)
    rows = [{"x": x, "y": int(x + random.normal() > 1.5)} for x in random.normal(size=500)]

    def fitted(out, *overrides):
        data = table(save_table("t.csv", rows), "y")
        ended = tpuexp(*data, *TREES, *overrides, f"out={out}").succeeded()
        assert "ignores" not in ended.out + ended.err
        return metrics_of(out)

    plain = fitted("plain")
    assert fitted("again") == plain != fitted("seeded", "seed=1")
    assert fitted("weighted", "hparams.class_weights=balanced")["recall"] > plain["recall"] + 0.2
    assert fitted("all", "problem.train_on_validation=true")["loss"] < 0.9 * plain["loss"]


@pytest.mark.slow
def test_a_tiny_table_and_a_vector_with_an_item_that_is_always_missing():
    rows = [{"x": 0.5 + number % 2, "y": f"{number % 2} nan"} for number in range(12)]
    data = *table(save_table("t.csv", rows), "y"), "problem.features.y.type=vector"
    tpuexp(*data, *TREES, "model.bagging_fraction=0.01", "out=run").succeeded()
    assert metrics_of("run")["rmse"] == pytest.approx(0.6)  # that of the mean, as no split fits


def test_ctrl_c_stops_the_boosting():
    rounds = []

    def interrupt(event):
        if isinstance(event, events.Progress) and event.unit == "rounds":
            rounds.append(event.done)
            if event.done == 3 and not event.ended:
                os.kill(os.getpid(), signal.SIGINT)

    data = table(save_table("t.csv", mixed_rows(60)), "price")
    with events.listening(interrupt):
        assert tpuexp(*data, "problem.inputs=[size]", *TREES, "out=run").code == 130
    assert max(rounds) == 3 and result_of("run")["status"] == "interrupted"


@pytest.mark.slow
def test_the_rarest_codes_count_also_in_an_ensemble_with_a_network():
    sides = np.random.default_rng(0).integers(2, size=400)
    rows = [{"user": f"u{number % 400}", "y": sides[number % 400]} for number in range(800)]
    data = *table(save_table("t.csv", rows), "y"), "problem.features.user.type=category"
    tpuexp(*data, *TREES, "out=trees").succeeded()
    tpuexp(*data, "model=linear", "hparams.epochs=1", "out=linear").succeeded()
    tpuexp("ensemble", "linear", "trees", "-o", "both").succeeded()
    evaluated = json.loads(tpuexp("evaluate", "both", "--json").succeeded().out)
    assert evaluated["metrics"]["auc"] >= result_of("trees")["value"] - 1e-6 > 0.9


@pytest.mark.slow
def test_a_bare_sweep_searches_the_trees_own_keys(worker_thread):
    data = table(save_table("t.csv", mixed_rows(100)), "price")
    options = "model.num_iterations=5", "search.trials=2", "problem.inputs=[point]"
    tpuexp(*data, "model=boosted_trees", *options, "-m", "out=sweep").succeeded()
    assert [trial["state"] for trial in trials_of("sweep")] == ["complete"] * 2
    assert len({trial["model.num_leaves"] for trial in trials_of("sweep")}) == 2


@pytest.mark.extras
@pytest.mark.parametrize("kind", ["savedmodel", "onnx", "litert"])
def test_an_export_gives_the_runs_answers(coded_run, kind):
    from tpuexp.deploy.serving.service import service_loader

    folder, _ = coded_run
    tpuexp("export", folder / "run", "--format", kind, "-o", "exported").succeeded()
    rows = [{k: v or None for k, v in row.items()} for row in rows_of(folder / "new.csv")]
    service = service_loader("exported", "auto", 32)()
    served = service.predict(service.parse(rows, map(str, range(len(rows)))))
    found = [answer["probabilities"][1] for answer in served]
    assert found == pytest.approx(probabilities(folder / "run", folder / "new.csv"), abs=1e-5)


@pytest.mark.extras
def test_jax_fits_the_same_trees(coded_run):
    folder, _ = coded_run
    data = *table(folder / "t.csv", "granted"), "trainer=jax", "trainer.devices=2"
    in_a_process(*data, *TREES, "out=run", env=os.environ | ON_JAX).succeeded()
    assert metrics_of("run") == pytest.approx(metrics_of(folder / "run"), abs=1e-5)
