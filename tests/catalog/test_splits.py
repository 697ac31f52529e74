from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tpuexp.catalog.problem import stratified_split

labels = st.lists(st.integers(0, 6), min_size=1, max_size=200)
fractions = st.floats(0, 0.45)
seeds = st.integers(0, 2**31 - 1)


@given(labels, fractions, fractions, seeds)
def test_splits_are_disjoint_complete_and_repeatable(labels, validation, test, seed):
    wanted = {"validation": validation, "test": test}
    splits = stratified_split(labels, wanted, seed)
    assert sorted(row for rows in splits.values() for row in rows) == list(range(len(labels)))
    assert {labels[row] for row in splits["train"]} == set(labels)
    assert splits == stratified_split(labels, wanted, seed)


@given(labels, fractions, seeds)
def test_each_class_gives_its_share_to_within_one(labels, fraction, seed):
    rows = stratified_split(labels, {"validation": fraction}, seed)["validation"]
    held = Counter(labels[row] for row in rows)
    for label, size in Counter(labels).items():
        assert abs(held[label] - size * fraction) <= 1


def test_the_total_is_the_fraction_even_when_every_class_rounds_down():
    labels = [label for label in range(50) for _ in range(2)]
    assert len(stratified_split(labels, {"validation": 0.2}, 0)["validation"]) == 20


def test_the_seed_matters_and_training_rows_are_shuffled():
    labels = [0] * 50 + [1] * 50
    first, second = (stratified_split(labels, {"validation": 0.2}, seed) for seed in (0, 1))
    assert first["validation"] != second["validation"]
    assert {labels[row] for row in first["train"][:10]} == {0, 1}


def test_a_split_never_changes_between_releases():
    assert stratified_split("aaaaabbbbb", {"validation": 0.4}, 7)["validation"] == [2, 3, 7, 9]
