"""Which class is the positive one, and what happens to rare classes and to unseen ones."""

import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn import metrics

from tpuexp import Problem, declare_feature
from tpuexp.data.records import encode_record

from commands import QUICK, prepared, result_of, rows_of, tpuexp
from made_tables import save_table, stored, table
from samples import images, photo, save

SPLITS = ("train", "validation", "test")


def labelled(path, labels):
    rows = [{"x": number * 7 % 11 + 0.5, "y": label} for number, label in enumerate(labels)]
    return table(save_table(path, rows), "y")


def positive_class(common, rare, *overrides):
    data = prepared(*labelled("t.csv", [common] * 14 + [rare] * 6), *overrides)
    return data.features.outputs["y"].classes[1]


@pytest.mark.parametrize(
    ("positive", "negative"), [("positive", "negative"), ("+", "-"), ("1", "-1"), ("да", "нет")]
)
def test_a_name_that_says_which_class_is_positive_wins_over_rarity(positive, negative):
    assert positive_class(positive, negative) == positive


def test_stored_runs_and_the_users_choice_keep_their_positive_class():
    assert positive_class("positive", "negative", "problem.data_rules=1") == "negative"
    chosen = "problem.features.y.positive=negative"
    assert positive_class("positive", "negative", chosen) == "negative"


def classes_in(data):
    return {name: Counter(v.decode() for v in stored(s, "y")) for name, s in data.splits.items()}


def assert_one_in_each_split(found, sizes):
    for label, size in sizes.items():
        assert sum(counts[label] for counts in found.values()) == size
        assert all(found[split][label] for split in SPLITS[:size]), (label, found)


def test_two_positives_in_300_rows_are_enough_for_an_auc():
    arguments = labelled("t.csv", ["yes" if row in (17, 203) else "no" for row in range(300)])
    for seed in range(3):
        found = classes_in(prepared(*arguments, f"problem.split_seed={seed}"))
        assert found == {"train": {"no": 239, "yes": 1}, "validation": {"no": 59, "yes": 1}}


CLASS_SIZES = st.tuples(st.integers(3, 150), *[st.integers(1, 5)] * 3).map(
    lambda sizes: dict(zip("abcd", sizes, strict=True))
)


def shuffled_files(sizes, files, seed):
    labels = np.random.default_rng(seed).permutation(list(Counter(sizes).elements()))
    return enumerate(part.tolist() for part in np.array_split(labels, files))


@settings(max_examples=5)
@given(CLASS_SIZES, st.integers(1, 3), st.integers(0, 99))
@pytest.mark.slow
def test_a_table_in_any_number_of_files_has_each_class_in_each_split(sizes, files, seed):
    folder = tempfile.mkdtemp(dir=".")
    for number, labels in shuffled_files(sizes, files, seed):
        labelled(f"{folder}/{number}.csv", labels)
    splits = f"problem.split_seed={seed}", "problem.test_fraction=0.1"
    data = prepared(*table(folder, "y"), *splits, "problem.features.x.type=number")
    assert_one_in_each_split(classes_in(data), sizes)


@settings(max_examples=5)
@given(CLASS_SIZES, st.integers(1, 3), st.integers(0, 99))
def test_records_have_each_class_in_each_split(sizes, files, seed):
    folder = tempfile.mkdtemp(dir=".")
    for number, labels in shuffled_files(sizes, files, seed):
        records = (encode_record({"x": 0.5, "y": label.encode()}) for label in labels)
        Path(folder, f"{number}.tfrecord").write_bytes(b"".join(records))
    types = "problem.features.x.type=number", "problem.features.y.type=category"
    splits = f"problem.split_seed={seed}", "problem.test_fraction=0.1"
    data = prepared("problem=tfrecord", *table(folder, "y")[1:], *types, *splits)
    assert_one_in_each_split(classes_in(data), sizes)


class AnyProblem(Problem):
    def open(self):
        raise NotImplementedError


@given(CLASS_SIZES, st.integers(0, 99))
@example({"a": 298, "b": 2}, 0)
def test_a_problem_that_lists_its_labels_has_each_class_in_each_split(sizes, seed):
    labels = list(Counter(sizes).elements())
    splits = AnyProblem(split_seed=seed, test_fraction=0.1).stratified(labels)
    found = {name: Counter(labels[row] for row in rows) for name, rows in splits.items()}
    assert_one_in_each_split(found, sizes)


def test_a_class_folder_of_two_photos_is_validated():
    for colour, count in {"red": 13, "green": 13, "blue": 2}.items():
        for number in range(count):
            save(f"photos/{colour}/{number}.jpg", photo(colour, number))
    validation = prepared(*images("photos", 8)).splits["validation"]
    assert Counter(stored(validation, "label"))[b"blue"] == 1


def fitted(type_name, values):
    import pyarrow as pa

    output = declare_feature("output", "y", {"type": type_name})
    return output.fit(output.summarize(output.store_all(pa.array(values))))


def targets_of(output, values):
    import tensorflow as tf

    return output.parse(tf.constant([output.store(value) for value in values])).numpy()


@pytest.mark.parametrize(
    ("type_name", "seen", "unseen", "shape"),
    [
        ("category", ["a", "b", "c"], "z", (3,)),
        ("binary", ["a", "b"], "z", (2,)),
        ("set", ["a", "a b"], "a z", (2,)),
        ("sequence", ["a b", "b a", "a a"], "a z", (3, 5)),
    ],
)
def test_a_label_that_training_never_saw_has_a_larger_loss_than_any_other(
    type_name, seen, unseen, shape
):
    output = fitted(type_name, seen)
    targets = targets_of(output, [*seen, unseen])
    for seed in range(5):
        scores = np.random.default_rng(seed).normal(0, 2, shape).astype("float32")
        losses = np.asarray(output.loss(targets, np.stack([scores] * len(targets)), 0.0))
        assert losses[:-1].max() < losses[-1] < np.inf


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 6))
def test_a_third_class_in_place_of_either_makes_no_binary_metric_better(seed, count):
    output, random = fitted("binary", ["no", "yes"]), np.random.default_rng(seed)
    targets, scores = np.eye(2)[np.arange(20) % 2], random.normal(size=(20, 2))
    hidden = targets.copy()
    hidden[random.choice(20, count, replace=False)] = 0
    true, found = output.scorer(), output.scorer()
    true.update(targets, scores)
    found.update(hidden, scores)
    for name in ("auc", "accuracy", "f1", "precision", "recall"):
        assert found.result()[name] <= true.result()[name] + 1e-12, name


@pytest.mark.slow
def test_unseen_classes_count_against_a_run_in_validation_test_and_evaluate():
    known = list("abc") * 8
    arguments = labelled("t.csv", known * 2)
    labelled("known.csv", known)
    labelled("more.csv", truth := [*known, "y", "z", "z"])
    paths = "problem.validation_path=more.csv", "problem.test_path=more.csv"
    ended = tpuexp(*arguments, *QUICK, *paths, "out=run").succeeded()
    without, scored = (
        json.loads(tpuexp("evaluate", "run", file, "--json").succeeded().out)["metrics"]
        for file in ("known.csv", "more.csv")
    )
    assert scored["loss"] > without["loss"] and scored["accuracy"] < without["accuracy"]
    tpuexp("predict", "run", "more.csv", "-o", "p.csv").succeeded()
    predicted = [row["y"] for row in rows_of("p.csv")]
    assert scored["macro_f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))
    for split in ("validation", "test"):
        assert result_of("run")["metrics"][split] == pytest.approx(scored, rel=1e-5)
    assert "scored as mistakes: z, y" in ended.out + ended.err
