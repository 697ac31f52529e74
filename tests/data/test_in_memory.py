"""A small table's batches from memory, against those that are read from its shards."""

import numpy as np
import pytest
import tensorflow as tf

from tpuexp.config.hparams import Augmentation
from tpuexp.data.batches import TrainingBatches
from tpuexp.data.in_memory import InMemoryBatches

from commands import prepared
from made_tables import save_table, table

CLASS_WEIGHTS = {"kind": [1.0, 3.0], "size": None}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    rows = [
        {"x": n / 7, "w": 1 + n % 4, "kind": "ab"[n % 3 == 0], "size": n * 1.5 if n % 5 else ""}
        for n in range(50)
    ]
    path = save_table(tmp_path_factory.mktemp("small") / "t.csv", rows)
    return prepared(*table(path, "[kind,size]"), "problem.sample_weight=w").splits["train"]


def rows_of(batches, count, *start):
    steps = batches.dataset(*start).take(count).as_numpy_iterator()
    flat = ([np.reshape(v, (len(v), -1)) for v in tf.nest.flatten(step)] for step in steps)
    return np.concatenate([np.hstack(columns) for columns in flat])


@pytest.mark.parametrize("size", [16, 100])
def test_an_epoch_has_the_examples_and_weights_that_the_shards_give(train, size):
    batches = InMemoryBatches(train, size, CLASS_WEIGHTS)
    streamed = TrainingBatches(train, size, Augmentation(), CLASS_WEIGHTS)
    found, wanted = (rows_of(own, batches.steps_per_epoch, 0) for own in (batches, streamed))
    np.testing.assert_allclose(*(np.unique(rows[:40], axis=0) for rows in (found, wanted)), 1e-6)
    assert len(found) == len(wanted) and not found[40:, -2:].any()


def test_a_batch_depends_only_on_the_seed_the_step_and_the_host(train):
    batches = InMemoryBatches(train, 16, {})
    rows = rows_of(batches, 6, 0)
    assert not np.array_equal(rows[:48], rows[48:])
    assert not np.array_equal(rows, rows_of(batches, 6, 1))
    np.testing.assert_array_equal(rows_of(batches, 2, 0, 4), rows[64:])
    np.testing.assert_array_equal(rows_of(batches, 1, 0, 5, (1, 2)), rows[88:])
    again = batches.batch_at(0, 4)
    numbers = [int(name.split()[1]) for name in again["ids"].numpy()]
    assert list(np.argsort(numbers)) == list(np.argsort(again["inputs"]["x"][:, 0]))
