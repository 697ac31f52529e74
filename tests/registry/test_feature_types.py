import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tpuexp import UnusableValue, declare_feature
from tpuexp.registry.features.floats import as_float_list
from tpuexp.registry.features.sequence.tokens import END

SEEDS = st.integers(0, 999)


def stored_array(feature, values):
    stored = feature.store_all(values)
    stored = pa.array([feature.store(value) for value in values]) if stored is None else stored
    return stored.cast(pa.binary())


def fitted(role, values, pieces=1, **settings):
    """As preparing does it: a summary of each piece, through JSON."""
    feature, summary = declare_feature(role, "x", settings), None
    for piece in np.array_split(np.arange(len(values)), pieces):
        own = feature.summarize(stored_array(feature, [values[row] for row in piece]))
        own = json.loads(json.dumps(own))
        summary = own if summary is None else feature.merge(summary, own)
    return feature.fit(summary)


def parsed(feature, values):
    import tensorflow as tf

    return feature.parse(tf.constant(stored_array(feature, values).to_pylist())).numpy()


def scored(feature, targets, scores):
    scorer = feature.scorer()
    for start in range(0, len(targets), 7):
        scorer.update(targets[start : start + 7], scores[start : start + 7])
    return scorer.result()


@given(SEEDS)
def test_binary_metrics_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    truth = np.r_[0, 1, random.integers(0, 2, 40)]
    margins = (random.normal(size=42) + truth).round(1) + 0.01
    feature = fitted("output", ["no", "yes"], type="binary")
    assert scored(feature, np.eye(2)[truth], np.c_[0 * margins, margins]) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, margins > 0),
            "auc": metrics.roc_auc_score(truth, margins),
            "f1": metrics.f1_score(truth, margins > 0),
            "precision": metrics.precision_score(truth, margins > 0),
            "recall": metrics.recall_score(truth, margins > 0),
            "macro_f1": metrics.f1_score(truth, margins > 0, average="macro"),
        }
    )


@pytest.mark.parametrize(
    ("values", "settings", "classes"),
    [
        (["Yes", "yes", "Yes", "NO"], {}, ["NO", "Yes"]),
        (["1", "1.0", "1", "0"], {}, ["0", "1"]),
        (["ham", "ham", "alarm"], {}, ["ham", "alarm"]),
        (["ham", "ham", "alarm"], {"positive": "ham"}, ["alarm", "ham"]),
        (["yes", "no"], {"positive": False}, ["yes", "no"]),
    ],
)
def test_the_positive_class_is_the_true_the_rarer_or_the_named_one(values, settings, classes):
    assert fitted("output", values, type="binary", **settings).classes == classes


def test_a_class_that_training_never_saw_is_a_miss():
    feature = fitted("output", ["a", "b", "c"], type="category")
    result = scored(feature, parsed(feature, ["a", "zebra"]), np.array([[1.0, 0, 0]] * 2))
    assert result["accuracy"] == result["top5_accuracy"] == 0.5


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1.7e12, 1000), (0, 1e-9)])
def test_regression_metrics_equal_scikit_learns_at_any_scale(offset, scale):
    random = np.random.default_rng(0)
    train, truth = offset + scale * random.normal(size=(2, 50))
    feature = fitted("output", list(train), pieces=3, type="number")
    assert feature.deviations == pytest.approx([train.std()])
    targets = parsed(feature, list(truth))
    scores = (targets[..., 0] + random.normal(0, 0.5, (50, 1))).astype("float32")
    guess = feature.decode(scores)
    assert scored(feature, targets, scores) == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(truth, guess),
            "mae": metrics.mean_absolute_error(truth, guess),
            "r2": metrics.r2_score(truth, guess),
        },
        rel=1e-3,
        abs=0,
    )


@pytest.mark.filterwarnings("ignore")
@given(SEEDS)
def test_set_metrics_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    truth, scores = random.random((30, 4)) < 0.4, random.normal(size=(30, 4))
    feature = fitted("output", ["a b c d"], type="set")
    assert scored(feature, np.c_[truth, np.zeros(30)], scores) == pytest.approx(
        {
            "micro_f1": metrics.f1_score(truth, scores > 0, average="micro"),
            "macro_f1": metrics.f1_score(truth, scores > 0, average="macro"),
            "jaccard": metrics.jaccard_score(truth, scores > 0, average="samples", zero_division=1),
            "accuracy": metrics.accuracy_score(truth, scores > 0),
        }
    )


