from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tpuexp.config.hparams import Augmentation
from tpuexp.data.batches import EvaluationBatches, TrainingBatches
from tpuexp.data.views import View
from tpuexp.network.step_inputs import transform_batch

from commands import prepared
from samples import class_folders, ids_of, images


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """264 photos, in two shards."""
    folder = class_folders(tmp_path_factory.mktemp("many"), 110)
    split = prepared(*images(folder, 4)).splits["train"]
    assert (split.examples, len(split.files)) == (264, 2)
    return split


def steps(batches, count, seed=0, first=0):
    return list(batches.dataset(seed, first).take(count).as_numpy_iterator())


def keys(batch):
    return [image.tobytes() for image in batch["inputs"]["image"]]


@pytest.mark.parametrize("size", [50, 88, 300])
def test_an_epoch_counts_each_example_once_and_is_filled_with_real_ones(train, size):
    batches = TrainingBatches(train, size, Augmentation(), {})
    epoch = steps(batches, batches.steps_per_epoch)
    seen = [key for batch in epoch for key in keys(batch)]
    weights = np.concatenate([batch["weights"]["label"] for batch in epoch])
    assert {len(keys(batch)) for batch in epoch} == {size}
    assert len(set(seen[:264])) == len(set(seen)) == 264
    np.testing.assert_allclose(weights[:264], 1 / min(size, 264), rtol=1e-6)
    assert not weights[264:].any()


def test_the_order_follows_the_seed_and_the_epoch(train):
    batches = TrainingBatches(train, 264, Augmentation(), {})
    orders = [tuple(keys(batch)) for seed in (0, 1) for batch in steps(batches, 2, seed)]
    assert len(set(orders)) == 4
    assert tuple(keys(steps(batches, 1)[0])) == orders[0]


def test_a_stream_can_start_at_any_step_with_augmentation_too(train):
    batches = TrainingBatches(train, 100, Augmentation(flip="both", crop=0.3, mixup=1.0), {})
    assert list(map(keys, steps(batches, 4, first=4))) == list(map(keys, steps(batches, 8)))[4:]


def test_mixed_labels_follow_the_mixed_pixels(train):
    (batch,) = steps(TrainingBatches(train, 64, Augmentation(mixup=1.0, cutmix=1.0), {}), 1)
    targets = batch["targets"]["label"]
    assert (targets.max(axis=1) < 0.95).sum() > 10
    # Classes are blue, green and red, each 210 in its own channel and 40 in the others.
    from_pixels = (batch["inputs"]["image"].mean(axis=(1, 2))[:, ::-1] - 40) / 170
    np.testing.assert_allclose(from_pixels, targets, atol=0.07)


def test_class_weights_scale_their_examples(train):
    (batch,) = steps(TrainingBatches(train, 64, Augmentation(), {"label": [1.0, 3.0, 0.0]}), 1)
    expected = np.array([1, 3, 0])[batch["targets"]["label"].argmax(axis=1)] / 64
    np.testing.assert_allclose(batch["weights"]["label"], expected)


def test_evaluation_gives_each_id_once_in_batches_of_one_shape(train):
    batches = list(EvaluationBatches(train, 100))
    assert [name for batch in batches for name in batch.ids] == ids_of(train)
    assert {tuple(batch.tensors["inputs"]["image"].shape) for batch in batches} == {(100, 4, 4, 3)}


def test_fixed_views_come_in_turn_whatever_the_seed_and_the_batch(train):
    def epochs(size, seed):
        batches = TrainingBatches(train, size, Augmentation(flip="horizontal", crop=0.4), {}, 2)
        seen = [key for batch in steps(batches, 3 * 264 // size, seed) for key in keys(batch)]
        return [set(seen[start : start + 264]) for start in (0, 264, 528)]

    first, second, third = epochs(88, seed=0)
    assert first == third and not first & second
    assert epochs(132, seed=1) == [first, second, third]


def test_two_views_of_a_flip_show_every_image_both_ways(train):
    both = steps(TrainingBatches(train, 264, Augmentation(flip="horizontal"), {}, 2), 2)
    plain = next(iter(EvaluationBatches(train, 264))).tensors["inputs"]["image"].numpy()
    wanted = {image.tobytes() for image in (*plain, *plain[:, :, ::-1])}
    assert {key for batch in both for key in keys(batch)} == wanted


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Records so long that a host seeks its own."""
    folder = class_folders(tmp_path_factory.mktemp("large"), 10)
    return prepared(*images(folder, 56)).splits["train"]


def transformed(batch, split):
    features = split.features.at_size(split.image_size)
    return tf.function(lambda: transform_batch(batch, features), jit_compile=True)()


def assert_close(ours, theirs):
    tf.nest.assert_same_structure(ours, theirs)
    for own, other in zip(tf.nest.flatten(ours), tf.nest.flatten(theirs), strict=True):
        np.testing.assert_allclose(own, other, atol=2e-4 * np.abs(other).max())


@pytest.mark.parametrize(
    ("settings", "views", "size"),
    [
        ({"flip": "both", "crop": 0.5, "color": 0.4, "mixup": 1.0, "cutmix": 1.0}, None, None),
        ({"flip": "vertical", "crop": 0.3, "rotation": 180}, None, 20),
        ({"flip": "horizontal", "crop": 0.3, "color": 0.2}, 3, None),
    ],
)
def test_the_step_augments_uint8_images_as_the_pipeline_would(large, settings, views, size):
    split = replace(large, image_size=size)
    common = split, 16, Augmentation(**settings), {"label": [1.0, 3.0, 0.5]}, views
    (sent,) = steps(TrainingBatches(*common, in_step=True), 1, first=3)
    assert sent["inputs"]["image"]["values"].dtype == np.uint8
    assert_close(transformed(sent, split), *steps(TrainingBatches(*common), 1, first=3))


@pytest.mark.parametrize("axes", [(1,), (2,)])
def test_the_step_flips_test_images_as_the_pipeline_would(large, axes):
    sent, flipped = (
        next(iter(EvaluationBatches(large, 8, View(axes), in_step))) for in_step in (True, False)
    )
    assert_close(transformed(sent.tensors, large), flipped.tensors)


@pytest.mark.slow
def test_the_shares_of_hosts_make_up_the_batch_and_each_reads_only_its_own(large, tmp_path):
    def share(split, host, hosts, count):
        batches = TrainingBatches(split, 8, Augmentation(crop=0.3, mixup=1.0), {}, in_step=True)
        return list(batches.dataset(5, 0, (host, hosts)).take(count).as_numpy_iterator())

    halves = [share(large, host, 2, 7) for host in range(2)]
    joined = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *halves)
    assert_close(joined, share(large, 0, 1, 7))

    # A record whose checksum fails stops whoever reads through it.
    (file,) = large.files
    content = bytearray(Path(file).read_bytes())
    content[content.index(halves[1][0]["inputs"]["image"]["values"][0].tobytes())] ^= 0xFF
    (tmp_path / "corrupt").write_bytes(content)
    corrupt = replace(large, files=(str(tmp_path / "corrupt"),))
    tf.nest.map_structure(np.testing.assert_array_equal, share(corrupt, 0, 2, 1), halves[0][:1])
    with pytest.raises(tf.errors.DataLossError):
        share(corrupt, 0, 1, 1)
