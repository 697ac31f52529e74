"""How `problem.folds` divides the examples, and what each fold is fitted to."""

import datetime
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuexp.core.errors import ConfigError
from tpuexp.data.folds import ALWAYS_TRAINED, LEFT_OUT, assign_folds, without_duplicates

from commands import prepared, tpuexp
from made_tables import save_table, stored, stored_numbers, table
from samples import ids_of

counts, seeds = st.integers(2, 6), st.integers(0, 2**31 - 1)
labels = st.lists(st.integers(0, 12), min_size=6, max_size=80)


def keys_of(first, last=None):
    return np.column_stack([first, first if last is None else last]).astype(float)


@given(labels, counts, seeds)
def test_stratified_folds_differ_by_at_most_one_example_in_all_and_in_each_class(
    classes, count, seed
):
    folds = assign_folds("stratified", keys_of(classes), count, seed)
    for rows in (folds, *(folds[np.equal(classes, label)] for label in set(classes))):
        assert np.ptp(np.bincount(rows, minlength=count)) <= 1


@given(labels, counts, seeds)
def test_a_group_lies_in_one_fold_and_no_fold_is_empty(groups, count, seed):
    if len(set(groups)) < count:
        with pytest.raises(ConfigError, match="groups are too few"):
            assign_folds("group", keys_of(groups), count, seed)
        return
    folds = assign_folds("group", keys_of(groups), count, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert np.ptp(np.bincount(folds, minlength=count)) <= max(Counter(groups).values())
    assert set(folds) == set(range(count))


@given(st.lists(st.integers(0, 60), min_size=20, max_size=80), counts, st.integers(0, 3))
def test_no_label_that_a_fold_trains_on_reaches_into_its_period(times, count, span):
    starts = np.array(times)
    try:
        folds = assign_folds("time", keys_of(starts, starts + span), count, 0)
    except ConfigError:
        assert span or len(set(times)) <= count
        return
    assert set(folds) - {LEFT_OUT} == {ALWAYS_TRAINED, *range(count)}
    assert span or LEFT_OUT not in folds
    for fold in range(count):
        trained = (folds >= ALWAYS_TRAINED) & (folds < fold)
        assert (starts[trained] + span).max() < starts[folds == fold].min()


@given(labels, counts)
def test_without_duplicates_each_input_stays_in_just_one_fold(inputs, count):
    inputs = np.array(inputs)
    folds = without_duplicates(np.arange(len(inputs)) % count, inputs, np.array([0]))
    kept = folds != LEFT_OUT
    assert set(inputs[kept]) == set(inputs) - {0}
    assert len(set(zip(inputs[kept], folds[kept], strict=True))) == len(set(inputs[kept]))


def made_table(*arguments):
    random = np.random.default_rng(0)
    rows = [
        {
            "id": f"r{n}",
            "x": round(random.normal(), 3),
            "shop": f"shop{n % 9}",
            "day": datetime.date(2024, 1, 1) + datetime.timedelta(n * 7 % 60),
            "y": "yes" if n % 6 == 0 else "no",
        }
        for n in range(60)
    ]
    save_table("t.csv", rows)
    return {row["id"]: row for row in rows}, prepared(*table("t.csv", "y"), *arguments)


def test_every_example_is_validated_once_by_a_fold_that_was_fitted_without_it():
    rows, data = made_table("problem.folds=3", "problem.test_fraction=0.2")
    test = set(ids_of(data.splits["test"]))
    assert test == set(ids_of(made_table("problem.test_fraction=0.2")[1].splits["test"]))
    assert sorted(ids_of(data.splits["validation"])) == sorted(rows.keys() - test)
    for fold in data.folds:
        train, validation = (fold.splits[name] for name in ("train", "validation"))
        assert sorted(ids_of(train) + ids_of(validation)) == sorted(rows.keys() - test)
        assert abs(stored(validation, "y").count(b"yes") - 8 / 3) < 1
        assert fold.features.inputs["x"].edges == sorted(stored_numbers(train, "x")[:, 0])


def test_folds_keep_groups_together_or_go_forward_in_time_as_the_split_does():
    def values(fold, split, column):
        return {rows[example][column] for example in ids_of(fold.splits[split])}

    rows, data = made_table("problem.folds=3", "problem.split=group", "problem.split_column=shop")
    for fold in data.folds:
        assert not values(fold, "train", "shop") & values(fold, "validation", "shop")
    rows, data = made_table("problem.folds=3", "problem.split=time")
    assert [fold.examples["train"] for fold in data.folds] == [15, 30, 45]
    for fold in data.folds:
        assert max(values(fold, "train", "day")) < min(values(fold, "validation", "day"))


def test_a_forecast_never_trains_on_a_value_of_the_period_that_it_is_validated_on():
    save_table("s.csv", [{"t": t, "v": t} for t in range(80)])
    arguments = "problem.path=s.csv", "problem.target=v", "problem.time=t", "problem.horizon=4"
    data = prepared("problem=forecast", *arguments, "problem.folds=3")
    for fold in data.folds:
        train, validation = (stored_numbers(fold.splits[n], "v") for n in ("train", "validation"))
        assert np.nanmax(train) + 1 == np.nanmin(validation[:, :4])  # the rest is the baseline


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["problem.folds=1"], "problem.folds"),
        (["problem.folds=2,3", "-m"], "cannot be swept"),
        (["problem.folds=3", "problem.train_on_validation=true"], "problem.folds=null"),
        (["problem.folds=12", "problem.split=group", "problem.split_column=shop"], "9 groups"),
    ],
)
def test_folds_that_cannot_be_made_are_refused(arguments, words):
    made_table()
    tpuexp(*table("t.csv", "y"), *arguments).refused(words)
