"""The built-in metrics against scikit-learn's, with and without weights, batch by batch."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from sklearn import metrics as reference

from tpuexp import declare_feature

ROWS = 90
MACRO = {"average": "macro", "zero_division": 0}


@pytest.fixture(params=[None, 1e-9, 1e9], ids=["unweighted", "tiny weights", "huge weights"])
def weights(request):
    drawn = np.random.default_rng(1).exponential(size=ROWS) * (np.arange(ROWS) % 7 > 0)
    return request.param and drawn * request.param


def check(output, targets, scores, weights, expected):
    scorer = output._full_scorer(weighted=weights is not None)
    for rows in np.split(np.arange(ROWS), [1, 40]):
        scorer.update(targets[rows], scores[rows], None if weights is None else weights[rows])
    wanted = {name: metric(sample_weight=weights) for name, metric in expected.items()}
    assert scorer.result() == pytest.approx(wanted, rel=1e-5)


def output_of(settings, **fitted):
    return replace(declare_feature("output", "y", settings), **fitted)


def test_a_binary_output(weights):
    random = np.random.default_rng(0)
    truth = (random.random(ROWS) < 0.3).astype(int)
    margins = (truth + random.normal(size=ROWS)).round(1)  # with ties
    scores, guess = np.column_stack([0 * margins, margins]), margins > 0
    added = ["average_precision", "balanced_accuracy"]
    expected = {
        "auc": partial(reference.roc_auc_score, truth, margins),
        "average_precision": partial(reference.average_precision_score, truth, margins),
        "macro_f1": partial(reference.f1_score, truth, guess, **MACRO),
    }
    for name in ("accuracy", "balanced_accuracy", "f1", "precision", "recall"):
        expected[name] = partial(getattr(reference, f"{name}_score"), truth, guess)
    output = output_of({"type": "binary", "metrics": added}, classes=["no", "yes"])
    check(output, np.eye(2)[truth], scores, weights, expected)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_a_category_with_a_class_that_is_only_predicted_and_one_that_weighs_nothing(weights):
    random = np.random.default_rng(0)
    truth = random.integers(6, size=ROWS)
    truth[0] = 7
    scores = np.eye(8)[truth] + random.normal(size=(ROWS, 8)) - 9 * (np.arange(8) == 7)
    guess = scores.argmax(axis=1)
    expected = {
        "accuracy": partial(reference.accuracy_score, truth, guess),
        "balanced_accuracy": partial(reference.balanced_accuracy_score, truth, guess),
        "top5_accuracy": partial(
            reference.top_k_accuracy_score, truth, scores, k=5, labels=range(8)
        ),
        "micro_f1": partial(reference.f1_score, truth, guess, average="micro"),
        "macro_f1": partial(reference.f1_score, truth, guess, **MACRO),
        "precision": partial(reference.precision_score, truth, guess, **MACRO),
        "recall": partial(reference.recall_score, truth, guess, **MACRO),
    }
    settings = {"type": "category", "metrics": ["balanced_accuracy", "micro_f1"]}
    check(output_of(settings, classes=list(range(8))), np.eye(8)[truth], scores, weights, expected)


def test_a_set(weights):
    random = np.random.default_rng(0)
    truth = (random.random((ROWS, 3)) < 0.4).astype(int)
    scores = truth - 0.5 + random.normal(size=(ROWS, 3))
    pair = truth, scores > 0
    expected = {
        "accuracy": partial(reference.accuracy_score, *pair),
        "micro_f1": partial(reference.f1_score, *pair, average="micro"),
        "macro_f1": partial(reference.f1_score, *pair, **MACRO),
        "jaccard": partial(reference.jaccard_score, *pair, average="samples", zero_division=1),
    }
    output = output_of({"type": "set"}, vocabulary=list("abc"))
    check(output, np.pad(truth, ((0, 0), (0, 1))), scores, weights, expected)


@pytest.mark.parametrize("transform", ["none", "log1p"])
def test_a_number_in_its_own_units(weights, transform):
    random = np.random.default_rng(0)
    truth = random.poisson(random.exponential(3, ROWS)).astype(float)
    pair = truth, truth * random.uniform(0.5, 2, ROWS) + 0.3
    expected = {
        "rmse": partial(reference.root_mean_squared_error, *pair),
        "mae": partial(reference.mean_absolute_error, *pair),
        "r2": partial(reference.r2_score, *pair),
        "rmsle": partial(reference.root_mean_squared_log_error, *pair),
        "poisson_deviance": partial(reference.mean_poisson_deviance, *pair),
        "pinball": partial(reference.mean_pinball_loss, *pair, alpha=0.8),
    }
    settings = {"transform": transform, "metrics": ["rmsle", "poisson_deviance"]}
    settings |= {"type": "number", "loss": "quantile", "loss_level": 0.8}
    output = output_of(settings, means=[2.0], deviations=[4.0])
    scaled = np.log1p(pair) if transform == "log1p" else np.array(pair)
    values, scores = np.float32((scaled[..., None] - 2) / 4)
    check(output, np.stack([values, 1 + 0 * values], -1), scores, weights, expected)
