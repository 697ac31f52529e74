"""The layers of `model=boosted_trees`, against LightGBM's own predictions."""

import lightgbm
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

from tpuexp.network.building import building_layers
from tpuexp.registry.models.trees.layers import Lookup, Trees
from tpuexp.registry.models.trees.nodes import LARGEST, MISSING, FittedTrees, nodes_of
from tpuexp.registry.models.trees.statistics import Averaging, code_columns, fit_statistics


def boosted(rows, labels, categories=(), **settings):
    defaults = {"verbosity": -1, "num_threads": 1, "min_data_in_leaf": 1, "min_data_in_bin": 1}
    dataset = lightgbm.Dataset(rows, labels, categorical_feature=list(categories))
    return lightgbm.train(defaults | settings, dataset)


def layer_of(boosters, training):
    fitted = [FittedTrees(b.model_to_string(), b.num_model_per_iteration()) for b in boosters]
    return Trees.of(nodes_of(fitted, training))


def predicted(layer, rows):
    return ops.convert_to_numpy(layer(np.nan_to_num(np.float32(rows), nan=MISSING)))


def made_rows(rng, count, values, missing):
    """Two columns of ids, and numbers that are spread, that are often 0, and that are huge."""
    ids = [rng.integers(3, size=count), rng.zipf(1.3, count) % values]
    numbers = np.column_stack(
        [rng.normal(size=count), rng.integers(-2, 3, count), rng.uniform(-LARGEST, LARGEST, count)]
    )
    numbers[rng.random(numbers.shape) < missing] = np.nan
    return np.column_stack([*ids, numbers]).astype(np.float32)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**16),
    classes=st.sampled_from([0, 2, 5]),
    leaves=st.sampled_from([2, 7, 60]),
    values=st.sampled_from([4, 40, 300]),
    missing=st.sampled_from([0, 0.3]),
    categories=st.sampled_from([(), (0, 1)]),
    extra_trees=st.booleans(),
)
def test_the_layer_predicts_as_lightgbm_does(
    seed, classes, leaves, values, missing, categories, extra_trees
):
    rng = np.random.default_rng(seed)
    rows = made_rows(rng, 300, values, missing)
    labels = rng.normal(size=300) + np.isnan(rows[:, 2]) + np.sin(rows[:, 1])
    objective = {"objective": "multiclass", "num_class": classes} if classes else {}
    booster = boosted(
        rows,
        labels.round() % classes if classes else labels,
        categories,
        **objective,
        **{"num_iterations": 4, "num_leaves": leaves, "extra_trees": extra_trees},
        **{"min_data_per_group": 1, "cat_smooth": 1},
    )
    new = np.concatenate([rows, made_rows(rng, 200, 2 * values, missing=0.2)])
    expected = booster.predict(new, raw_score=True).reshape(len(new), -1)
    np.testing.assert_allclose(predicted(layer_of([booster], rows), new), expected, atol=1e-5)


def test_boosters_of_any_size_share_a_layer():
    rows = np.float32(np.arange(40)[:, None])
    deep = boosted(rows, 2 ** rows[:, 0] / 2**39, num_iterations=1, num_leaves=40)
    many = boosted(rows, np.sin(rows[:, 0]), num_iterations=300, num_leaves=4)
    one_leaf = boosted(rows, np.full(40, 3.0))
    layer = layer_of([deep, many, one_leaf], rows)
    expected = np.column_stack([booster.predict(rows) for booster in (deep, many, one_leaf)])
    np.testing.assert_allclose(predicted(layer, rows), expected, atol=1e-5)
    assert predicted(layer_of([one_leaf], rows), rows) == pytest.approx(3)


@pytest.mark.parametrize("error", [-1e-6, 0, 1e-6])
def test_rounding_errors_move_no_value_across_a_split(error):
    rows = np.float32([[-3], [-1], [0], [2], [4]] * 5)
    booster = boosted(rows, rows[:, 0], num_iterations=1, learning_rate=1)
    new = np.array([[-3], [-2], [-1], [0], [2], [3], [4]])
    expected = [-3, -3, -1, 0, 2, 2, 4]
    assert booster.predict(new) == pytest.approx(expected, abs=1e-6)
    found = predicted(layer_of([booster], rows), new + error)
    assert found[:, 0] == pytest.approx(expected, abs=1e-6)


def test_no_threshold_moves_past_a_training_value():
    rows = np.float32([[1 + step * 2.0**-23] for step in range(6)] * 5)
    booster = boosted(rows, np.arange(30) % 6, num_iterations=1, learning_rate=1)
    found = predicted(layer_of([booster], rows), rows[:6])
    assert found[:, 0] == pytest.approx(range(6), abs=1e-6)


def test_a_compiled_walk_gives_the_same_scores_under_mixed_precision():
    rows = made_rows(np.random.default_rng(0), 300, values=40, missing=0.2)
    booster = boosted(rows, np.sin(rows[:, 1]), (0, 1), num_iterations=200, min_data_per_group=1)
    with building_layers(seed=0, precision="bfloat16"):
        layer = Trees.from_config((fitted := layer_of([booster], rows)).get_config())
    layer.set_weights(fitted.get_weights())
    found = tf.function(layer, autograph=False)(np.nan_to_num(rows, nan=MISSING))
    np.testing.assert_allclose(found[:, 0], booster.predict(rows), atol=1e-5)


@settings(max_examples=20)
@given(st.lists(st.sets(st.integers(-40, 40), min_size=1), min_size=1, max_size=3))
def test_a_lookup_finds_its_keys_and_no_others(tables):
    keys = [np.array(list(table)) / 7 for table in tables]
    layer = Lookup.of([(own, own[:, None] + [100, 200]) for own in keys], tolerance=1e-6)
    wanted = np.arange(-42, 43)
    found = predicted(layer, np.tile(wanted[:, None] / 7 * (1 + 3e-7), len(tables)))
    for column, table in enumerate(tables):
        expected = (wanted[:, None] / 7 + [100, 200]) * np.isin(wanted, list(table))[:, None]
        np.testing.assert_allclose(found[:, column], expected, rtol=1e-6)


def test_statistics_hold_the_counts_and_means_of_other_rows_only():
    rows = np.float32([[5, 1], [5, 1], [5, 2], [7, 1]])

    def fitted(labels):
        averaging = Averaging(np.array(labels)[:, None], np.ones(4), np.arange(4), smoothing=1)
        return fit_statistics(rows, [0, 1], averaging, most_pairs=1)

    statistics, in_training = fitted([6.0, 12, 2, 10])
    assert in_training[1].tolist() == [5, 1, 2, 3, 2, 3, 1, 3]
    assert (fitted([6.0, -99, 2, 10])[1][1] == in_training[1]).all()
    assert predicted(statistics, [[5, 1], [7, 2], [6, np.nan]])[:, 2:].tolist() == [
        [3, 5, 3, 7, 2, 6],
        [1, 5, 1, 1, 0, 0],
        [0, 0, 0, 0, 0, 0],
    ]


def test_a_number_is_a_code_only_if_neighbouring_values_differ():
    random = np.random.default_rng(0)
    rows = random.integers(100, size=(3000, 4)).astype(np.float32)
    effects = rows[:, 1] / 50 + random.normal(size=100)[rows[:, 2].astype(int)]
    labels = (effects + random.normal(size=3000))[:, None]
    assert code_columns(rows, labels, categories=1, numbers=3) == [2, 0]
