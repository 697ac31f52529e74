"""`problem.sample_weight`, from the column to the loss and the metrics."""

import json
import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from tpuexp import Learner, Metric, register
from tpuexp.config.hparams import Augmentation
from tpuexp.data.batches import TrainingBatches

from commands import in_a_process, losses_of, prepared, result_of, rows_of, tpuexp
from forks import ON_JAX
from made_tables import save_table, table

WEIGHTED = (*table("rows.csv", "y"), "problem.sample_weight=w")
SMALL = ("model=linear", "hparams.epochs=6", "hparams.batch_size=16", "hparams.learning_rate=0.05")


def rows(count=100, scale=1.0):
    """Most rows say that y follows x, but those that say the opposite weigh far more."""
    made = []
    for number, x in enumerate(np.random.default_rng(count).normal(size=count).round(3)):
        is_heavy = number % 4 == 0
        weight = (30 + number % 3 if is_heavy else number % 3) * scale
        made.append({"id": f"r{number}", "x": x, "w": weight, "y": int((x > 0) != is_heavy)})
    return made


def without(name, made):
    return [{key: value for key, value in row.items() if key != name} for row in made]


@pytest.mark.slow
def test_the_heavy_rows_decide_what_is_learned_and_how_it_is_scored():
    save_table("rows.csv", rows())
    new = rows(50)
    save_table("new.csv", new)
    save_table("bare.csv", without("w", new))
    tpuexp(*WEIGHTED, *SMALL, "problem.test_path=new.csv", "out=run").succeeded()

    tpuexp("predict", "run", "bare.csv", "--probabilities", "-o", "out.csv").succeeded()
    found = [float(row["probability_1"]) for row in rows_of("out.csv")]
    truth, weights = [row["y"] for row in new], [row["w"] for row in new]
    expected = {
        "auc": roc_auc_score(truth, found, sample_weight=weights),
        "accuracy": accuracy_score(truth, np.round(found), sample_weight=weights),
        "loss": log_loss(truth, found, sample_weight=weights),
    }
    assert expected["auc"] > 0.7 > 0.5 > roc_auc_score(truth, found)
    evaluated = json.loads(tpuexp("evaluate", "run", "new.csv", "--json").succeeded().out)
    for metrics in (result_of("run")["metrics"]["test"], evaluated["metrics"]):
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)

    ended = tpuexp("evaluate", "run", "bare.csv", "--json").succeeded()
    assert "bare.csv has no w, so its metrics weigh all rows equally" in ended.err
    assert json.loads(ended.out)["metrics"]["auc"] == pytest.approx(roc_auc_score(truth, found))


def test_a_row_s_share_of_the_loss_follows_its_weight_even_at_a_scale_beyond_float32():
    save_table("rows.csv", rows(scale=1e-60))
    data = prepared(*WEIGHTED, "problem.drop_duplicates=true")
    assert list(data.features.inputs) == ["x"]
    split = data.splits["train"].joined(data.splits["validation"])
    batch = TrainingBatches(split, split.examples, Augmentation(), {}).batch_at(0, 0)
    weight_of = {row["id"]: row["w"] for row in rows()}
    weights = np.array([weight_of[name.decode()] for name in batch["ids"].numpy()])
    np.testing.assert_allclose(batch["weights"]["y"], weights / weights.sum(), rtol=1e-5)


@pytest.mark.parametrize(
    ("cell", "words"),
    [("-2", "is '-2' at"), ("", "is missing at"), ("inf", "is 'inf' at"), ("heavy", "no")],
)
def test_an_unusable_weight_is_refused_with_its_line(cell, words):
    made = rows()
    made[7]["w"] = cell
    save_table("rows.csv", made)
    tpuexp("prepare", *WEIGHTED).refused(words, "line 9 of rows.csv", "0 or more")


def test_a_row_without_a_label_needs_no_weight():
    save_table("rows.csv", [*rows(), {"id": "late", "x": 1, "w": "", "y": ""}])
    assert prepared(*WEIGHTED).skipped == 1


def test_weights_that_cannot_be_used_are_refused():
    save_table("rows.csv", rows(scale=0))
    save_table("bare.csv", without("w", rows()))
    tpuexp("prepare", *WEIGHTED).refused("add up to 0")
    tpuexp("prepare", *WEIGHTED, "problem.validation_path=bare.csv").refused("bare.csv has no w")
    tpuexp("prepare", *WEIGHTED, "problem.inputs=[x,w]").refused("also in problem.inputs")


@pytest.mark.slow
@pytest.mark.usefixtures("scratch_registry")
def test_a_plugin_gets_the_weights_if_it_asks_and_never_ignores_them_silently():
    seen = {}

    @register("plain")
    class Plain(Metric):
        def compute(self, targets, scores):
            return 0.0

    @register("heaviest")
    class Heaviest(Metric):
        def compute(self, targets, scores, sample_weight=None):
            return sample_weight.max()

    @register("untrained")
    class Untrained(Learner):
        asks: bool = True

        def fit(self, data, run):
            import keras

            if self.asks:
                seen.update(
                    weights=data.weights("train", "y"), targets=data.arrays("train")[1]["y"]
                )
            return {"y": keras.layers.Dense(2)(data.inputs["x"])}

    save_table("rows.csv", [row | {"w": 10 + 30 * row["y"]} for row in rows()])
    command = (*WEIGHTED, "model=untrained")
    tpuexp(*command, "problem.features.y.metrics=plain").refused("Plain.compute takes no weights")
    ended = tpuexp(*command, "problem.features.y.metrics=heaviest", "out=run").succeeded()
    assert result_of("run")["metrics"]["validation"]["heaviest"] == 40
    weights = seen["targets"] @ [10, 40]
    np.testing.assert_allclose(seen["weights"], weights / weights.mean(), rtol=1e-6)
    warning = "ignores problem.sample_weight"
    assert warning not in ended.out
    assert warning in tpuexp(*command, "model.asks=false").succeeded().out


@pytest.mark.extras
def test_a_query_has_weights_too():
    with closing(sqlite3.connect("rows.db")) as database, database:
        database.execute("CREATE TABLE t (id TEXT, x REAL, w REAL, y INTEGER)")
        made = [row | {"x": float(row["x"])} for row in rows()]
        database.executemany("INSERT INTO t VALUES (:id, :x, :w, :y)", made)
    query = "problem.query=SELECT * FROM t"
    data = prepared(*table("sqlite:///rows.db", "y"), query, "problem.sample_weight=W")
    assert list(data.features.inputs) == ["x"]
    total = sum(split.total_weight for split in data.splits.values())
    assert total == sum(row["w"] for row in made)


@pytest.mark.extras
@pytest.mark.forks
def test_jax_weighs_the_rows_too():
    save_table("rows.csv", rows())
    jax = ("trainer=jax", "trainer.devices=2", "out=run")
    in_a_process(*WEIGHTED, *SMALL, *jax, env=os.environ | ON_JAX).succeeded()
    assert result_of("run")["value"] > 0.7
    assert losses_of("run")[-1][1] < 0.6