def test_a_truncated_target_an_unknown_token_and_a_token_too_many_are_all_wrong():
    feature = fitted("output", ["a b c"], type="sequence", length=2)
    targets = parsed(feature, ["a b", "a b c", "a z", "a"])
    written = parsed(feature, ["a b", "a b c", "a b", "a b"])
    assert targets[0, -1] == END and END not in targets[1]
    assert scored(feature, targets, written) == {
        "sequence_accuracy": 1 / 4,
        "token_accuracy": 7 / 9,
    }


@given(
    st.text(st.characters(exclude_categories=("Cs", "Cc"))),
    st.sampled_from(["words", "characters"]),
)
def test_text_comes_back_as_it_was_written_except_for_runs_of_space(text, tokens):
    feature = declare_feature("output", "x", {"type": "text", "tokens": tokens})
    *pieces, _ = feature.store(text).decode().split("\x1f")
    assert feature.detokenize(pieces) == " ".join(text.split())


def test_text_is_split_into_words_in_any_script():
    feature = fitted("input", ["Café, cafe\u0301! 東京 नमस्ते 0791234567"], type="text", min_count=1)
    expected = {"cafe\u0301", ",", "!", "東", "京", "नमस्ते", "00000"}
    assert set(feature.vocabulary) == expected


@given(SEEDS, st.integers(1, 9))
def test_a_numbers_quantiles_hardly_depend_on_how_it_was_sharded(seed, pieces):
    values = np.sort(np.random.default_rng(seed).lognormal(size=6000))
    feature = fitted("input", list(values), pieces, type="number")
    ranks = values.searchsorted(feature.edges) / len(values)
    np.testing.assert_allclose(ranks, np.linspace(0, 1, 129), atol=0.01)
    assert (feature.edges[0], feature.edges[-1]) == (values[0], values[-1])


def test_a_column_that_is_mostly_zero_keeps_its_bins_for_the_rest():
    feature = fitted("input", [0] * 9500 + list(range(1, 501)), pieces=4, type="number")
    assert len(feature.edges) > 120 and feature.median == 0 and 100 < feature.scale < 400


def test_large_numbers_keep_their_small_differences_and_a_missing_one_is_marked():
    feature = fitted("input", [1.7e12 + n for n in range(5)], type="number")
    values = parsed(feature, [1.7e12 + 2, 1.7e12 + 3, None])
    np.testing.assert_allclose(values, [[0, 1], [0.5, 1], [0, 0]], atol=1e-3)


@pytest.mark.parametrize(
    "cell",
    [
        "1 2.5 -3",
        "1,2.5,-3",
        "[1, 2.5, -3]",
        "[ 1.   2.5 -3. ]",
        "1;2,5;-3",
        "1 2,5 -3",
        [1, 2.5, -3],
    ],
)
def test_a_list_of_numbers_in_any_format(cell):
    assert as_float_list(cell).tolist() == [1, 2.5, -3]


def test_a_vector_of_another_size_or_with_a_word_is_unusable():
    feature = fitted("input", ["1 2", "3 4"], type="vector")
    for cell in ("1 2 3", "1 two"):
        with pytest.raises(UnusableValue):
            feature.store(cell)


def test_a_long_series_loses_its_oldest_values():
    feature = replace(fitted("input", ["1 2"], type="timeseries"), length=3, mean=0, deviation=1)
    values = parsed(feature, ["1 2 3 nan 5", "7", None])
    assert values[..., 0].tolist() == [[5, 0, 3], [7, 0, 0], [0, 0, 0]]
    assert values[..., 1].tolist() == [[1, 0, 1], [1, 0, 0], [0, 0, 0]]


def test_dates_a_week_apart_share_their_weekday_and_a_missing_one_is_zeros():
    feature = fitted("input", ["2024-01-01", "2024-01-20"], type="date")
    monday, next_monday, tuesday, missing = parsed(
        feature, ["2024-01-01", "2024-01-08", "2024-01-02", None]
    )
    np.testing.assert_allclose(monday[1:], next_monday[1:], atol=1e-5)
    assert np.abs(monday[1:] - tuesday[1:]).max() > 0.5 and not missing.any()
