"""What is fitted to held-out scores, on arrays. test_post_processing.py follows it through runs."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import metrics as reference

from tpuexp.evaluation.calibration import fit_calibration
from tpuexp.evaluation.thresholds import best_threshold

REFERENCES = {
    "f1": reference.f1_score,
    "macro_f1": partial(reference.f1_score, average="macro"),
    "balanced_accuracy": reference.balanced_accuracy_score,
    "accuracy": reference.accuracy_score,
}
EXAMPLE = st.tuples(st.integers(-3, 3), st.integers(0, 1), st.sampled_from([0.5, 1, 7]))


def as_scores(log_odds):
    return np.column_stack([-log_odds / 2, log_odds / 2]).astype(np.float32)


@settings(max_examples=25)
@given(st.sampled_from(list(REFERENCES)), st.lists(EXAMPLE, max_size=12))
def test_no_threshold_beats_the_chosen_one(metric, examples):
    log_odds, truth, weights = map(np.array, zip((1, 0, 1), (-2, 1, 1), *examples, strict=True))
    chosen = best_threshold(metric, np.eye(2)[truth], as_scores(log_odds), weights)

    def value(threshold):
        return REFERENCES[metric](truth, expit(log_odds) > threshold, sample_weight=weights)

    assert 0 < chosen < 1
    assert value(chosen) == pytest.approx(max(map(value, expit(np.arange(-3.5, 4)))))


def test_a_threshold_is_a_short_number_that_an_export_can_tell_from_1():
    targets, weights = np.eye(2)[[0, 0, 1]], np.ones(3)
    assert best_threshold("f1", targets, as_scores(np.array([-9, -3, -1])), weights) == 0.1
    assert best_threshold("f1", targets, as_scores(np.array([-99, -21, -20])), weights) == 1e-9
    assert np.float32(best_threshold("f1", targets, as_scores(np.array([1, 50, 90])), weights)) < 1


def test_platt_scaling_undoes_overconfidence_and_a_shift_and_follows_the_weights():
    random = np.random.default_rng(0)
    log_odds = random.normal(-2, 2, 20_000)
    truth = (random.random(20_000) < expit(log_odds)).astype(int)
    targets, scores = np.eye(2)[truth], as_scores(2 * log_odds + 3)
    found = fit_calibration("platt", targets, scores, np.ones(20_000))
    assert (found.scale, found.shift) == pytest.approx((0.5, -1.5), rel=0.06)
    assert softmax(found.apply(scores), axis=1)[:, 1].mean() == pytest.approx(truth.mean(), 0.01)
    weighted = fit_calibration("platt", targets, scores, 1e-9 * (1 + 3 * truth))
    assert weighted.shift - found.shift == pytest.approx(np.log(4), abs=0.05)


def test_a_temperature_is_found_and_keeps_the_classes():
    random = np.random.default_rng(0)
    logits = random.normal(size=(5000, 4))
    truth = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    found = fit_calibration("temperature", np.eye(4)[truth], 3 * logits, np.ones(5000))
    assert (found.scale, found.shift) == pytest.approx((1 / 3, 0), rel=0.06)


@pytest.mark.parametrize("method", ["platt", "temperature"])
def test_neither_a_perfect_nor_a_reversed_model_is_taken_to_extremes(method):
    targets, scores = np.eye(2)[[0, 1] * 10], as_scores(np.array([-1, 1] * 10))
    perfect = fit_calibration(method, targets, scores, np.ones(20))
    assert 0.9 < softmax(perfect.apply(scores), axis=1).max() < 0.96
    assert fit_calibration(method, targets, -scores, np.ones(20)).scale > 0
