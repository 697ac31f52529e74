import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tpuexp.config.hparams import HParams
from tpuexp.registry.features.scalar.category import Category


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 999), st.integers(3, 30), st.integers(1, 80), st.integers(1, 20))
def test_metrics_equal_scikit_learns_whatever_the_batches(seed, classes, examples, batch):
    random = np.random.default_rng(seed)
    truth = random.integers(0, classes, examples)
    targets = np.eye(classes)[truth]
    scores = random.normal(size=targets.shape) + targets
    scorer = Category(classes=list(range(classes))).scorer()
    for start in range(0, examples, batch):
        scorer.update(targets[start : start + batch], scores[start : start + batch])
    guess, macro = scores.argmax(axis=1), {"average": "macro", "zero_division": 0}
    assert scorer.result() == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, guess),
            "top5_accuracy": metrics.top_k_accuracy_score(
                truth, scores, k=5, labels=range(classes)
            ),
            "macro_f1": metrics.f1_score(truth, guess, **macro),
            "precision": metrics.precision_score(truth, guess, **macro),
            "recall": metrics.recall_score(truth, guess, **macro),
        }
    )


def test_label_smoothing_equals_keras():
    scores = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")
    targets = np.eye(4, dtype="float32")
    ours = Category(classes=list("abcd")).loss(targets, scores, 0.2)
    theirs = keras.losses.categorical_crossentropy(targets, scores, True, label_smoothing=0.2)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_class_weights_are_balanced_as_scikit_learn_does_or_given_by_name():
    category = Category(classes=[0, 1], names=["rose", "iris"], counts=[30, 10])
    assert category.class_weights(HParams(class_weights="balanced")) == pytest.approx([2 / 3, 2])
    common, rare = category.class_weights(HParams(class_weights="sqrt_balanced"))
    assert (rare / common, 3 * common + rare) == pytest.approx((3**0.5, 4))
    assert category.class_weights(HParams(class_weights={"iris": 5.0})) == [1, 5]
    assert category.class_weights(HParams(class_weights={"0": 2.0})) == [2, 1]
