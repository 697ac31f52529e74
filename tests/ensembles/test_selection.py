import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tpuexp.ensembles.selection import greedy_weights


def squared_error(mean):
    return (float(np.mean(mean["y"] ** 2)),)


@given(st.integers(1, 6), st.integers(0, 1000))
def test_the_weights_add_up_to_one_and_do_no_worse_than_the_best_candidate(count, seed):
    errors = np.random.default_rng(seed).normal(size=(count, 10))
    weights = greedy_weights([{"y": own} for own in errors], squared_error)
    assert abs(sum(weights) - 1) < 1e-9
    assert np.mean((weights @ errors) ** 2) <= np.mean(errors**2, axis=1).min() + 1e-12


def test_errors_that_cancel_get_their_weights_and_a_useless_candidate_none():
    errors = [np.array([1.0, 0]), np.array([-3.0, 0]), np.array([0.0, 9])]
    assert greedy_weights([{"y": own} for own in errors], squared_error) == [0.75, 0.25, 0]
