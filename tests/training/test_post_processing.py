"""A threshold and a calibration, from the run that fits them to all that predicts with them."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import f1_score, log_loss, precision_recall_curve

from commands import history_of, model_of, prepared, result_of, rows_of, tpuexp
from made_tables import save_table, table

Y = "problem.features.y"
ROWS = (*table("rows.csv", "y"), "problem.test_path=new.csv")
LINEAR = ("model=linear", "problem.features.x.encoder=standard", "hparams.learning_rate=0.1")
SMALL = (*LINEAR, "hparams.epochs=4", "hparams.batch_size=32")
BOTH = (f"{Y}.threshold=f1", f"{Y}.calibration=true", "hparams.class_weights=balanced")


def save_rare(file, count, *, shuffled=False):
    """About one row in eight is positive, and few have a probability above 0.5."""
    random = np.random.default_rng(count)
    inputs = random.normal(size=count).round(3)
    truth = random.random(count) < expit(1.2 * inputs - 2.4)
    truth = random.permutation(truth) if shuffled else truth
    save_table(file, [{"x": x, "y": int(y)} for x, y in zip(inputs, truth, strict=True)])
    return truth


@pytest.fixture(autouse=True)
def truth():
    save_rare("rows.csv", 600)
    return save_rare("new.csv", 400)


def predicted(run, *data):
    tpuexp("predict", run, *data, "--probabilities", "-o", "out.csv").succeeded()
    return read_predictions("out.csv")


def read_predictions(file):
    columns = ([float(row[key]) for row in rows_of(file)] for key in ("y", "probability_1"))
    return tuple(map(np.array, columns))


def evaluated(*arguments):
    return json.loads(tpuexp("evaluate", *arguments, "--json").succeeded().out)["metrics"]


def check_follows_its_threshold(run, truth):
    """Return the threshold, and the classes and probabilities for the test file."""
    result = result_of(run)
    threshold = result["fitted_on_validation"]["y"]["threshold"]
    classes, probabilities = predicted(run, "new.csv")
    assert (classes == (probabilities > threshold)).all()
    assert (classes != (probabilities > 0.5)).any()
    assert probabilities.mean() == pytest.approx(truth.mean(), abs=0.05)
    expected = {"f1": f1_score(truth, classes), "loss": log_loss(truth, probabilities)}
    assert {n: result["metrics"]["test"][n] for n in expected} == pytest.approx(expected, 1e-4)
    assert evaluated(run) == pytest.approx(result["metrics"]["validation"], 1e-4)
    return threshold, classes, probabilities


@pytest.mark.slow
def test_a_run_is_calibrated_and_predicts_at_the_threshold_that_it_chose(truth):
    ended = tpuexp(*ROWS, *SMALL, *BOTH, "problem.metric=f1", "out=run").succeeded()
    threshold, *_ = check_follows_its_threshold("run", truth)
    assert f"Chose the threshold {threshold} for y" in ended.out
    assert "used the validation predictions" in ended.out
    result = result_of("run")
    assert result["fitted_on_validation"]["y"]["calibration"]["shift"] < -1  # the class weights'
    # Each epoch was scored at its own best threshold, which calibration moves but does not better.
    assert result["value"] == max(row["validation"]["f1"] for row in history_of("run"))
    confusion = json.loads(Path("run/findings.json").read_text())["outputs"]["y"]["confusion"]
    right = sum(count for true, guess, count in confusion if true == guess)
    assert right / 120 == pytest.approx(result["metrics"]["validation"]["accuracy"])


def test_the_keys_prepare_no_new_shards_and_a_number_is_followed_as_it_is():
    plain, data = prepared(*ROWS), prepared(*ROWS, f"{Y}.threshold=0.2", f"{Y}.calibration=true")
    assert (plain.key, plain.digest) == (data.key, data.digest)
    scores = np.log(np.float32([[0.81, 0.19], [0.79, 0.21]]))
    assert data.features.outputs["y"].decode(scores) == ["0", "1"]
    assert plain.features.outputs["y"].decode(scores) == ["0", "0"]


def test_what_cannot_be_fitted_is_refused_before_training():
    tpuexp(*ROWS, f"{Y}.threshold=auc").refused("balanced_accuracy", "above 0")
    tpuexp(*ROWS, *BOTH, "problem.train_on_validation=true").refused("leaves nothing")


@pytest.mark.extras
def test_every_export_gives_the_same_classes(truth):
    import onnxruntime
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    tpuexp(*ROWS, *SMALL, *BOTH, "out=run").succeeded()
    classes, probabilities = predicted("run", "new.csv")
    for kind in ("onnx", "litert", "savedmodel"):
        tpuexp("export", "run", "--format", kind, "-o", kind).succeeded()
    described = json.loads(Path("onnx.json").read_text())
    x, raw = described["features"]["inputs"]["x"], [float(r["x"]) for r in rows_of("new.csv")]
    pairs = np.float32([[(value - x["median"]) / x["scale"], 1] for value in raw])
    lite = Interpreter("litert").get_signature_runner()
    saved = tf.saved_model.load("savedmodel")
    served = saved.signatures["serving_default"](x=tf.constant(raw, tf.float64))
    assert served["y"].numpy().astype(int).tolist() == classes.tolist()
    for found in (
        onnxruntime.InferenceSession("onnx").run(None, {"x": pairs})[0],
        np.concatenate([lite(x=pair[None])["y"] for pair in pairs]),
        served["probabilities"].numpy(),
        np.asarray(model_of("run")(pairs)),
    ):
        np.testing.assert_allclose(found[:, 1], probabilities, atol=1e-5)
        assert ((found[:, 1] > described["outputs"]["y"]["threshold"]) == classes).all()


@pytest.mark.slow
def test_folds_fit_out_of_fold_and_an_ensemble_fits_its_own(truth):
    for seed in (0, 1):
        tpuexp(*ROWS, *SMALL, *BOTH, "problem.folds=2", f"seed={seed}", f"out=r{seed}").succeeded()
    classes, probabilities = read_predictions("r0/out_of_fold.csv")
    labels = [int(row["y"]) for row in rows_of("rows.csv")]
    precision, recall, _ = precision_recall_curve(labels, probabilities)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    assert f1_score(labels, classes) == pytest.approx(best)
    assert result_of("r0")["metrics"]["validation"]["f1"] == pytest.approx(best)

    ended = tpuexp("ensemble", "r0", "r1", "-o", "both").succeeded()
    assert "used the out-of-fold predictions" in ended.out
    check_follows_its_threshold("both", truth)


@pytest.mark.slow
def test_the_test_split_has_no_say_so_shuffled_labels_score_chance_on_it():
    save_rare("rows.csv", 200, shuffled=True)
    save_rare("many.csv", 3000, shuffled=True)
    command = (*ROWS, *SMALL, f"{Y}.threshold=balanced_accuracy", f"{Y}.calibration=true")
    tpuexp(*command, "problem.metric=balanced_accuracy", "out=few").succeeded()
    again = ("problem.metric=balanced_accuracy", "problem.test_path=many.csv", "out=many")
    tpuexp(*(part for part in command if "test_path" not in part), *again).succeeded()
    few, many = result_of("few"), result_of("many")
    assert few["fitted_on_validation"] == many["fitted_on_validation"]
    assert many["value"] > 0.55
    assert many["metrics"]["test"]["balanced_accuracy"] == pytest.approx(0.5, abs=0.04)


@pytest.mark.slow
def test_a_category_gets_a_temperature_and_can_be_trained_on():
    digits = ("model=linear", "hparams.epochs=1")
    tpuexp(*digits, "problem.features.label.calibration=true", "out=run").succeeded()
    after, before = result_of("run")["metrics"]["validation"], history_of("run")[0]["validation"]
    assert after["accuracy"] == before["accuracy"]
    assert evaluated("run")["loss"] == pytest.approx(after["loss"], 1e-4)
    assert after["loss"] < before["loss"]
    tpuexp(*digits, "hparams.initial_weights=run", "out=more").succeeded()
    assert result_of("more")["fitted_on_validation"] != result_of("run")["fitted_on_validation"]
