from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tpuexp.registry.problems.row_splits import draw_splits, split_boundaries, splits_by_key

FRACTIONS = st.fixed_dictionaries({"validation": st.floats(0.05, 0.4), "test": st.floats(0, 0.3)})


@given(st.lists(st.integers(20, 300), min_size=1, max_size=5), FRACTIONS, st.integers(0, 2**31 - 1))
def test_blocks_add_up_to_the_fractions_and_keep_each_classs_share(sizes, fractions, seed):
    labels = np.random.default_rng(seed).choice(3, sum(sizes), p=[0.7, 0.2, 0.1])
    starts = np.cumsum([0, *sizes[:-1]])
    blocks = [(start, labels[start : start + n]) for start, n in zip(starts, sizes, strict=True)]
    splits = np.concatenate([draw_splits(*block, fractions, seed) for block in blocks])
    for name, fraction in fractions.items():
        assert abs(Counter(splits)[name] - fraction * len(labels)) <= 1
        for label in range(3):
            own = splits[labels == label]
            assert abs(Counter(own)[name] - fraction * len(own)) <= 2.5 * len(sizes)


@given(st.integers(0, 999))
def test_a_class_of_one_is_trained_on_and_the_seed_decides_the_rest(seed):
    labels, fractions = np.array([0] * 50 + [1] + [2] * 49), {"validation": 0.3, "test": 0.2}
    splits = draw_splits(0, labels, fractions, seed)
    assert splits[50] == "train"
    assert (splits == draw_splits(0, labels, fractions, seed)).all()
    assert (splits != draw_splits(0, labels, fractions, seed + 1)).any()


@given(st.lists(st.integers(0, 30), min_size=3).filter(lambda keys: len(set(keys)) > 2), FRACTIONS)
def test_splits_by_a_key_follow_each_other_and_none_that_is_asked_for_is_empty(keys, fractions):
    keys = np.array(keys, float)
    splits = splits_by_key(keys, split_boundaries(keys, np.ones(len(keys)), fractions))
    train, validation, test = (keys[splits == name] for name in ("train", "validation", "test"))
    assert train.max() < validation.min()
    assert validation.max() < test.min() if fractions["test"] else not len(test)
